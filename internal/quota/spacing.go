package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A client that shares a quota cannot work out its share if the headers do not tell when quota
// returns, or if it returns so often that every client's count is out of date. Then the count
// alone sets the gap between calls: the less is left, the wider. Clients that see the same count
// keep the same gap, so they share evenly, and the count settles where they take what returns.
// That holds whatever the way of counting.

const (
	// With no time to go by, the gap is emptyGap when nothing is left. It halves for each call
	// that is left, or so many times over a whole quota if that is more.
	emptyGap = 16 * time.Second
	halvings = 14

	// A quota of more calls than this loses little to a margin, and is never raced for.
	mostRaced = 50
)

// A race is the gap between calls for a small quota with a short period. The number of clients
// is unknown, so the gap is learned as TCP learns its window: a throttle widens it by a factor,
// and each call that finds room adds a constant to the rate, which evens out the clients' shares.
// All clients join a race when they see the quota spent, or the winner would starve the rest.
type race struct {
	gap       float64    // when nothing is left, in the quota's own intervals; half that when all is
	widenedAt meter.Time // a throttle for a call that left before then is old news
	wins      int        // calls that have found room since
	ends      meter.Time // a marginTime after the quota was last seen spent
}

// note takes a reading of a quota of that size, which others spend too.
func (r *race) note(now meter.Time, s *reading, size float64) {
	const (
		first       = 2.5
		growth      = 1.2
		step        = 0.016 // of the quota's rate, for each quota's worth of calls, if that is up to ten
		mostPeriods = 3
	)
	switch {
	case s.left > 0:
		r.gap /= 1 + step*r.gap/size*min(10/size, 1) // a larger quota loses less by keeping clear
		r.wins++
		return
	case !r.isOn(now):
		*r = race{gap: min(first, size)}
	}
	r.ends = now + marginTime
	if !s.spent && s.sent >= r.widenedAt {
		// Throttles that come close together show a gap far too narrow, and cost calls their attempts.
		extra := first / 2 / float64(1+r.wins*r.wins)
		r.gap, r.widenedAt, r.wins = min(r.gap*growth+extra, mostPeriods*size), now, 0
	}
}

func (r *race) isOn(now meter.Time) bool { return r.gap >= 1 && now < r.ends }

// isRaced reports whether a race sets the gap between calls.
func (q *quota) isRaced(now meter.Time) bool {
	isSmall := q.resets.timed && q.history.period <= shortPeriod && q.size <= mostRaced
	return q.race.isOn(now) && now < q.rivals.seenUntil && isSmall
}

// spacedAt returns when the next call may go, and false unless the count sets the gap.
func (q *quota) spacedAt(now meter.Time, amount float64) (meter.Time, bool) {
	isUntimed := !q.resets.timed && q.rivals.signs >= enoughSigns
	if q.unit != Calls || !isUntimed && !q.isRaced(now) {
		return 0, false
	}
	left := max(q.count.lowest().left-q.declared()-amount+1, 0)
	// Gaps vary by the last digits of the time, or clients would fall into step at unequal shares.
	jitter := float64(q.lastSent%1009)/1009 - 0.5
	if !isUntimed {
		interval := max(q.resets.shortest, time.Second).Seconds() / q.size
		gap := q.race.gap * interval / (1 + left/q.size)
		return q.lastSent + meter.Seconds(gap*(1+jitter/5)), true
	}

	if q.limit > 0 {
		left *= max(halvings/q.size, 1)
	}
	// Throttles in a row mean a window that has yet to end.
	doublings := float64(min(max(q.throttles-1, 0), 2))
	gap := time.Duration(float64(emptyGap) * math.Exp2(doublings-left+jitter))
	// A bucket that refills fast would overflow during a sudden long gap.
	return q.lastSent + min(gap, max(4*q.lastGap, time.Second)), true
}
