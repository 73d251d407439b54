package queue

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/hold"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pace"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/internal/scope"
)

// This file acts on answers that say to slow down.

// throttles is what a queue has learned from such answers. A queue has none until the
// first comes, and again once they have been forgotten.
type throttles struct {
	holds   hold.Set
	paces   pace.Set
	parents parents
	sampler sampler

	share    float64        // of the last recentCalls or so, that were throttled
	trip     time.Duration  // how long the latest throttle took to come back
	spent    *quota.Binding // that explained the latest throttle, or nil
	passedAt meter.Time     // when the latest call to pass left
	// retriesPassTo is when the latest retry to pass stops counting.
	retriesPassTo meter.Time
	sharing       sharing
	latePassAt    meter.Time // when the latest call left that passed at its third attempt or later
	// When the first call left that has been throttled since one passed, and the latest.
	shutAt, throttledAt meter.Time
	// mayReopen means that if the downstream is shut, that is likely to be a spent window and not one bad
	// call. The last time it ended with a retry that passed or, if this is the first, a rush of calls came before it.
	mayReopen bool
	// spread holds the retries that wait longer than their backoff for as long as no call
	// passes, each with the end of that backoff.
	spread map[*waiter]meter.Time
}

const (
	recentCalls = 32
	longestTrip = time.Second // one slow throttle says little of the next
)

// makeThrottles returns q's throttles, and makes them if it has none.
func (q *hostQueue) makeThrottles() *throttles {
	if q.throttles == nil {
		q.throttles = &throttles{mayReopen: q.traffic.IsRush()}
	}
	return q.throttles
}

func (t *throttles) expires() meter.Time { return max(t.holds.Expires(), t.paces.Expires()) }

// findDoor returns the door that holds a call, or nil. A hint that was about a resource with
// no fingerprint, as from Receipt.Throttled, covers all the calls of that resource.
func (q *hostQueue) findDoor(now, leaveBy meter.Time, id Identity) *hold.Door {
	t := q.throttles
	if id.fingerprint != 0 {
		if door := t.holds.FindFact(now, id.whole()); door != nil {
			return door
		}
	}
	return t.holds.Find(now, hold.Call{Call: q.scopes(id), Safe: id.Safe, HasThrottledParent: t.parents.wasThrottled(id.Parent), TimeLeft: leaveBy - now})
}

// isContested reports whether more than one of the last several calls has been throttled. That
// does not count if retries never pass while other calls do, since those calls are just bad.
func (t *throttles) isContested(now meter.Time) bool {
	return t.share > 1.25/recentCalls && (t.isShut() || now < t.retriesPassTo)
}

// weigh adds a's outcome, which is 1 for a throttle and 0 for a success, to the share.
func (t *throttles) weigh(a *attempt, outcome float64) {
	if !a.isRetry { // one bad call fails all its retries
		t.share += (outcome - t.share) / recentCalls
	}
}

func (t *throttles) noteThrottle(now meter.Time, a *attempt, hint time.Duration) {
	t.sharing.throttle(now, a, hint)
	t.trip = min(now-a.sentAt, longestTrip)
	t.weigh(a, 1)
	if t.throttledAt <= t.passedAt {
		t.shutAt = a.sentAt
	}
	t.throttledAt = max(t.throttledAt, a.sentAt)
}

// isShut reports whether every call has been throttled for a second or more.
func (t *throttles) isShut() bool {
	return t.passedAt < t.throttledAt && t.throttledAt-t.shutAt >= time.Second
}

func (t *throttles) notePass(a *attempt) {
	t.sampler.pass(a.sampling)
	t.weigh(a, 0)
	if t.isShut() && t.throttledAt < a.sentAt {
		t.mayReopen = a.isRetry
	}
	t.passedAt = max(t.passedAt, a.sentAt)
	if a.isRetry {
		t.retriesPassTo = a.sentAt + raceLife
	}
	t.sharing.pass(a)
	if a.isLateRetry {
		t.latePassAt = max(t.latePassAt, a.sentAt)
	}
}

// learnThrottles takes any outcome. It returns what slowDown does, if that is a throttle.
func (q *hostQueue) learnThrottles(now meter.Time, a *attempt, o *Outcome) (event Event, slower bool) {
	switch {
	case o.Slow:
		return q.slowDown(now, a, o)
	case o.Busy && q.setsPaceAside(now, a.id):
		q.passed(now, a, &Outcome{Result: ResultNotSent}) // it is the limit's to judge, and shows the pace nothing
	case o.Busy && !q.policy.NoLearning:
		q.wasBusy(now, a, o)
	default:
		q.passed(now, a, o)
	}
	return Event{}, false
}

