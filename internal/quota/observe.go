package quota

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// This file brings a quota up to date with an answer.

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
	least := min(q.stock, -q.rate*(now-q.stockAt).Seconds())
	amount, _ := q.land(now, a, a.spent() && !others)
	if q.unit == Calls {
		q.stock = max(q.stock, least) // a call that found it empty took nothing
	}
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

// hintFor returns an answer's hint, or zero if that is not about the quota that r reports. A long
// hint is about the spent quota with the latest reset, which is spentFor off.
func hintFor(r *throttle.Quota, hint, spentFor time.Duration) time.Duration {
	if r.Grain > 0 && r.Wait() < min(hint-time.Second, spentFor) {
		return 0
	}
	return hint
}

// see notes an answer that reported the quota, and any hint that was about it.
func (q *quota) see(now meter.Time, a *Answer, r *throttle.Quota, hint time.Duration) {
	s := q.noteReset(now, a, r)
	q.noteRivals(now, a, &s)
	*r = q.resets.correct(r)
	q.notePeriod(r, &s)
	amount, probe := q.land(now, a, a.spent())
	q.raiseCeiling(a, s.left, amount)
	if !a.spent() && s.left < q.amount(a.Charge) {
		q.refused(now, a, r, probe)
	}
	if hint > 0 && s.left < q.amount(a.Charge) {
		soonest := a.SentAt + hint - time.Second
		if s.due != meter.Never {
			soonest = min(soonest, s.soonest)
		}
		s.soonest, s.due, s.hinted = soonest, meter.Add(now, hint), true
	}
	q.heard, q.missed = now, 0
	if size := max(s.left+amount, 1); q.limit == 0 && size > q.size {
		q.size, q.slope = size, slope{}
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

// noteCount takes a reading's count, and what its fall says of the price of a call.
func (q *quota) noteCount(a *Answer, s *reading) {
	first := q.count.n == 0
	before := min(q.count.lowest().at(s.counted, q.rate), q.size)
	q.count.add(s, a.Mark.seq, q.rate)

	fall := before - q.count.lowest().at(s.counted, q.rate)
	if first || q.undeclared() && q.price.calls == 0 {
		const largeCall = 4096 // tokens; any more were most likely used earlier
		fall = min(q.size-s.left, largeCall*(1+q.inFlight()))
	}
	if first {
		q.lastSent, q.search.since = max(q.lastSent, a.SentAt), a.SentAt
	}
	switch {
	case !a.spent() && q.undeclared() && q.price.calls == 0:
		q.price.each = fall / (1 + q.inFlight()) // at no price, every call that waits would seem to fit
	case !a.spent():
	case q.undeclared() && q.price.calls > 0 && q.isContested(s.counted):
		// The fall is mostly other clients'. The less we sent, the dearer our calls would seem, and the less we would send.
	case q.undeclared():
		q.price.note(fall, q.inFlight())
		q.price.guess(float64(q.tracker.unmarked))
	case !first:
		q.price.note(fall, q.inFlight())
		// A rare caller would be charged with all that others spend between its calls.
		q.price.each = min(q.price.each, max(4*q.typical, q.size/100))
	}
}

// noteRefill weighs a reading for each way in which quota can return, and sets the rate by the best.
func (q *quota) noteRefill(now meter.Time, a *Answer, r *throttle.Quota, s *reading, amount float64) {
	if r.Grain > 0 && s.left < q.size {
		// A count of tokens may move only by whole calls.
		hidden := max(s.slack, 1, min(q.amount(a.Charge), q.size/50))
		q.slope.note(r, q.size, amount, hidden, now-a.SentAt)
	}
	gained := q.supply.note(s, q.count.lowest(), q.declared(), q.size, q.tracker.timing.mean)
	q.noteWindow(now, r, s, amount, gained)
	q.history.check(s, q.size, q.declared(), r.Period > 0)
	if gained && !q.resets.timed && q.size <= s.left+amount {
		q.search.since = a.SentAt // this call began a window
	}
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
	case q.window.state == slideAssumed && a.SentAt >= q.window.assumedAt:
		q.window.state = slideDoubted // other clients may have taken what the reset brought back
		return
	case probe && (q.blind() || q.search.out || a.SentAt >= q.overdueAt()):
		return // nothing had promised that it would fit
	}
	q.surprise(now)
	q.supply.forget()
	q.history.disbelieve()
	q.slope.disbelieve()
	q.search.disbelieve(a.SentAt)
}
