package fair

import "iter"

// Newest returns the newest member of e's flow, which may be e's own call.
func (s *Set[C, R]) Newest(e *Entry[C, R]) C { return e.linkAt(s.layer).flow.newest.Call }

// NewerThan yields the members of e's flow that joined behind it, the newest first.
func (s *Set[C, R]) NewerThan(e *Entry[C, R]) iter.Seq[C] {
	return func(yield func(C) bool) {
		other := e.linkAt(s.layer).flow.newest
		for other != e && yield(other.Call) {
			other = other.linkAt(s.layer).prev
		}
	}
}

// Swap has two entries change places. They must have one Class, be members of the same Sets,
// and each stand in a line. The order in which they joined stays as it was.
func (e *Entry[C, R]) Swap(other *Entry[C, R]) {
	mine, theirs := e.linkAt(e.lineLayer).flow.set, other.linkAt(other.lineLayer).flow.set
	e.leaveLine()
	other.leaveLine()
	myPlace, theirPlace := e.place(), other.place()
	e.makeRare().shift, other.makeRare().shift = theirPlace-e.Arrival, myPlace-other.Arrival
	e.Seq, other.Seq = other.Seq, e.Seq
	theirs.Enqueue(e)
	mine.Enqueue(other)
}
