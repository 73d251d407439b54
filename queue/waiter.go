package queue

import (
	"sync"
	"time"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/outage"
)

// A waiter is a call that could not leave at once. There may be a hundred thousand, so
// it is kept small. Its group's lock guards it.
type waiter struct {
	fair.Entry[*waiter, *gate]

	woken   chan struct{} // closed once ending is set
	ending  *ending
	opts    *options
	request any // its call's, or an *identifiedRequest

	deadline   meter.Time // the context's
	alarmAt    meter.Time // when its backoff ends, or else when its room or its time is up
	movedAt    meter.Time // see lastMove
	alarmIndex int32
	endpoint   uint32 // a hash, if its room is kept apart from that of its route or queue
	holder     level  // of the gate that holds it
	patience   patienceKind
	history    outage.History
	heldBy     cause
	heldWidth  width
	backingOff bool // it is a retry that stands in no line yet
	mayHangUp  bool // its caller can cancel, and has set no deadline
	noWait     bool // it has time for nothing but a round trip to the store
}

// An ending is how a wait ended: in an attempt, or an error.
type ending struct {
	attempt attempt
	policy  *Policy // under which the attempt was charged
	err     error
}

// endings holds zeroed ones. With a store every call waits, if only for a round trip,
// and these would be much of the garbage.
var endings = sync.Pool{New: func() any { return new(ending) }}

// wake ends w's wait.
func (w *waiter) wake(e *ending) {
	w.ending = e
	close(w.woken)
}

// Charge returns what w will spend.
func (w *waiter) Charge() meter.Charge {
	charge := w.opts.charge
	if !w.opts.hasCost && !w.opts.hasRouteCost {
		charge.Cost = 1
	}
	return charge
}

// setCost has w spend what it costs on a route, which may be nil. Few routes have a cost
// of their own, so that goes in a copy of the options and takes no room in every waiter.
func (w *waiter) setCost(r *Route) {
	if cost := w.opts.costOn(r); cost != w.Charge().Cost {
		opts := *w.opts
		opts.charge.Cost, opts.hasRouteCost = cost, true
		w.opts = &opts
	}
}

func (w *waiter) queue() *hostQueue { return w.Resource(queueLevel.layer()).queue }

// hasJoined reports whether w is a member of its gates.
func (w *waiter) hasJoined() bool { return w.Resource(queueLevel.layer()) != nil }

// path returns the gates that w has joined.
func (w *waiter) path() (p path) {
	for l := range levels {
		p[l] = w.Resource(l.layer())
	}
	return p
}

// leaveBy returns the time before which w must leave, unless its queue moves.
func (w *waiter) leaveBy(p *path) meter.Time {
	q := p.queue()
	if w.noWait && q.store != nil {
		// One round trip may be under way already, and its own comes next.
		return min(w.Arrival+2*q.engine.link.Timeout()+storeLead, w.deadline)
	}
	outageEnds, _ := w.outageWaitEnds(p)
	return min(w.waitEnds(p), w.lastChance(p), outageEnds)
}

// waitEnds returns when w's MaxWait runs out.
func (w *waiter) waitEnds(p *path) meter.Time {
	policy := p.queue().policy
	from := policy.waitsFrom(w.opts, w.patience, w.Arrival, w.lastMove())
	return meter.Add(from, max(policy.maxWait(w.opts), 0))
}

// lastChance returns when w's deadline has all but come. A refusal has to come a little before
// that, or http.Client would replace it with an error of its own.
func (w *waiter) lastChance(p *path) meter.Time {
	if w.deadline == meter.Never {
		return meter.Never
	}
	const notice = 10 * time.Millisecond
	return w.deadline - min(notice, p.own().latency.mean, (w.deadline-w.Arrival)/almostAtOnce)
}

// aimsFor returns the time by which w should leave, to have room for its answer too.
func (w *waiter) aimsFor(now meter.Time, p *path) meter.Time {
	return min(w.leaveBy(p), w.roomEnds(now, p))
}

// testBy returns the time past which a guess has to be tested before it holds w.
func (w *waiter) testBy(now meter.Time, p *path) meter.Time {
	untested := longestUntested
	if w.patience != patient && w.opts.maxWait == 0 && p.queue().policy.MaxWait == 0 {
		// Its wait ends at 90 s even if the line moves, so a test then would come too late for the calls behind it.
		untested = time.Minute + 5*time.Second
	}
	return max(1, min(w.aimsFor(now, p), w.Arrival+untested))
}

type byAlarm struct{}

func (byAlarm) Less(a, b *waiter) bool { return a.alarmAt < b.alarmAt }
func (byAlarm) Index(w *waiter) *int32 { return &w.alarmIndex }
