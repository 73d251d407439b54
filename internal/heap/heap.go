// Package heap has priority queues whose items know their own index, so that an
// item can be moved or removed without a search.
package heap

import "container/heap"

// An Order ranks items, and says where each keeps its index. An index of 0 means
// that the item is absent. An Order has no fields: only its type is used.
type Order[T any] interface {
	Less(a, b T) bool
	Index(T) *int32
}

// A Heap is a binary heap. The item r[i] has the index i+1.
type Heap[T any, O Order[T]] []T

// First returns the least item, or the zero T if there is none.
func (h Heap[T, O]) First() (x T) {
	if len(h) > 0 {
		x = h[0]
	}
	return x
}

// Put adds x, or moves it after its rank has changed.
func (h *Heap[T, O]) Put(x T) {
	var o O
	if at := *o.Index(x); at > 0 {
		heap.Fix(h, int(at-1))
	} else {
		heap.Push(h, x)
	}
}

// Remove removes x if it is there.
func (h *Heap[T, O]) Remove(x T) {
	var o O
	if at := *o.Index(x); at > 0 {
		heap.Remove(h, int(at-1))
	}
}

// Len is for container/heap.
func (h Heap[T, O]) Len() int { return len(h) }

// Less is for container/heap.
func (h Heap[T, O]) Less(i, j int) bool {
	var o O
	return o.Less(h[i], h[j])
}

// Swap is for container/heap.
func (h Heap[T, O]) Swap(i, j int) {
	var o O
	h[i], h[j] = h[j], h[i]
	*o.Index(h[i]), *o.Index(h[j]) = int32(i+1), int32(j+1)
}

// Push is for container/heap.
func (h *Heap[T, O]) Push(x any) {
	var o O
	*h = append(*h, x.(T))
	*o.Index(x.(T)) = int32(len(*h))
}

// Pop is for container/heap.
func (h *Heap[T, O]) Pop() any {
	var o O
	last := len(*h) - 1
	*o.Index((*h)[last]) = 0
	clear((*h)[last:])
	*h = (*h)[:last]
	return nil
}
