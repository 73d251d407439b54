package queue

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/hold"
	"github.com/sluice/sluice/internal/meter"
)

// This file takes bad news that comes after an attempt has been reported as a success,
// as when a stream breaks off.

// Throttled says that the last attempt met a throttle that Sluice could not see, such as
// an "overloaded" event inside a 200 stream. Calls like it pause for after, as they would
// for a 429. If after is zero, its queue slows down, or its route if that has a limit.
//
// The call is not repeated, and [Receipt.MaybeSent] and its charge stay as they are. Use
// [Receipt.Settle] to refund units. Before any attempt has left, Throttled does nothing.
func (r *Receipt) Throttled(after time.Duration) {
	r.mu.Lock()
	b, attempts := r.last, r.attempts
	r.mu.Unlock()
	if b == nil {
		return
	}
	b.mu.Lock()
	c := Call{Request: b.request, opts: b.opts, route: b.route, attempt: attempt{departure: b.attempt}, attempts: attempts}
	b.mu.Unlock()

	// The caller asks for a pause, and may by now be using the request's message for another call.
	o := Outcome{Result: ResultFailed, Slow: true, After: max(after, 0), coversResource: true}
	o.OnRoute = b.route.TakesThrottles()
	// A throttle with no hint is usually weighed against successes, but this attempt has
	// counted as one of those. Calls with no request, as in a Queue, are all alike.
	o.OnQueue = !o.OnRoute && (o.After == 0 || b.request == nil)
	c.reportLate(r.ctx, &o)
}

// reportLate is Report for an attempt that has been reported already.
func (c *Call) reportLate(ctx context.Context, o *Outcome) {
	if c.attempts == 0 || !o.Slow && (o.Result != ResultFailed || ctx.Err() != nil) {
		return
	}
	a := c.attempt
	gr, now, ok := a.lockQueue()
	if !ok {
		return
	}
	q := a.queue
	late := Call{opts: c.opts, queue: q, host: q.name, policy: q.policy, route: c.route, attempts: c.attempts}
	event := Event{Kind: EventFailed, Status: o.Status, Err: o.plainErr()}
	if o.Slow {
		a.id, a.identified = q.identify(c.Request, c.route), true
		if !o.coversResource {
			q.addFingerprint(&a.id, c.Request)
		}
		event = q.slowDownLate(now, &a, o)
	} else {
		q.counts.Failed++
	}
	delivered := q.flush(now)
	gr.unlock(now)
	late.emit(ctx, event)
	delivered.wait(ctx)
}

// slowDownLate is slowDown for an attempt that may have left long ago.
func (q *hostQueue) slowDownLate(now meter.Time, a *attempt, o *Outcome) Event {
	// The throttle tells of the present. Dated from the start of a long stream, it would be
	// refuted by any call that has passed since, and its tests would be given minutes to answer.
	a.sentAt = max(a.sentAt, now-hold.ShortTest)
	event, slower := q.slowDown(now, a, o)
	q.learning.Store(q.hasGuesses())
	if slower && q.gate.waiting() > 0 {
		q.review(now)
	}
	q.markGuessGates(now, a)
	return event
}
