package sched

import (
	"context"
	"errors"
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
	seen []throttle.Tally      // as the last reply had them
	due  map[string]meter.Time // when to read each former key again
}

// A formerRead asks what a scope's caps counted under a key that is no longer used.
type formerRead struct {
	key   string
	scope int
	found []throttle.Tally
}

// addTallies puts what is known of each scope's caps into a, and lists the former keys to read.
func (r *remote) addTallies(now meter.Time, a *ask) {
	for i, g := range a.gates {
		if !g.meter.Limit().HasCap() {
			continue
		}
		if r.tallies[g] == nil {
			if r.tallies == nil {
				r.tallies = map[*gate]*tallies{}
			}
			r.tallies[g] = &tallies{due: map[string]meter.Time{}}
		}
		a.req.Scopes[i].Seen = slices.Clip(r.tallies[g].seen)
		for _, key := range r.formerKeys(a.waiters) {
			if now >= r.tallies[g].due[key] {
				a.reads = append(a.reads, formerRead{key: key, scope: i})
			}
		}
	}
}

// formerKeys returns the keys under which these calls' caps may once have been counted.
func (r *remote) formerKeys(calls []*waiter) []string {
	keys := slices.Clone(r.former)
	for _, w := range calls {
		if r.q.policy.Keyless && w.opts.Key != "" {
			keys = append(keys, storeKey(r.q.name, w.opts.Key))
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

// readFormerKeys adds to a's request what its former keys have counted.
func (r *remote) readFormerKeys(ctx context.Context, a *ask) error {
	if len(a.reads) == 0 {
		return nil
	}
	errs := make([]error, len(a.reads))
	var wg sync.WaitGroup
	for i := range a.reads {
		wg.Go(func() { errs[i] = r.readFormerKey(ctx, &a.req, &a.reads[i]) })
	}
	wg.Wait()
	for _, read := range a.reads {
		scope := &a.req.Scopes[read.scope]
		scope.Seen = append(scope.Seen, read.found...)
	}
	return errors.Join(slices.CompactFunc(errs, func(a, b error) bool { return a != nil && b != nil })...)
}

func (r *remote) readFormerKey(ctx context.Context, req *throttle.Request, read *formerRead) error {
	scopes := []throttle.Scope{{}}
	if read.scope > 0 {
		scopes = append(scopes, throttle.Scope{Route: req.Scopes[read.scope].Route})
	}
	last := len(scopes) - 1
	scopes[last].Limit = req.Scopes[read.scope].Limit
	reply, err := r.spend(ctx, throttle.Request{Key: read.key, Member: req.Member, Seq: req.Seq, Scopes: scopes})
	for _, t := range reply.Tallies[last] {
		if t.Used > 0 {
			read.found = append(read.found, inherit(t, read.key, req.Key))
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

// noteTallies remembers the tallies of a reply.
func (r *remote) noteTallies(now meter.Time, a *ask, reply throttle.Reply) {
	if a.req.Key != r.key {
		return // an Update has renamed the queue meanwhile
	}
	for i, g := range a.gates {
		if known := r.tallies[g]; known != nil {
			known.seen = reply.Tallies[i]
		}
	}
	for _, read := range a.reads {
		known := r.tallies[a.gates[read.scope]]
		if known == nil {
			continue
		}
		if len(known.due) >= maxFormerKeys {
			clear(known.due)
		}
		known.due[read.key] = meter.Never
		if len(read.found) > 0 {
			known.due[read.key] = now + rereadAfter
		}
	}
	if reply.Restored {
		r.announceLocked(EventCapRestored, nil)
	}
}
