package quota

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A proof is what is known of whether the downstream enforces a quota.
type proof uint8

const (
	// An unproven quota holds calls, but is tested before it refuses one or holds one for long.
	unproven proof = iota
	// An enforced quota has throttled a call, and is not tested again.
	enforced
	// An unenforced quota has let calls pass that it had no room for. It holds nothing,
	// unless throttles make it enforced.
	unenforced
)

// throttlesToEnforce is how many throttles in a row prove a quota, if none had a hint or was a test that reported it.
// A quota that is not enforced is often spent, so any stray throttle would seem to be its doing.
const throttlesToEnforce = 3

// longHold is the most that a guess may delay calls before it is worth a 429 to test it.
const longHold = 90 * time.Second

// A delay is how long a quota has held calls of one backlog, in all. Each call of a worker
// pool may wait only briefly, and its job still take many times as long as it need.
type delay struct {
	total       time.Duration // before from
	from, until meter.Time    // the latest hold
}

// note records that calls are held from now until the given time. If none has been held
// for as long as quiet, they are a new backlog.
func (d *delay) note(now, until meter.Time, quiet time.Duration) {
	d.total += min(now, d.until) - d.from
	if now-d.until > quiet {
		d.total = 0
	}
	d.from, d.until = now, until
}

// isDelayLong reports whether the delay will be worth a test when the latest hold ends. A search
// for the period gets a few windows more, since a test would spend the calls that it has reserved.
func (q *quota) isDelayLong() bool {
	d, most := &q.delay, longHold
	if q.search.run <= 0 && q.plan().reserved > 0 {
		most = 4 * longHold
	}
	return d.until-d.from >= most-d.total
}

// A trial is the tests of a quota: calls that go although it seems to have no room for them.
type trial struct {
	isOn        bool
	first, last meter.Time // just after the first and last of the latest run of tests left, or zero
	rounds      int        // round trips in which tests passed
	empty       int        // the last so many of those showed nothing left
	roundAt     meter.Time // when the last of those ended
}

// emptyRounds is how many rounds of a growing overdraft, all with nothing left, no enforced quota survives.
const emptyRounds = 6

// A standstill is a run of accepted calls that all showed the same count.
type standstill struct {
	left  float64
	since meter.Time
	spent float64 // by the calls after the first
	begun bool
}

// Hold is for a call that ReadyAt puts off. A guess may not put it off until by, nor go on
// to delay a backlog for longHold in all. The guess is an unproven quota, or one that b's
// sources may not really share. That quota is then put on trial: it lets tests go, and puts
// no call off in a forecast, until an answer settles the matter. Hold reports whether
// ReadyAt may now give an earlier time.
func (b *Binding) Hold(now, by meter.Time, ahead, own meter.Charge) bool {
	if ahead.Cost == 0 {
		b.noteSleeper(now, own)
	}
	if !slices.ContainsFunc(b.quotas, b.doubts) {
		return false
	}
	isLate := func(at meter.Time) bool { return at >= max(by, now+1) }
	if slices.ContainsFunc(b.quotas, func(q *quota) bool { return !b.doubts(q) && isLate(b.readyAt(q, now, ahead, own)) }) {
		return false
	}
	onTrial := false
	for _, q := range b.quotas {
		at := b.readyAt(q, now, ahead, own)
		if at > now && ahead.Cost == 0 && q.proof == unproven {
			q.delay.note(now, at, q.memory())
			q.trial.isOn = q.trial.isOn || q.isDelayLong()
		}
		q.trial.isOn = q.trial.isOn || isLate(at)
		onTrial = onTrial || b.tests(q)
	}
	return onTrial
}

// doubts reports whether it is a guess that q would throttle b's calls.
func (b *Binding) doubts(q *quota) bool {
	return q.proof == unproven || b.tentative && q.sources > 1
}

// tests reports whether b's calls go as tests of q.
func (b *Binding) tests(q *quota) bool { return q.trial.isOn && b.doubts(q) }

// testAt returns when the next test of that amount may go. Tests overdraw the quota by one
// call, which an honest quota answers with one throttle. A bucket may hide more than one call
// from us, so the overdraft grows by another for every two round trips that it survives.
func (q *quota) testAt(now meter.Time, amount float64) meter.Time {
	t := &q.trial
	if q.inFlight() == 0 || t.last == 0 {
		return now
	}
	overdraft := amount * float64((t.rounds+1)/2) // the next test waits for the first one's answer
	return max(now, min(q.coveredAt(now, q.needs(amount)-overdraft), t.last+q.tracker.timing.patience()))
}

// sendTest notes the departure of a test.
func (q *quota) sendTest(now meter.Time) {
	t := &q.trial
	if t.last != q.lastSent+1 {
		t.first = now + 1
	}
	t.last, q.lastSent = now+1, now
}

func (q *quota) isTest(a *Answer) bool {
	return q.trial.first <= a.SentAt+1 && a.SentAt+1 <= q.trial.last
}

// passTest notes a test that was accepted.
func (q *quota) passTest(now meter.Time, a *Answer, r *throttle.Quota) {
	q.passedTest, q.provedFor, q.spansResources = true, 0, false
	t := &q.trial
	isEmpty := float64(r.Remaining) < q.amount(a.Charge)
	if a.SentAt < t.roundAt || !isEmpty && q.rate == 0 {
		return // a test that found room in a window came after its reset, and overdrew nothing
	}
	t.rounds, t.empty, t.roundAt = t.rounds+1, t.empty+1, now
	if !isEmpty {
		t.empty = 0
	}
}

