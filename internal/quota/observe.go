package quota

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// land notes an answer that has left the flight. It returns what the call took,
// and whether it was the probe.
func (q *quota) land(now meter.Time, a *Answer, counted bool) (amount float64, probe bool) {
	probe = q.probing && a.SentAt >= q.probedAt
	q.probing = q.probing && !probe
	q.typical = float64(a.Charge.Of(unitNames[q.unit]))
	if counted {
		amount = q.amount(a.Charge)
		q.stock -= amount
		q.supply.spent += amount
		q.history.add(max(now-q.tracker.timing.lead, a.SentAt), amount)
	}
	return amount, probe
}

// miss notes an answer that did not report the quota. An answer that reported
// other quotas did not spend this one.
func (q *quota) miss(now meter.Time, a *Answer, others bool) {
	amount, _ := q.land(now, a, a.spent() && !others)
	if a.spent() {
		q.count.spend(amount)
		q.missed++
	}
}

// abandoned reports whether the downstream seems to have stopped reporting the quota.
func (q *quota) abandoned(now meter.Time) bool {
	const few, many = 3, 256
	return q.missed >= many || q.missed >= few && now >= min(q.count.lowest().due, q.heard+q.memory())
}

// read returns r as a reading, after correcting it by what is known of q's resets.
func (q *quota) read(now meter.Time, a *Answer, r *throttle.Quota) reading {
	corrected := q.resets.correct(r)
	s := q.tracker.timing.place(a.SentAt, now, &corrected)
	s.seq, s.spent = q.tracker.seq, a.spent()
	if q.endsSooner(r.Clock, r.Reset) {
		s.due = min(s.due, q.window.seenAt+q.resets.longest)
	} else if q.resets.late > 0 && r.Clock != 0 && q.window.period > 0 && !s.spent {
		// Others spent this window before we noticed it, so come earlier for the next.
		s.due = min(s.due, max(s.due-time.Second, s.counted+q.resets.longest-time.Second/3))
	}
	return s
}

// endsSooner reports whether a reset, as written, is that of the current window and is rounded
// down. The window then ends one period after it was first seen, if not before.
func (q *quota) endsSooner(clock, reset time.Duration) bool {
	return q.resets.late > 0 && clock != 0 && clock+reset == q.window.end && q.window.period > 0
}

