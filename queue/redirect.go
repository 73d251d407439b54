package queue

import (
	"context"
	"maps"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A Redirect records what the earlier hops of a redirected call did with its units, so
// that each unit is charged once. The zero Redirect says that they kept none.
type Redirect struct {
	units []meter.Unit     // those that the last hop was given
	kept  map[string]*bill // by unit, the bill of the hop that keeps it; nil if the call is not tracked
}

// Redirected returns the record for the hop after c, or nil if the zero one will do. If
// the work has moved to that hop, c's units are refunded. Otherwise c keeps the units
// that it has a limit on.
func (c *Call) Redirected(ctx context.Context, moved bool) *Redirect {
	a, q, kept := &c.attempt, c.queue, map[string]*bill{}
	gr, now := q.lock()
	switch {
	case a.queue == nil: // a retry was refused, so there is no attempt in hand
	case !c.outcome.acted(): // Report has refunded it
	case moved:
		a.settle(now, meter.Charge{Units: c.takeUnits()}.Negated())
		if a.capped {
			q.store.client.Unbill(a.route.storeScope(), a.stamp, a.charge.Cost)
		}
	default:
		for _, g := range [...]*gate{a.route, &q.gate} {
			for _, unit := range g.limitedUnits() {
				kept[unit] = c.bill
			}
		}
	}
	delivered := q.flush(now)
	gr.unlock(now)
	delivered.wait(ctx)

	if c.Follows != nil {
		maps.Copy(kept, c.Follows.kept)
	}
	if len(kept) == 0 && len(c.opts.charge.Units) == 0 {
		return nil
	}
	return &Redirect{units: c.opts.charge.Units, kept: kept}
}

// passOn returns the options for the next hop. That takes over the estimates that it
// lacks, and is not charged a unit that an earlier hop keeps.
func (r *Redirect) passOn(own *options) *options {
	units := slices.Clone(own.charge.Units)
	for _, u := range r.units {
		if !slices.ContainsFunc(units, func(have meter.Unit) bool { return have.Name == u.Name }) {
			units = append(units, u)
		}
	}
	opts := *own
	opts.charge.Units = slices.DeleteFunc(units, func(u meter.Unit) bool {
		_, kept := r.kept[u.Name]
		return kept
	})
	return &opts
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
