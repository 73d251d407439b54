package queue

import (
	"sync"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
)

// A waiter is a call that could not leave at once. There may be a hundred thousand, so
// it is kept small. Its group's lock guards it.
type waiter struct {
	fair.Entry[*waiter, *gate]

	woken   chan struct{} // closed once ending is set
	ending  *ending
	opts    *options
	request any
	cost    int64

	deadline   meter.Time // the context's
	alarmAt    meter.Time // when its backoff ends, or else when its time is up
	alarmIndex int32
	heldBy     cause
	heldWidth  width
	backingOff bool // it is a retry that stands in no line yet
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
func (w *waiter) Charge() meter.Charge { return meter.Charge{Cost: w.cost, Units: w.opts.charge.Units} }

func (w *waiter) queue() *hostQueue { return w.Resource(queueLevel.layer()).queue }

// path returns the gates that w has joined.
func (w *waiter) path() (p path) {
	for l := range levels {
		p[l] = w.Resource(l.layer())
	}
	return p
}

// leaveBy returns the time before which w must leave.
func (w *waiter) leaveBy(p *path) meter.Time {
	q := p.queue()
	wait, room := q.policy.maxWait(w.opts), p.own().latency.room()
	if w.noWait && q.store != nil {
		// One round trip may be under way already, and its own comes next.
		wait, room = 2*q.engine.link.Timeout()+storeLead, 0
	}
	at := meter.Add(w.Arrival, max(wait, 0))
	if w.deadline != meter.Never {
		at = min(at, w.deadline-room)
	}
	return at
}

// testBy returns the time past which a guess has to be tested before it holds w.
func (w *waiter) testBy(p *path) meter.Time {
	return max(1, min(w.leaveBy(p), w.Arrival+longestUntested))
}

type byAlarm struct{}

func (byAlarm) Less(a, b *waiter) bool { return a.alarmAt < b.alarmAt }
func (byAlarm) Index(w *waiter) *int32 { return &w.alarmIndex }
