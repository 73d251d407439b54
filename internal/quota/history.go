package quota

import (
	"slices"
	"sort"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A history lists our calls of the last period. Fixed window, sliding window or
// bucket, a quota has a call back one period after counting it. So if nobody
// else spends it, the history tells what is free without waiting for an answer.
type history struct {
	period  time.Duration
	entries []entry    // oldest first
	opened  meter.Time // the newest entry
	dropped float64    // the total of the entries that are no longer kept

	// The period may be a guess, and other clients may exist. So the history is
	// trusted only once the quota has run dry, all of it should have come back,
	// and the history is still whole.
	whole   bool // the last count showed no use that is not in it
	dry     bool
	dryBack float64 // how much had come back when it ran dry
	trusted bool
}

// An entry is some calls that were counted by one time.
type entry struct {
	at    meter.Time
	total float64 // of these calls and all before them
}

const (
	// Calls within period/historyEntries of each other share an entry.
	historyEntries = 256
	// No window is shorter than a second. A reset that always is says when a
	// bucket gains its next call.
	shortestWindow = 950 * time.Millisecond
)

// totalBefore returns the total of the entries before the nth.
func (h *history) totalBefore(n int) float64 {
	if n == 0 {
		return h.dropped
	}
	return h.entries[n-1].total
}

func (h *history) total() float64 { return h.totalBefore(len(h.entries)) }

// expired returns how many entries have come back by t.
func (h *history) expired(t meter.Time) int {
	return sort.Search(len(h.entries), func(i int) bool { return h.entries[i].at+h.period > t })
}

// back returns how much has come back by t, and out how much has not.
func (h *history) back(t meter.Time) float64 { return h.totalBefore(h.expired(t)) }
func (h *history) out(t meter.Time) float64  { return h.total() - h.back(t) }

// since returns how much was counted after t.
func (h *history) since(t meter.Time) float64 { return h.out(t + h.period) }

func (h *history) add(at meter.Time, amount float64) {
	if n := len(h.entries); n > 0 && at-h.opened <= h.period/historyEntries {
		h.entries[n-1] = entry{max(h.entries[n-1].at, at), h.total() + amount}
		return
	} else if n > 0 {
		at = max(at, h.entries[n-1].at)
	}
	// Entries outlive their period, since a reading tells of a time gone by.
	if len(h.entries) == cap(h.entries) {
		n := max(h.expired(at-h.period/2), len(h.entries)-4*historyEntries)
		h.dropped = h.totalBefore(n)
		h.entries = slices.Delete(h.entries, 0, n)
		h.entries = slices.Grow(h.entries, min(3*len(h.entries), historyEntries/2)) // so that few calls allocate
	}
	h.entries, h.opened = append(h.entries, entry{at, h.total() + amount}), at
}

// check compares the history with the newest reading of a quota of that size.
func (h *history) check(newest *reading, size, flying float64, stated bool) {
	back := h.back(newest.sent)
	h.whole = (stated || h.period >= shortestWindow) && size-newest.left <= h.total()-back+flying
	if !h.whole {
		h.dry, h.trusted = false, false
	} else if h.dry && back-h.dryBack >= 0.9*size {
		h.trusted = true
	}
}

// disbelieve takes a 429 as a sign of a client that is not always seen.
func (h *history) disbelieve() { h.dry, h.trusted = false, false }

func (h *history) ranDry(now meter.Time) {
	if !h.dry {
		h.dry, h.dryBack = true, h.back(now)
	}
}

// fallsTo returns when no more than amount is out, which may be long ago, or Never.
func (h *history) fallsTo(amount float64) meter.Time {
	back := h.total() - amount - epsilon
	if back <= h.dropped {
		return 0
	}
	if i := sort.Search(len(h.entries), func(i int) bool { return h.entries[i].total >= back }); i < len(h.entries) {
		return h.entries[i].at + h.period
	}
	return meter.Never
}

// next returns when the first entry still out at t comes back.
func (h *history) next(t meter.Time) meter.Time {
	if n := h.expired(t); n < len(h.entries) {
		return h.entries[n].at + h.period
	}
	return t + h.period
}
