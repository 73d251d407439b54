package sched

import (
	"context"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Receipt records the attempts made under a context. Package queue documents it.
type Receipt struct {
	outer *Receipt // of an enclosing Track, which covers the same attempts

	mu       sync.Mutex
	exposed  int // attempts that are in flight, or may have been acted on
	attempts int
	wait     time.Duration
	last     *bill
	first    bill // room for the first attempt's, which is mostly the only one
}

// A bill is an attempt's charge as it stands. Nested receipts share it.
type bill struct {
	mu     sync.Mutex
	ticket ticket
	payer  shareKey
	paid   map[string]*bill // the earlier hops that Settle is for, by unit
}

// Track returns a context whose attempts the Receipt records.
func Track(ctx context.Context) (context.Context, *Receipt) {
	both := &struct {
		ctx optionsCtx
		r   Receipt
	}{ctx: optionsCtx{ctx, *OptionsOf(ctx)}}
	both.r.outer, both.ctx.opts.Receipt = both.ctx.opts.Receipt, &both.r
	return &both.ctx, &both.r
}

func (r *Receipt) each(change func(*Receipt)) {
	for ; r != nil; r = r.outer {
		r.mu.Lock()
		change(r)
		r.mu.Unlock()
	}
}

// left records an attempt, and returns its bill.
func (r *Receipt) left(t *ticket, payer shareKey, paid map[string]*bill, waited time.Duration) (b *bill) {
	r.each(func(r *Receipt) {
		if b == nil {
			if b = &r.first; r.last != nil {
				b = new(bill)
			}
			b.ticket, b.payer, b.paid = *t, payer, paid
		}
		r.exposed++
		r.attempts++
		r.wait += waited
		r.last = b
	})
	return b
}

func (r *Receipt) waited(d time.Duration) { r.each(func(r *Receipt) { r.wait += d }) }

// cleared records that an attempt was not acted on, or with sent false, not even made.
func (r *Receipt) cleared(sent bool) {
	r.each(func(r *Receipt) {
		if r.exposed--; !sent {
			r.attempts--
		}
	})
}

// Expose records that something may have been acted on, apart from any attempt seen here.
func (r *Receipt) Expose() { r.each(func(r *Receipt) { r.exposed++ }) }

// Read returns what r has recorded.
func (r *Receipt) Read() (maybeSent bool, attempts int, wait time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.exposed > 0, r.attempts, r.wait
}

// takeUnits empties the bill of units, and returns them.
func (b *bill) takeUnits() (units []meter.Unit) {
	b.mu.Lock()
	defer b.mu.Unlock()
	units, b.ticket.charge.Units = b.ticket.charge.Units, nil
	return units
}

// Settle replaces the last attempt's amount of a unit.
func (r *Receipt) Settle(unit string, actual int64) {
	r.mu.Lock()
	b := r.last
	r.mu.Unlock()
	if b == nil || actual < 0 {
		return
	}
	if earlier := b.paid[unit]; earlier != nil {
		b = earlier
	}
	actual = min(actual, meter.MaxAmount)
	b.mu.Lock()
	t := b.ticket
	b.ticket.charge = t.charge.With(unit, actual)
	b.mu.Unlock()
	if actual != t.charge.Of(unit) {
		t.settle(b.payer, unit, actual)
	}
}

func (t *ticket) settle(payer shareKey, unit string, actual int64) {
	gr, now := t.q.lock()
	var route *Route
	if t.route != nil {
		route = t.route.route
	}
	for t.q.Gone() {
		// It was evicted once refilled. Its successor owes the debt.
		gr.mu.Unlock()
		q, err := t.q.set.open(t.q.place, t.q.key, true)
		if err != nil {
			return
		}
		gr, now = q.lock()
		t.q, t.route = q, q.routeLocked(now, q.policy.route(route))
	}
	t.settleLocked(now, meter.Charge{}.With(unit, actual-t.charge.Of(unit)))
	for _, g := range t.q.pathLocked(now, t.q.policy.route(route)) {
		g.reweigh(payer, t.charge, t.charge.With(unit, actual))
	}
	t.q.reviewIfTightLocked(now)
	t.q.refreshLocked(now)
	if stored := t.q.unlockAfterChange(gr, now); stored != nil {
		<-stored
	}
}
