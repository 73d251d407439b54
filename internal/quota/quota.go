package quota

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A quota lets a call go when there is reason to think that it fits:
//
//   - the count that answers report covers it, after the calls in flight;
//   - the quota has proved to be a bucket, and has refilled since;
//   - the history shows that enough of our earlier calls have come back; or
//   - the reset has come. That promises room for one call, the probe, whose
//     answer tells how much more there is.
//
// A bucket has to be proved (refill.go), so a window is never taken for one. A sliding-window
// counter is paced like a bucket (window.go). Where the headers do not tell when quota returns,
// reserved calls find out (search.go). While other clients contest the quota, its calls are
// spaced instead (rivals.go).
type quota struct {
	quotaID
	tracker *Tracker
	size    float64 // as stated, or else the most that it has been seen to hold

	sources         int        // how many it binds; with none, it is no longer in the Tracker
	bindings        []*Binding // those that it is in
	lastSource      Source     // the last to report it
	lastLeft        float64    // the count that it reported
	manyCredentials bool       // sources with different credentials have reported it
	manyParents     bool       // so have different parents of one endpoint
	endpoints       []uint64   // the first few that have reported it

	proof proof
	trial trial

	stock   float64 // what is left at stockAt, at least, before the calls in flight
	stockAt meter.Time
	rate    float64 // how fast it surely refills; zero unless it is a bucket

	flight   flight
	lastSent meter.Time
	lastGap  time.Duration // between the last two departures
	typical  float64       // what the last call to be answered declared
	probedAt meter.Time
	probing  bool // the probe has not been answered
	probed   bool // there has been one

	heard   meter.Time // when an answer last reported it
	missed  int        // answers since then
	sleeper sleeper
	told    meter.Time // when a backlog would have ended, at the last review

	count   count
	resets  resets
	price   price
	slope   slope
	window  window
	rivals  rivals
	supply  supply
	history history
	search  search
}

// A quotaID tells quotas apart.
type quotaID struct {
	name  uint64
	limit int64
	unit  Unit
}

func idOf(r *throttle.Quota) quotaID { return quotaID{r.Name, r.Limit, unitNamed(r.Unit)} }

// reportedBy reports whether r is of the quota. A limit below the count is not read,
// so one quota may come with and without it.
func (id *quotaID) reportedBy(r *throttle.Quota) bool {
	return id.name == r.Name && (id.limit == r.Limit || id.limit == 0 || r.Limit == 0) && id.unit == unitNamed(r.Unit)
}

// among returns the report of the quota, or nil.
func (id *quotaID) among(reports []throttle.Quota) *throttle.Quota {
	for i := range reports {
		if id.reportedBy(&reports[i]) {
			return &reports[i]
		}
	}
	return nil
}

// epsilon absorbs the rounding of sums of amounts.
const epsilon = 1e-6

func (q *quota) binds() bool { return q.sources > 0 && q.proof.verdict != unenforced }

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
	return min(amount, q.size)
}

// undeclared reports whether the quota counts tokens, and calls do not say how many.
func (q *quota) undeclared() bool { return q.unit != Calls && q.typical == 0 }

// readyAt returns when a call of that amount may go, if no answer comes first.
func (q *quota) readyAt(now meter.Time, amount float64, testing bool) meter.Time {
	at := q.fitsAt(now, amount)
	if testing {
		at = min(at, q.testAt(now, amount))
	}
	return max(at, now)
}

// fitsAt returns when there is reason to think that a call of that amount fits.
func (q *quota) fitsAt(now meter.Time, amount float64) meter.Time {
	free := q.freeAt(now, q.needs(amount))
	if !q.isContested(now) {
		return max(free, q.unseenRivalAt(now, amount))
	}
	spaced := min(q.spacedAt(amount), max(free, q.lastSent+LongestGap))
	if q.unit != Calls {
		return max(spaced, free) // one call may take far more than another
	}
	return spaced
}

