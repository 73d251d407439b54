package queue

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// storeLead is how long before its own gates open a call asks a store that is near, so
// that the round trip costs no allowance.
const storeLead = 10 * time.Millisecond

// A storeSide connects a queue's waiters to its store client. The queue still keeps
// its own meters, and a call needs a grant from the store as well. Unless a comment
// says otherwise, its methods need the queue's lock.
type storeSide struct {
	queue  *hostQueue
	client *storeclient.Client

	trip        *roundTrip // under way, or about to be
	lastDecided int        // how many calls the last round trip decided
	lastLeader  int64      // the Seq of the waiter that last started one
	delivered   delivery   // for the reports that the next one takes
	learned     learned
	race        race
	leases      leases
	resend      *time.Timer

	claim    claim      // the queue's
	claimsOn *storeSide // the Overall limit whose claimed includes that; may be nil
	claimsOf int        // how many of that limit's grants the queue has claimed

	// These are for an Overall limit.
	claimed  int          // the sum of its keys' claims
	busyKeys []*storeSide // those for which it asks ahead

	enterAt     meter.Time // when the queue is next due an entry in the roster
	entered     delivery   // of its last entry
	heardAt     meter.Time // when the last round trip ended
	listenUntil meter.Time // until then another process may lift a hold

	grantees []*waiter  // those that the unused grants were asked for
	noWait   []*waiter  // those that may wait for a round trip, and for nothing else
	giveUpAt meter.Time // when the least patient waiter goes without the store

	// These need no lock.
	asleep atomic.Int64              // callers that grants have released, and that have yet to run
	unsent atomic.Pointer[roundTrip] // trip, while it waits for them

	checkAt atomic.Int64 // from when the engine's capWatch checks this queue; 0 if it has no count to lose
}

func newStoreSide(q *hostQueue) *storeSide {
	s := &storeSide{queue: q, client: storeclient.New(q.engine.link, q.name+"#"+q.key)}
	q.gate.scope = &s.client.Queue
	return s
}

// setKey works out the queue's key in the store, under its present settings.
func (s *storeSide) setKey() {
	q := s.queue
	s.client.SetKeys(q.engine.storeKeys(q.listing()))
	s.enterAt = 0   // its name or its limit may have changed
	s.updateClaim() // a total may have come or gone
}

// storeScope returns the scope of g, or nil if g is nil.
func (g *gate) storeScope() *storeclient.Scope {
	if g == nil {
		return nil
	}
	return g.scope
}

// routeScope returns the scope in which to report on an attempt that passed a route's gate,
// which may be nil. Updates may have removed the route and put it back, with a new gate. A
// request must not name both scopes, or the store would save one over the other.
func (s *storeSide) routeScope(route *gate) *storeclient.Scope {
	if route == nil {
		return nil
	}
	q := s.queue
	return cmp.Or(q.routes[q.policy.sameRoute(route.route)], route).scope
}

// scopeOf returns the scope of g, or nil if s does not share g's limit.
func (s *storeSide) scopeOf(g *gate) *storeclient.Scope {
	if g.queue != s.queue {
		return nil
	}
	return g.scope
}

// ownGate returns the narrowest gate on a path whose limit s shares.
func (s *storeSide) ownGate(p *path) *gate {
	if s.isOverall() {
		return &s.queue.gate
	}
	return p.own()
}

// call returns what w needs from s.
func (s *storeSide) call(w *waiter, p *path) storeclient.Call {
	if s.isOverall() {
		return storeclient.Call{Charge: s.overallCharge(w.Charge()), Priority: int(w.opts.priority)}
	}
	call := storeclient.Call{Route: p[routeLevel].storeScope(), Charge: w.Charge(), Priority: int(w.opts.priority)}
	// The store would refuse for good a call that is larger than a learned quota, which is only a guess.
	if learned := p[guessLevel].storeScope(); learned != nil && learned.Limit.Fits(call.Charge) {
		call.Learned = learned
	}
	return call
}

