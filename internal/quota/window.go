package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A window follows a quota from one reset to the next, to test whether it is a sliding-window
// counter. That counts this window's calls and a fading share of the last window's, so its reset
// brings back nothing at once. The last window's calls then return evenly, and ours are paced to match.
type window struct {
	end    time.Duration // by the clock that resets are written in
	seenAt meter.Time    // when it had surely begun
	period time.Duration // the least time from one end to the next

	current, last float64 // what our calls took in this window, and in the one before

	state     windowState
	assumedAt meter.Time
}

type windowState uint8

const (
	slideUnknown windowState = iota
	slideAssumed             // a reset brought back only a part
	slideProved              // and then more came back before the next reset
	slideDoubted             // a throttle came first
	slideRefuted             // the reset moved before it had come
)

// slides reports whether the quota is taken to be a sliding-window counter.
func (w *window) slides() bool { return w.state == slideAssumed || w.state == slideProved }

// hasWindows reports whether the quota's reset stays put until it comes, for all that is known.
func (q *quota) hasWindows() bool {
	// In whole seconds, a short reset is too coarse to be seen moving.
	isShortBucket := q.history.period <= shortPeriod && q.supply.trickles && !q.window.slides()
	return !q.slope.holds() && !isShortBucket && q.window.state != slideRefuted && q.count.lowest().due != meter.Never
}

// isFixedWindow reports whether all of the quota comes back at its reset, for all that is known.
func (q *quota) isFixedWindow() bool { return q.hasWindows() && !q.window.slides() }

// rate returns how fast our own calls come back to a quota of that size, or zero if it does not slide.
func (w *window) rate(size float64) float64 {
	if w.period == 0 || !w.slides() {
		return 0
	}
	return min(w.last, size) / w.period.Seconds()
}

// A count hides a fraction of a call. A bucket keeps what we leave of that, but a sliding-window
// counter loses it in every window: a tenth of a quota of ten. So while nobody else spends the
// counter, what earlier counts showed of the fraction is carried forward.

// carried returns the stock by the earlier counts alone. Until a whole window is used it lags a
// little, so that a count soon shows a call to spare, and with that how large the fraction is.
func (q *quota) carried(now meter.Time) float64 {
	rate := q.rate
	if q.window.last < q.size {
		rate *= 0.97
	}
	return q.stock + rate*(now-q.stockAt).Seconds()
}

// withFraction adds the hidden fraction to a stock that goes by the latest count. That count
// is dated as late as it can have been taken, and a small part of that caution is taken back too.
func (q *quota) withFraction(stock, carried float64) float64 {
	stock += q.rate * q.tracker.timing.spread().Seconds() / 8
	if carried > stock+2 {
		return stock // the earlier counts were far out, as after a pause
	}
	return min(max(stock, carried), stock+1)
}

// noteWindow takes a reading from a call that took amount. gained says that it proved a gain.
func (q *quota) noteWindow(now meter.Time, r *throttle.Quota, s *reading, amount float64, gained bool) {
	w, reset := &q.window, r.Reset-q.resets.late
	end, blur := r.Clock+reset, r.Grain/2
	if r.Clock == 0 {
		end, blur = s.sent+reset, r.Grain+q.tracker.timing.mean
	}
	step := end - w.end
	switch {
	case r.Grain == 0 || r.Refills && !q.slope.refuted || r.Clock == 0 && q.history.period <= shortPeriod:
		return // nothing tells one window from the next
	case w.end == 0 || step > blur:
		q.nextWindow(end, blur, s)
	case step < -blur:
		w.last += amount // a late answer
		return
	default:
		if gained && (w.slides() || w.state == slideDoubted && q.carriesOver(s)) {
			w.state = slideProved
		}
	}
	w.current += amount
	if w.state == slideUnknown && w.period > 0 && w.last > 0 && q.carriesOver(s) {
		w.state, w.assumedAt = slideAssumed, now
	}
}

// nextWindow notes a reset that is later than the last. blur is how far off either may be.
func (q *quota) nextWindow(end, blur time.Duration, s *reading) {
	w, longest := &q.window, q.history.period
	step, first := end-w.end, w.end == 0
	if q.search.period == 0 {
		longest -= time.Second // rounding may have added that
	}
	w.end, w.seenAt, w.current, w.last = end, s.counted, 0, w.current
	switch {
	case first:
		return
	case step < max(longest-blur, shortestWindow):
		w.state = slideRefuted // the reset of a bucket or a sliding log moves a little at a time
		return
	case w.period == 0 || step < w.period:
		w.period = step
	}
}

// carriesOver reports whether a reading shows too much use for a fixed window, and either
// just what a counter would, or too much or too little for a sliding log of our calls.
func (q *quota) carriesOver(s *reading) bool {
	used, w, h := q.size-s.left, &q.window, &q.history
	if used <= w.current+q.declared()+q.size/4 {
		return false
	}
	// In whole seconds, the resets of a sliding log or a bucket look like short windows too. But those are rounded up.
	if w.period <= shortPeriod {
		return q.resets.late > 0
	}
	// Well into a window, a log fits the counter's sum only if traffic is even. Its calls then return evenly too.
	toGo := (s.due - s.counted).Seconds() / w.period.Seconds()
	if toGo < 0.75 && math.Abs(used-w.current-w.last*toGo) <= 1 {
		return true
	}
	most := h.since(s.sent-w.period) + q.declared()
	least := h.since(s.counted+2*q.tracker.timing.mean-max(w.period-2*time.Second, shortestWindow)) - q.declared()
	return used > most+1 || used < least-1
}
