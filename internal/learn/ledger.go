package learn

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A ledger lists our calls of the last period. Fixed window, sliding window or
// bucket, a quota has a call back one period after counting it. So if nobody
// else spends it, the ledger tells what is free without waiting for an answer.
type ledger struct {
	period  time.Duration // as stated, or else the longest reset seen
	lines   []line        // oldest first
	sum     float64
	dropped float64 // the sum of the lines that are no longer kept

	// The period may be a guess, and other clients may exist. The ledger is
	// trusted once the quota has run dry, all of it should have come back, and
	// it still shows no use that is not in the ledger.
	dryAt   float64 // how much had come back by then
	dried   bool
	trusted bool
	whole   bool // the last count showed no such use
}

// A line is what was counted from first to last. It comes back as late as last does.
type line struct {
	first, last meter.Time
	amount      float64
}

// No window is shorter than a second. A reset that always is shorter says when
// a bucket gains its next call.
const shortestWindow = 950 * time.Millisecond

// Calls within period/ledgerLines of each other share a line.
const ledgerLines = 256

func (l *ledger) add(at meter.Time, amount float64) {
	if l.period == 0 {
		return
	}
	l.sum += amount
	if n := len(l.lines); n > 0 && at-l.lines[n-1].first <= l.period/ledgerLines {
		last := &l.lines[n-1]
		last.last, last.amount = max(last.last, at), last.amount+amount
		return
	}
	// Lines outlive their period, for check's sake, until their room is needed.
	if len(l.lines) == cap(l.lines) {
		old, gone := l.expired(at - l.period/2)
		l.lines, l.sum, l.dropped = slices.Delete(l.lines, 0, old), l.sum-gone, l.dropped+gone
	}
	l.lines = append(l.lines, line{at, at, amount})
}

// expired returns how many lines have come back by t, and their sum.
func (l *ledger) expired(t meter.Time) (n int, sum float64) {
	for ; n < len(l.lines) && l.lines[n].last+l.period <= t; n++ {
		sum += l.lines[n].amount
	}
	return n, sum
}

// check compares the ledger with a sighting of a quota of that size.
func (l *ledger) check(s *sighting, size, flying float64, stated bool) {
	_, gone := l.expired(s.sent)
	l.whole = (stated || l.period >= shortestWindow) && size-s.left <= l.sum-gone+flying
	if !l.whole {
		l.distrust()
	} else if l.dried && l.dropped+gone-l.dryAt >= 0.9*size {
		l.trusted = true
	}
}

func (l *ledger) distrust() { l.dried, l.trusted = false, false }

func (l *ledger) ranDry(now meter.Time) {
	if !l.dried {
		_, gone := l.expired(now)
		l.dried, l.dryAt = true, l.dropped+gone
	}
}

// fallsTo returns when no more than amount will be out, or Never.
func (l *ledger) fallsTo(now meter.Time, amount float64) meter.Time {
	at, out := now, l.sum
	for i := 0; out > amount+epsilon; i++ {
		if i == len(l.lines) {
			return meter.Never
		}
		at, out = max(at, l.lines[i].last+l.period), out-l.lines[i].amount
	}
	return at
}

// next returns when the first line still out at t comes back.
func (l *ledger) next(t meter.Time) meter.Time {
	if n, _ := l.expired(t); n < len(l.lines) {
		return l.lines[n].last + l.period
	}
	return t + l.period
}
