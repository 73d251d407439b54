package fair

import "github.com/sluice/sluice/internal/meter"

// Count sets whether a member counts towards the backlog that later calls wait
// behind. A call that something else holds for longer should not: they will pass it.
func (s *Set[C, R]) Count(e *Entry[C, R], counts bool) {
	bit := uint8(1) << s.layer
	if (e.counted&bit != 0) == counts {
		return
	}
	e.counted ^= bit
	sign := int64(-1)
	if counts {
		sign = 1
	}
	f, charge := e.linkAt(s.layer).flow, e.Call.Charge()
	b := &s.bands[f.Priority]
	f.backlog.Add(charge, sign)
	b.backlog.Add(charge, sign)
	b.updateUnserved(f)
	if !counts {
		return
	}
	b.changes++
	if b.changes < len(b.flows) {
		b.heaviest = max(b.heaviest, s.resource.Weigh(f.backlog))
		return
	}
	b.changes, b.heaviest = 0, 0
	for _, other := range b.flows {
		b.heaviest = max(b.heaviest, s.resource.Weigh(other.backlog))
	}
}

// Counts reports whether a member counts towards the backlog.
func (s *Set[C, R]) Counts(e *Entry[C, R]) bool { return e.counted&(1<<s.layer) != 0 }

// updateUnserved keeps b.unserved right after f has changed.
func (b *band[C, R]) updateUnserved(f *flow[C, R]) {
	unserved := f.isNew && f.backlog.Cost > 0
	switch {
	case unserved && !f.isUnserved:
		b.unserved++
	case !unserved && f.isUnserved:
		b.unserved--
	}
	f.isUnserved = unserved
}

// Backlog returns the sum of the charges that count.
func (s *Set[C, R]) Backlog() (sum meter.Charge) {
	for i := range s.bands {
		sum.Add(s.bands[i].backlog, 1)
	}
	return sum
}

// Ahead adds to sum, which must be empty, the part of the backlog that would go
// before e if it joined. It takes constant time. It errs low, so that a forecast
// refuses no call that could go.
func (s *Set[C, R]) Ahead(e *Entry[C, R], class Class, sum *meter.Charge) {
	b, own := &s.bands[class.Priority], s.flows[class]
	if !own.overtakenBy(e) {
		if own != nil && own.backlog.Cost > 0 {
			// Every other flow is served until it has had as much as e's own will have,
			// or has nothing left.
			if len(b.flows) > 1 {
				behind := max(0, b.lead-own.served)
				sum.Add(b.backlog, 1)
				sum.Add(own.backlog, -1)
				sum.Scale(min(1, max(0, s.resource.Weigh(own.backlog)-behind)/b.heaviest))
			}
			sum.Add(own.backlog, 1)
		}
		// Each flow that has not been served yet sends one call first.
		sum.Cost = max(sum.Cost, b.unserved)
	}
	s.Above(class.Priority, sum)
}

// Above adds to sum the backlog of the priorities above the given one.
func (s *Set[C, R]) Above(priority int, sum *meter.Charge) {
	for i := priority + 1; i < Priorities; i++ {
		sum.Add(s.bands[i].backlog, 1)
	}
}
