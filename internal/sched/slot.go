package sched

import (
	"context"
	"sync"
	"sync/atomic"
)

// A Slot is an attempt's place under MaxInFlight, kept after its Call is over.
// The zero Slot holds nothing.
type Slot struct {
	q     *Queue
	total *gate
	ctx   context.Context // nil if it never ends
	freed atomic.Bool

	// The mutex of the set's unwatched guards these.
	place   int32
	unwatch func() bool
}

// HoldsSlot reports whether the attempt counts against a MaxInFlight.
func (c *Call) HoldsSlot() bool { return c.flying && c.ticket.slotted }

// Hand moves the attempt's slot, if it holds one, to s. That keeps it until Free
// is called or ctx ends.
func (c *Call) Hand(ctx context.Context, s *Slot) {
	if !c.HoldsSlot() {
		return
	}
	c.flying, s.q, s.total = false, c.ticket.q, c.ticket.total
	if ctx.Done() != nil {
		s.ctx = ctx
		s.q.set.slots.add(s)
	}
}

// Free ends the attempt. It may be called many times, from any goroutine.
func (s *Slot) Free() {
	if s.q == nil || !s.freed.CompareAndSwap(false, true) {
		return
	}
	if s.ctx != nil {
		s.q.set.slots.remove(s)
	}
	s.q.land(s.total)
}

// land ends an attempt. It locks only if someone waits who may want its slot.
func (q *Queue) land(total *gate) {
	q.gate.done.Add(1)
	if total != nil {
		total.done.Add(1)
	}
	if q.gate.slots.Load() > 0 && q.set.busy.Load() > 0 {
		gr, now := q.lock()
		gr.refreshLocked(now, &q.gate)
		gr.dispatchLocked(now)
		gr.mu.Unlock()
		if gr == &q.set.shared {
			return
		}
	}
	if total != nil && total.slots.Load() > 0 && q.set.busy.Load() > 0 {
		q.set.shared.tick()
	}
}

// unwatched holds the slots whose contexts nobody watches yet. Watching one takes
// three allocations, and matters only once a call wants a slot.
type unwatched struct {
	count atomic.Int32
	mu    sync.Mutex
	slots ranking[*Slot, anyOrder]
}

// maxUnwatched bounds the memory of bodies that are abandoned with their contexts.
const maxUnwatched = 256

type anyOrder struct{}

func (anyOrder) less(_, _ *Slot) bool { return false }
func (anyOrder) place(s *Slot) *int32 { return &s.place }

func (u *unwatched) add(s *Slot) {
	u.mu.Lock()
	u.slots.put(s)
	n := u.count.Add(1)
	u.mu.Unlock()
	// An arrival counts itself busy before it reads count, so one of the two sees the other.
	if n >= maxUnwatched || s.q.set.busy.Load() > 0 {
		u.watch()
	}
}

func (u *unwatched) remove(s *Slot) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if s.place > 0 {
		u.slots.drop(s)
		u.count.Add(-1)
	} else if s.unwatch != nil {
		s.unwatch()
	}
}

// watch frees the slots whose contexts have ended, and has the rest freed when
// theirs do. No group's lock may be held.
func (u *unwatched) watch() {
	var ended []*Slot
	u.mu.Lock()
	for _, s := range u.slots {
		if s.place = 0; s.ctx.Err() != nil {
			ended = append(ended, s)
		} else {
			s.unwatch = context.AfterFunc(s.ctx, s.Free)
		}
	}
	clear(u.slots)
	u.slots = u.slots[:0]
	u.count.Store(0)
	u.mu.Unlock()
	for _, s := range ended {
		s.Free()
	}
}
