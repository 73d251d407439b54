package sched

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Call is one caller's passage through a queue, over one attempt or more. It
// belongs on that caller's stack. Each attempt is Admit, then Answered, then
// Finish or TakeSlot; Finish may also be deferred, to cover a panic.
type Call struct {
	Queue   *Queue
	Policy  *Policy // under which Route was matched, or nil; Admit brings both up to date
	Route   *Route
	Subject any // what Policy.Match and Hooks.Source look at
	Options *Options
	Abort   <-chan struct{} // ends a wait, as the context does; may be nil
	Hop     bool            // it follows a redirect, so Settle is not for it

	Attempts int // how many have left

	host               string
	arrival, notBefore meter.Time
	seq                int64
	unanswered, flying bool
	ticket             ticket
	bill               *bill // if it is tracked
}

var errAborted = fmt.Errorf("sluice: request canceled: %w", context.Canceled)

// Admit returns nil once the next attempt is charged and may leave. Otherwise it
// returns a refusal or the context's error, and nothing is charged.
func (c *Call) Admit(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	gr, now := c.Queue.lock()
	for c.Queue.gone {
		gr.mu.Unlock()
		q, err := c.Queue.set.Open(ctx, c.Queue.place, c.Queue.key)
		if err != nil {
			return err
		}
		c.Queue = q
		gr, now = q.lock()
	}
	q, retry := c.Queue, c.Attempts > 0
	if c.host = q.name; c.Policy != q.policy {
		c.Policy, c.Route = q.policy, q.policy.match(c.Subject)
	}
	if !retry {
		// Were it to be retried, it is older than any waiter that came at this instant.
		c.arrival, c.seq = now, math.MinInt64+q.gate.sent
	}
	if len(gr.waiters) > 0 {
		gr.dispatchLocked(now) // what is due goes first
	}
	p := q.pathLocked(now, c.Route)
	c.ticket = ticket{charge: c.Options.chargeOn(c.Route)}
	if !c.clearLocked(now, &p) {
		return c.wait(ctx, gr, now, &p)
	}
	q.spendLocked(now, now, &p, retry, &c.ticket)
	gr.mu.Unlock()
	c.left(ctx, 0)
	return nil
}

// clearLocked reports whether c can leave at once, ahead of nobody.
func (c *Call) clearLocked(now meter.Time, p *path) bool {
	q, t := c.Queue, &c.ticket
	if q.remote != nil || c.notBefore > now || q.set.closed.Load() {
		return false
	}
	if wait := q.maxWait(c.Options); c.Attempts > 0 && wait != NoWait && now-c.arrival >= wait {
		return false
	}
	if (t.charge.Cost != 1 || t.charge.Units != nil) && p.misfit(t.charge) != nil {
		return false
	}
	for _, g := range p[routeLevel:] {
		if g == nil {
			continue
		}
		if at, _ := g.readyAt(now, t.charge); at > now || g.front() != nil {
			return false
		}
	}
	if q.book == nil {
		return true
	}
	t.source = q.set.hooks.Source(c.Subject, p[routeLevel].pattern())
	quota := q.book.Find(t.source)
	if quota == nil {
		return true
	}
	g := q.findLane(lane{t.source.Credential, p[routeLevel], quota})
	return (g == nil || g.front() == nil) && quota.ReadyAt(now, meter.Charge{}, t.charge) <= now
}

// wait is the slow path of Admit. It is called with gr locked, and unlocks it.
func (c *Call) wait(ctx context.Context, gr *group, now meter.Time, p *path) error {
	q := c.Queue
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
		err := q.refusedLocked(why)
		gr.mu.Unlock()
		return c.refused(ctx, err, 0)
	}
	q.set.busy.Add(1)
	gr.mu.Unlock()

	err := c.await(ctx, w)
	q.set.idle()
	if err != nil {
		return c.refused(ctx, err, q.set.now()-now)
	}
	if c.ticket = w.result.ticket; c.Policy != w.result.policy {
		c.Policy, c.Route = w.result.policy, w.result.policy.match(c.Subject)
	}
	c.left(ctx, c.ticket.at-now)
	return nil
}

