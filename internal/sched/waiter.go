package sched

import (
	"cmp"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A waiter is a call that could not leave at once. It is kept to 128 bytes: what
// only some calls need is behind more, and its result is made as it leaves.
type waiter struct {
	woken   chan struct{} // closed once result is set
	result  *result       // only its own goroutine looks inside
	opts    *Options
	subject any
	cost    int64

	arrival  meter.Time // of the first attempt; with seq, its place in its tenant's order
	seq      int64
	deadline meter.Time // the context's
	alarm    meter.Time // when it wakes if asleep, else when it expires

	seat seat // at queueLevel
	more *moreSeats

	linePlace, alarmPlace int32
	line                  level // whose line it stands in, if linePlace is set
	booked                uint8 // bit l: it counts in estimates at level l
	heldBy                hold
	retry                 bool
	asleep                bool // a retry that waits out its backoff, in no line
	hasty                 bool // it has no time to wait, but for a store's round trip
}

// A seat ties a waiter to its tenant's share of one gate.
type seat struct {
	share      *share
	prev, next *waiter
}

type moreSeats struct{ quota, route, total seat }

type result struct {
	ticket ticket
	policy *Policy // as it left
	err    error
}

// results holds zeroed ones. With a store every call waits, if only for a round
// trip, and these would be a quarter of the garbage.
var results = sync.Pool{New: func() any { return new(result) }}

// seatAt returns w's seat at a level, or nil if it can have none there.
func (w *waiter) seatAt(l level) *seat {
	switch {
	case l == queueLevel:
		return &w.seat
	case w.more == nil:
		return nil
	case l == quotaLevel:
		return &w.more.quota
	case l == routeLevel:
		return &w.more.route
	default:
		return &w.more.total
	}
}

func (w *waiter) queue() *Queue { return w.seat.share.gate.q }

// path returns the gates at which w is seated.
func (w *waiter) path() (p path) {
	for l := range levels {
		if s := w.seatAt(l); s != nil && s.share != nil {
			p[l] = s.share.gate
		}
	}
	return p
}

func (w *waiter) charge() meter.Charge {
	return meter.Charge{Cost: w.cost, Units: w.opts.Charge.Units}
}

func (w *waiter) before(v *waiter) bool {
	return w.arrival < v.arrival || w.arrival == v.arrival && w.seq < v.seq
}

// maxWait returns the MaxWait that governs a call with these options.
func (q *Queue) maxWait(o *Options) time.Duration {
	return cmp.Or(o.MaxWait, q.policy.MaxWait, defaultMaxWait)
}

// latest returns the time before which w must leave.
func (w *waiter) latest(p *path) meter.Time {
	q := p[queueLevel].q
	wait, room := q.maxWait(w.opts), p.timed().latency.room()
	if w.hasty && q.remote != nil {
		// One round trip may be under way already, and its own comes next.
		wait, room = 2*q.remote.policy.Timeout+storeLead, 0
	}
	at := meter.Add(w.arrival, max(wait, 0))
	if w.deadline != meter.Never {
		at = min(at, w.deadline-room)
	}
	return at
}

// timed returns the gate that keeps the latency of calls on this path.
func (p *path) timed() *gate { return cmp.Or(p[routeLevel], p[queueLevel]) }

// root returns the widest gate.
func (p *path) root() *gate { return cmp.Or(p[totalLevel], p[queueLevel]) }

type byArrival struct{}

func (byArrival) less(a, b *waiter) bool { return a.before(b) }
func (byArrival) place(w *waiter) *int32 { return &w.linePlace }

type byAlarm struct{}

func (byAlarm) less(a, b *waiter) bool { return a.alarm < b.alarm }
func (byAlarm) place(w *waiter) *int32 { return &w.alarmPlace }
