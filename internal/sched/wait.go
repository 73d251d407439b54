package sched

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice/sluice/internal/meter"
)

var errAborted = fmt.Errorf("sluice: request canceled: %w", context.Canceled)

// wait is the slow path of Admit. It is called with gr locked, and unlocks it.
func (c *Call) wait(ctx context.Context, gr *group, now meter.Time, p *path, watched bool) error {
	q := c.Queue
	if q.set.closed.Load() {
		return c.turnAway(ctx, gr, p.refusal(ErrClosed, "Shutdown", ""), notHeld)
	}
	// From here on, whoever frees or hands over a slot knows to look for waiters.
	q.set.busy.Add(1)
	defer q.set.idle()
	if !watched && q.set.slots.count.Load() > 0 {
		gr.mu.Unlock()
		q.set.slots.watch()
		return c.admit(ctx, true)
	}
	if c.Attempts == 0 {
		c.seq = q.set.seq.Add(1)
	}
	w := &waiter{
		opts: c.Options, subject: c.Subject, cost: c.ticket.charge.Cost,
		arrival: c.arrival, seq: c.seq, retry: c.Attempts > 0,
		asleep: c.notBefore > now, alarm: c.notBefore, deadline: meter.Never,
	}
	if deadline, ok := ctx.Deadline(); ok {
		w.deadline = deadline.Sub(q.set.epoch)
	}
	if why := q.enterLocked(now, w, p); why != nil {
		return c.turnAway(ctx, gr, why, w.heldBy)
	}
	gr.mu.Unlock()
	err := c.await(ctx, w)
	if w.result.ticket.storedAt != 0 {
		q.remote.awake()
	}
	if err != nil {
		return c.turnedBack(ctx, err, q.set.now()-now, w.heldBy)
	}
	if c.ticket = w.result.ticket; c.Policy != w.result.policy {
		c.Policy, c.Route = w.result.policy, w.result.policy.match(c.Subject)
	}
	*w.result = result{}
	results.Put(w.result)
	c.left(ctx, c.ticket.at-now)
	return nil
}

// turnAway refuses a call on arrival, and unlocks gr.
func (c *Call) turnAway(ctx context.Context, gr *group, why *Refusal, by hold) error {
	err := c.Queue.refusedLocked(why)
	gr.mu.Unlock()
	return c.turnedBack(ctx, err, 0, by)
}

// enterLocked seats a new waiter and dispatches, or returns why it is refused.
func (q *Queue) enterLocked(now meter.Time, w *waiter, p *path) *Refusal {
	gr := q.group.Load()
	q.bindLocked(p, w.subject)
	if why := gr.admitLocked(now, w, p, totalLevel, true); why != nil {
		q.dropLaneLocked(p[quotaLevel])
		return why
	}
	if w.woken = make(chan struct{}); q.remote != nil {
		q.remote.arrivedLocked(now, w, p)
	}
	gr.dispatchLocked(now)
	if w.result != nil {
		return nil
	}
	// One with no time to wait is behind someone. Only a store's round trip excuses that.
	seated := w.path()
	switch {
	case !w.hasty:
		if gr.makeRoomLocked(now, w, &seated); q.gate.overtakes(w) {
			q.reviewIfTightLocked(now)
		}
	case q.remote != nil && q.remote.asking != nil && seated.open(now, w.charge()):
		q.remote.hasty = append(q.remote.hasty, w)
	default:
		gr.refuseLocked(now, w, w.overdue(now))
	}
	gr.dispatchLocked(now)
	return nil
}

// await blocks until w is released, is refused, or its caller hangs up.
func (c *Call) await(ctx context.Context, w *waiter) error {
	var err error
	select {
	case <-w.woken:
		if err = ctx.Err(); err == nil {
			return w.result.err
		}
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.Abort:
		err = errAborted
	}
	// The lock settles a hang-up against a grant: one that came anyway goes back.
	q := c.Queue
	gr, now := q.lock()
	defer gr.mu.Unlock()
	timedOut := errors.Is(err, context.DeadlineExceeded) || now >= w.deadline
	switch {
	case w.result == nil && timedOut:
		gr.refuseLocked(now, w, w.overdue(now))
		err = w.result.err
	case w.result == nil:
		gr.removeLocked(now, w)
		w.result = &result{err: err}
		q.counts.Abandoned++
	case w.result.err == nil:
		w.result.ticket.returnLocked(now, w.retry)
		q.counts.Abandoned++
	case timedOut:
		err = w.result.err
	}
	gr.dispatchLocked(now)
	return err
}
