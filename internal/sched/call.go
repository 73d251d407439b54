package sched

import (
	"context"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Call is one caller's passage through a queue, over one attempt or more. It
// belongs on that caller's stack. Each attempt is Admit, then Answered, then
// Finish or Hand; Finish may also be deferred, to cover a panic.
type Call struct {
	Queue   *Queue
	Policy  *Policy // under which Route was matched, or nil; Admit brings both up to date
	Route   *Route
	Subject any // what Policy.Match and Hooks.Source look at
	Options *Options
	Abort   <-chan struct{} // ends a wait, as the context does; may be nil

	Attempts int // how many have left

	host               string
	arrival, notBefore meter.Time
	seq                int64
	unanswered, flying bool
	ticket             ticket
	bill               *bill            // if it is tracked
	paid               map[string]*bill // as in Hops
}

// Admit returns nil once the next attempt is charged and may leave. Otherwise it
// returns a refusal or the context's error, and nothing is charged.
func (c *Call) Admit(ctx context.Context) error { return c.admit(ctx, false) }

func (c *Call) admit(ctx context.Context, watched bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	gr, now := c.Queue.lock()
	for c.Queue.Gone() {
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
	} else {
		c.ticket = ticket{}
	}
	if !gr.waiters.empty() {
		gr.dispatchLocked(now) // what is due goes first
	}
	var p path // pathLocked's copy would cost a twentieth of the call
	if p[queueLevel], p[totalLevel] = &q.gate, q.total; c.Route != nil {
		p[routeLevel] = q.routeLocked(now, c.Route)
	}
	c.ticket.charge.Cost, c.ticket.charge.Units = c.Options.costOn(c.Route), c.Options.Charge.Units
	if !c.clearLocked(now, &p) {
		return c.wait(ctx, gr, now, &p, watched)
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
	if c.Attempts > 0 && q.maxWait(c.Options) != NoWait && now-c.arrival >= q.maxWait(c.Options) {
		return false
	}
	if (t.charge.Cost != 1 || t.charge.Units != nil) && p.misfit(t.charge) != nil {
		return false
	}
	for _, g := range p[routeLevel:] {
		if g != nil && (!g.open(now, &t.charge) || g.crowd != nil && g.front() != nil) {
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

// left records that an attempt is leaving.
func (c *Call) left(ctx context.Context, waited time.Duration) {
	c.Attempts++
	c.unanswered, c.flying = true, true
	if r := c.Options.Receipt; r != nil {
		c.bill = r.left(&c.ticket, keyOf(c.Options), c.paid, waited)
	}
	if c.Queue.set.hooks.OnEvent != nil {
		e := Event{Kind: EventSent, Wait: waited}
		if waited > 0 {
			e.HeldBy = c.ticket.heldBy.String()
		}
		c.Emit(ctx, e)
	}
}

// Capped reports whether the attempt that has been admitted counts against a cap.
func (c *Call) Capped() bool { return c.ticket.capped }

// takeUnits returns the attempt's units for a refund, as Settle may have changed them.
func (c *Call) takeUnits() []meter.Unit {
	if c.bill != nil {
		return c.bill.takeUnits()
	}
	return c.ticket.charge.Units
}

// turnedBack records that an attempt will not leave, and returns err.
func (c *Call) turnedBack(ctx context.Context, err error, waited time.Duration, by hold) error {
	c.Options.Receipt.waited(waited)
	e := Event{Kind: EventRefused, Wait: waited, HeldBy: by.String(), Err: err}
	if err == ctx.Err() || err == errAborted { //nolint:errorlint // a refusal may match the context's error
		e.Kind, e.Err = EventAbandoned, nil
	}
	c.Emit(ctx, e)
	return err
}

// Emit completes e and gives it to the user's hook. No lock may be held.
func (c *Call) Emit(ctx context.Context, e Event) {
	hook := c.Queue.set.hooks.OnEvent
	if hook == nil {
		return
	}
	// A store's news waits for a caller's goroutine, where a panic can be recovered.
	for news := c.Queue.set.news; len(news) > 0; {
		select {
		case n := <-news:
			hook(ctx, n)
		default:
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

// Finish ends the attempt, unless that is done or handed over. One that has not
// been answered counts as lost.
func (c *Call) Finish() {
	if c.unanswered {
		c.Answered(context.Background(), &Answer{Acted: true})
	}
	if c.flying {
		c.flying = false
		c.ticket.q.land(c.ticket.total)
	}
}