// slowDown acts on a throttle. It returns the event for it, and whether waiters may now be too late.
func (q *hostQueue) slowDown(now meter.Time, a *attempt, o *Outcome) (event Event, slower bool) {
	q.slowRamp(now)
	q.counts.Throttled++
	event = Event{Kind: EventThrottled, Status: o.Status, Wait: q.pauseFor(o)}
	stated, widest := a.statedGate(o), scope.AnyEverything
	if stated != nil && stated.level == routeLevel {
		widest = scope.AnyEndpoint
	}
	if stated != nil && event.Wait > 0 {
		slower = stated.pause(now, meter.Add(now, event.Wait))
		stated.statedUntil = max(stated.statedUntil, now+believable(cmp.Or(o.After, o.quotaWait)))
		if slower && q.store != nil {
			q.store.client.Pause(stated.scope, stated.pausedUntil)
		}
	}
	if q.policy.NoLearning {
		return event, slower
	}

	q.makeThrottles().noteThrottle(now, a, event.Wait)
	q.compareEnds(now, a)
	var found hold.Finding
	// While one quota explains the throttles, a breaker would only keep calls past its reset, and
	// other clients would take it all. Several that are spent together may be a ban.
	untilReset, spent := q.untilReset(now, a, o)
	isExplained := spent != nil && spent == cmp.Or(q.throttles.spent, spent)
	q.throttles.spent = spent
	if (stated == nil || event.Wait == 0) && !isExplained {
		hint := cmp.Or(event.Wait, untilReset)
		found = q.throttles.holds.Answered(now, hold.Outcome{
			Call: q.scopes(a.id), SentAt: a.sentAt, Throttled: true, Hint: hint, Stated: believable(o.After), Widest: widest, Renews: q.renews(now, a, o),
		}, q.markDoor)
		q.shareHolds(found.Changes)
	}
	o.spent = found.Spent
	o.movesLine = found.Recurs
	if found.Held {
		event.Scope, slower = found.Scope.String(), true
	}
	if o.quotaWait == 0 { // otherwise the quota explains it, and holds the calls that spend it
		slower = q.paceOrSetAside(now, a.paceOutcome(o, event.Wait, widest, found)) || slower
	}
	if p := q.throttles.paces.Find(now, q.scopes(a.id)); p != nil {
		event.LearnedRate = p.Rate()
	}
	return event, slower
}

// paceOrSetAside is paceThrottled, unless some calls seem to be throttled whatever the rate.
func (q *hostQueue) paceOrSetAside(now meter.Time, o pace.Outcome) (slower bool) {
	if t := q.throttles; t.holds.RetriesFail(now, o.Call) && t.paces.SetAside(now, o) {
		return false
	}
	return q.paceThrottled(now, o)
}

// renews reports whether a throttle comes from an allowance that is known to come back soon.
func (q *hostQueue) renews(now meter.Time, a *attempt, o *Outcome) bool {
	if cmp.Or(o.After, o.quotaWait) >= defaultMaxWait {
		return false
	}
	p := q.throttles.paces.Find(now, q.scopes(a.id))
	return o.quotaWait > 0 || p != nil && p.IsMeasured() || q.throttles.sharing.isShown(now) || q.store.isRacing(now)
}

// wasBusy records a failure that may be a throttle. Only the pace weighs it, since the
// downstream has not said to stop.
func (q *hostQueue) wasBusy(now meter.Time, a *attempt, o *Outcome) {
	t := q.makeThrottles()
	t.weigh(a, 1)
	t.holds.Unsent(now, a.sentAt, q.scopes(a.id), q.markDoor) // as a test it has shown nothing
	outcome := a.paceOutcome(o, 0, scope.AnyEverything, hold.Finding{})
	outcome.Busy, outcome.Stated = true, false
	q.paceThrottled(now, outcome)
}

// pacesBusy reports whether a's failure is being treated as a throttle, or soon may be.
func (q *hostQueue) pacesBusy(now meter.Time, a *attempt, o *Outcome) bool {
	t, call := q.throttles, q.scopes(a.id)
	return o.Busy && t != nil && (t.paces.TakesBusy(now, call) || t.paces.SuspectsBusy(now, call))
}

