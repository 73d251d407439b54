package queue

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file is the caller's side of getting an attempt admitted.

var errCancelled = fmt.Errorf("sluice: request canceled: %w", context.Canceled)

// admit returns nil once the next attempt is charged and may leave. Otherwise it
// returns a refusal or the context's error, and nothing is charged.
func (c *Call) admit(ctx context.Context) error {
	return c.tryAdmit(ctx, false)
}

func (c *Call) tryAdmit(ctx context.Context, slotsWatched bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	q, isRetry := c.queue, c.attempts > 0
	if q.learning.Load() {
		c.identify() // so that other calls do not wait for the hashing
	}
	gr, now := q.lock()
	if q.evicted.Load() || c.isAstray() {
		gr.unlock(now)
		return c.admitToSuccessor(ctx)
	}
	c.host = q.name
	c.setPolicy(q.policy)
	if isRetry {
		c.attempt = attempt{id: c.attempt.id, identified: c.attempt.identified}
		c.attempt.history = c.failures.history
	} else if !c.hasWaited {
		// If it is retried, it is older than any waiter that came at this instant.
		c.arrival, c.movedAt, c.seq = now, now, math.MinInt64+q.gate.sent
	}
	if q.hasObjections() {
		c.identifyInFull(ctx)
	}
	if !gr.waiters.Empty() {
		gr.dispatch(now) // what is due goes first
	}
	var p path // built in place, since a copy is a large part of a call's cost
	p[queueLevel], p[overallLevel], p[totalLevel] = &q.gate, q.overallGate(), q.total
	if c.route != nil {
		p[routeLevel] = q.routeGate(now, c.route)
	}
	c.attempt.charge.Cost, c.attempt.charge.Units = c.opts.costOn(c.route), c.opts.charge.Units
	if q.store != nil && !isRetry { // a cap needs a store
		c.stray = c.findStray(&p)
	}
	if c.mayLeaveAtOnce(now, &p) {
		if q.store != nil {
			q.store.spendAdvance(now, &p, &c.attempt)
		}
		q.charge(now, now, &p, isRetry, &c.attempt)
		gr.unlock(now)
		c.left(ctx, 0)
		return nil
	}

	// From here on, whoever frees or hands over a slot knows to look for waiters.
	e := q.engine
	e.busy.Add(1)
	if slotsWatched || !e.slots.mayHoldAny.Load() {
		return c.wait(ctx, gr, now, &p)
	}
	gr.unlock(now)
	return c.admitAfterWatching(ctx)
}

// admitAfterWatching first frees the slots of responses whose contexts have ended. The
// call counts as busy until it returns.
func (c *Call) admitAfterWatching(ctx context.Context) error {
	e := c.queue.engine
	defer e.done()
	e.slots.watch()
	return c.tryAdmit(ctx, true)
}

// admitToSuccessor is admit for a call whose queue has been evicted, or is no longer its own.
func (c *Call) admitToSuccessor(ctx context.Context) error {
	q, err := c.queue.engine.openOrReport(ctx, c.To, c.queue.key)
	if err != nil {
		return err
	}
	c.queue = q
	return c.admit(ctx)
}

// setPolicy brings the call up to date with an Update.
func (c *Call) setPolicy(p *Policy) {
	if c.policy != p {
		c.policy, c.route = p, p.match(c.Request)
		c.attempt.identified = false
	}
}

// mayLeaveAtOnce is the fast path: it reports whether the call, if it became a waiter,
// would be released in the same instant. A test holds it to that.
func (c *Call) mayLeaveAtOnce(now meter.Time, p *path) bool {
	q, a := c.queue, &c.attempt
	if q.store != nil && !q.store.hasAdvance(now, p, a.charge) || c.notBefore > now || q.engine.closed.Load() {
		return false
	}
	if c.attempts > 0 && q.policy.maxWait(c.opts) != NoWait && now >= c.waitEnds(perishable) {
		return false // the slow path finds out whether it is more patient than that
	}
	if (a.charge.Cost != 1 || a.charge.Units != nil) && p.misfit(a.charge) != nil {
		return false
	}
	for _, g := range p[routeLevel:] {
		if g != nil && (!g.isOpen(now, &a.charge) || g.front() != nil) {
			return false
		}
	}
	if !q.hasGuesses() {
		return !q.mayRamp(now, p)
	}
	c.identify()
	if q.quotas != nil && q.countsSuffice() {
		if b := q.quotas.Find(sourceOf(a.id)); b != nil {
			return b.ReadyAt(now, meter.Charge{}, a.charge) <= now // nothing else can hold the call
		}
	}
	key := q.guessesOn(now, meter.Never, a.id, a.history, p[routeLevel])
	if key == (guessKey{}) {
		return !q.mayRamp(now, p)
	}
	if g := q.guessGates[key]; g != nil && g.front() != nil {
		return false
	}
	at, _ := q.guessReadyAt(now, &key, &query{own: a.charge})
	return at <= now
}

