package heap

import "iter"

// A Run is a priority queue for items that mostly arrive in order. Those that do are
// kept in a sorted slice, where they come and go in constant time. The rest go in a
// Heap. An item in the slice has a negative index.
type Run[T any, O Order[*T]] struct {
	sorted     []*T // nil where an item has left, but never at head or at the end
	head, live int32
	rest       Heap[*T, O]
}

// Empty reports whether r has no items.
func (r *Run[T, O]) Empty() bool { return r.live == 0 && len(r.rest) == 0 }

// Cap returns how many items r has memory for.
func (r *Run[T, O]) Cap() int { return cap(r.sorted) + cap(r.rest) }

// First returns the least item, or nil.
func (r *Run[T, O]) First() *T {
	var o O
	x := r.rest.First()
	if r.live > 0 && (x == nil || o.Less(r.sorted[r.head], x)) {
		return r.sorted[r.head]
	}
	return x
}

// All yields the items, in no set order.
func (r *Run[T, O]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for _, part := range [][]*T{r.rest, r.sorted[r.head:]} {
			for _, x := range part {
				if x != nil && !yield(x) {
					return
				}
			}
		}
	}
}

// Put adds x, or moves it after its rank has changed.
func (r *Run[T, O]) Put(x *T) {
	var o O
	r.Remove(x)
	if r.live > 0 && o.Less(x, r.sorted[len(r.sorted)-1]) {
		r.rest.Put(x)
		return
	}
	if len(r.sorted) == cap(r.sorted) && int(r.live) <= len(r.sorted)/2 {
		r.closeGaps()
	}
	r.sorted = append(r.sorted, x)
	r.live++
	*o.Index(x) = -int32(len(r.sorted))
}

func (r *Run[T, O]) closeGaps() {
	var o O
	packed := r.sorted[:0]
	for _, x := range r.sorted[r.head:] {
		if x != nil {
			packed = append(packed, x)
			*o.Index(x) = -int32(len(packed))
		}
	}
	clear(r.sorted[len(packed):])
	r.sorted, r.head = packed, 0
}

// Remove removes x if it is there.
func (r *Run[T, O]) Remove(x *T) {
	var o O
	index := o.Index(x)
	if *index >= 0 {
		r.rest.Remove(x)
		return
	}
	r.sorted[-*index-1] = nil
	*index = 0
	r.live--
	if r.live == 0 {
		r.sorted, r.head = r.sorted[:0], 0
		return
	}
	for r.sorted[r.head] == nil {
		r.head++
	}
	for r.sorted[len(r.sorted)-1] == nil {
		r.sorted = r.sorted[:len(r.sorted)-1]
	}
}
