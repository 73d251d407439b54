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
	former  []string // other keys under which its caps may have been counted
	tallies map[*gate]*tallies
	credits []credit
	turns   map[*gate]booking
	vetted  int64      // the seq of the waiter that was last asked for first
	asking  *ask       // the round trip under way
	batch   int        // how many calls the last one decided
	hasty   []*waiter  // those that may wait for a round trip, and nothing else
	hurry   meter.Time // when the patience of the least patient waiter ends
	outbox
	outage

	waking atomic.Int64        // callers whom credits have released, and who have yet to run
	unsent atomic.Pointer[ask] // asking, while it waits for them
}

// A credit is a grant that no call has used yet. Any call with the same route
// and charge may, so a caller who hangs up leaves it to the next.
type credit struct {
	route    *gate
	charge   meter.Charge
	at       meter.Time
	storedAt int64
}

func newRemote(q *Queue) *remote {
	return &remote{link: q.set.link, q: q, turns: map[*gate]booking{}}
}

// name works out the queue's key in the store, under its present settings.
func (r *remote) name() {
	q := r.q
	name, key, formerNames := q.name, q.key, []string(nil)
	if capNames := q.set.settings.Load().CapNames; capNames != nil && (q.policy.HasCap() || q.gate.meter.Limit().HasCap()) {
		name, formerNames = capNames(name)
	}
	if q.policy.Keyless {
		key = ""
	}
	if r.key != storeKey(name, key) {
		r.key, r.tallies = storeKey(name, key), nil
	}
	r.former = nil
	for _, former := range formerNames {
		r.former = append(r.former, storeKey(former, key))
	}
}

// storeKey names an allowance without giving away its key.
func storeKey(name, key string) string {
	if key == "" {
		return name
	}
	sum := sha256.Sum256([]byte(key))
	return name + "#" + hex.EncodeToString(sum[:16])
}

// busy reports whether the queue must stay for the store's sake.
func (r *remote) busy() bool {
	return r.asking != nil || r.pending() && r.worthResending(r.q.set.now())
}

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
	own := w.arrival + (w.latest(p)-w.arrival)/2
	if w.arrival < r.hurry {
		return min(own, r.hurry)
	}
	return own
}

// arrivedLocked keeps those ahead of a new waiter from waiting for the store
// longer than it can.
func (r *remote) arrivedLocked(now meter.Time, w *waiter, p *path) {
	if at := r.patience(w, p); at != meter.Never && at > now && at != r.hurry {
		r.hurry = at
		r.q.group.Load().refreshLocked(now, &r.q.gate)
	}
}

func (p *path) limited() bool {
	return !p[queueLevel].meter.Limit().IsZero() || !p.timed().meter.Limit().IsZero()
}

func (p *path) capped() bool {
	return p[queueLevel].meter.Limit().HasCap() || p.timed().meter.Limit().HasCap()
}

// estimate adds what the store has said to a forecast.
func (r *remote) estimate(now meter.Time, g *gate, ahead, own meter.Charge) meter.Time {
	at := r.shareReadyAt(now, g, ahead, own)
	turn := r.turnAt(g, ahead, own)
	if turn <= at {
		return at
	}
	// A call that a credit is left for needs no turn.
	var granted int64
	for _, c := range r.credits {
		if g == c.route || g.level == queueLevel {
			granted += max(c.charge.Cost, 1)
		}
	}
	if ahead.Cost < granted {
		return at
	}
	return turn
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
		switch {
		case w.hasty || at == meter.Never:
		case (by == byLimit || by == byRouteLimit) && w.seq != r.vetted && r.down == nil && p.capped():
			at = now // only the store knows if the cap is spent, and then the wait would be for nothing
		default:
			at -= storeLead
		}
		asker := p[queueLevel]
		if r.down != nil {
			asker = p.timed() // only the route that needs the store waits for it
		}
		if held = min(r.turnAt(g, meter.Charge{}, w.charge()), patience); r.asking != nil && g == asker {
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
		r.waking.Add(1)
		r.q.releaseLocked(now, due, w, p, c.storedAt)
		if now-c.at < storeLead {
			r.askAheadLocked(now)
		}
	case now >= r.patience(w, p):
		r.spendShares(now, due, w, p)
		r.q.releaseLocked(now, due, w, p, 0)
		if r.down != nil && r.asking == nil && now >= r.retryAt {
			r.askLocked(false, nil)
		}
	case r.down != nil && now < r.retryAt:
		why := p.refusal(ErrStore, "Store", "")
		why.Cause, why.RetryAfter = r.down, r.retryAt-now
		r.q.group.Load().refuseLocked(now, w, why)
	case r.down != nil:
		r.askLocked(false, nil) // a store that grants too slowly to be heard would drain a cap
	default:
		r.vetted = w.seq
		r.askLocked(true, w)
	}
}

// askAheadLocked asks for the next calls while granted ones still wait for their
// moment, or a high rate would idle for a round trip after each batch.
func (r *remote) askAheadLocked(now meter.Time) {
	if r.asking != nil || r.down != nil || len(r.credits) == 0 || r.credits[len(r.credits)-1].at <= now {
		return
	}
	if r.q.gate.waiting() <= len(r.credits) {
		return
	}
	for _, turn := range r.turns {
		if turn.at > now {
			r.q.choresLaterLocked(turn.at)
		}
	}
	if len(r.pickLocked(nil, now, nil, 1)) > 0 {
		r.askLocked(true, nil)
	}
}

// lapseLocked refunds the credits that are too old, or all if nobody waits. It
// gives up the turns that are not needed, and takes one that has come.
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
	if r.leaveTurns(now); idle {
		r.hurry = 0
	}
	r.askAheadLocked(now)
	r.flushLocked(now)
}

// sweepLocked refuses the hasty waiters once no round trip excuses their wait.
func (r *remote) sweepLocked(now meter.Time) {
	r.hasty = slices.DeleteFunc(r.hasty, func(w *waiter) bool {
		if gr := r.q.group.Load(); w.result == nil && r.asking == nil {
			gr.refuseLocked(now, w, w.overdue(now))
			gr.dispatchLocked(now)
		}
		return w.result != nil
	})
}
