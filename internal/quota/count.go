package quota

import (
	"github.com/sluice/sluice/internal/meter"
)

// A count is the readings of a quota that may be the newest. Answers come out
// of order, so any that overlapped the last call could be; the lowest is the
// one that is safe to go by.
type count struct {
	readings [4]reading // in order of arrival, and so of what is left
	n        int
	// ceiling is the most that the count and all our answered calls have added up to.
	ceiling float64
}

func (c *count) lowest() *reading { return &c.readings[0] }

// at returns what was left of s, and has since come back at the given rate.
func (s *reading) at(t meter.Time, rate float64) float64 {
	return s.left + rate*(t-s.counted).Seconds()
}

// mayHaveResetBy reports whether the reset that s gave can have come by t.
func (s *reading) mayHaveResetBy(t meter.Time) bool { return s.due != meter.Never && t >= s.soonest }

// isResetFar reports whether s gave a reset that is too far off to wait for on the headers' word alone.
func (s *reading) isResetFar() bool {
	return s.due != meter.Never && s.due-s.counted > longHold && !s.hinted
}

// add takes the reading s, which the call numbered seq brought.
func (c *count) add(s *reading, seq uint64, rate float64) {
	kept := c.readings[:0]
	for i := range c.n {
		if old := &c.readings[i]; old.seq >= seq && old.at(s.counted, rate) < s.left {
			kept = append(kept, *old)
		}
	}
	if len(kept) == len(c.readings) {
		kept[len(kept)-1].seq = s.seq // a lower figure stands in for it
	} else {
		kept = append(kept, *s)
	}
	c.n = len(kept)
}

// spend allows for a call whose answer did not report the quota.
func (c *count) spend(amount float64) {
	for i := range c.n {
		c.readings[i].left -= amount
	}
}

// Some servers read the count as they answer, and not as the call comes. It then includes
// calls that are still in flight, and those show the same count.

// repeats reports whether an answer shows a count that has come before, and that had this call in it already.
// A test went when there seemed to be no room, so it is not excused.
func (q *quota) repeats(a *Answer, left float64) bool {
	low := q.count.lowest()
	isSame := q.count.n > 0 && left == low.left && a.Mark.seq <= low.seq
	return isSame && a.spent() && !q.isTest(a) && left+q.supply.spent+q.taken(a) <= q.count.ceiling
}

// raiseCeiling takes the count of an answer that has landed, and what its call took.
func (q *quota) raiseCeiling(a *Answer, left, taken float64) {
	low := q.count.lowest()
	hasRisen := q.count.n == 0 || left > low.left && a.Mark.seq > low.seq
	if hasRisen && q.size <= left+taken+q.declared() {
		left = max(left, q.size-taken) // this flight may have found it whole
	}
	q.count.ceiling = max(q.count.ceiling, left+q.supply.spent)
}

// A price is how much a quota falls for each call of ours. It is above what the
// calls declare when they declare nothing, or when another client spends too.
type price struct {
	each         float64
	fall, calls  float64 // in all, with the older part fading
	mostInFlight float64 // the most in flight of late
}

// note takes the fall that one answer showed. Over many more calls than are in
// flight, the errors of answers out of order cancel.
func (p *price) note(fall, flying float64) {
	p.fall += max(fall, 0)
	p.mostInFlight = max(p.mostInFlight, flying)
	p.calls++
	if p.calls >= 4*p.mostInFlight+32 {
		*p = price{p.fall / p.calls, p.fall / 2, p.calls / 2, p.mostInFlight * 0.9}
	}
}

// guess makes do with the calls so far. So many of the very first are still in
// flight, and the fall may or may not include theirs.
func (p *price) guess(unanswered float64) { p.each = p.fall / (p.calls + unanswered/2) }