// see notes an answer that reported the quota.
func (q *quota) see(now meter.Time, a *Answer, r *throttle.Quota) {
	if r.Reset <= 0 && r.Grain == time.Second && float64(r.Remaining) < q.size {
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
	q.noteRivals(now, a, &s)
	*r = q.resets.correct(r)
	q.notePeriod(r, &s)
	amount, probe := q.land(now, a, a.spent())
	if !a.spent() && s.left < q.amount(a.Charge) {
		q.refused(now, a, r, probe)
	}
	if a.Hint > 0 && s.left < q.amount(a.Charge) {
		s.soonest, s.due, s.hinted = min(s.soonest, a.SentAt+a.Hint-time.Second), meter.Add(now, a.Hint), true
	}
	q.heard, q.missed = now, 0
	if size := max(s.left+amount, 1); q.limit == 0 && size > q.size {
		q.size, q.slope = size, slope{}
	}
	if probe {
		// A fixed window that has just begun is nearly unused.
		q.resets.partial = q.size-s.left > amount+q.inFlight()+q.size/4
	}
	carried := q.carried(now)
	q.noteCount(a, &s)
	q.noteRefill(now, a, r, &s, amount)

	stock := q.count.lowest().at(now, q.rate)
	if q.window.slides() && s.spent && now >= q.rivals.seenUntil {
		stock = q.withFraction(stock, carried)
	}
	q.stock, q.stockAt = stock, now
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

func (q *quota) noteCount(a *Answer, s *reading) {
	first := q.count.n == 0
	before := min(q.count.lowest().at(s.counted, q.rate), q.size)
	q.count.add(s, a.Mark.seq, q.rate)

	fall := before - q.count.lowest().at(s.counted, q.rate)
	if first {
		const largeCall = 4096 // tokens; any more were most likely used earlier
		fall = min(q.size-s.left, largeCall*(1+q.inFlight()))
		q.lastSent, q.search.since = max(q.lastSent, a.SentAt), a.SentAt
	}
	switch {
	case !a.spent():
	case q.undeclared():
		q.price.note(fall, q.inFlight())
		q.price.guess(float64(q.tracker.unmarked))
	case !first:
		q.price.note(fall, q.inFlight())
		// A rare caller would be charged with all that others spend between its calls.
		q.price.each = min(q.price.each, max(4*q.typical, q.size/100))
	}
}

func (q *quota) noteRefill(now meter.Time, a *Answer, r *throttle.Quota, s *reading, amount float64) {
	if r.Grain > 0 && s.left < q.size {
		// A count of tokens may move only by whole calls.
		hidden := max(s.slack, 1, min(q.amount(a.Charge), q.size/50))
		q.slope.note(r, q.size, amount, hidden, now-a.SentAt)
	}
	gained := q.supply.note(s, q.count.lowest(), q.declared(), q.size, q.tracker.timing.mean)
	q.noteWindow(now, r, s, amount, gained)
	q.history.check(s, q.size, q.declared(), r.Period > 0)
	isLook := q.search.out && q.search.trial == 0
	q.search.note(a.SentAt, gained && (!isLook || q.early(s)), gained)

	if q.unit != Calls {
		q.supply.forget() // it was measured in estimates
	}
	q.rate = 0
	switch {
	case q.slope.holds():
		q.rate = max(q.slope.least, min(q.supply.rate, q.slope.most))
	case q.window.rate(q.size) > 0:
		q.rate = q.window.rate(q.size)
	case q.supply.steady:
		q.rate = q.supply.rate
	}
}

// refused learns from a 429 for a call that we had thought would fit.
func (q *quota) refused(now meter.Time, a *Answer, r *throttle.Quota, probe bool) {
	switch {
	case q.count.n == 0 || a.Mark.seq == 0:
		return // it left before we knew
	case q.isTest(a) || q.proof.verdict == unenforced:
		return // it went whether or not it would fit
	case probe && q.refillAt(q.needs(q.amount(a.Charge))) <= a.SentAt:
		q.slope.refuted = true
		return
	case probe && r.Grain > 0 && r.Reset <= 0 && q.resets.late == 0:
		q.resets.late = min(r.Grain, time.Second)
		return
	case probe && q.endsSooner(r.Clock, r.Reset-q.resets.late) && a.SentAt >= q.window.seenAt+q.resets.longest:
		q.resets.longest += time.Second // the start of a window has never been seen
		return
	case q.window.state == slideAssumed && a.SentAt >= q.window.assumedAt:
		q.window.state = slideDoubted // other clients may have taken what the reset brought back
		return
	case probe && (q.blind() || a.SentAt >= q.overdueAt()):
		return // nothing had promised that it would fit
	}
	q.surprise(now)
	q.supply.forget()
	q.history.disbelieve()
	q.slope.disbelieve()
	q.search.disbelieve()
}

// resets is what is known of how a quota's resets are written.
type resets struct {
	timed    bool          // it gives a reset or a period
	blurred  bool          // the longest reset may be up to a second more than the period
	partial  bool          // the last brought back only part of the quota
	grain    time.Duration // of the latest; zero if it had none
	late     time.Duration // they are rounded down, and come up to this much later
	longest  time.Duration // as written, in whole seconds
	shortest time.Duration // the period is no shorter
	ignored  bool          // they have proved not to mean what they seem to
}

// correct returns r with its reset as it should be read.
func (t *resets) correct(r *throttle.Quota) throttle.Quota {
	corrected := *r
	corrected.Reset += t.late
	if t.late > 0 && r.Clock != 0 && r.Period == 0 {
		corrected.Period = t.longest // a window's first call shows its whole length
	}
	if t.ignored {
		corrected.Reset, corrected.Grain, corrected.Clock = 0, 0, 0
	}
	return corrected
}
