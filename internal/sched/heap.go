package sched

import "container/heap"

// An order ranks the items of a ranking, and says where each keeps its place.
type order[T any] interface {
	less(a, b T) bool
	place(T) *int32
}

// A ranking is a heap whose items know their place, so that one can leave
// without a search. Places count from 1; 0 means absent.
type ranking[T any, O order[T]] []T

// first returns the least item, or the zero T if there is none.
func (r ranking[T, O]) first() (x T) {
	if len(r) > 0 {
		x = r[0]
	}
	return x
}

// put adds x, or moves it after its rank has changed.
func (r *ranking[T, O]) put(x T) {
	var o O
	if at := *o.place(x); at > 0 {
		heap.Fix(r, int(at-1))
	} else {
		heap.Push(r, x)
	}
}

// drop removes x if it is there.
func (r *ranking[T, O]) drop(x T) {
	var o O
	if at := *o.place(x); at > 0 {
		heap.Remove(r, int(at-1))
	}
}

func (r ranking[T, O]) Len() int { return len(r) }

func (r ranking[T, O]) Less(i, j int) bool {
	var o O
	return o.less(r[i], r[j])
}

func (r ranking[T, O]) Swap(i, j int) {
	var o O
	r[i], r[j] = r[j], r[i]
	*o.place(r[i]), *o.place(r[j]) = int32(i+1), int32(j+1)
}

func (r *ranking[T, O]) Push(x any) {
	var o O
	*r = append(*r, x.(T))
	*o.place(x.(T)) = int32(len(*r))
}

func (r *ranking[T, O]) Pop() any {
	var o O
	last := len(*r) - 1
	*o.place((*r)[last]) = 0
	clear((*r)[last:])
	*r = (*r)[:last]
	return nil
}
