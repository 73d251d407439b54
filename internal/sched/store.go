package sched

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	defaultStoreTimeout = 500 * time.Millisecond
	// storeLead is how long before its own gates open a call asks the store, so
	// that the round trip costs no allowance.
	storeLead = 10 * time.Millisecond
	// lapseAfter is how long a grant stays good. Used later, it could bunch with
	// the grants of other processes.
	lapseAfter = 20 * time.Millisecond
)

// A link is a Set's connection to its store.
type link struct {
	store   throttle.Store
	policy  throttle.Policy
	member  string
	seq     atomic.Uint64
	members atomic.Int64 // as last seen, on any key
}

func newLink(store throttle.Store) *link {
	l := &link{store: store, policy: store.Policy(), member: rand.Text()}
	l.policy.Timeout = cmp.Or(max(l.policy.Timeout, 0), defaultStoreTimeout)
	return l
}

// A remote is a queue's side of a shared allowance. The queue still keeps its
// own meters; a call needs a credit from the store as well.
type remote struct {
	*link
	q       *Queue
	key     string
	credits []credit
	turns   map[*gate]meter.Time // when to ask again for calls that pass this gate
	asking  *ask                 // the round trip under way
	batch   int                  // how many calls the last one decided
	hasty   bool                 // a waiter may have no time to wait for a turn
	notes   map[*gate]*note      // for the next round trip
	stored  chan struct{}        // closed when the notes have been delivered
	outage
}

// A credit is a grant that no call has used yet. Any call with the same route
// and charge may, so a caller who hangs up leaves it to the next.
type credit struct {
	route    *gate
	charge   meter.Charge
	at       meter.Time
	storedAt int64
}

// A note is what the store has yet to hear about a gate.
type note struct {
	pause       bool
	settlements []throttle.Settlement
}

func newRemote(q *Queue) *remote {
	return &remote{link: q.set.link, q: q, key: storeKey(q), turns: map[*gate]meter.Time{}}
}

// storeKey names q's allowance without giving away its key.
func storeKey(q *Queue) string {
	if q.key == "" {
		return q.name
	}
	sum := sha256.Sum256([]byte(q.key))
	return q.name + "#" + hex.EncodeToString(sum[:16])
}

func (r *remote) busy() bool { return r.asking != nil || len(r.notes) > 0 }

func (r *remote) creditFor(w *waiter, p *path) int {
	return slices.IndexFunc(r.credits, func(c credit) bool {
		return c.route == p[routeLevel] && c.charge.Equal(w.charge())
	})
}

// patience returns until when w waits for the store. A call with no limit has
// only a pause to learn from it, and must not fail for want of it.
func (r *remote) patience(w *waiter, p *path) meter.Time {
	switch {
	case r.down != nil && !r.indispensable(p):
		return 0
	case p.limited():
		return meter.Never
	}
	return w.arrival + (w.latest(p)-w.arrival)/2
}

func (p *path) limited() bool {
	return !p[queueLevel].meter.Limit().IsZero() || !p.timed().meter.Limit().IsZero()
}

// estimate adds what the store has said to a forecast.
func (r *remote) estimate(now meter.Time, g *gate, ahead, own meter.Charge) meter.Time {
	at := r.shareReadyAt(now, g, ahead, own)
	if len(r.credits) == 0 {
		at = max(at, r.turns[g])
	}
	return at
}

// readyFor turns the time at which g itself opens for w into the time at which
// dispatchLocked has something to do for it.
func (r *remote) readyFor(now meter.Time, g *gate, w *waiter, at meter.Time, by hold) (meter.Time, hold) {
	p := w.path()
	if t := r.shareReadyAt(now, g, meter.Charge{}, w.charge()); t > at {
		at, by = t, byLimit
	}
	var held meter.Time
	switch i, patience := r.creditFor(w, &p), r.patience(w, &p); {
	case i >= 0:
		if g == p.timed() {
			held = r.credits[i].at
		}
	case now < patience:
		if at != meter.Never && !w.hasty {
			at -= storeLead
		}
		// In an outage only the route that needs the store waits for it.
		if held = min(r.turns[g], patience); r.asking != nil && (g == p.timed() && r.down != nil || g.level == queueLevel && r.down == nil) {
			held = patience
		}
	}
	if held > at {
		return held, byStore
	}
	return at, by
}