// pauseFor returns how long an outcome pauses the calls that it slows. A spent quota
// holds only the calls that spend it, so its reset is a pause only without learning.
func (q *hostQueue) pauseFor(o *Outcome) time.Duration {
	wait := o.After
	if wait == 0 && q.policy.NoLearning {
		wait = o.quotaWait
	}
	return min(wait, q.policy.maxPause())
}

// statedGate returns the gate that a throttle is known to be about, or nil if its scope
// has to be guessed. Without learning nothing is guessed.
func (a *attempt) statedGate(o *Outcome) *gate {
	q := a.queue
	switch {
	case o.OnRoute && a.route != nil && q.routes[a.route.route] == a.route: // unless Update has removed it
		return a.route
	case o.OnRoute || o.OnQueue || q.policy.NoLearning:
		return &q.gate
	}
	return nil
}

func (a *attempt) paceOutcome(o *Outcome, hint time.Duration, widest scope.Width, found hold.Finding) pace.Outcome {
	limited := &a.queue.gate
	if widest == scope.AnyEndpoint {
		limited = a.route
	}
	// One throttle is enough if the caller has said what it is about, or if it met calls
	// that were going as fast as their limit allows.
	ceiling := limited.meter.Limit().Rate()
	said := o.OnQueue || o.OnRoute && (limited.level == queueLevel || limited.meter.Limit().IsZero())
	return pace.Outcome{
		Call: a.queue.scopes(a.id), Stamp: a.paceStamp, SentAt: a.sentAt, Cost: a.charge.Cost, IsRetry: a.isRetry, Throttled: true,
		Hint: hint, Ceiling: cmp.Or(ceiling, a.queue.gate.meter.Limit().Rate()), Recent: a.queue.traffic,
		Stated: said || ceiling > 0 && a.heldBy == limited.limitCause(), Widest: widest,
		Again: found.Again, IsHintDoubted: found.IsHintDoubted, Blocked: found.Blocked, Cause: found.Cause,
	}
}

// passed records an outcome that did not say to slow down.
func (q *hostQueue) passed(now meter.Time, a *attempt, o *Outcome) {
	t := q.throttles
	switch {
	case t == nil || !a.identified:
	case now >= t.expires() && q.gate.waits == nil:
		q.throttles = nil
	case o.Result == ResultNotSent, o.Err != nil && o.Status == 0 && now-a.sentAt < 2*t.trip: // it was cut off before a throttle could come
		t.holds.Unsent(now, a.sentAt, q.scopes(a.id), q.markDoor)
	default:
		call := q.scopes(a.id)
		found := t.holds.Answered(now, hold.Outcome{Call: call, SentAt: a.sentAt, IsSample: a.sampling != notSampled}, q.markDoor)
		q.shareHolds(found.Changes)
		if throttle, ok := t.paces.TakeAside(now, a.sentAt, call); ok {
			q.paceThrottled(now, throttle)
		}
		// A call that timed out later was not throttled either.
		q.pacePassed(now, pace.Outcome{Call: call, Stamp: a.paceStamp, SentAt: a.sentAt, Cost: a.charge.Cost, IsRetry: a.isRetry})
		if o.Err == nil {
			q.endSpreads(a)
		}
	}
}

// endSpreads brings retries back to their ordinary backoff, since a has passed. A call
// that left before a retry took its place in line shows nothing.
func (q *hostQueue) endSpreads(a *attempt) {
	t := q.throttles
	t.notePass(a)
	for w, backoffEnds := range t.spread {
		if a.sentAt > w.Arrival {
			w.alarmAt = backoffEnds
			q.group.Load().waiters.Put(w)
			delete(t.spread, w)
		}
	}
}

// spreadUntil has a new waiter, which is backing off, wait until the given time unless a call passes.
func (q *hostQueue) spreadUntil(w *waiter, at meter.Time) {
	t := q.throttles
	if t == nil || !w.backingOff || at <= w.alarmAt {
		return
	}
	if t.spread == nil {
		t.spread = map[*waiter]meter.Time{}
	}
	t.spread[w], w.alarmAt = w.alarmAt, at
	q.group.Load().waiters.Put(w)
}

// forgetSpread is told when w stops backing off, for whatever reason.
func (q *hostQueue) forgetSpread(w *waiter) {
	if q.throttles != nil {
		delete(q.throttles.spread, w)
	}
}
