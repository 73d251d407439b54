package queue

import (
	"context"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/throttle"
)

// This file passes an attempt's outcome to the limits and the guesses.

// Report tells the engine what became of the attempt, and what its answer said about
// the downstream's quotas. It does not keep quotas. Call it from the func that sends the
// attempt. An attempt that is not reported there is a plain success.
//
// A later Report says that the attempt has ended badly after all, as when a stream breaks off. A
// throttle then slows other calls, and a failure is counted. Nothing is repeated or refunded, since
// the downstream has been at work on the call, and quotas are ignored.
func (c *Call) Report(ctx context.Context, outcome Outcome, quotas []throttle.Quota) {
	if !c.unreported {
		c.reportLate(ctx, &outcome)
		return
	}
	c.outcome = outcome
	o, a, q := &c.outcome, &c.attempt, c.queue
	if o.Slow {
		o.quotaWait = quota.SpentFor(quotas)
	}
	c.unreported, c.acted = false, c.acted || o.acted()
	isPlain := o.Result == ResultDone && !o.Slow && len(quotas) == 0
	if isPlain && !q.learning.Load() && c.reportIfUneventful() {
		return
	}
	var refund meter.Charge
	if !o.acted() {
		c.opts.receipt.cleared(true)
		refund.Units = c.takeUnits()
	}
	c.identify()
	if o.Slow || o.Result != ResultDone {
		c.identifyInFull(ctx)
	}
	var ended error
	if o.Err != nil {
		ended = ctx.Err()
	}

	gr, now := q.lock()
	if q.hasObjections() {
		c.identifyInFull(ctx) // it may have left before the first
	}
	a.endProbe(true)
	if len(refund.Units) > 0 {
		a.settle(now, refund.Negated())
	}
	if a.grants.capped && !o.acted() {
		q.store.unbill(&a.departure)
	}
	var events eventList
	c.learn(ctx, now, quotas, ended, &events)
	delivered := q.flush(now)
	gr.unlock(now)

	for _, event := range events {
		c.emit(ctx, event)
	}
	delivered.wait(ctx)
	if o.Slow && q.store != nil {
		c.judgeRace(o)
	}
}

// reportIfUneventful is Report for a plain success on a queue that has no guesses, which
// needs only to be timed. It returns false, and does nothing, if the queue has one by now.
func (c *Call) reportIfUneventful() bool {
	o, a, q := &c.outcome, &c.attempt, c.queue
	if a.isTest || a.mayHangUp || q.store != nil {
		return false
	}
	gr, now := q.lock()
	isUneventful := !q.hasGuesses()
	if isUneventful {
		q.timeAnswer(now, a, o)
	}
	gr.unlock(now)
	return isUneventful
}

// timeAnswer records what is kept of every answer, whatever the queue has learned.
func (q *hostQueue) timeAnswer(now meter.Time, a *attempt, o *Outcome) {
	a.timeRoom(now, o)
	q.hasAnswered = q.hasAnswered || o.Err == nil
	if o.Result == ResultDone {
		q.usual.add(now, now-a.sentAt, o)
		q.baseline.Add(now, now-a.sentAt)
		q.passedAt = max(q.passedAt, a.sentAt)
	}
}

// An eventList holds the events that wait for a lock to be released.
type eventList []Event

// add appends an event, unless its Kind is empty.
func (l *eventList) add(event *Event) {
	if event.Kind != "" {
		*l = append(*l, *event)
	}
}

// learn gives the outcome to each kind of guess, and adds their events to a list.
// ended is the context's error, if no answer came.
func (c *Call) learn(ctx context.Context, now meter.Time, quotas []throttle.Quota, ended error, events *eventList) {
	o, a, q := &c.outcome, &c.attempt, c.queue
	q.timeAnswer(now, a, o)
	c.forgiveEarlyAttempt(now, o) // first, since it goes by what was known before this answer
	if o.Result == ResultDone && !o.Slow {
		a.forgetStated()
	}
	quotaTightened := q.learnQuotas(now, a, o, quotas)
	scopesChanged := q.learnParents(now, a, o)
	throttled, held := q.learnThrottles(now, a, o)
	events.add(&throttled)
	c.shareRace(now, o)
	if o.Slow && o.movesLine {
		c.movedAt = now
	}
	c.forgiveLostRace(now, o)
	wentDown := c.learnHealth(ctx, now, o, events)
	if a.mayHangUp {
		q.noteEnding(ended != nil)
	}
	limitChanged := q.learnConcurrency(now, a, a.loadResult(now, o, ended))
	if limitChanged {
		events.add(new(q.concurrencyEvent(now)))
	}
	if q.learning.Load() != q.hasGuesses() { // a store would slow every core that reads the flag
		q.learning.Store(q.hasGuesses())
	}

	// A ramp follows a pause's test, and the waiters with no time for that have to skip it.
	// After an outage they keep to the ramp, or they would swamp a downstream that was overloaded.
	pauseEnded := a.isTest && !a.testsOutage && o.Result == ResultDone && q.throttles != nil
	if (quotaTightened || scopesChanged || held || wentDown || limitChanged || pauseEnded) && q.gate.waiting() > 0 {
		q.review(now)
	}
	q.markGuessGates(now, a)
}
