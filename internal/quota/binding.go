package quota

import (
	"cmp"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Binding is the set of quotas that some calls spend.
type Binding struct{ quotas []*quota }

// ReadyAt returns the earliest time at which own may go, once ahead has gone. It
// changes nothing. With ahead zero, a time up to now means go, and a later one
// means ask again then, or at the next answer. It errs early, so that no call
// is refused that could have gone.
func (b *Binding) ReadyAt(now meter.Time, ahead, own meter.Charge) meter.Time {
	at := now
	for _, q := range b.quotas {
		if amount := q.amount(own); amount > 0 && q.binds() {
			at = max(at, q.earliest(now, q.amount(ahead), amount))
		}
	}
	return at
}

// Weight returns the largest fraction of any of the quotas that c takes.
func (b *Binding) Weight(c meter.Charge) (w float64) {
	for _, q := range b.quotas {
		w = max(w, q.amount(c)/q.size)
	}
	return w
}

func (q *quota) earliest(now meter.Time, ahead, amount float64) meter.Time {
	if ahead > 0 {
		return q.forecast(now, ahead+min(amount, q.size))
	}
	at := q.readyAt(now, amount)
	if at > now && q.inFlight() > 0 {
		// Any answer may bring better news, though none can hurry a reset.
		return min(at, max(now+q.tracker.link.soon(), q.forecast(now, min(amount, q.size))))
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
	at := meter.Never
	if q.resets.grain > 0 && (q.slope.holds() || !q.slope.refuted) {
		at = meter.Add(low.sent, meter.Seconds((amount-low.left-1)/q.slope.most))
	}
	if !q.slope.holds() {
		// All of it may come back at the reset, and again after each period.
		reset := min(low.soonest, q.testAt())
		if q.ledger.period > 0 {
			reset = min(reset, q.ledger.next(low.sent))
		}
		periods := math.Floor(max(short, 0) / q.size)
		at = min(at, meter.Add(reset, meter.Seconds(periods*q.resets.shortest.Seconds())))
	}
	if amount <= q.size {
		at = min(at, q.testAt())
	}
	return max(at, now)
}

// slowed reports whether a backlog would now last much longer than at the last review.
func (q *quota) slowed(now meter.Time) bool {
	if !q.binds() || q.free(now) >= q.size/2 {
		return false
	}
	next := q.earliest(now, 0, max(q.typical, 1)) - now
	wait := min(next/2+(q.forecast(now, 2*q.size)-now)/2, q.tracker.maxPause)
	if wait < time.Second || meter.Add(now, wait-wait/4)-time.Second < q.told {
		return false
	}
	q.told = meter.Add(now, wait)
	return true
}

// perSecond returns how many calls a second the quota allows, or zero if that is unknown.
func (q *quota) perSecond() float64 {
	rate := q.supply.rate
	switch {
	case q.rate > 0:
		rate = q.rate
	case q.ledger.period > 0 && q.scouts.run <= 0:
		rate = q.size / q.ledger.period.Seconds()
	}
	if q.unit != Calls {
		rate /= max(q.price.each, q.typical, 1)
	}
	return rate
}

// memory returns how long after its last use the quota is whole again, or untested for too long.
func (q *quota) memory() time.Duration {
	return min(cmp.Or(q.ledger.period, time.Minute), q.tracker.maxPause)
}

func (q *quota) restAt() meter.Time { return meter.Add(max(q.heard, q.lastSent), q.memory()) }
