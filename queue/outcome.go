package queue

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/quota"
	"github.com/sluice/sluice/throttle"
)

// A Result is what an attempt came to, whatever its protocol.
type Result uint8

const (
	// ResultDone means that the downstream dealt with the call, even if it said no.
	ResultDone Result = iota
	// ResultThrottled means that the downstream turned the call away, and did nothing with it.
	ResultThrottled
	// ResultFailed means that the downstream or the connection failed. The call may have been acted on.
	ResultFailed
	// ResultNotSent means that the call provably never reached the downstream.
	ResultNotSent
)

// An Outcome is a protocol's report on one attempt. The zero Outcome is a plain success.
type Outcome struct {
	Result Result
	// Retry asks for another attempt. Set it only if the call is safe to repeat.
	Retry bool
	// Slow says to pause other calls for After or, if that is zero, to slow them down.
	// Which calls is worked out from the evidence, unless the downstream or the user has
	// said that they are those of the call's route, or of its whole queue.
	Slow, OnRoute, OnQueue bool
	// Busy marks a failure that some downstreams also use for going too fast, such as a
	// 503. If those come and go with the rate, calls are paced.
	Busy bool
	// After is the downstream's hint. This call is never sent again sooner.
	After time.Duration
	// Status is the protocol's code for the answer, for events. Err is set if no answer came.
	Status int
	Err    error

	// These replace the Policy's for the retry, if they are set.
	MaxAttempts int
	Backoff     backoff.BackOff

	quotaWait time.Duration // until the reset, if a spent quota explains Slow
	movesLine bool          // the throttle is a race lost to other clients, and so no sign of a stall
}

var errNoAnswer = errors.New("no answer")

func (o *Outcome) acted() bool { return o.Result == ResultDone || o.Result == ResultFailed }

// plainErr returns the part of Err that an Event may hold. Any error but a net.OpError may quote the URL.
func (o *Outcome) plainErr() error {
	if op, ok := errors.AsType[*net.OpError](o.Err); ok {
		return op
	}
	return nil
}

// isBareThrottle reports whether the downstream said to slow down, and gave no word of when to come back.
func (o *Outcome) isBareThrottle() bool {
	return o.Slow && o.After == 0 && o.quotaWait == 0
}

// Report tells the engine what became of the attempt, and what its answer said about
// the downstream's quotas. It does not keep quotas. Call it once at most, from the func
// that sends the attempt. An attempt that is not reported is a plain success.
func (c *Call) Report(ctx context.Context, outcome Outcome, quotas []throttle.Quota) {
	c.outcome = outcome
	o := &c.outcome
	if o.Slow {
		o.quotaWait = quota.SpentFor(quotas)
	}
	a, q := &c.attempt, c.queue
	c.unreported = false
	c.failures.acted = c.failures.acted || o.acted()
	if o.Result == ResultDone && !o.Slow && len(quotas) == 0 && !c.Watched() {
		return // there is nothing to learn, so the lock is spared
	}
	var refund meter.Charge
	if !o.acted() {
		c.opts.receipt.cleared(true)
		refund.Units = c.takeUnits()
	}
	if !a.identified && (o.Slow || o.Result != ResultDone || len(quotas) > 0 || q.learning.Load()) {
		a.id, a.identified = q.identify(c.Request, c.route), true
	}

	ended := ctx.Err()

	gr, now := q.lock()
	a.timeAnswer(now, o)
	slower := q.learnQuotas(now, a, o, quotas)
	a.endProbe(true)
	if len(refund.Units) > 0 {
		a.settle(now, refund.Negated())
	}
	if a.capped && !o.acted() {
		q.store.client.Unbill(a.route.storeScope(), a.stamp, a.charge.Cost)
	}
	var throttled Event
	switch {
	case o.Slow:
		var held bool
		throttled, held = q.slowDown(now, a, o)
		slower = slower || held
		if o.movesLine {
			c.movedAt = now
		}
	case o.Busy && q.setsPaceAside(now, a.id):
		q.passed(now, a, &Outcome{Result: ResultNotSent}) // it is the limit's to judge, and shows the pace nothing
	case o.Busy && !q.policy.NoLearning:
		q.wasBusy(now, a, o)
	default:
		q.passed(now, a, o)
	}
	failed, changed := c.learnHealth(ctx, now, o)
	slower = slower || changed.Kind == EventDown // an outage shortens some waits
	// A ramp follows a pause's test, and the waiters with no time for that have to skip it.
	// After an outage they keep to the ramp, or they would swamp a downstream that was overloaded.
	slower = slower || a.isTest && !a.testsOutage && o.Result == ResultDone && q.throttles != nil
	if a.mayHangUp {
		q.noteEnding(o.Err != nil && ended != nil)
	}
	var limited Event
	if q.learnConcurrency(now, a, a.loadResult(now, o, ended)) {
		limited = q.concurrencyEvent(now)
		slower = true
	}
	q.learning.Store(q.hasGuesses())
	if slower && q.gate.waiting() > 0 {
		q.review(now)
	}
	q.markGuessGates(now, a)
	delivered := q.flush(now)
	gr.unlock(now)

	if o.Slow {
		c.emit(ctx, throttled)
	}
	if failed.Kind != "" {
		c.emit(ctx, failed)
	}
	if changed.Kind != "" {
		c.emit(ctx, changed)
	}
	if limited.Kind != "" {
		c.emit(ctx, limited)
	}
	delivered.wait(ctx)
}