// enterLocked seats a new waiter and dispatches, or returns why it is refused.
func (q *Queue) enterLocked(now meter.Time, w *waiter, p *path) *Refusal {
	if q.set.closed.Load() {
		return p.refusal(ErrClosed, "Shutdown", "")
	}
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
	if w.hasty && w.result == nil {
		// It is behind someone. Only a store's round trip excuses that.
		seated := w.path()
		if at, _ := holderLocked(now, w, &seated); q.remote == nil || at > now && w.heldBy != byStore {
			gr.refuseLocked(now, w, w.tooLate(now, &seated, at))
			gr.dispatchLocked(now)
		} else {
			q.remote.hasty = true
		}
	}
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
	case w.result.err == nil:
		w.result.ticket.returnLocked(now, w.retry)
	case timedOut:
		err = w.result.err
	}
	gr.dispatchLocked(now)
	return err
}

// left records that an attempt is leaving.
func (c *Call) left(ctx context.Context, waited time.Duration) {
	c.Attempts++
	c.unanswered, c.flying = true, true
	if r := c.Options.Receipt; r != nil {
		c.bill = r.left(&c.ticket, c.Hop, waited)
	}
	if c.Queue.set.hooks.OnEvent != nil {
		e := Event{Kind: EventSent, Wait: waited}
		if waited > 0 {
			e.HeldBy = c.ticket.heldBy.String()
		}
		c.emit(ctx, e)
	}
}

func (c *Call) refused(ctx context.Context, err error, waited time.Duration) error {
	if r := c.Options.Receipt; r != nil {
		r.waited(waited)
	}
	if !errors.Is(err, context.Canceled) || errors.Is(err, ErrStore) {
		c.emit(ctx, Event{Kind: EventRefused, Wait: waited, Err: err})
	}
	return err
}

// emit completes e and gives it to the user's hook. No lock may be held.
func (c *Call) emit(ctx context.Context, e Event) {
	hook := c.Queue.set.hooks.OnEvent
	if hook == nil {
		return
	}
	// A store's news waits for a caller's goroutine, where a panic can be recovered.
	if news := &c.Queue.set.news; news.Load() != nil {
		if n := news.Swap(nil); n != nil {
			hook(ctx, *n)
		}
	}
	e.Host, e.Pattern, e.Route, e.Attempt = c.host, c.Policy.Pattern, c.Route.pattern(), c.Attempts
	hook(ctx, e)
}

// Retry prepares another attempt, after the given delay, and reports whether
// there is time for it. One that follows a failure needs the retry budget too.
func (c *Call) Retry(ctx context.Context, delay time.Duration, failure bool) bool {
	// Even a caller with no limit on its wait is not left hanging on an absurd hint.
	const longest = 24 * time.Hour
	q := c.Queue
	gr, now := q.lock()
	c.notBefore = meter.Add(now, delay)
	wait := q.maxWait(c.Options)
	ok := delay <= max(longest, q.policy.maxPause()) && (c.notBefore-c.arrival < wait || wait == NoWait && delay == 0)
	if deadline, has := ctx.Deadline(); has {
		ok = ok && c.notBefore < deadline.Sub(q.set.epoch)
	}
	ok = ok && (!failure || q.budget.allow(now, q.gate.sent-q.counts.Retries))
	gr.mu.Unlock()
	return ok
}

// Retrying announces the attempt that Retry has prepared.
func (c *Call) Retrying(ctx context.Context, delay time.Duration, status int) {
	c.emit(ctx, Event{Kind: EventRetry, Wait: delay, Status: status})
}

// HoldsSlot reports whether the attempt counts against a MaxInFlight.
func (c *Call) HoldsSlot() bool { return c.flying && c.ticket.slotted }

// TakeSlot hands over the duty to end the attempt.
func (c *Call) TakeSlot() Slot {
	c.flying = false
	return Slot{c.ticket.q, c.ticket.total}
}

// Finish ends the attempt, unless that is done or handed over. One that has not
// been answered counts as lost.
func (c *Call) Finish() {
	if c.unanswered {
		c.Answered(context.Background(), &Answer{Acted: true})
	}
	if c.flying {
		c.TakeSlot().Free()
	}
}
