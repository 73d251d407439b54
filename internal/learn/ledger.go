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
	period time.Duration // as stated, or else the longest reset seen
	lines  []line        // oldest first
	sum    float64

	// The period may be a guess, and other clients may exist. The ledger is
	// trusted once the quota has run dry and, a period later, still shows no use
	// that is not in it.
	dryAt   meter.Time
	dried   bool
	trusted bool
}

// A line is what was counted from first to last. It comes back as late as last does.
type line struct {
	first, last meter.Time
	amount      float64
}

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
		l.lines, l.sum = slices.Delete(l.lines, 0, old), l.sum-gone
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

// check compares the ledger with a sighting that showed so much used.
func (l *ledger) check(s *sighting, used, flying float64) {
	if !l.dried || s.sent < l.dryAt {
		return
	}
	if _, gone := l.expired(s.sent); used > l.sum-gone+flying {
		l.dried, l.trusted = false, false
	} else if s.sent >= l.dryAt+l.period && l.period > 0 {
		l.trusted = true
	}
}

func (l *ledger) ranDry(now meter.Time) {
	if !l.dried {
		l.dried, l.dryAt = true, now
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