// freeAt returns when need is free, or is worth a probe.
func (q *quota) freeAt(now meter.Time, need float64) meter.Time {
	if q.free(now) >= need+maxReserved {
		return now
	}
	at, p := q.coveredAt(now, need), q.plan()
	if p.reserved > 0 {
		at = min(max(at, p.at), q.coveredAt(now, need+p.reserved))
	}
	return min(at, q.probeAt(need, p))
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
	if q.history.trusted {
		at = min(at, max(q.historyAt(need), now))
	}
	return at
}

// historyAt returns when need is free by the history, if that accounts for all
// use. A bucket that gives its rate has no need of it.
func (q *quota) historyAt(need float64) meter.Time {
	if !q.history.whole || q.slope.holds() || q.window.slides() {
		return meter.Never
	}
	return q.history.fallsTo(q.size - need - q.declared())
}

// probeAt returns when one call may go although nothing covers it.
func (q *quota) probeAt(need float64, p plan) meter.Time {
	low, timing := q.count.lowest(), &q.tracker.timing
	at := q.historyAt(need + p.reserved)
	if at == 0 && q.sources > 1 {
		at = meter.Never // the history lacks the calls that sources made before they joined
	}
	switch {
	case p.reserved == 0 && p.trial > 0:
		at = p.at
	case low.due != meter.Never && q.window.slides() && !q.slope.holds():
		// After the reset, this window's calls begin to return.
		each := q.history.period.Seconds() / max(q.window.current, q.size/4)
		at = meter.Add(max(low.due, low.counted), meter.Seconds(max(need-low.left, 1)*each))
	case low.due != meter.Never:
		at = min(at, low.due)
	case q.rate > 0:
		at = meter.Never
	case q.blind():
		at = p.at
	case at == meter.Never:
		at = q.history.next(low.counted)
	}
	at = min(at, q.overdueAt(), q.refillAt(need), q.millisecondsAt())
	if q.probing || q.inFlight() > 0 && q.lastSent+timing.spread() >= low.soonest {
		// A call in flight may take what the reset brings, and will bring news.
		at = max(at, q.lastSent+timing.patience())
	}
	return at
}

// refillAt returns when need would be free if q were a bucket, and its reset the time when
// it is full. That is worth a probe while no reading has ruled it out, and the reset is far off.
func (q *quota) refillAt(need float64) meter.Time {
	low := q.count.lowest()
	if q.proof.verdict != enforced || q.slope.refuted || q.rate > 0 || q.slope.least <= 0 || !low.isResetFar() {
		return meter.Never
	}
	return meter.Add(low.counted, meter.Seconds((need-low.left)/q.slope.least))
}

// overdueAt returns when the quota has gone without news for as long as it may.
func (q *quota) overdueAt() meter.Time { return meter.Add(q.heard, q.tracker.maxPause) }

// send notes a departure, before it joins the flight.
func (q *quota) send(now meter.Time, amount float64, testing bool) {
	q.trial.delay.until = min(q.trial.delay.until, now)
	if testing && amount > 0 && q.readyAt(now, amount, false) > now {
		q.sendTest(now)
		return
	}
	q.trial.isRunning = false
	need, free := q.needs(amount), q.free(now)
	if free >= q.size && q.rate > 0 {
		q.stock, q.stockAt = q.size+q.flying(), now // a full bucket gains no more
	}
	if p := q.plan(); amount > 0 && free < need+amount+p.reserved {
		q.history.ranDry(now)
		if q.coveredAt(now, need) > now {
			q.probing, q.probed, q.probedAt = true, true, now
		}
		if p.at > 0 && now >= p.at && now < q.count.lowest().due && q.coveredAt(now, need+p.reserved) > now {
			q.search.out, q.search.sentAt, q.search.trial = true, now, p.trial
		}
	}
	q.lastSent, q.lastGap = now, now-q.lastSent
}
