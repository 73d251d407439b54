package sched

import "github.com/sluice/sluice/internal/meter"

// A crowd is everyone who waits to pass one gate, and the fair order among those
// of them who stand in its line.
//
// Tenants take turns by start-time fair queueing: each share counts the weight
// that it has been served, and the least served goes next.
type crowd struct {
	shares map[shareKey]*share
	ranks  [priorities]rank
	line   ranking[*share, byTurn]
	size   int
	offer  *waiter // taken from this line for the root's, and not yet gone
	wake   alarm   // when the first in line can pass, while there is no offer
}

type shareKey struct {
	rank   int
	tenant string
}

// A rank is the part of a crowd that has one priority.
type rank struct {
	shares ranking[*share, bySize] // those with members
	clock  float64                 // where a newcomer starts, so that idleness earns nothing
	booked meter.Charge
	lead   float64 // the most that any share has been served
	fresh  int64   // shares that have calls booked and await their first turn
	// heaviest is at least the booked weight of any one share. It is recounted
	// once stale has reached the number of shares.
	heaviest float64
	stale    int
}

// A share is one tenant's calls of one priority at one gate. Once empty it stays
// in the line until its turn comes, so that leaving does not clear what it was served.
type share struct {
	shareKey
	gate           *gate
	oldest, newest *waiter // all its members, linked through their seats
	size           int
	inLine         lineup[byArrival]
	served         float64
	booked         meter.Charge
	fresh, counted bool // whether it awaits its first turn, and is in rank.fresh

	linePlace, sizePlace int32
}

type byTurn struct{}

func (byTurn) place(s *share) *int32 { return &s.linePlace }
func (byTurn) less(a, b *share) bool {
	switch {
	case a.rank != b.rank:
		return a.rank > b.rank
	case a.served != b.served:
		return a.served < b.served
	case a.inLine.empty() || b.inLine.empty():
		return !b.inLine.empty()
	}
	return a.inLine.first().before(b.inLine.first())
}

type bySize struct{}

func (bySize) place(s *share) *int32 { return &s.sizePlace }
func (bySize) less(a, b *share) bool { return a.size > b.size }

func keyOf(o *Options) shareKey { return shareKey{o.rank(), o.Tenant} }

// seat makes w a member of g's crowd.
func (g *gate) seat(w *waiter) {
	if g.crowd == nil {
		g.crowd = &crowd{shares: map[shareKey]*share{}, wake: alarm{gate: g}}
	}
	c, key := g.crowd, keyOf(w.opts)
	r, s := &c.ranks[key.rank], c.shares[key]
	if s == nil {
		s = &share{shareKey: key, gate: g, served: r.clock, fresh: true}
		c.shares[key] = s
	}
	if g.level != queueLevel && w.more == nil {
		w.more = new(moreSeats)
	}
	at := w.seatAt(g.level)
	at.share = s
	switch {
	case s.size == 0:
		s.oldest, s.newest = w, w
	case w.retry && w.before(s.newest):
		at.next, s.oldest.seatAt(g.level).prev, s.oldest = s.oldest, w, w
	default:
		at.prev, s.newest.seatAt(g.level).next, s.newest = s.newest, w, w
	}
	s.size++
	c.size++
	r.shares.put(s)
}

// unseat undoes seat, and all that followed from it.
func (g *gate) unseat(w *waiter) {
	g.book(w, false)
	c, at := g.crowd, w.seatAt(g.level)
	s := at.share
	if w.linePlace != 0 && w.line == g.level {
		g.stepOut(w)
	}
	if c.offer == w {
		c.offer = nil
	}
	if at.prev != nil {
		at.prev.seatAt(g.level).next = at.next
	} else {
		s.oldest = at.next
	}
	if at.next != nil {
		at.next.seatAt(g.level).prev = at.prev
	} else {
		s.newest = at.prev
	}
	*at = seat{}
	c.size--
	r := &c.ranks[s.rank]
	if s.size--; s.size > 0 {
		r.shares.put(s)
		return
	}
	if r.shares.drop(s); s.served > r.clock {
		c.line.put(s)
	} else {
		c.line.drop(s)
		delete(c.shares, s.shareKey)
	}
}

// stepIn puts a member in g's line.
func (g *gate) stepIn(w *waiter) {
	s := w.seatAt(g.level).share
	if s.inLine.empty() {
		s.served = max(s.served, g.crowd.ranks[s.rank].clock)
	}
	w.line = g.level
	s.inLine.put(w)
	g.crowd.line.put(s)
}

func (g *gate) stepOut(w *waiter) {
	s := w.seatAt(g.level).share
	if s.inLine.drop(w); !s.inLine.empty() {
		g.crowd.line.put(s)
	} else {
		g.crowd.line.drop(s)
	}
}

// front returns the first in g's line, or nil.
func (g *gate) front() *waiter {
	c := g.crowd
	for c != nil && len(c.line) > 0 {
		s := c.line[0]
		if !s.inLine.empty() {
			return s.inLine.first()
		}
		c.ranks[s.rank].clock = max(c.ranks[s.rank].clock, s.served)
		if c.line.drop(s); s.size == 0 {
			delete(c.shares, s.shareKey)
		}
	}
	return nil
}

// serve counts a member's departure against its tenant.
func (g *gate) serve(w *waiter) {
	s, weight := w.seatAt(g.level).share, g.weigh(w.charge())
	r := &g.crowd.ranks[s.rank]
	r.clock = max(r.clock, s.served)
	if s.fresh {
		// The clock moves even if only newcomers are served, or a stream of them
		// would starve everyone else.
		r.clock += weight / float64(len(r.shares)+1)
		s.fresh = false
		r.recount(s)
	}
	s.served += weight
	if r.lead = max(r.lead, s.served); s.linePlace > 0 {
		g.crowd.line.put(s)
	}
}

// reweigh corrects what a tenant was served, so that it gains nothing by low estimates.
func (g *gate) reweigh(key shareKey, estimate, actual meter.Charge) {
	if g == nil || g.crowd == nil || g.crowd.shares[key] == nil {
		return
	}
	s, r := g.crowd.shares[key], &g.crowd.ranks[key.rank]
	s.served = max(s.served+g.weigh(actual)-g.weigh(estimate), min(s.served, r.clock))
	if r.lead = max(r.lead, s.served); s.linePlace > 0 {
		g.crowd.line.put(s)
	}
}

// victim returns whom a full gate would refuse in favour of w: the newest of the
// lowest priority and largest tenant. It may be nil.
func (g *gate) victim(w *waiter) *waiter {
	if g.crowd == nil {
		return nil
	}
	own, size := g.crowd.shares[keyOf(w.opts)], 0
	if own != nil {
		size = own.size
	}
	if w.seat.share == nil {
		size++ // once w has joined it
	}
	for i := range w.opts.rank() + 1 {
		if s := g.crowd.ranks[i].shares.first(); s != nil && (i < w.opts.rank() || s.size > size) {
			return s.newest
		}
	}
	if w.retry && own != nil && own.size > 0 && w.before(own.newest) {
		return own.newest
	}
	return nil
}

func (g *gate) waiting() int {
	if g.crowd == nil {
		return 0
	}
	return g.crowd.size
}
