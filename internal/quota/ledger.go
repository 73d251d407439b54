package quota

import (
	"slices"
	"sort"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A ledger lists our calls of the last period. Fixed window, sliding window or
// bucket, a quota has a call back one period after counting it. So if nobody
// else spends it, the ledger tells what is free without waiting for an answer.
type ledger struct {
	period  time.Duration
	lines   []line     // oldest first
	opened  meter.Time // the newest line
	dropped float64    // the total of the lines that are no longer kept

	// The period may be a guess, and other clients may exist. So the ledger is
	// trusted only once the quota has run dry, all of it should have come back,
	// and the ledger is still whole.
	whole   bool // the last count showed no use that is not in it
	dry     bool
	dryBack float64 // how much had come back when it ran dry
	trusted bool
	upsets  float64 // having been wrong, it must stay whole for this many more periods
}

// A line is some calls that were counted by one time.
type line struct {
	at    meter.Time
	total float64 // of these calls and all before them
}

const (
	// Calls within period/ledgerLines of each other share a line.
	ledgerLines = 256
	maxUpsets   = 32
	// No window is shorter than a second. A reset that always is says when a
	// bucket gains its next call.
	shortestWindow = 950 * time.Millisecond
)

// totalBefore returns the total of the lines before the nth.
func (l *ledger) totalBefore(n int) float64 {
	if n == 0 {
		return l.dropped
	}
	return l.lines[n-1].total
}

func (l *ledger) total() float64 { return l.totalBefore(len(l.lines)) }

// expired returns how many lines have come back by t.
func (l *ledger) expired(t meter.Time) int {
	return sort.Search(len(l.lines), func(i int) bool { return l.lines[i].at+l.period > t })
}

// back returns how much has come back by t, and out how much has not.
func (l *ledger) back(t meter.Time) float64 { return l.totalBefore(l.expired(t)) }
func (l *ledger) out(t meter.Time) float64  { return l.total() - l.back(t) }

func (l *ledger) add(at meter.Time, amount float64) {
	if n := len(l.lines); n > 0 && at-l.opened <= l.period/ledgerLines {
		l.lines[n-1] = line{max(l.lines[n-1].at, at), l.total() + amount}
		return
	} else if n > 0 {
		at = max(at, l.lines[n-1].at)
	}
	// Lines outlive their period, since a sighting tells of a time gone by.
	if len(l.lines) == cap(l.lines) {
		n := max(l.expired(at-l.period/2), len(l.lines)-4*ledgerLines)
		l.dropped = l.totalBefore(n)
		l.lines = slices.Delete(l.lines, 0, n)
	}
	l.lines, l.opened = append(l.lines, line{at, l.total() + amount}), at
}

// check compares the ledger with the newest sighting of a quota of that size, and the lowest.
func (l *ledger) check(newest, lowest *sighting, size, flying float64, stated bool) {
	back := l.back(newest.sent)
	out := l.total() - back
	l.whole = (stated || l.period >= shortestWindow) && size-newest.left <= out+flying
	// A crowd in flight could hide another client, so it earns no trust.
	plain := size-lowest.left <= out+min(flying, size/10)
	if !l.whole {
		l.distrust()
	} else if l.dry && plain && back-l.dryBack >= (0.9+l.upsets)*size {
		l.trusted = true
	}
}

func (l *ledger) distrust() {
	if l.trusted {
		l.upsets = min(2*l.upsets+2, maxUpsets)
	}
	l.dry, l.trusted = false, false
}

// disbelieve takes a 429 as a sign of a client that is not always seen.
func (l *ledger) disbelieve() { l.dry, l.trusted, l.upsets = false, false, maxUpsets }

func (l *ledger) ranDry(now meter.Time) {
	if !l.dry {
		l.dry, l.dryBack = true, l.back(now)
	}
}

// fallsTo returns when no more than amount is out, which may be long ago, or Never.
func (l *ledger) fallsTo(amount float64) meter.Time {
	back := l.total() - amount - epsilon
	if back <= l.dropped {
		return 0
	}
	if i := sort.Search(len(l.lines), func(i int) bool { return l.lines[i].total >= back }); i < len(l.lines) {
		return l.lines[i].at + l.period
	}
	return meter.Never
}

// next returns when the first line still out at t comes back.
func (l *ledger) next(t meter.Time) meter.Time {
	if n := l.expired(t); n < len(l.lines) {
		return l.lines[n].at + l.period
	}
	return t + l.period
}
