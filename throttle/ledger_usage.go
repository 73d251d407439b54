package throttle

import "github.com/sluice/sluice/internal/meter"

// usage returns what is in use of each of the scope's rates and InFlight limits.
func (o *openScope) usage() (all []Usage) {
	for i, id := range o.limit.IDs() {
		switch rule := o.limit.Rules()[i]; {
		case rule.IsRate():
			used, rest := o.meter.Used(o.Clock, i)
			all = append(all, Usage{Rule: id, Used: used, Rest: meter.Ticks(rest)})
		case rule.Kind == meter.InFlight:
			all = append(all, Usage{Rule: id, Used: o.slots.taken()})
		}
	}
	return all
}

// taken returns how many slots all processes hold.
func (state *slotState) taken() (n int64) {
	for _, l := range state.Leases {
		n += l.Slots
	}
	return n
}
