package storeclient

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	// rereadAfter is how often a former key that holds a tally is read, since a
	// process of an earlier release may still spend under it.
	rereadAfter = 10 * time.Second
	// maxFormerKeys bounds the former keys that are remembered as read.
	maxFormerKeys = 1024
)

// tallies is what a process knows of one scope's caps.
type tallies struct {
	key  string                // the allowance that they are of
	seen []throttle.Tally      // as the last reply had them
	due  map[string]meter.Time // when to read each former key again
}

// A formerRead asks what a scope's caps counted under a key that is no longer used.
type formerRead struct {
	key   string
	scope int
	found []throttle.Tally
}

// HasTallies reports whether s knows what its caps have spent, which a store may lose.
func (s *Scope) HasTallies() bool { return s.caps != nil }

// addTallies puts what is known of each scope's caps into req, and lists the former keys to read.
func (c *Client) addTallies(now meter.Time, req *Request) {
	for i, s := range req.scopes {
		if !s.Limit.HasCap() {
			continue
		}
		if s.caps == nil || s.caps.key != c.key {
			s.caps = &tallies{key: c.key, due: map[string]meter.Time{}}
		}
		req.body.Scopes[i].Seen = slices.Clip(s.caps.seen)
		for _, key := range c.formerKeysOf(req.calls) {
			if now >= s.caps.due[key] {
				req.reads = append(req.reads, formerRead{key: key, scope: i})
			}
		}
	}
}

func (c *Client) formerKeysOf(calls []Call) []string {
	keys := slices.Clone(c.formerKeys)
	for _, call := range calls {
		if call.FormerKey != "" {
			keys = append(keys, call.FormerKey)
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

// readFormerKeys adds to the request what its former keys have counted.
func (r *Request) readFormerKeys(ctx context.Context) error {
	if len(r.reads) == 0 {
		return nil
	}
	errs := make([]error, len(r.reads))
	var wg sync.WaitGroup
	for i := range r.reads {
		wg.Go(func() { errs[i] = r.readFormerKey(ctx, &r.reads[i]) })
	}
	wg.Wait()
	for _, read := range r.reads {
		scope := &r.body.Scopes[read.scope]
		scope.Seen = append(scope.Seen, read.found...)
	}
	return cmp.Or(errs...)
}

func (r *Request) readFormerKey(ctx context.Context, read *formerRead) error {
	wanted := r.body.Scopes[read.scope]
	scopes := []throttle.Scope{{Route: wanted.Route, Limit: wanted.Limit}}
	if read.scope > 0 {
		scopes = slices.Insert(scopes, 0, throttle.Scope{}) // the whole queue always comes first
	}
	reply, err := spend(ctx, r.store, throttle.Request{Key: read.key, Scopes: scopes})
	for _, t := range reply.Tallies[len(scopes)-1] {
		if t.Used > 0 {
			read.found = append(read.found, inherit(t, read.key, r.body.Key))
		}
	}
	return err
}

// inherit turns a tally from the key from into one that the key to inherits whole.
// What from had itself inherited from to is left out, or it would count twice.
func inherit(t throttle.Tally, from, to string) throttle.Tally {
	heir := throttle.Tally{Rule: t.Rule, Start: t.Start, Used: t.Used, Inherited: map[string]int64{from: t.Used}}
	for key, n := range t.Inherited {
		heir.Inherited[from] -= n
		if key == to {
			heir.Used -= n
		} else {
			heir.Inherited[key] = n
		}
	}
	return heir
}

// keepTallies remembers the tallies of a reply, and which former keys have been read.
func (c *Client) keepTallies(now meter.Time, req *Request, reply throttle.Reply) {
	for i, s := range req.scopes {
		if s.caps != nil && s.caps.key == req.body.Key {
			s.caps.seen = reply.Tallies[i]
		}
	}
	for _, read := range req.reads {
		due := req.scopes[read.scope].caps.due
		if len(due) >= maxFormerKeys {
			clear(due)
		}
		due[read.key] = meter.Never
		if len(read.found) > 0 {
			due[read.key] = now + rereadAfter
		}
	}
}
