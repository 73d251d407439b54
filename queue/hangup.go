package queue

import "math/bits"

// A caller who can cancel, and sets no deadline, shows its patience only by hanging up. In a
// long line the oldest such call is about to, and allowance spent on it is wasted. So while
// most of them hang up, the newest takes the turn of the oldest. Other calls keep their places.

// hangUps records how the latest waiters that may hang up have ended.
type hangUps struct {
	history     uint32 // a bit for each, the latest lowest, set if its caller hung up
	newestFirst bool
}

// add records one ending. To serve the newest first saves many of the calls, so the order
// returns only once callers have stopped hanging up altogether.
func (h *hangUps) add(hungUp bool) {
	const recent = 16
	h.history <<= 1
	if hungUp {
		h.history |= 1
	}
	h.newestFirst = h.history != 0 && (h.newestFirst || bits.OnesCount32(h.history%(1<<recent)) > recent/2)
}

// noteEnding records how a waiter that may hang up has ended, before or after it left. The
// record lasts as long as any call waits.
func (q *hostQueue) noteEnding(hungUp bool) {
	if q.gate.waits != nil {
		q.gate.waits.hangUps.add(hungUp)
	}
}

// preferNewest gives the turn of w, which could leave now, to the newest call like it. It
// reports whether it has.
func (q *hostQueue) preferNewest(w *waiter, p *path) bool {
	if !w.mayHangUp || !q.gate.waits.hangUps.newestFirst {
		return false
	}
	narrowest := p[0]
	for l := 1; narrowest == nil; l++ {
		narrowest = p[l]
	}
	const looks = 64 // bounds the time spent on calls of other kinds
	seen := 0
	for other := range narrowest.waits.NewerThan(&w.Entry) {
		// A retry comes back to its old place, which a swap may have given to w. To swap
		// those two would change nothing, and dispatch would never end.
		if other.mayHangUp && !other.backingOff && other.path() == *p && w.Before(&other.Entry) {
			w.swapWith(other, p)
			return true
		}
		seen++
		if seen == looks {
			break
		}
	}
	return false
}

// swapWith has two waiters that share a flow and a path change places.
func (w *waiter) swapWith(other *waiter, p *path) {
	w.Swap(&other.Entry)
	for _, g := range p {
		switch {
		case g == nil:
		case g.waits.candidate == w:
			g.waits.candidate = other
		case g.waits.candidate == other:
			g.waits.candidate = w
		}
	}
}
