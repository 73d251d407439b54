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

// A standstill is a run of accepted calls that all showed the same count.
type standstill struct {
	left  float64
	since meter.Time
	spent float64 // by the calls after the first
	begun bool
}

// Challenge is for a call that ReadyAt puts off until by or later, when it would be refused
// or has waited too long. It reports whether the cause is only a guess: an unproven quota, or
// one that b's sources may not really share. If so, that quota from now on lets one call at a
// time go as a test when it would otherwise hold one, and puts no call off in a forecast,
// until an answer settles the matter.
func (b *Binding) Challenge(now, by meter.Time, ahead, own meter.Charge) bool {
	isCause := func(q *quota) bool { return b.readyAt(q, now, ahead, own) >= max(by, now+1) }
	if slices.ContainsFunc(b.quotas, func(q *quota) bool { return !b.doubts(q) && isCause(q) }) {
		return false
	}
	guess := false
	for _, q := range b.quotas {
		q.challenged = q.challenged || isCause(q)
		guess = guess || b.tests(q)
	}
	return guess
}

// doubts reports whether it is a guess that q would throttle b's calls.
func (b *Binding) doubts(q *quota) bool {
	return q.proof == unproven || b.tentative && q.sources > 1
}

// tests reports whether b's calls go as tests of q.
func (b *Binding) tests(q *quota) bool { return q.challenged && b.doubts(q) }

// testAt returns when the next test may go. A test may have overtaken a call that is still
// in flight, and taken its place in the quota, so the next waits for those answers too.
func (q *quota) testAt(now meter.Time) meter.Time {
	if q.inFlight() == 0 || q.testedAt == 0 {
		return now
	}
	return max(now, q.testedAt+q.tracker.timing.patience())
}

func (q *quota) isTest(a *Answer) bool { return q.testedAt > 0 && a.SentAt == q.testedAt-1 }

// judge notes what an answer proves of q, before q takes its reading. It returns whether
// calls that wait should be looked at again.
func (q *quota) judge(now meter.Time, src *source, a *Answer, reports []throttle.Quota) (review bool) {
	test, r := q.isTest(a), q.among(reports)
	switch {
	case a.Result == Throttled && q.mayHaveThrottled(now, a, reports):
		q.throttles++
		isPlain := a.Hint > 0 || test && r != nil
		if !isPlain && q.throttles < throttlesToEnforce {
			return false
		}
		return q.enforce(src, a)
	case a.Result == Accepted && r != nil:
		q.throttles = 0
		if test && q.proof == unproven {
			q.passedTest, q.provedFor, q.spansResources = true, 0, false
		}
		if q.overdrawn(now, a, r, test) && q.proof != unenforced {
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
	isShared := src.apart < 0 || len(q.endpoints) > 1 && !src.binding.tentative
	isSecond := q.provedFor != 0 && q.provedFor != a.Source.Resource && src.apart <= 0
	q.spansResources = q.spansResources || isShared || isSecond
	q.provedFor = a.Source.Resource
	if q.hasOthers && !q.spansResources {
		return false
	}
	review = q.proof != enforced || q.challenged
	q.proof, q.challenged = enforced, false
	if q.isTest(a) && q.sources > 1 {
		q.holdsNewcomers = q.holdsNewcomers || src.isNew && q.isWide()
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
