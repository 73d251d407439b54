package learn

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A quota lets a call go when there is reason to think that it fits:
//
//   - the count that answers report covers it, after the calls in flight;
//   - the quota has proved to be a bucket, and has refilled since;
//   - the ledger shows that enough of our earlier calls have come back; or
//   - the reset has come. That promises room for one call, the probe, whose
//     answer tells how much more there is.
//
// None of these guesses at the provider's algorithm, so a window is never taken
// for a bucket for want of evidence.
type quota struct {
	quotaID
	book     *Book
	size     float64       // as stated, or else the most that it has been seen to hold
	grain    time.Duration // of its latest reset; zero if it gives none
	timed    bool          // it gives a reset or a period
	inferred bool          // its period comes from resets that are instants

	stock   float64 // what is left at stockAt, at least, before the calls in flight
	stockAt meter.Time
	rate    float64 // how fast it surely refills; zero unless it is a bucket
	fullAt  meter.Time
	flight  flight
	typical float64 // what the last call declared

	count  count
	price  price
	pulse  pulse
	slope  slope
	supply supply
	ledger ledger
	scouts scouts

	// What 429s have taught.
	doubt   float64 // keep this much unspent
	doubtAt meter.Time
	late    time.Duration // the reset comes this much later than it says

	heard, lastSent meter.Time
	probedAt        meter.Time
	probing         bool // the probe has not been answered
	waited          bool // there has been a probe
	missed          int  // answers in a row that should have reported it
	retired         bool
	shortest        time.Duration // its period is no shorter
	told            time.Duration // the forecast at the last review
}

// A quotaID tells quotas apart.
type quotaID struct {
	name  uint64
	limit int64
	unit  Unit
}

func idOf(r *Reading) quotaID { return quotaID{r.Name, r.Limit, r.Unit} }

// epsilon absorbs the rounding of sums of amounts.
const epsilon = 1e-6

func (q *quota) binds() bool { return !q.retired && !q.pulse.dead() }

// amount returns how much of the quota c takes. A call that declares no tokens
// takes what calls usually do.
func (q *quota) amount(c meter.Charge) float64 {
	n := float64(c.Of(unitNames[q.unit]))
	if n == 0 && q.unit != Calls {
		return float64(c.Cost) * max(q.price.each, 1)
	}
	return n
}

// declared returns what the calls in flight say that they take.
func (q *quota) declared() float64 {
	return float64(q.flight.amounts[q.unit]) + float64(q.book.unmarked)*q.typical
}

func (q *quota) inFlight() float64 { return float64(q.flight.calls + int64(q.book.unmarked)) }

// flying returns how far the quota is likely to fall before the calls in flight are answered.
func (q *quota) flying() float64 { return max(q.declared(), q.inFlight()*q.price.each) }

// free returns what the count and the refill leave for new calls.
func (q *quota) free(now meter.Time) float64 {
	return min(q.stock+q.rate*(now-q.stockAt).Seconds()-q.flying(), q.size)
}

// needs returns what must be free for a call of that amount to go. One that can
// never fit goes when the quota is whole, and the provider has the last word.
func (q *quota) needs(amount float64) float64 { return min(amount+math.Round(q.doubt), q.size) }

// coveredAt returns when need will be free, if no answer comes first.
func (q *quota) coveredAt(now meter.Time, need float64) meter.Time {
	short := need - q.free(now)
	if short <= epsilon {
		return now
	}
	at := meter.Never
	if q.rate > 0 {
		at = meter.Add(now, meter.Seconds(short/q.rate)+1)
	}
	if q.ledger.trusted {
		at = min(at, q.ledger.fallsTo(now, q.size-need-q.declared()))
	}
	return at
}

// probeAt returns when one call may go although the count does not cover it.
func (q *quota) probeAt(need float64, p plan) meter.Time {
	low := q.count.lowest()
	back := meter.Never
	if q.ledger.whole {
		back = q.ledger.fallsTo(0, q.size-need-p.n-q.declared())
	}
	var at meter.Time
	switch {
	case low.due != meter.Never:
		// The ledger may know of an earlier return. But a short period may be
		// just a bucket's time for one call, which the first probe takes.
		if at = low.due + q.late; !q.waited || q.ledger.period > shortPeriod || q.scouts.period > 0 {
			at = min(at, back)
		}
	case q.rate > 0:
		at = meter.Never
	case q.blind():
		at = p.at
	case back != meter.Never:
		at = back
	default:
		at = q.ledger.next(low.counted)
	}
	at = min(at, meter.Add(q.heard, q.book.maxPause))
	if q.probing || q.inFlight() > 0 && q.lastSent+q.book.link.spread() >= low.soonest {
		// A call in flight may take what the reset brings, and will bring news.
		at = max(at, q.lastSent+q.book.link.patience())
	}
	return at
}

// readyAt returns when a call of that amount may go, if no answer comes first.
func (q *quota) readyAt(now meter.Time, amount float64) meter.Time {
	need := q.needs(amount)
	at := q.coveredAt(now, need)
	p := q.plan()
	if p.n > 0 {
		at = min(max(at, p.at), q.coveredAt(now, need+p.n))
	}
	if at > now {
		at = min(at, q.probeAt(need, p))
	}
	return max(at, now)
}

