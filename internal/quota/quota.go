package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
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
	tracker *Tracker
	size    float64 // as stated, or else the most that it has been seen to hold
	retired bool    // it is no longer in the Tracker

	stock   float64 // what is left at stockAt, at least, before the calls in flight
	stockAt meter.Time
	rate    float64    // how fast it surely refills; zero unless it is a bucket
	fullAt  meter.Time // when a call last found it full
	doubt   float64    // 429s have taught us to leave this much unspent
	doubtAt meter.Time

	flight   flight
	lastSent meter.Time
	typical  float64 // what the last call to be answered declared
	probedAt meter.Time
	probing  bool // the probe has not been answered
	probed   bool // there has been one

	heard  meter.Time // when an answer last reported it
	missed int        // answers since then
	told   meter.Time // when a backlog would have ended, at the last review

	count  count
	resets resets
	price  price
	pulse  pulse
	slope  slope
	supply supply
	ledger ledger
	scouts scouts
}

// A quotaID tells quotas apart.
type quotaID struct {
	name  uint64
	limit int64
	unit  Unit
}

func idOf(r *throttle.Quota) quotaID { return quotaID{r.Name, r.Limit, unitNamed(r.Unit)} }

func (id *quotaID) reportedBy(r *throttle.Quota) bool { return *id == idOf(r) }

// among returns the index of the quota's reading, or -1.
func (id *quotaID) among(readings []throttle.Quota) int {
	for i := range readings {
		if id.reportedBy(&readings[i]) {
			return i
		}
	}
	return -1
}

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

// declared returns what the calls in flight say that they take, if they do.
func (q *quota) declared() float64 {
	if q.undeclared() {
		return q.inFlight() * q.price.each
	}
	return float64(q.flight.amounts[q.unit]) + float64(q.tracker.unmarked)*q.typical
}

func (q *quota) inFlight() float64 { return float64(q.flight.calls + int64(q.tracker.unmarked)) }

// flying returns how far the quota is likely to fall before the calls in flight are answered.
func (q *quota) flying() float64 { return max(q.declared(), q.inFlight()*q.price.each) }

// free returns what the count and the refill leave for new calls.
func (q *quota) free(now meter.Time) float64 {
	return min(q.stock+q.rate*(now-q.stockAt).Seconds()-q.flying(), q.size)
}

// needs returns what must be free for a call of that amount to go. One that can
// never fit goes when the quota is whole, and the provider has the last word.
func (q *quota) needs(amount float64) float64 {
	if q.undeclared() {
		amount += max(q.price.each, q.size/50) // the price is only an average
	}
	return min(amount+math.Round(q.doubt), q.size)
}

// undeclared reports whether the quota counts tokens, and calls do not say how many.
func (q *quota) undeclared() bool { return q.unit != Calls && q.typical == 0 }

// readyAt returns when a call of that amount may go, if no answer comes first.
func (q *quota) readyAt(now meter.Time, amount float64) meter.Time {
	need := q.needs(amount)
	if q.free(now) >= need+maxScouts {
		return now
	}
	at, p := q.coveredAt(now, need), q.plan()
	if p.scouts > 0 {
		at = min(max(at, p.at), q.coveredAt(now, need+p.scouts))
	}
	return max(min(at, q.probeAt(need, p)), now)
}

// coveredAt returns when need will surely be free.
func (q *quota) coveredAt(now meter.Time, need float64) meter.Time {
	short := need - q.free(now)
	if short <= epsilon {
		return now
	}
	at := meter.Never
	if q.rate > 0 {
		at = meter.Add(now+1, meter.Seconds(short/q.rate))
	}
	if q.ledger.trusted {
		at = min(at, max(q.ledgerAt(need), now))
	}
	return at
}

// ledgerAt returns when need is free by the ledger, if that accounts for all
// use. A bucket that gives its rate has no need of it.
func (q *quota) ledgerAt(need float64) meter.Time {
	if !q.ledger.whole || q.slope.holds() {
		return meter.Never
	}
	return q.ledger.fallsTo(q.size - need - q.declared())
}

// probeAt returns when one call may go although nothing covers it.
func (q *quota) probeAt(need float64, p plan) meter.Time {
	low, link := q.count.lowest(), &q.tracker.link
	at := q.ledgerAt(need + p.scouts)
	switch {
	case low.due != meter.Never:
		at = q.resetAt(need, at)
	case q.rate > 0:
		at = meter.Never
	case q.blind():
		at = p.at
	case at == meter.Never:
		at = q.ledger.next(low.counted)
	}
	at = min(at, q.testAt())
	if q.probing || q.inFlight() > 0 && q.lastSent+link.spread() >= low.soonest {
		// A call in flight may take what the reset brings, and will bring news.
		at = max(at, q.lastSent+link.patience())
	}
	return at
}

// testAt returns when the quota has gone untested for as long as it may.
func (q *quota) testAt() meter.Time { return meter.Add(q.heard, q.tracker.maxPause) }

// resetAt returns when some of a quota that gives a reset will have come back.
func (q *quota) resetAt(need float64, byLedger meter.Time) meter.Time {
	low, period := q.count.lowest(), q.ledger.period
	at := low.due
	if q.resets.partial && q.unit == Calls {
		// It may bring back just one call, and more may be wanted.
		each := period.Seconds() / q.size
		if period < shortestWindow && q.supply.rate > 0 {
			each = min(period.Seconds(), 1/q.supply.rate)
		}
		at = meter.Add(at, meter.Seconds(max(need-low.left-1, 0)*each))
	}
	switch {
	case period <= shortPeriod && q.probed && q.scouts.period == 0:
		return at // it may be the same here, and then the ledger means nothing
	case byLedger == meter.Never && q.count.rolling && q.rate == 0 && low.due-low.counted >= period-2*time.Second:
		// The reset is when all of it is back, but our oldest call returns sooner.
		return min(at, q.ledger.next(low.counted))
	}
	return min(at, byLedger)
}

// send notes a departure, before it joins the flight.
func (q *quota) send(now meter.Time, amount float64) {
	need, free := q.needs(amount), q.free(now)
	if free >= q.size && q.rate > 0 {
		q.stock, q.stockAt, q.fullAt = q.size+q.flying(), now, now
	}
	if p := q.plan(); amount > 0 && free < need+amount+p.scouts {
		q.ledger.ranDry(now)
		if q.coveredAt(now, need) > now {
			q.probing, q.probed, q.probedAt = true, true, now
		}
		if p.at > 0 && now >= p.at && now < q.count.lowest().due && q.coveredAt(now, need+p.scouts) > now {
			q.scouts.out, q.scouts.sentAt, q.scouts.trial = true, now, p.trial
		}
	}
	q.lastSent = now
}
