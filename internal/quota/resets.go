package quota

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A reset is taken to be rounded up, and to mean what it says. This file notes when it proves
// to be rounded down or meaningless, and works out from resets how long the period is.

// resets is what is known of how a quota's resets are written.
type resets struct {
	timed     bool          // it gives a reset or a period
	blurred   bool          // the longest reset may be up to a second more than the period
	grain     time.Duration // of the latest; zero if it had none
	late      time.Duration // they are rounded down, and come up to this much later
	longest   time.Duration // as written, in whole seconds
	shortest  time.Duration // the period is no shorter
	ignored   bool          // they have proved not to mean what they seem to
	isBare    bool          // they are delays with no unit or period, and would be a minute at most in milliseconds
	inSeconds bool          // one has been seen to count down in seconds, or a probe has ruled out milliseconds
}

// correct returns r with its reset as it should be read.
func (t *resets) correct(r *throttle.Quota) throttle.Quota {
	corrected := *r
	corrected.Reset += t.late
	if t.ignored {
		corrected.Reset, corrected.Grain, corrected.Clock = 0, 0, 0
	}
	return corrected
}

// read returns r as a reading, after correcting it by what is known of q's resets.
func (q *quota) read(now meter.Time, a *Answer, r *throttle.Quota) reading {
	corrected := q.resets.correct(r)
	s := q.tracker.timing.place(a.SentAt, now, &corrected)
	s.seq, s.spent = q.tracker.seq, a.spent()
	if q.endsSooner(r.Clock, r.Reset) {
		s.due = min(s.due, q.window.seenAt+q.resets.longest)
	}
	return s
}

// endsSooner reports whether a reset, as written, is that of the current window and is rounded
// down. The window then ends one period after it was first seen, if not before.
func (q *quota) endsSooner(clock, reset time.Duration) bool {
	return q.resets.late > 0 && clock != 0 && clock+reset == q.window.end && q.window.period > 0
}

// noteReset learns what it can of how resets are written, and then returns r as a reading.
func (q *quota) noteReset(now meter.Time, a *Answer, r *throttle.Quota) reading {
	if r.Grain == time.Second && float64(r.Remaining) < q.size && q.tracker.timing.cameBefore(a, r) {
		q.resets.late = time.Second // rounded up, it would not have come while some is used
	}
	q.resets.longest = max(q.resets.longest, (r.Reset + time.Second - 1).Truncate(time.Second))
	s := q.read(now, a, r)
	// A count above the limit means that the limit and the reset are of some other quota.
	if q.resetMovedUp(a, &s) || q.limit != r.Limit && !q.resets.ignored {
		q.limit = min(q.limit, r.Limit)
		q.resets, q.history.period, q.slope, q.count.n = resets{ignored: true}, 0, slope{}, 0
		s = q.read(now, a, r)
	}
	q.noteUnit(a, r, &s)
	return s
}

// countdown is long enough for a reset in milliseconds to fall by more than clockMargin seems to be.
const countdown = 5 * time.Millisecond

// noteUnit looks for proof that resets are in seconds: a throttle shows one where it was a moment
// before, or any answer where it was some seconds before.
func (q *quota) noteUnit(a *Answer, r *throttle.Quota, s *reading) {
	t, low := &q.resets, q.count.lowest()
	isLater := q.count.n > 0 && low.seq < a.Mark.seq && s.counted >= low.counted+countdown
	isLong := q.window.end > 0 && s.counted >= q.window.seenAt+2*clockMargin && (s.due-q.window.end).Abs() <= clockMargin
	t.inSeconds = t.inSeconds || isLong || !s.spent && isLater && (s.due-low.due).Abs() <= clockMargin
	t.isBare = r.Grain == time.Second && r.Clock == 0 && r.Period == 0 && r.Reset <= 1000*time.Minute
}

func (t *resets) mayBeMilliseconds() bool { return t.isBare && !t.inSeconds }

// leastPeriod returns the period for a forecast, which must not refuse a call on a guess of the unit.
func (t *resets) leastPeriod() time.Duration {
	if t.mayBeMilliseconds() && t.shortest > longHold {
		return t.shortest / 1000
	}
	return t.shortest
}

// doubtsUnit reports whether the reset is far off only if it is in seconds.
func (q *quota) doubtsUnit() bool {
	return q.resets.mayBeMilliseconds() && q.count.lowest().isResetFar()
}

// millisecondsAt returns when the reset comes if it is in milliseconds. That is worth one probe if it may
// be, and is far off. A throttle proves the count, and not the unit of a time.
func (q *quota) millisecondsAt() meter.Time {
	if q.proof.verdict != enforced || !q.doubtsUnit() {
		return meter.Never
	}
	low := q.count.lowest()
	return low.counted + (low.due-low.counted)/1000
}

// failUnitProbe takes any answer. It reports whether that was the probe, and was throttled.
func (q *quota) failUnitProbe(a *Answer) bool {
	hasFailed := a.Result == Throttled && a.SentAt >= q.millisecondsAt()
	q.resets.inSeconds = q.resets.inSeconds || hasFailed
	return hasFailed
}

// clockMargin allows for servers whose clocks differ.
const clockMargin = 2 * time.Second

// resetMovedUp reports whether s puts the reset well before where an earlier reading did,
// although no less is used. No way of counting does that, so either s is of another quota,
// or the resets do not mean what they seem to, as when they are in milliseconds.
func (q *quota) resetMovedUp(a *Answer, s *reading) bool {
	low := q.count.lowest()
	isLater := s.left < low.left || s.left == low.left && (low.seq < a.Mark.seq || !low.spent && low.sent < s.sent)
	return q.unit == Calls && q.count.n > 0 && isLater && low.due != meter.Never &&
		s.due != meter.Never && s.soonest > s.counted && s.due+clockMargin < low.soonest
}

// notePeriod takes the period as stated, as a search has found it, or else as
// the longest reset seen.
func (q *quota) notePeriod(r *throttle.Quota, s *reading) {
	t := &q.resets
	t.grain, t.timed, t.blurred = r.Grain, r.Grain > 0 || r.Period > 0, r.Period == 0 && (r.Clock != 0 || t.late > 0)
	switch {
	case r.Period > 0:
		q.history.period, t.shortest = r.Period, r.Period
	case q.search.period > 0 && r.Reset <= q.search.period+time.Second:
		q.history.period = q.search.period
	case r.Grain > 0:
		longest := min(r.Wait()+r.Grain%time.Second, s.due-s.sent)
		q.history.period, t.shortest = max(q.history.period, longest), max(t.shortest, s.soonest-s.sent)
	}
}