// dispatchLocked takes the next step for w, which nothing holds.
func (r *remote) dispatchLocked(now, due meter.Time, w *waiter, p *path) {
	switch i := r.creditFor(w, p); {
	case i >= 0 && now > r.credits[i].at+lapseAfter:
		r.lapseLocked(now)
	case i >= 0:
		c := r.credits[i]
		r.credits = slices.Delete(r.credits, i, i+1)
		r.spendShares(now, due, w, p)
		r.q.releaseLocked(now, due, w, p, c.storedAt)
		if now-c.at < storeLead {
			r.askAheadLocked(now)
		}
	case now >= r.patience(w, p):
		r.spendShares(now, due, w, p)
		r.q.releaseLocked(now, due, w, p, 0)
		if r.down != nil && r.asking == nil && now >= r.retryAt {
			r.askLocked(now, nil)
		}
	case r.down != nil && now < r.retryAt:
		why := p.refusal(ErrStore, "Store", "")
		why.Cause, why.RetryAfter = r.down, r.retryAt-now
		r.q.group.Load().refuseLocked(now, w, why)
	default:
		r.askLocked(now, r.pickLocked(now, w))
	}
}

// askAheadLocked asks for the next calls while granted ones still wait for their
// moment, or a high rate would idle for a round trip after each batch.
func (r *remote) askAheadLocked(now meter.Time) {
	if r.asking != nil || r.down != nil || len(r.credits) == 0 || r.credits[len(r.credits)-1].at <= now {
		return
	}
	if r.q.gate.waiting() > len(r.credits) && r.turns[&r.q.gate] <= now {
		if calls := r.pickLocked(now, nil); len(calls) > 0 {
			r.askLocked(now, calls)
		}
	}
}

// lapseLocked refunds the credits that are too old, or all if nobody waits.
func (r *remote) lapseLocked(now meter.Time) {
	idle := r.q.gate.crowd == nil
	r.credits = slices.DeleteFunc(r.credits, func(c credit) bool {
		if !idle && now <= c.at+lapseAfter {
			r.q.choresLaterLocked(c.at + lapseAfter + 1)
			return false
		}
		r.noteSettlement(c.route, c.storedAt, c.charge.Negated())
		return true
	})
	if idle {
		clear(r.turns)
	}
	r.flushLocked(now)
}

func (r *remote) noteFor(g *gate) *note {
	if r.notes == nil {
		r.notes = map[*gate]*note{}
	}
	if r.notes[g] == nil {
		r.notes[g] = new(note)
	}
	return r.notes[g]
}

func (r *remote) notePause(g *gate) { r.noteFor(g).pause = true }

// noteSettlement corrects a grant that the store made at storedAt.
func (r *remote) noteSettlement(route *gate, storedAt int64, delta meter.Charge) {
	if storedAt == 0 {
		return // it left during an outage, so the store never charged it
	}
	for _, g := range [...]*gate{route, &r.q.gate} {
		if g == nil {
			continue
		}
		for _, u := range append([]meter.Unit{{N: delta.Cost}}, delta.Units...) {
			counts := func(rule meter.Rule) bool { return rule.Unit == u.Name }
			if u.N != 0 && slices.ContainsFunc(g.meter.Limit().Rules(), counts) {
				n := r.noteFor(g)
				n.settlements = append(n.settlements, throttle.Settlement{At: time.Unix(0, storedAt), Unit: u.Name, Delta: u.N})
			}
		}
	}
}

// flushLocked sees to it that the notes are sent. It returns a channel that is
// closed once that has been tried, or nil if there is nothing to wait for.
func (r *remote) flushLocked(now meter.Time) <-chan struct{} {
	if len(r.notes) == 0 || r.down != nil && now < r.retryAt {
		return nil
	}
	if r.stored == nil {
		r.stored = make(chan struct{})
	}
	stored := r.stored
	if r.asking == nil {
		r.askLocked(now, nil)
	}
	if r.down != nil {
		return nil
	}
	return stored
}
