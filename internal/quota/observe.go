package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// Doubt fades over so many calls or so much time, whichever is the longer.
const (
	doubtCalls = 1000
	doubtTime  = time.Minute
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
		q.ledger.add(max(now-q.tracker.link.lead, a.SentAt), amount)
		q.doubt *= 1 - min(1.0/doubtCalls, float64(now-q.heard)/float64(doubtTime))
	}
	return amount, probe
}

// miss notes an answer that did not report the quota. One that reported others
// did not spend it. It returns whether the provider seems to have dropped the quota.
func (q *quota) miss(now meter.Time, a *Answer, others bool) (gone bool) {
	amount, _ := q.land(now, a, !a.Rejected && !others)
	if a.Rejected {
		return false
	}
	q.count.spend(amount)
	q.missed++
	const few, many = 3, 256
	return q.missed >= many || q.missed >= few && now >= min(q.count.lowest().due, q.heard+q.memory())
}

// see notes an answer that reported the quota. It corrects r by what it knows.
func (q *quota) see(now meter.Time, a *Answer, r *throttle.Quota) {
	if q.resets.inMilliseconds(now, a, r) {
		q.ledger.period, q.resets.shortest, q.slope, q.count.n = 0, 0, slope{}, 0
	}
	if r.Reset == 0 && r.Grain == time.Second && r.Clock == 0 && float64(r.Remaining) < q.size {
		q.resets.late = time.Second // rounded up, it would not be zero while some is used
	}
	r.Reset, r.Grain = q.resets.scale(r.Reset)+q.resets.late, q.resets.scale(r.Grain)
	s := q.tracker.link.place(a.SentAt, now, r)
	s.seq = q.tracker.seq
	q.notePeriod(r, &s)
	amount, probe := q.land(now, a, !a.Rejected)
	if a.Rejected && s.left < q.amount(a.Charge) {
		q.refused(now, a, r, probe)
	}
	q.heard, q.missed = now, 0
	if size := max(s.left+amount, 1); q.limit == 0 && size > q.size {
		q.size, q.slope = size, slope{}
	}
	if probe {
		// A fixed window that has just begun is nearly unused.
		q.resets.partial = q.size-s.left > amount+q.inFlight()+q.size/4
		if q.resets.partial && r.Reset+r.Grain >= q.ledger.period {
			q.count.rolling = !a.Rejected
		}
	}
	q.noteCount(a, r, &s, amount)
	q.noteRefill(now, a, r, &s, amount)

	stock := q.count.lowest().at(now, q.rate)
	if a.SentAt < q.fullAt {
		// A bucket that has been full since the call left has spilt some of its refill.
		stock = min(stock, q.stock+q.rate*(now-q.stockAt).Seconds())
	}
	q.stock, q.stockAt = stock, now
}

// notePeriod takes the period as stated, as scouts have found it, or else as
// the longest reset seen.
func (q *quota) notePeriod(r *throttle.Quota, s *sighting) {
	t := &q.resets
	t.grain, t.timed, t.blurred = r.Grain, r.Grain > 0 || r.Period > 0, r.Period == 0 && (r.Clock != 0 || t.late > 0)
	switch {
	case r.Period > 0:
		q.ledger.period, t.shortest = r.Period, r.Period
	case q.scouts.period > 0 && r.Reset <= q.scouts.period+time.Second:
		q.ledger.period = q.scouts.period
	case r.Grain > 0:
		longest := min(r.Wait()+r.Grain%time.Second, s.due-s.sent)
		q.ledger.period, t.shortest = max(q.ledger.period, longest), max(t.shortest, s.soonest-s.sent)
	}
}

func (q *quota) noteCount(a *Answer, r *throttle.Quota, s *sighting, amount float64) {
	first := q.count.n == 0
	before := min(q.count.lowest().at(s.counted, q.rate), q.size)
	q.count.add(s, a.Mark.seq, q.rate)

	fall := before - q.count.lowest().at(s.counted, q.rate)
	if first {
		const largeCall = 4096 // tokens; any more were most likely used earlier
		fall = min(q.size-s.left, largeCall*(1+q.inFlight()))
		q.pulse.first, q.lastSent, q.scouts.since = r.Remaining, max(q.lastSent, a.SentAt), a.SentAt
	} else if !a.Rejected {
		q.pulse.note(r, amount, q.inFlight() > 0)
	}
	switch {
	case a.Rejected:
	case q.undeclared():
		q.price.note(fall, q.inFlight())
		q.price.guess(float64(q.tracker.unmarked))
	case !first:
		q.price.note(fall, q.inFlight())
		// A rare caller would be charged with all that others spend between its calls.
		q.price.each = min(q.price.each, max(4*q.typical, q.size/100))
	}
}

