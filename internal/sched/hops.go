package sched

import (
	"context"
	"maps"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// Hops records what the earlier hops of a redirected call did with its units.
type Hops struct {
	units []meter.Unit     // those that the last hop was given
	paid  map[string]*bill // by unit, the hop that keeps it; nil if the call is not tracked
}

// Follow makes c the next hop after those recorded, which may be nil. c takes over
// the estimates that it lacks, and is not charged a unit that an earlier hop keeps.
func (c *Call) Follow(earlier *Hops) {
	c.Options.Receipt.Expose()
	if earlier == nil {
		return
	}
	opts := *c.Options
	units := slices.Clone(opts.Charge.Units)
	for _, u := range earlier.units {
		if !slices.ContainsFunc(units, func(own meter.Unit) bool { return own.Name == u.Name }) {
			units = append(units, u)
		}
	}
	opts.Charge.Units = slices.DeleteFunc(units, func(u meter.Unit) bool {
		_, paid := earlier.paid[u.Name]
		return paid
	})
	c.Options, c.paid = &opts, earlier.paid
}

// Redirected returns the record for the hop after c, or nil if none is needed. If
// the work has moved there, c's units are refunded. Otherwise c keeps the units
// that it has a limit on.
func (c *Call) Redirected(ctx context.Context, moved bool) *Hops {
	t, paid := &c.ticket, c.paid
	gr, now := t.q.lock()
	if moved {
		t.settleLocked(now, meter.Charge{Units: c.takeUnits()}.Negated())
		t.q.refreshLocked(now)
	} else {
		paid = map[string]*bill{}
		for _, g := range [...]*gate{t.route, &t.q.gate, t.total} {
			for _, unit := range g.limitedUnits() {
				paid[unit] = c.bill
			}
		}
		maps.Copy(paid, c.paid)
	}
	awaitStore(ctx, t.q.unlockAfterChange(gr, now))
	if len(paid) == 0 && len(c.Options.Charge.Units) == 0 {
		return nil
	}
	return &Hops{units: c.Options.Charge.Units, paid: paid}
}

// limitedUnits returns the units, other than calls, that g counts. g may be nil.
func (g *gate) limitedUnits() (units []string) {
	if g == nil {
		return nil
	}
	for _, rule := range g.meter.Limit().Rules() {
		if rule.Unit != "" {
			units = append(units, rule.Unit)
		}
	}
	return units
}
