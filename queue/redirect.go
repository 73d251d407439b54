package queue

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A Redirect records what the earlier hops of a redirected call did with its units, so
// that each unit is charged once. The zero Redirect says that they kept none.
type Redirect struct {
	units   []meter.Unit     // those that the hops were given
	kept    map[string]*bill // by unit, the bill of the hop that keeps it
	pending []pendingCharge
}

// A pendingCharge is one unit's charge on a hop that only passed the work on. That hop
// is refunded if a later hop takes the charge, or if no hop does the work. To refund it
// any sooner would let a redirect to an unlimited host switch its limit off.
type pendingCharge struct {
	bill   *bill
	unit   string // empty for the call itself, which only caps refund
	limits hopLimits
}

// hopLimits says how strictly a hop's route and queue limit one unit.
type hopLimits map[*gate]strictness

type strictness uint8

const (
	unlimited strictness = iota
	rateLimited
	capLimited
)

// limitsOn needs the gates' lock. A gate may be nil.
func limitsOn(unit string, gates ...*gate) hopLimits {
	limits := hopLimits{}
	for _, g := range gates {
		for _, rule := range g.rules() {
			switch {
			case rule.Unit != unit:
			case rule.IsCap():
				limits[g] = capLimited
			case unit != "":
				limits[g] = max(limits[g], rateLimited)
			}
		}
	}
	return limits
}

// apartFrom returns the strictest of the limits that the other hop does not pass too.
func (l hopLimits) apartFrom(other hopLimits) (strictest strictness) {
	for g, s := range l {
		if other[g] == unlimited {
			strictest = max(strictest, s)
		}
	}
	return strictest
}

// rules returns the rules of g, which may be nil.
func (g *gate) rules() []meter.Rule {
	if g == nil {
		return nil
	}
	return g.meter.Limit().Rules()
}

// Redirected returns the record for the hop after c, or nil if the zero one will do. c
// keeps the units that it has a limit on. If the work has moved to the next hop, c keeps
// them only until a hop that limits them as strictly takes them over.
func (c *Call) Redirected(ctx context.Context, moved bool) *Redirect {
	earlier := cmp.Or(c.Follows, new(Redirect))
	next := &Redirect{units: earlier.withUnits(c.opts.charge.Units), kept: map[string]*bill{}}
	maps.Copy(next.kept, earlier.kept)
	if moved {
		next.pending = slices.Clone(earlier.pending)
	}
	// There is no attempt in hand if a retry was refused, and Report has refunded one that was not acted on.
	if c.attempt.queue != nil && c.outcome.acted() {
		c.keepCharge(ctx, next, moved)
	}
	if len(next.kept) == 0 && len(next.units) == 0 && len(next.pending) == 0 {
		return nil
	}
	return next
}

// keepCharge adds the charge of c's attempt to the record for the next hop.
func (c *Call) keepCharge(ctx context.Context, next *Redirect, moved bool) {
	a, q := &c.attempt, c.queue
	b := cmp.Or(c.bill, &bill{attempt: a.departure, opts: c.opts})
	gr, now := q.lock()
	for _, rule := range slices.Concat(a.route.rules(), q.gate.rules(), q.overallGate().rules()) {
		if rule.Unit == "" || next.kept[rule.Unit] != nil {
			continue
		}
		next.kept[rule.Unit] = b
		if moved {
			next.pending = append(next.pending, pendingCharge{b, rule.Unit, limitsOn(rule.Unit, a.route, &q.gate, q.overallGate())})
		}
	}
	if moved && a.grants.capped {
		next.pending = append(next.pending, pendingCharge{b, "", limitsOn("", a.route, &q.gate, q.overallGate())})
	}
	gr.unlock(now)
	for _, u := range a.charge.Units {
		if moved && next.kept[u.Name] != b {
			b.refund(ctx, u.Name) // only the total has counted it, and will again at the next hop
		}
	}
}

// takeOver refunds the pending charges that c will bear, and gives c the units that no
// earlier hop keeps. It comes before c is admitted, since both hops may spend one cap.
func (c *Call) takeOver(ctx context.Context) {
	q := c.queue
	c.refundPending(ctx, func(p pendingCharge) bool {
		gr, now := q.lock()
		defer gr.unlock(now)
		own := limitsOn(p.unit, q.routeGate(now, q.policy.sameRoute(c.route)), &q.gate, q.overallGate())
		return own.apartFrom(p.limits) >= p.limits.apartFrom(own)
	})
	opts := *c.opts
	opts.charge.Units = slices.DeleteFunc(c.Follows.withUnits(opts.charge.Units), func(u meter.Unit) bool {
		return c.Follows.kept[u.Name] != nil
	})
	c.opts = &opts
}

// endHop refunds the pending charges if the work was not done at c either.
func (c *Call) endHop(ctx context.Context) {
	if !c.acted && !c.unreported {
		c.refundPending(ctx, func(pendingCharge) bool { return true })
	}
}

// refundPending refunds the pending charges that are due, and drops them from c's record.
func (c *Call) refundPending(ctx context.Context, due func(pendingCharge) bool) {
	rest := &Redirect{units: c.Follows.units, kept: maps.Clone(c.Follows.kept)} // a bill may be reading the old record
	for _, p := range c.Follows.pending {
		if due(p) {
			p.bill.refund(ctx, p.unit)
			delete(rest.kept, p.unit)
		} else {
			rest.pending = append(rest.pending, p)
		}
	}
	c.Follows = rest
}

// refund gives back one unit or, if unit is empty, takes the call off its caps. It
// empties the bill of that amount, so that nothing is refunded twice.
func (b *bill) refund(ctx context.Context, unit string) {
	b.mu.Lock()
	a := b.attempt
	if unit == "" {
		b.attempt.charge.Cost = 0
	} else {
		b.attempt.charge = a.charge.With(unit, 0)
	}
	b.mu.Unlock()

	q := a.queue
	gr, now := q.lock()
	if unit == "" {
		q.store.unbill(&a)
	} else {
		a.settle(now, meter.Charge{}.With(unit, -a.charge.Of(unit)))
	}
	delivered := q.flush(now)
	gr.unlock(now)
	delivered.wait(ctx)
}

// withUnits returns a copy of a hop's own units, with the earlier hops' estimates for those that it lacks.
func (r *Redirect) withUnits(own []meter.Unit) []meter.Unit {
	units := slices.Clone(own)
	for _, u := range r.units {
		if !slices.ContainsFunc(own, func(have meter.Unit) bool { return have.Name == u.Name }) {
			units = append(units, u)
		}
	}
	return units
}