func (q *quota) noteRefill(now meter.Time, a *Answer, r *throttle.Quota, s *sighting, amount float64) {
	if held := q.slope.holds(); r.Grain > 0 && s.left < q.size {
		if q.slope.note(r, q.size, amount, now-a.SentAt); held && !q.slope.holds() {
			q.supply.forget()
		}
	}
	gained := q.supply.note(s, q.count.lowest(), q.declared(), q.size, q.tracker.link.mean)
	q.ledger.check(s, q.count.lowest(), q.size, q.declared(), r.Period > 0)
	if q.scouts.out && q.scouts.trial == 0 {
		gained = gained && q.early(s)
	}
	q.scouts.note(a.SentAt, gained)

	if q.unit != Calls {
		q.supply.forget() // it was measured in estimates
	}
	switch q.rate = 0; {
	case q.slope.holds():
		q.rate = max(q.slope.least, min(q.supply.rate, q.slope.most))
	case q.supply.steady:
		q.rate = q.supply.rate
	}
}

// refused learns from a 429 for a call that we had thought would fit.
func (q *quota) refused(now meter.Time, a *Answer, r *throttle.Quota, probe bool) {
	q.pulse.moved = true
	switch {
	case q.count.n == 0 || a.Mark.seq == 0:
		return // it left before we knew
	case probe && r.Grain > 0 && r.Reset <= 0 && q.resets.late == 0:
		q.resets.late = min(r.Grain, time.Second)
		return
	case probe && (q.blind() || a.SentAt >= q.testAt()):
		return // nothing had promised that it would fit
	case a.SentAt >= q.doubtAt:
		q.doubt, q.doubtAt = 1.5*q.doubt, now // what the last mistake taught was not enough
	}
	most := q.size / 5 // what a window leaves unspent is lost, but a bucket loses nothing
	if q.rate > 0 || q.scouts.run > 0 {
		most = q.size / 2
	}
	q.doubt = min(q.doubt+q.amount(a.Charge), max(q.doubt/1.5, math.Floor(most)))
	q.supply.forget()
	q.ledger.disbelieve()
	q.slope.disbelieve()
	q.scouts.disbelieve()
}

// resets is what is known of how a quota's resets are written.
type resets struct {
	timed    bool          // it gives a reset or a period
	blurred  bool          // the longest reset may be up to a second more than the period
	partial  bool          // the last brought back only part of the quota
	grain    time.Duration // of the latest; zero if it had none
	late     time.Duration // they are rounded down, and come up to this much later
	shortest time.Duration // the period is no shorter

	milliseconds bool
	last         time.Duration // a recent one, with the count beside it and its call's departure
	lastLeft     int64
	lastSent     meter.Time
}

// inMilliseconds reports whether r is the first to show that a bare reset counts
// milliseconds: read as seconds, it runs down far too fast as the quota is spent.
func (t *resets) inMilliseconds(now meter.Time, a *Answer, r *throttle.Quota) bool {
	if t.milliseconds || r.Grain != time.Second || r.Clock != 0 || r.Refills {
		return false
	}
	// A reset that is near may have come between the two.
	fall, span := t.last-r.Reset, now-min(t.lastSent, a.SentAt)
	t.milliseconds = r.Reset > span+2*time.Minute && r.Remaining < t.lastLeft && fall > span+3*time.Second && fall/1000 <= span+time.Millisecond
	if r.Reset > t.last || span > time.Minute {
		t.last, t.lastLeft, t.lastSent = r.Reset, r.Remaining, a.SentAt
	}
	return t.milliseconds
}

func (t *resets) scale(d time.Duration) time.Duration {
	if t.milliseconds {
		return d / 1000
	}
	return d
}
