package storeclient

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	// rereadAfter is how often a former key is read if it holds a tally or is the first
	// release's, since a process of an earlier release may still spend under it.
	rereadAfter = 10 * time.Second
	// maxFormerKeys bounds the former keys that are remembered as read.
	maxFormerKeys = 1024
)

// tallies is what a process knows of one scope's caps.
type tallies struct {
	key     string                // the allowance that they are of
	seen    []throttle.Tally      // as the last reply had them
	seenAt  time.Time             // by the store's clock
	replies int                   // how often seen has been set
	due     map[string]meter.Time // when to read each former key again
}

// A formerRead asks what a scope's caps counted under a key that is no longer used.
type formerRead struct {
	key   string
	scope int
	kind  formerKind
	found []throttle.Tally
}

// A formerKind says how a former key's calls relate to those of the present key.
type formerKind uint8

const (
	sameCalls formerKind = iota
	// narrower is a key for some of the calls, such as one port's. The tally lists it even
	// if it counted nothing, to show that the present key has counted such calls.
	narrower
	// wider is a key that may have counted these calls among others, or only others. Its
	// tally is inherited only if that lists the present key.
	wider
)

// passesOn reports whether the key heir inherits a tally from a former key of this kind.
func (k formerKind) passesOn(t throttle.Tally, heir string) bool {
	_, listed := t.Inherited[heir]
	return k == narrower || t.Used > 0 && (k == sameCalls || listed)
}

// capsRequest returns a request that reads only the scopes' caps, since the key may be in use under other rates.
func capsRequest(key string, scopes []throttle.Scope) throttle.Request {
	req := throttle.Request{Key: key}
	for _, s := range scopes {
		caps := slices.DeleteFunc(slices.Clone(meter.Unbox(s.Limit).Rules()), func(r meter.Rule) bool { return !r.IsCap() })
		req.Scopes = append(req.Scopes, throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](meter.NewLimit(caps...))})
	}
	return req
}

// HasTallies reports whether s knows what its caps have spent, which a store may lose.
func (s *Scope) HasTallies() bool { return s.caps != nil }

// addTallies puts what is known of each scope's caps into req, and lists the former keys to read.
func (c *Client) addTallies(now meter.Time, req *Request) {
	for i, s := range req.scopes {
		if !s.Limit.HasCap() {
			continue
		}
		if s.caps == nil || s.caps.key != c.keys.Own {
			s.caps = &tallies{key: c.keys.Own, due: map[string]meter.Time{}}
		}
		req.body.Scopes[i].Seen = slices.Clip(s.caps.seen)
		for key, kind := range c.formerKeysOf(s, req.calls) {
			if now >= s.caps.due[key] {
				req.reads = append(req.reads, formerRead{key: key, scope: i, kind: kind})
			}
		}
	}
}

// formerKeysOf returns the keys under which the caps of s may have counted such calls.
func (c *Client) formerKeysOf(s *Scope, calls []Call) map[string]formerKind {
	keys := c.keys.others()
	for _, call := range calls {
		keys[call.FormerKey] = sameCalls
		if s == &c.Queue || s == call.Route {
			keys[call.NarrowerKey] = narrower
		}
	}
	delete(keys, "")
	return keys
}

// readFormerKeys adds to the request what its former keys have counted.
func (r *Request) readFormerKeys() error {
	errs := make([]error, len(r.reads))
	var wg sync.WaitGroup
	for i := range r.reads {
		wg.Go(func() { errs[i] = r.readFormerKey(&r.reads[i]) })
	}
	wg.Wait()
	for _, read := range r.reads {
		scope := &r.body.Scopes[read.scope]
		scope.Seen = append(scope.Seen, read.found...)
	}
	return cmp.Or(errs...)
}

func (r *Request) readFormerKey(read *formerRead) error {
	wanted := r.body.Scopes[read.scope]
	scopes := []throttle.Scope{{Route: wanted.Route, Limit: wanted.Limit}}
	if read.scope > 0 {
		scopes = slices.Insert(scopes, 0, throttle.Scope{}) // the whole queue always comes first
	}
	reply, err := r.link.askAtOnce(context.Background(), capsRequest(read.key, scopes))
	for _, t := range reply.Tallies[len(scopes)-1] {
		if read.kind.passesOn(t, r.body.Key) {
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
		if strings.HasPrefix(key, meter.LostRecord) {
			continue // from counted it, and the heir may have inherited it before the loss
		}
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
			s.caps.seen, s.caps.seenAt = reply.Tallies[i], reply.Now
			s.caps.replies++
		}
	}
	for _, read := range req.reads {
		due := req.scopes[read.scope].caps.due
		if len(due) >= maxFormerKeys {
			clear(due)
		}
		due[read.key] = now + untilNextPeriod(req.body.Scopes[read.scope].Limit, reply.Now)
		if slices.ContainsFunc(read.found, hasCount) || read.key == req.released {
			due[read.key] = now + rereadAfter
		}
	}
}

func hasCount(t throttle.Tally) bool { return t.Used > 0 }

// untilNextPeriod returns how long it is until one of a limit's caps starts afresh.
func untilNextPeriod(l throttle.Limit, now time.Time) time.Duration {
	wait := meter.Far
	for _, rule := range meter.Unbox(l).Rules() {
		if rule.IsCap() {
			_, end := rule.Period(now)
			wait = min(wait, end.Sub(now))
		}
	}
	return wait
}