// send notes a departure, before it joins the flight.
func (q *quota) send(now meter.Time, amount float64) {
	need, free := q.needs(amount), q.free(now)
	if free >= q.size && q.rate > 0 {
		q.stock, q.stockAt, q.fullAt = q.size+q.flying(), now, now
	}
	if p := q.plan(); free < need+amount+p.n {
		q.ledger.ranDry(now)
		if q.coveredAt(now, need) > now {
			q.probing, q.waited, q.probedAt = true, true, now
		}
		if p.at > 0 && now >= p.at && now < q.count.lowest().due && q.coveredAt(now, need+p.n) > now {
			q.scouts.out, q.scouts.sentAt, q.scouts.trial = true, now, p.trial
		}
	}
	q.lastSent = now
}

// land notes an answer, once it has left the flight. r is nil if it did not
// report this quota, and others says whether it reported any.
func (q *quota) land(now meter.Time, a *Answer, r *Reading, others bool) {
	probe := q.probing && a.SentAt >= q.probedAt
	q.probing = q.probing && !probe
	q.typical = float64(a.Charge.Of(unitNames[q.unit]))
	amount := q.amount(a.Charge)
	if a.Rejected || r == nil && others {
		amount = 0
	}
	q.stock -= amount
	q.supply.spent += amount

	var s sighting
	live := r != nil
	if live {
		s, live = q.book.link.place(a.SentAt, now, r)
	}
	if live {
		q.notePeriod(r, &s)
	}
	if amount > 0 {
		q.ledger.add(max(now-q.book.link.lead, a.SentAt), amount)
		q.doubt -= q.doubt / 1000
	}
	switch {
	case live:
		if a.Rejected && s.left < q.amount(a.Charge) {
			q.refused(now, a, probe)
		}
		q.see(now, a, r, s, amount)
	case !a.Rejected:
		q.count.spend(amount)
		q.missed++
	}
}

func (q *quota) notePeriod(r *Reading, s *sighting) {
	q.grain, q.timed, q.inferred = r.Grain, r.Grain > 0 || r.Period > 0, r.Period == 0 && r.Clock != 0
	switch {
	case r.Period > 0:
		q.ledger.period, q.shortest = r.Period, r.Period
	case q.scouts.period > 0 && r.Reset <= q.scouts.period+time.Second:
		q.ledger.period = q.scouts.period
	case r.Grain > 0:
		q.ledger.period = max(q.ledger.period, min(r.Wait()+q.late+r.Grain%time.Second, s.due+q.late-s.sent))
		q.shortest = max(q.shortest, s.soonest-s.sent)
	}
}

// refused learns from a 429 for a call that we had thought would fit.
func (q *quota) refused(now meter.Time, a *Answer, probe bool) {
	q.pulse.moved = true
	switch low := q.count.lowest(); {
	case q.count.n == 0 || a.Mark.seq == 0 || a.SentAt < q.doubtAt:
		// It left before we knew, or is one more of the same mistake.
	case probe:
		if a.SentAt >= low.due {
			q.late = min(q.grain, time.Second)
		}
	default:
		q.doubt, q.doubtAt = min(1.25*q.doubt+q.amount(a.Charge), q.size/4), now
		q.supply.forget()
		q.ledger.distrust()
		q.scouts.period = 0
		if q.slope.assumed && !q.slope.proved {
			q.slope.assumed, q.slope.refuted = false, true
		}
	}
}

// see takes in a live reading.
func (q *quota) see(now meter.Time, a *Answer, r *Reading, s sighting, amount float64) {
	q.heard, q.missed, s.seq = now, 0, q.book.seq
	if size := max(s.left+amount, 1); q.limit == 0 && size > q.size {
		q.size, q.slope = size, slope{}
	}
	used, first := q.size-s.left, q.count.n == 0
	before := min(q.count.lowest().at(s.counted, q.rate), q.size)
	q.count.add(s, a.Mark.seq, q.rate)
	low := q.count.lowest()

	blind := q.typical == 0 && q.unit != Calls
	switch {
	case first:
		q.pulse.first, q.lastSent, q.scouts.since = r.Remaining, max(q.lastSent, a.SentAt), a.SentAt
		if blind {
			const largeCall = 4096 // tokens; what else is used was most likely used earlier
			q.price.each = min(used/(1+q.inFlight()), largeCall)
		}
	case !a.Rejected:
		q.pulse.note(r, amount, q.inFlight() > 0)
		q.price.note(before-low.at(s.counted, q.rate), q.inFlight(), blind)
	}

	wasBucket := q.slope.holds()
	if r.Grain > 0 && used > 0 {
		q.slope.note(r, q.size, amount, now-a.SentAt)
	}
	if wasBucket && !q.slope.holds() {
		q.supply.forget()
	}
	q.scouts.note(a.SentAt, q.supply.note(&s, low, q.declared(), q.size, q.book.link.mean))
	q.ledger.check(&s, q.size, q.declared(), r.Period > 0)
	switch q.rate = 0; {
	case q.slope.holds():
		q.rate = max(q.slope.least, min(q.supply.rate, q.slope.most))
	case q.supply.steady:
		q.rate = q.supply.rate
	}

	// A bucket that has been full since the call left has spilt some of its refill.
	stock := low.at(now, q.rate)
	if a.SentAt < q.fullAt {
		stock = min(stock, q.stock+q.rate*(now-q.stockAt).Seconds())
	}
	q.stock, q.stockAt = stock, now
}

// gone reports whether answers have stopped reporting the quota, or never did so afresh.
func (q *quota) gone(now meter.Time) bool {
	const few, many = 3, 256
	return q.count.n == 0 || q.missed >= few && now >= min(q.count.lowest().due, q.restAt()) || q.missed >= many
}
