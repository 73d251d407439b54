package queue

import (
	"context"
	"sync/atomic"
	"time"
	"weak"

	"github.com/sluice/sluice/internal/meter"
)

// This file keeps a queue's leases on the slots that a store counts.

const (
	// renewEvery leaves time for three renewals to fail before a lease lapses.
	renewEvery = 5 * time.Second
	// renewInOutageEvery has a store that is back hear of a lease while others still keep to their shares.
	renewInOutageEvery = time.Second
)

// leases is the part of a storeSide that is about slots. The queue's lock guards it.
type leases struct {
	renewal *time.Timer // nil while no call holds a leased slot
	streams map[*stream]struct{}
}

// A stream is a leased attempt that has outlived its Call. A body that its reader forgets
// would otherwise hold a slot of the whole fleet's for as long as the process runs.
type stream struct {
	flight flight
	freed  atomic.Bool

	// The queue's lock guards these.
	owner        weak.Pointer[Slot]
	stopWatching func() bool
}

// newStream returns a stream that is freed once ctx ends or owner is collected. It takes the lock.
func newStream(ctx context.Context, f flight, owner *Slot) *stream {
	st := &stream{flight: f, owner: weak.Make(owner)}
	gr, now := f.queue.lock()
	defer gr.unlock(now)
	l := &f.queue.store.leases
	if l.streams == nil {
		l.streams = map[*stream]struct{}{}
	}
	l.streams[st] = struct{}{}
	st.stopWatching = context.AfterFunc(ctx, st.free)
	return st
}

// free ends the attempt. It takes the lock, and may be called many times.
func (st *stream) free() {
	if st.freed.Swap(true) {
		return
	}
	q := st.flight.queue
	gr, now := q.lock()
	st.stopWatching()
	delete(q.store.leases.streams, st)
	gr.unlock(now)
	st.flight.end()
}

// leased is told when a call leaves with a leased slot.
func (s *storeSide) leased() {
	if s.leases.renewal == nil {
		s.leases.renewal = time.AfterFunc(s.renewIn(), s.renew)
	}
}

func (s *storeSide) renewIn() time.Duration {
	if s.client.Down() != nil {
		return renewInOutageEvery
	}
	return renewEvery
}

// freed is told when such a call has ended.
func (s *storeSide) freed(now meter.Time, f flight) {
	q := s.queue
	s.free(f.route)
	if o := q.overallQueue(f.overall); o != nil {
		o.store.free(nil)
	}
	q.markAll()
	q.group.Load().dispatch(now) // a waiter's request can take the news along
	q.flush(now)
}

// free gives back the slots of a call on a route, which may be nil.
func (s *storeSide) free(route *gate) {
	s.client.Free(s.routeScope(route))
	if s.queue.gate.inFlight() == 0 && s.leases.renewal != nil && s.leases.renewal.Stop() {
		s.leases.renewal = nil
	}
}

// renew renews the queue's leases, and frees the streams that nothing refers to. It takes the lock.
func (s *storeSide) renew() {
	q := s.queue
	gr, now := q.lock()
	var forgotten []*stream
	for st := range s.leases.streams {
		if st.owner.Value() == nil {
			forgotten = append(forgotten, st)
		}
	}
	for g := range q.gates() {
		s.client.Renew(g.scope)
	}
	q.flush(now)
	if q.gate.inFlight() == 0 {
		s.leases.renewal = nil
	} else {
		s.leases.renewal.Reset(s.renewIn())
	}
	gr.unlock(now)

	for _, st := range forgotten {
		st.free()
	}
}
