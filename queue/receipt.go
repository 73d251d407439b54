package queue

import (
	"context"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
)

// A Receipt records what became of the calls made with a context from [Track].
// It is safe for concurrent use.
type Receipt struct {
	outer *Receipt        // of an enclosing Track, which covers the same attempts
	ctx   context.Context // the one that Track returned, for events

	mu       sync.Mutex
	exposed  int // attempts that are in flight, or may have been acted on
	attempts int
	wait     time.Duration
	longest  time.Duration // of the waits
	heldBy   cause         // in that wait
	last     *bill
	first    bill // room for the first attempt's, which is mostly the only one
}

// A bill is an attempt's charge as Settle has left it. Nested receipts share it.
type bill struct {
	opts    *options
	follows *Redirect // may be nil
	request any       // with route, it tells which calls a late throttle is about
	route   *Route

	mu      sync.Mutex
	attempt departure
}

// Track returns a context whose calls the Receipt records: every attempt, every
// redirect, and every retry that an SDK makes by itself. Use one per operation.
func Track(ctx context.Context) (context.Context, *Receipt) {
	both := &struct { // in one allocation
		ctx     optionsContext
		receipt Receipt
	}{ctx: optionsContext{ctx, *optionsOf(ctx)}}
	both.receipt.outer, both.receipt.ctx = both.ctx.opts.receipt, &both.ctx
	both.ctx.opts.receipt = &both.receipt
	return &both.ctx, &both.receipt
}

// MaybeSent is false only if nothing can have been acted on: every attempt was
// refused here, turned away with a 429, or provably never left. Then it is safe
// to tell a customer that they were not charged, or to try another provider.
func (r *Receipt) MaybeSent() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.exposed > 0
}

// Attempts returns how many attempts have left a queue.
func (r *Receipt) Attempts() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.attempts
}

// Wait returns the time spent in queues, backoff included.
func (r *Receipt) Wait() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.wait
}

// HeldBy says what held the calls in their longest wait, or else what a call was refused for
// without waiting. It is one of the HeldBy constants, or empty if nothing held them.
func (r *Receipt) HeldBy() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.heldBy.String()
}

// Settle gives the true amount of a unit for the last attempt, at any time after
// it has left. The difference from its estimate is refunded, or becomes a debt
// that later calls wait out. After redirects it goes to the hop that was charged
// the unit. A negative amount is ignored. With a Store, Settle returns once the
// store has the figure or has failed. A unit that no limit counts, and that differs from a
// cap's only in case, punctuation or a final s, counts as the cap's. See [EventUnknownUnit].
func (r *Receipt) Settle(unit string, actual int) {
	r.mu.Lock()
	b := r.last
	r.mu.Unlock()
	if b == nil || actual < 0 {
		return
	}
	if b.follows == nil || b.follows.kept[unit] == nil {
		unit = b.settledUnit(r.ctx, unit)
	}
	if b.follows != nil && b.follows.kept[unit] != nil {
		b = b.follows.kept[unit]
	}
	amount := min(int64(actual), meter.MaxAmount)
	b.mu.Lock()
	before := b.attempt
	b.attempt.charge = before.charge.With(unit, amount)
	b.mu.Unlock()
	if amount != before.charge.Of(unit) {
		before.correct(b.opts.class(), unit, amount)
	}
}

// lockQueue locks the queue of an attempt that left some time ago. If that has been evicted,
// it moves the attempt to the queue that takes its place. If it fails, no lock is held.
func (a *departure) lockQueue() (gr *group, now meter.Time, ok bool) {
	gr, now = a.queue.lock()
	var route *Route
	if a.route != nil {
		route = a.route.route
	}
	for a.queue.evicted.Load() {
		gr.unlock(now)
		q, err := a.queue.engine.open(a.queue.to, a.queue.key, true)
		if err != nil {
			return nil, 0, false
		}
		gr, now = q.lock()
		a.queue, a.route = q, q.routeGate(now, q.policy.sameRoute(route))
		if a.overall != nil {
			a.overall = q.overallGate()
		}
	}
	return gr, now, true
}

// correct changes how much of a unit an attempt was charged. It takes the lock.
func (a *departure) correct(class fair.Class, unit string, actual int64) {
	gr, now, ok := a.lockQueue()
	if !ok {
		return
	}
	var route *Route
	if a.route != nil {
		route = a.route.route
	}
	q := a.queue
	a.settle(now, meter.Charge{}.With(unit, actual-a.charge.Of(unit)))
	p := q.path(now, q.policy.sameRoute(route))
	for _, g := range p {
		if g != nil && g.waits != nil {
			g.waits.Correct(class, a.charge, a.charge.With(unit, actual))
		}
	}
	q.reviewIfTight(now, &p)
	delivered := q.flush(now)
	gr.unlock(now)
	delivered.wait(context.Background())
}

// each changes r, which may be nil, and the receipts that enclose it.
func (r *Receipt) each(change func(*Receipt)) {
	for ; r != nil; r = r.outer {
		r.mu.Lock()
		change(r)
		r.mu.Unlock()
	}
}

// left records a call's latest attempt, and returns its bill.
func (r *Receipt) left(c *Call, waited time.Duration) (b *bill) {
	r.each(func(r *Receipt) {
		if b == nil {
			b = &r.first
			if r.last != nil {
				b = new(bill)
			}
			b.attempt, b.opts, b.follows = c.attempt.departure, c.opts, c.Follows
			b.request, b.route = c.Request, c.route
		}
		r.exposed++
		r.attempts++
		if waited > 0 {
			r.addWait(waited, c.attempt.heldBy)
		}
		r.last = b
	})
	return b
}

// waited records a wait after which no attempt left.
func (r *Receipt) waited(d time.Duration, by cause) { r.each(func(r *Receipt) { r.addWait(d, by) }) }

// addWait needs r.mu.
func (r *Receipt) addWait(d time.Duration, by cause) {
	r.wait += d
	if by != notHeld && d >= r.longest {
		r.longest, r.heldBy = d, by
	}
}

// expose records that something may have been acted on, apart from any attempt seen here.
func (r *Receipt) expose() { r.each(func(r *Receipt) { r.exposed++ }) }

// cleared records that an attempt was not acted on or, if made is false, not even made.
func (r *Receipt) cleared(made bool) {
	r.each(func(r *Receipt) {
		r.exposed--
		if !made {
			r.attempts--
		}
	})
}

// takeUnits returns the attempt's units for a refund. It empties the bill of them,
// so that a later Settle cannot refund them again.
func (c *Call) takeUnits() []meter.Unit {
	b := c.bill
	if b == nil {
		return c.attempt.charge.Units
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	units := b.attempt.charge.Units
	b.attempt.charge.Units = nil
	return units
}