// grant returns from when w may use a grant, and false if there is none for it.
func (s *storeSide) grant(w *waiter, p *path) (meter.Time, bool) {
	if s.isOverall() && !p.queue().store.hasGrant(w, p) {
		return s.spareGrant(w, p)
	}
	return s.client.Grant(s.call(w, p))
}

func (s *storeSide) hasGrant(w *waiter, p *path) bool {
	_, granted := s.grant(w, p)
	return granted
}

// lead is storeLead for a store at any distance.
func (s *storeSide) lead() time.Duration { return storeLead + s.queue.engine.link.RoundTrip() }

// busy reports whether the queue must not be evicted, for the store's sake.
func (s *storeSide) busy(now meter.Time) bool {
	return s.trip != nil || s.client.HasReports() && s.client.ResendAt(now) != meter.Never
}

// dispatch takes the next step for w, which readyFor no longer holds.
func (s *storeSide) dispatch(now, due meter.Time, w *waiter, p *path) {
	w = s.next(w)
	o := s.overall()
	if o != nil && !s.asksKeyFirst(w, p) && !o.obtain(now, w, p) || !s.obtain(now, w, p) {
		return
	}
	var granted grants
	var ownAt, overallAt meter.Time
	since := max(due, w.Arrival)
	if o != nil {
		granted.overall, overallAt = o.spend(now, since, w, p, &granted)
	}
	granted.own, ownAt = s.spend(now, since, w, p, &granted)
	if o != nil {
		// Either grant may have waited for the other.
		s.client.LeftLate(s.call(w, p), granted.own, now-ownAt)
		o.client.LeftLate(o.call(w, p), granted.overall, now-overallAt)
	}
	if granted.own != 0 {
		s.asleep.Add(1)
	}
	s.queue.release(now, due, w, p, granted)
	s.updateClaim()
	s.followUp(now, ownAt)
	if o != nil {
		o.followUp(now, overallAt)
		s.stockOverall(now)
		s.queue.flush(now)
	}
}

// obtain reports whether s lets w leave. If not, it asks the store for w, or refuses w.
func (s *storeSide) obtain(now meter.Time, w *waiter, p *path) bool {
	down := s.client.Down()
	grantAt, granted := s.grant(w, p)
	switch {
	case granted && s.client.Expired(now, grantAt) && !s.isClaimedBy(w, p):
		s.tidy(now)
	case granted:
		why := s.lacksRoomToSettle(now, w, p)
		if why == nil {
			return true
		}
		s.queue.group.Load().refuse(w, why)
		s.tidy(now)
	case now >= s.patience(w, p):
		return true
	case now < s.client.RetryAt():
		why := p.refusal(ErrStore, SettingStore, "")
		why.Cause, why.RetryAfter = down, s.client.RetryAt()-now
		s.queue.group.Load().refuse(w, why)
	case down != nil:
		// This only tests the store. One that grants too slowly to be heard would drain a cap.
		s.start(&roundTrip{})
	default:
		s.lastLeader = w.Seq
		s.start(&roundTrip{forCalls: true, leader: w})
	}
	return false
}

// grants is what an attempt has from the store.
type grants struct {
	own, overall storeclient.Stamp
	capped       bool // it counts against a cap
	leased       bool // it holds a slot that the store counts
}

// spend records that w leaves, and notes in all whether it is capped or leased. It returns
// the stamp of w's grant and from when that was good, or zeros if w has none.
func (s *storeSide) spend(now, since meter.Time, w *waiter, p *path, all *grants) (storeclient.Stamp, meter.Time) {
	call := s.call(w, p)
	grantAt, granted := s.client.Grant(call)
	all.capped = all.capped || granted && s.client.Capped(call)
	all.leased = all.leased || s.client.Leased(call)
	if all.leased {
		s.leased()
	}
	return s.client.Spend(now, since, call), grantAt
}

