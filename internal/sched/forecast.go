package sched

import (
	"iter"

	"github.com/sluice/sluice/internal/meter"
)

// book sets whether a member counts as ahead of later calls at this gate. One
// that a narrower gate holds for longer does not: they will pass it.
func (g *gate) book(w *waiter, on bool) {
	bit := uint8(1) << g.level
	if (w.booked&bit != 0) == on {
		return
	}
	w.booked ^= bit
	s, sign := w.seatAt(g.level).share, int64(-1)
	if on {
		sign = 1
	}
	r := &g.crowd.ranks[s.rank]
	s.booked.Add(w.charge(), sign)
	r.booked.Add(w.charge(), sign)
	if r.recount(s); !on {
		return
	}
	if r.stale++; r.stale < len(r.shares) {
		r.heaviest = max(r.heaviest, g.weigh(s.booked))
		return
	}
	r.stale, r.heaviest = 0, 0
	for _, t := range r.shares {
		r.heaviest = max(r.heaviest, g.weigh(t.booked))
	}
}

// recount keeps r.fresh right after s has changed.
func (r *rank) recount(s *share) {
	if counts := s.fresh && s.booked.Cost > 0; counts && !s.counted {
		r.fresh, s.counted = r.fresh+1, true
	} else if !counts && s.counted {
		r.fresh, s.counted = r.fresh-1, false
	}
}

// ahead sets sum to what will pass g before w, which is not yet a member. It
// takes constant time and errs low, so that no call is refused that could go.
func (g *gate) ahead(w *waiter, sum *meter.Charge) {
	sum.Reset()
	c, key := g.crowd, keyOf(w.opts)
	if c == nil {
		return
	}
	r, s := &c.ranks[key.rank], c.shares[key]
	// A retry that is older than its tenant's newest call goes near the front.
	if !w.retry || s == nil || s.size == 0 || !w.before(s.newest) {
		if s != nil && s.booked.Cost > 0 {
			// Every other tenant is served until it has had as much as w's own will
			// have, or has nothing left.
			if len(r.shares) > 1 {
				behind := max(0, r.lead-s.served)
				sum.Add(r.booked, 1)
				sum.Add(s.booked, -1)
				sum.Scale(min(1, max(0, g.weigh(s.booked)-behind)/r.heaviest))
			}
			sum.Add(s.booked, 1)
		}
		// Each tenant that has not had a turn yet gets one first.
		sum.Cost = max(sum.Cost, r.fresh)
	}
	for i := key.rank + 1; i < priorities; i++ {
		sum.Add(c.ranks[i].booked, 1)
	}
}

// forecastLocked returns when w, not yet seated, can leave by its path at the earliest,
// and the levels at which to book it. Gates wider than top decide only the booking.
func (gr *group) forecastLocked(now meter.Time, w *waiter, p *path, top level) (at meter.Time, booked uint8) {
	at = now
	if w.asleep {
		at, w.heldBy = max(now, w.alarm), byBackoff
	}
	for _, g := range p {
		if g == nil {
			continue
		}
		g.ahead(w, &gr.sum)
		t, by := g.estimate(now, gr.sum, w.charge())
		if r := p[queueLevel].q.remote; r != nil {
			if shared := r.estimate(now, g, gr.sum, w.charge()); shared > t {
				t, by = shared, byStore
			}
		}
		if t = max(t, now); t >= at {
			booked |= 1 << g.level
		}
		if t >= at && t > now && g.level <= top {
			at, w.heldBy = t, by
		}
	}
	return at, booked
}

// A turn is the next call of one share, in a rehearsal of the fair order.
type turn struct {
	w      *waiter
	rank   int
	served float64
	at     int32
}

type byRehearsal struct{}

func (byRehearsal) place(t *turn) *int32 { return &t.at }
func (byRehearsal) less(a, b *turn) bool {
	if a.rank != b.rank {
		return a.rank > b.rank
	}
	return a.served < b.served || a.served == b.served && a.w.before(b.w)
}

// members yields g's crowd in the order in which it would leave if only g held
// it. The crowd must not change meanwhile.
func (g *gate) members() iter.Seq[*waiter] {
	return g.membersOf(func(yield func(*share) bool) {
		for i := 0; i < priorities && g.crowd != nil; i++ {
			for _, s := range g.crowd.ranks[i].shares {
				if !yield(s) {
					return
				}
			}
		}
	})
}

// membersOf is members for some of g's shares, none of them empty.
func (g *gate) membersOf(shares iter.Seq[*share]) iter.Seq[*waiter] {
	return func(yield func(*waiter) bool) {
		var turns ranking[*turn, byRehearsal]
		for s := range shares {
			turns.put(&turn{w: s.oldest, rank: s.rank, served: s.served})
		}
		for t := turns.first(); t != nil && yield(t.w); t = turns.first() {
			switch next := t.w.seatAt(g.level).next; {
			case next == nil:
				turns.drop(t)
			case len(turns) == 1:
				t.w = next
			default:
				t.w, t.served = next, t.served+g.weigh(t.w.charge())
				turns.put(t)
			}
		}
	}
}