// judge notes what an answer proves of q, before q takes its reading. It returns whether
// calls that wait should be looked at again.
func (q *quota) judge(now meter.Time, src *source, a *Answer, reports []throttle.Quota) (review bool) {
	test, r := q.isTest(a), q.among(reports)
	switch {
	case a.Result == Throttled && q.mayHaveThrottled(now, a, reports):
		q.throttles, q.trial.empty = q.throttles+1, 0
		isPlain := a.Hint > 0 || test && r != nil
		if !isPlain && q.throttles < throttlesToEnforce {
			return false
		}
		return q.enforce(src, a)
	case a.Result == Accepted && r != nil:
		q.throttles = 0
		if test && q.proof == unproven {
			q.passTest(now, a, r)
		}
		isOverdrawn := q.overdrawn(now, a, r, test) || q.trial.empty >= emptyRounds
		if isOverdrawn && q.proof != unenforced {
			q.proof, review = unenforced, true
		}
	}
	return review
}

// mayHaveThrottled reports whether q is the likeliest cause of a throttle.
func (q *quota) mayHaveThrottled(now meter.Time, a *Answer, reports []throttle.Quota) bool {
	r := q.among(reports)
	// Even a bucket, which has one call back the soonest, would be full by then.
	fitsHint := func(reset time.Duration) bool {
		return a.Hint == 0 || q.resets.ignored || reset.Seconds() <= (a.Hint+time.Second).Seconds()*q.size
	}
	if r == nil {
		return q.isTest(a) && !q.passedTest && SpentFor(reports) == 0 && fitsHint(q.count.lowest().soonest-now)
	}
	endsSooner := func(other throttle.Quota) bool {
		return other.Remaining == 0 && other.Reset > 0 && other.Reset+time.Second < r.Reset && a.Hint <= other.Wait()+time.Second
	}
	return float64(r.Remaining) < q.amount(a.Charge) && fitsHint(r.Reset) && !slices.ContainsFunc(reports, endsSooner)
}

// enforce takes a throttle that q caused, and reports whether that is news. Unless counts have
// shown that resources share q, the throttle proves it only for the call's own resource.
func (q *quota) enforce(src *source, a *Answer) (review bool) {
	isShared := src.apart < 0 || q.isWide() || len(q.endpoints) > 1 && !src.binding.tentative
	isSecond := q.provedFor != 0 && q.provedFor != a.Source.Resource && src.apart <= 0
	q.spansResources = q.spansResources || isShared || isSecond
	q.provedFor = a.Source.Resource
	if q.hasOthers && !q.spansResources {
		return false
	}
	review = q.proof != enforced || q.trial.isOn
	q.proof, q.delay, q.trial = enforced, delay{}, trial{first: q.trial.first, last: q.trial.last}
	if q.isTest(a) && q.sources > 1 {
		q.holdsNewcomers = q.holdsNewcomers || src.answers == 0 && q.isWide()
		src.score = max(src.score, sureScore)
		src.replace(q, q)
	}
	return review
}

// meet is told of a call for a resource. A quota that is proved only for another is unproven again.
func (q *quota) meet(resource uint64) {
	if q.proof == enforced && !q.spansResources && resource != q.provedFor {
		q.proof, q.hasOthers = unproven, true
	}
}

// overdrawn notes an accepted call. It reports whether the count has now stood still for
// more calls than can have come back, which no enforced quota allows.
func (q *quota) overdrawn(now meter.Time, a *Answer, r *throttle.Quota, test bool) bool {
	run, left, amount := &q.standstill, float64(r.Remaining), q.amount(a.Charge)
	// Once calls are timed to meet quota as it returns, an honest count stands still too.
	// So does that of a bucket that may fill between any two calls.
	timed := q.probed && !test
	refilled := q.resets.shortest == 0 && r.Limit > 0 && left+amount >= q.size
	if !run.begun || left != run.left || timed || refilled {
		*run = standstill{left: left, since: a.SentAt, begun: true}
		return false
	}
	run.since = min(run.since, a.SentAt)
	run.spent += amount

	// A bucket's count hides the part of a call that has come back. A window's hides nothing.
	hidden := amount + float64(r.Slack)
	if test && q.slope.refuted && now < q.count.lowest().soonest {
		hidden /= 2
	}
	return run.spent > q.mayReturn(run.since, now)+hidden
}

// mayReturn returns the most of q that can have come back between two times, if no reset
// fell between them: steadily as in a bucket, or as our own calls leave a sliding window.
func (q *quota) mayReturn(from, to meter.Time) float64 {
	rate := max(q.size/cmp.Or(q.resets.shortest, shortestWindow).Seconds(), 2*q.rate)
	h := &q.history
	expired := h.back(to+h.period-q.resets.shortest) - h.back(from-q.tracker.timing.spread()-2*h.period/historyEntries)
	return max(rate*(to-from).Seconds(), expired)
}

// resetMovedUp reports whether s puts the reset well before where an earlier reading did,
// although no less is used. No way of counting does that, so either s is of another quota,
// or the resets do not mean what they seem to, as when they are in milliseconds.
func (q *quota) resetMovedUp(a *Answer, s *reading) bool {
	const margin = 2 * time.Second // for servers whose clocks differ
	low := q.count.lowest()
	later := s.left < low.left || s.left == low.left && low.seq < a.Mark.seq
	return q.unit == Calls && q.count.n > 0 && later && low.due != meter.Never &&
		s.due != meter.Never && s.soonest > s.counted && s.due+margin < low.soonest
}