// followUp starts the request that is due after a call has left with a grant for the given
// time, which is 0 if it had none.
func (s *storeSide) followUp(now, grantAt meter.Time) {
	switch {
	case s.client.Down() == nil && now-grantAt < s.lead():
		s.askAhead(now)
	case s.client.Down() != nil && s.trip == nil && now >= s.client.RetryAt():
		s.start(&roundTrip{})
	}
}

// takesAdvance reports whether nothing in this process is likely to keep calls from using grants given in advance.
func (s *storeSide) takesAdvance() bool {
	q := s.queue
	return !s.isOverall() && q.total == nil && !q.hasGuesses()
}

// hasAdvance reports whether a call that has just come can use a grant given in advance.
func (s *storeSide) hasAdvance(now meter.Time, p *path, charge meter.Charge) bool {
	return s.takesAdvance() && s.queue.gate.waits == nil &&
		s.client.HasAdvance(now, storeclient.Call{Route: p[routeLevel].storeScope(), Charge: charge})
}

// spendAdvance uses that grant.
func (s *storeSide) spendAdvance(now meter.Time, p *path, a *attempt) {
	a.grants.own = s.client.Spend(now, now, storeclient.Call{Route: p[routeLevel].storeScope(), Charge: a.charge})
}

// askAhead asks for the next calls while granted ones still wait for their moment.
// Otherwise a high rate would idle for a round trip after each batch.
func (s *storeSide) askAhead(now meter.Time) {
	grants, newest := s.client.Grants()
	if s.trip != nil || s.client.Down() != nil || newest <= now || s.queue.gate.waiting() <= grants {
		return
	}
	s.queue.scheduleUpkeep(s.client.NextTurn(now))
	if len(s.pick(now, nil, 1)) > 0 {
		s.start(&roundTrip{forCalls: true})
	}
}

// tidy gives back the grants and turns that are of no more use, and takes a turn that has come.
func (s *storeSide) tidy(now meter.Time) {
	s.noteLearnedWaiters()
	s.queue.scheduleUpkeep(s.client.GiveBack(now, s.claimed))
	s.updateClaim()
	if s.queue.gate.waits == nil {
		s.giveUpAt = 0
	}
	unused, _ := s.client.Grants()
	s.grantees = slices.DeleteFunc(s.grantees, func(w *waiter) bool { return w.ending != nil || unused == 0 })
	s.askAhead(now)
	s.stockOverall(now)
	s.restock(now)
	if s.queue.gate.waits != nil {
		s.queue.scheduleUpkeep(s.listen(now))
	}
	s.queue.flush(now)
}

// keepTurns keeps the process's places in the store's lines while an Update has the queue's waiters
// detached. The func that it returns gives up those that no call has come back for.
func (s *storeSide) keepTurns(now meter.Time) (end func()) {
	sides := []*storeSide{s}
	if o := s.overall(); o != nil {
		sides = append(sides, o)
	}
	for _, side := range sides {
		side.client.KeepsTurns = true
	}
	return func() {
		for _, side := range sides {
			side.client.KeepsTurns = false
			side.tidy(now)
		}
	}
}

// waitsForTrip reports whether a round trip is under way that may let w go. If so, w is
// refused once no round trip excuses its wait.
func (w *waiter) waitsForTrip() bool {
	own := w.queue().store
	for _, s := range [...]*storeSide{own, own.overall()} {
		if s != nil && s.trip != nil {
			s.noWait = append(s.noWait, w)
			return true
		}
	}
	return false
}

// refuseNoWait refuses the noWait waiters that have no further round trip to wait for.
func (s *storeSide) refuseNoWait(now meter.Time) {
	gr, waiters := s.queue.group.Load(), s.noWait
	s.noWait = nil
	for _, w := range waiters {
		if w.ending == nil && !w.waitsForTrip() {
			gr.refuse(w, w.overdue(now))
			gr.dispatch(now) // the next waiter may start a round trip
		}
	}
}
