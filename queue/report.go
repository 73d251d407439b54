package queue

import (
	"context"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/throttle"
)

// This file passes an attempt's outcome to the limits and the guesses.

// Report tells the engine what became of the attempt, and what its answer said about
// the downstream's quotas. It does not keep quotas. Call it once at most, from the func
// that sends the attempt. An attempt that is not reported is a plain success.
func (c *Call) Report(ctx context.Context, outcome Outcome, quotas []throttle.Quota) {
	c.outcome = outcome
	o, a, q := &c.outcome, &c.attempt, c.queue
	if o.Slow {
		o.quotaWait = quota.SpentFor(quotas)
	}
	c.unreported, c.acted = false, c.acted || o.acted()
	isPlain := o.Result == ResultDone && !o.Slow && len(quotas) == 0
	if isPlain && !c.Watched() {
		return // there is nothing to learn, so the lock is spared
	}
	var refund meter.Charge
	if !o.acted() {
		c.opts.receipt.cleared(true)
		refund.Units = c.takeUnits()
	}
	if !a.identified && (!isPlain || q.learning.Load()) {
		a.id, a.identified = q.identify(c.Request, c.route), true
	}
	ended := ctx.Err()

	gr, now := q.lock()
	a.endProbe(true)
	if len(refund.Units) > 0 {
		a.settle(now, refund.Negated())
	}
	if a.grants.capped && !o.acted() {
		q.store.unbill(a)
	}
	events := c.learn(ctx, now, quotas, ended)
	delivered := q.flush(now)
	gr.unlock(now)

	for i := range events {
		if events[i].Kind != "" {
			c.emit(ctx, events[i])
		}
	}
	delivered.wait(ctx)
}

// learn gives the outcome to each kind of guess, and returns their events, whose Kind is
// empty if there is nothing to tell. ended is the context's error.
func (c *Call) learn(ctx context.Context, now meter.Time, quotas []throttle.Quota, ended error) [4]Event {
	o, a, q := &c.outcome, &c.attempt, c.queue
	a.timeAnswer(now, o)
	quotaTightened := q.learnQuotas(now, a, o, quotas)
	throttled, held := q.learnThrottles(now, a, o)
	if o.Slow && o.movesLine {
		c.movedAt = now
	}
	failed, changed := c.learnHealth(ctx, now, o)
	if a.mayHangUp {
		q.noteEnding(o.Err != nil && ended != nil)
	}
	var limited Event
	limitChanged := q.learnConcurrency(now, a, a.loadResult(now, o, ended))
	if limitChanged {
		limited = q.concurrencyEvent(now)
	}
	q.learning.Store(q.hasGuesses())

	// A ramp follows a pause's test, and the waiters with no time for that have to skip it.
	// After an outage they keep to the ramp, or they would swamp a downstream that was overloaded.
	pauseEnded := a.isTest && !a.testsOutage && o.Result == ResultDone && q.throttles != nil
	if (quotaTightened || held || changed.Kind == EventDown || limitChanged || pauseEnded) && q.gate.waiting() > 0 {
		q.review(now)
	}
	q.markGuessGates(now, a)
	return [...]Event{throttled, failed, changed, limited}
}