// wait is the slow path. It is called with gr locked and the call counted as busy, and ends both.
func (c *Call) wait(ctx context.Context, gr *group, now meter.Time, p *path) error {
	q, e := c.queue, c.queue.engine
	defer e.done()
	if c.attempts == 0 && !c.hasWaited {
		c.seq = e.seq.Add(1)
	}
	w := c.newWaiter(ctx, now)
	w.setApartIfBrief(p)
	q.findEndpoint(now, w, p)

	why := p.barred(w.Charge())
	if why == nil {
		why = q.enter(now, w, p)
	}
	if why != nil {
		q.counts.countRefusal(why)
		gr.unlock(now)
		return c.stayed(ctx, why, 0, w.heldBy)
	}
	if w.ending == nil {
		q.spreadUntil(w, c.spreadTo)
	}
	gr.unlock(now)

	err := c.await(ctx, w)
	if w.ending.attempt.grants.own != 0 {
		q.store.callerAwake()
	}
	if errors.Is(err, errAstray) {
		c.opts.receipt.waited(e.now()-now, w.heldBy)
		c.hasWaited, c.movedAt = true, e.now()
		return c.admit(ctx)
	}
	if err != nil && w.heldBy == byManualPause && q.store != nil {
		q.store.awaitHandBack(ctx)
	}
	if err != nil {
		return c.stayed(ctx, err, e.now()-now, w.heldBy)
	}
	c.attempt = w.ending.attempt
	if !c.attempt.testsOutage { // on its way out a test sees wider gates move, which is no help to it
		c.movedAt = w.movedAt
	}
	c.setPolicy(w.ending.policy)
	*w.ending = ending{}
	endings.Put(w.ending)
	c.left(ctx, c.attempt.sentAt-now)
	return nil
}

func (c *Call) newWaiter(ctx context.Context, now meter.Time) *waiter {
	w := &waiter{
		opts: c.opts, request: c.Request, deadline: c.queue.engine.deadline(ctx),
		backingOff: c.notBefore > now, alarmAt: c.notBefore,
		movedAt: c.movedAt, patience: c.patience(ctx), history: c.failures.history,
	}
	if a := &c.attempt; a.identified && a.id.fingerprinted {
		w.request = &identifiedRequest{c.Request, c.route, a.id} // a fingerprint may be random, and a retry is the same call
	}
	if c.To != c.queue.to {
		opts := *w.opts
		opts.to = new(c.To)
		w.opts = &opts
	}
	w.setCost(c.route)
	w.Call, w.Arrival, w.Seq, w.Retry = w, c.arrival, c.seq, c.attempts > 0
	w.mayHangUp = w.deadline == meter.Never && (ctx.Done() != nil || c.Cancel != nil)
	return w
}

// await blocks until w is released, is refused, or its caller hangs up.
func (c *Call) await(ctx context.Context, w *waiter) error {
	var err error
	select {
	case <-w.woken:
		err = ctx.Err()
		if err == nil {
			return w.ending.err
		}
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.Cancel:
		err = errCancelled
	case <-c.Closed:
		err = errCancelled
	}

	// The lock settles a race between a hang-up and a release: a charge that was made goes back.
	q := c.queue
	gr, now := q.lock()
	defer gr.unlock(now)
	timedOut := errors.Is(err, context.DeadlineExceeded) || now >= w.deadline
	switch {
	case w.ending == nil && timedOut:
		gr.refuse(w, w.overdue(now))
		return w.ending.err
	case w.ending == nil:
		if w.mayHangUp {
			q.noteEnding(true)
		}
		gr.remove(w)
		q.forgetSpread(w)
		w.ending = &ending{err: err}
		q.counts.Abandoned++
	case w.ending.err == nil:
		w.ending.attempt.undo(now, w.Retry)
		q.flush(now)
		q.counts.Abandoned++
	case timedOut && !errors.Is(w.ending.err, errAstray):
		return w.ending.err
	}
	return err
}

// left records that an attempt is leaving.
func (c *Call) left(ctx context.Context, waited time.Duration) {
	if c.attempts == 0 {
		c.firstSent, c.movedAt = c.attempt.sentAt, c.attempt.sentAt
	}
	c.attempts++
	c.attempt.isLateRetry = c.attempts > 2
	if c.attempt.testsOutage {
		c.failures.tests++
	}
	c.unreported, c.inFlight = true, true
	if c.opts.receipt != nil {
		c.bill = c.opts.receipt.left(c, waited)
	}
	if c.stray != nil {
		c.reportStray(ctx, *c.stray)
	}
	if c.queue.engine.onEvent != nil {
		event := Event{Kind: EventSent, Wait: waited}
		if waited > 0 {
			event.HeldBy, event.Scope = c.attempt.heldBy.String(), c.attempt.heldWidth.String()
		}
		c.emit(ctx, event)
	}
}

// stayed records that an attempt will not leave, and returns err.
func (c *Call) stayed(ctx context.Context, err error, waited time.Duration, by cause) error {
	c.opts.receipt.waited(waited, by)
	event := Event{Kind: EventRefused, Wait: waited, HeldBy: by.String(), Err: err}
	if refusal, refused := errors.AsType[*Error](err); refused {
		event.Scope, refusal.down = refusal.Scope, refusal.down && !c.mayHaveActed()
	} else {
		event.Kind, event.Err = EventAbandoned, nil
	}
	c.emit(ctx, event)
	return err
}
