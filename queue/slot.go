package queue

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/internal/heap"
)

// A Slot keeps an attempt's place under MaxInFlight after its [Call] has finished, as
// while a response is streamed. The zero Slot holds nothing.
type Slot struct {
	queue *hostQueue
	total *gate
	ctx   context.Context // nil if it never ends
	freed atomic.Bool

	// lazySlots.mu guards these.
	index        int32
	stopWatching func() bool
}

// HoldsSlot reports whether the attempt counts against a MaxInFlight.
func (c *Call) HoldsSlot() bool { return c.inFlight && c.attempt.hasSlot }

// HandOver moves the attempt's slot, if it holds one, to s. That keeps it until Free is
// called or ctx ends.
func (c *Call) HandOver(ctx context.Context, s *Slot) {
	if !c.HoldsSlot() {
		return
	}
	c.inFlight = false
	s.queue, s.total = c.queue, c.attempt.total
	if ctx.Done() != nil {
		s.ctx = ctx
		s.queue.engine.slots.add(s)
	}
}

// Free ends the attempt. It may be called many times, from any goroutine.
func (s *Slot) Free() {
	if s.queue == nil || s.freed.Swap(true) {
		return
	}
	if s.ctx != nil {
		s.queue.engine.slots.remove(s)
	}
	s.queue.endFlight(s.total)
}

// endFlight ends an attempt. It needs no lock, and takes one only if a call may be
// waiting for the slot.
func (q *hostQueue) endFlight(total *gate) {
	e := q.engine
	q.gate.done.Add(1)
	if total != nil {
		total.done.Add(1)
	}
	if q.gate.maxInFlight.Load() > 0 && e.busy.Load() > 0 || q.gate.ramped.Load() > 0 {
		gr, now := q.lock()
		q.gate.mark()
		q.guessGates[rampKey].mark()
		gr.unlock(now)
		if gr == &e.shared {
			return
		}
	}
	if total != nil && total.maxInFlight.Load() > 0 && e.busy.Load() > 0 {
		e.shared.tick()
	}
}

// lazySlots holds the slots whose contexts nothing watches yet. To watch one takes
// three allocations, and matters only once a call wants a slot.
type lazySlots struct {
	count atomic.Int32
	mu    sync.Mutex
	slots heap.Heap[*Slot, unordered]
}

// maxLazySlots bounds the memory of bodies that are abandoned with their contexts.
const maxLazySlots = 256

type unordered struct{}

func (unordered) Less(_, _ *Slot) bool { return false }
func (unordered) Index(s *Slot) *int32 { return &s.index }

func (l *lazySlots) add(s *Slot) {
	l.mu.Lock()
	l.slots.Put(s)
	n := l.count.Add(1)
	l.mu.Unlock()
	// A new waiter counts itself as busy before it reads count, so one of the two sees the other.
	if n >= maxLazySlots || s.queue.engine.busy.Load() > 0 {
		l.watch()
	}
}

func (l *lazySlots) remove(s *Slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.index > 0 {
		l.slots.Remove(s)
		l.count.Add(-1)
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
	l.count.Store(0)
	l.mu.Unlock()
	for _, s := range ended {
		s.Free()
	}
}
