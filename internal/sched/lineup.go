package sched

// A lineup ranks waiters, which mostly come in order. Those that do are kept in a
// run, where they come and go in constant time; the rest go in a heap. A place in
// the run is negative.
type lineup[O order[*waiter]] struct {
	run        []*waiter // with nil where one has left, but never at head or at the end
	head, live int32
	rest       ranking[*waiter, O]
}

func (l *lineup[O]) empty() bool { return l.live == 0 && len(l.rest) == 0 }

// first returns the least waiter, or nil.
func (l *lineup[O]) first() *waiter {
	var o O
	w := l.rest.first()
	if l.live > 0 && (w == nil || o.less(l.run[l.head], w)) {
		return l.run[l.head]
	}
	return w
}

// put adds w, or moves it after its rank has changed.
func (l *lineup[O]) put(w *waiter) {
	var o O
	if l.drop(w); l.live > 0 && o.less(w, l.run[len(l.run)-1]) {
		l.rest.put(w)
		return
	}
	if len(l.run) == cap(l.run) && int(l.live) <= len(l.run)/2 {
		l.closeGaps()
	}
	l.run = append(l.run, w)
	l.live++
	*o.place(w) = -int32(len(l.run))
}

func (l *lineup[O]) closeGaps() {
	var o O
	run := l.run[:0]
	for _, w := range l.run[l.head:] {
		if w != nil {
			run = append(run, w)
			*o.place(w) = -int32(len(run))
		}
	}
	clear(l.run[len(run):])
	l.run, l.head = run, 0
}

// drop removes w if it is there.
func (l *lineup[O]) drop(w *waiter) {
	var o O
	at := o.place(w)
	if *at >= 0 {
		l.rest.drop(w)
		return
	}
	l.run[-*at-1], *at = nil, 0
	if l.live--; l.live == 0 {
		l.run, l.head = l.run[:0], 0
		return
	}
	for l.run[l.head] == nil {
		l.head++
	}
	for l.run[len(l.run)-1] == nil {
		l.run = l.run[:len(l.run)-1]
	}
}
