package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A call that waits behind others, or for an answer, is told a time that errs early. So no call
// is refused that could have gone.

// earliest returns the soonest that a call of that amount can go, once so much has gone ahead of it.
func (q *quota) earliest(now meter.Time, ahead, amount float64, testing bool) meter.Time {
	soonest := func() meter.Time {
		if testing {
			return now // the test may show that the quota holds nothing
		}
		return q.forecast(now, ahead+min(amount, q.size))
	}
	if ahead > 0 {
		return soonest()
	}
	at := q.readyAt(now, amount, testing)
	if at > now && q.inFlight() > 0 {
		// Any answer may bring better news, though none can hurry a reset.
		return min(at, max(now+q.tracker.timing.soon(), soonest()))
	}
	return at
}

// forecast returns the soonest that so much can have gone, on the most hopeful
// view of the quota that the readings allow.
func (q *quota) forecast(now meter.Time, amount float64) meter.Time {
	low := q.count.lowest()
	short := amount - max(low.left, q.free(now)) - 1
	if short <= -1 || q.supply.steady && !q.slope.holds() {
		return now
	}
	at := q.millisecondsAt()
	if q.resets.grain > 0 && (q.slope.holds() || !q.slope.refuted) {
		at = min(at, meter.Add(low.sent, meter.Seconds((amount-low.left-1)/q.slope.most)))
	}
	if !q.slope.holds() {
		// All of it may come back at the reset, and again after each period.
		reset := min(low.soonest, q.overdueAt())
		if q.history.period > 0 {
			reset = min(reset, q.history.next(low.sent))
		}
		periods := math.Floor(max(short, 0) / q.size)
		at = min(at, meter.Add(reset, meter.Seconds(periods*q.resets.leastPeriod().Seconds())))
	}
	if amount <= q.size {
		at = min(at, q.overdueAt())
	}
	return max(at, now)
}

// slowed reports whether a backlog would now last much longer than at the last review.
func (q *quota) slowed(now meter.Time) bool {
	if !q.binds() || q.free(now) >= q.size/2 {
		return false
	}
	next := q.earliest(now, 0, max(q.typical, 1), false) - now
	wait := min(next/2+(q.forecast(now, 2*q.size)-now)/2, q.tracker.maxPause)
	if wait < time.Second || meter.Add(now, wait-wait/4)-time.Second < q.told {
		return false
	}
	q.told = meter.Add(now, wait)
	return true
}
