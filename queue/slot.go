package queue

import (
	"context"
	"sync"
	"sync/atomic"
)

// A Slot keeps an attempt's place among the calls in flight after its [Call] has finished,
// as while a response is streamed. The zero Slot holds nothing.
type Slot struct {
	flight flight
	stream *stream         // in place of the rest, if the slot is leased
	ctx    context.Context // nil if it never ends
	freed  atomic.Bool

	// lazySlots.mu guards these.
	index        int32
	stopWatching func() bool
}

func (c *Call) holdsSlot() bool { return c.inFlight && c.attempt.hasSlot }

// HandOver moves the attempt's slot, if it holds one, to s. That keeps it until Free is
// called or ctx ends. HandOver reports whether the slot is leased from a store. Such a slot
// is also freed once s is collected as garbage, so only the caller should refer to s.
func (c *Call) HandOver(ctx context.Context, s *Slot) (leased bool) {
	if !c.holdsSlot() {
		return false
	}
	c.inFlight = false
	if c.attempt.grants.leased {
		s.stream = newStream(ctx, c.attempt.flight(), s)
		return true
	}
	s.flight = c.attempt.flight()
	if ctx.Done() != nil {
		s.ctx = ctx
		c.queue.engine.slots.add(s)
	}
	return false
}

// Free ends the attempt. It may be called many times, from any goroutine.
func (s *Slot) Free() {
	if s.stream != nil {
		s.stream.free()
	}
	if s.flight.queue == nil || s.freed.Load() || s.freed.Swap(true) { // a body is usually both read and closed
		return
	}
	if s.ctx != nil {
		s.flight.queue.engine.slots.remove(s)
	}
	s.flight.end()
}

// A flight is the gates at which an attempt counts as in flight.
type flight struct {
	queue                 *hostQueue
	route, overall, total *gate // any may be nil
	leased                bool
}

func (a *attempt) flight() flight {
	return flight{a.queue, a.route, a.overall, a.total, a.grants.leased}
}

// count records at each gate that the attempt is done.
func (f *flight) count() {
	f.queue.gate.done.Add(1)
	f.route.countDone()
	f.overall.countDone()
	f.total.countDone()
}

// countDone records that a call is no longer in flight at g, which may be nil.
func (g *gate) countDone() {
	if g != nil {
		g.done.Add(1)
	}
}

// end ends an attempt. It needs no lock, and takes one only if a call may be waiting
// for the slot or a store has to hear of it.
func (f flight) end() {
	q, total, e := f.queue, f.total, f.queue.engine
	f.count()
	hasSlot := q.gate.hasSlots() || f.route.hasSlots() || f.overall.hasSlots()
	if f.leased || hasSlot && e.busy.Load() > 0 || q.gate.ramped.Load() > 0 {
		gr, now := q.lock()
		q.gate.mark()
		f.route.mark()
		q.overallGate().mark()
		if f.leased {
			q.store.freed(now, f)
		}
		q.guessGates[rampKey].mark()
		gr.unlock(now)
		if gr == &e.shared {
			return
		}
	}
	if total.hasSlots() && e.busy.Load() > 0 {
		e.shared.tick()
	}
}

// lazySlots holds the slots whose contexts nothing watches yet. To watch one takes
// three allocations, and matters only once a call wants a slot.
type lazySlots struct {
	// mayHoldAny stays set when the last slot is removed, so that most calls need not write it.
	mayHoldAny atomic.Bool

	mu    sync.Mutex
	slots []*Slot // in any order; slots[i] has the index i+1
}

// maxLazySlots bounds the memory of bodies that are abandoned with their contexts.
const maxLazySlots = 256

func (l *lazySlots) add(s *Slot) {
	l.mu.Lock()
	l.slots = append(l.slots, s)
	n := len(l.slots)
	s.index = int32(n) //nolint:gosec // it stays near maxLazySlots
	if !l.mayHoldAny.Load() {
		l.mayHoldAny.Store(true)
	}
	l.mu.Unlock()
	// A new waiter counts itself as busy before it reads mayHoldAny, so one of the two sees the other.
	if n >= maxLazySlots || s.flight.queue.engine.busy.Load() > 0 {
		l.watch()
	}
}

func (l *lazySlots) remove(s *Slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.index > 0 {
		last := len(l.slots) - 1
		moved := l.slots[last]
		l.slots[s.index-1], moved.index = moved, s.index
		l.slots[last] = nil
		l.slots = l.slots[:last]
	} else if s.stopWatching != nil {
		s.stopWatching()
	}
}

// watch frees the slots whose contexts have ended, and has the rest freed when
// theirs do. No group's lock may be held.
func (l *lazySlots) watch() {
	var ended []*Slot
	l.mu.Lock()
	for _, s := range l.slots {
		s.index = 0
		if s.ctx.Err() != nil {
			ended = append(ended, s)
		} else {
			s.stopWatching = context.AfterFunc(s.ctx, s.Free)
		}
	}
	clear(l.slots)
	l.slots = l.slots[:0]
	l.mayHoldAny.Store(false)
	l.mu.Unlock()
	for _, s := range ended {
		s.Free()
	}
}
