package quota

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// Headers may tell of a quota that the downstream does not enforce, or not as they say. So a
// quota may hold calls on their word, but has to be put on trial before it refuses one or costs
// much time (trial.go). This file weighs what answers prove. A throttle that the count foretold
// makes the quota enforced. Calls that pass although it has no room make it unenforced.

// A verdict says whether the downstream enforces a quota.
type verdict uint8

const (
	// An unproven quota holds calls, but is tested before it refuses one or holds one for long.
	unproven verdict = iota
	// An enforced quota has throttled a call, and is not tested again for calls like that one.
	enforced
	// An unenforced quota has let calls pass that it had no room for. It holds nothing,
	// unless throttles that its count foretold bring it back, or a count that only stood still falls again.
	unenforced
)

// A proof is the evidence on whether a quota is enforced.
type proof struct {
	verdict   verdict
	throttles int // in a row, that the quota may have caused

	signsThrottles bool // a throttle that it may have caused has reported it, and so would any other

	hasShownRoom bool // if not, its count says "spent" whatever happens, for all that is known
	emptyPasses  uint // calls that passed and showed no room, since an answer last showed some
	standstill   standstill
	mayBeFree    bool // the count stood still with room left, so those calls may have cost nothing

	reach          reach
	holdsNewcomers bool // it has throttled the first call to an endpoint, in a test
}

// A standstill is a run of accepted calls that all showed the same count.
type standstill struct {
	left  float64
	since meter.Time
	spent float64 // by the calls after the first
	begun bool
}

const (
	// throttlesToEnforce is how many throttles in a row are put down to a quota, unless they have a hint
	// or are tests that report it. One that is not enforced is often spent, so a stray throttle would seem its doing.
	throttlesToEnforce = 3
	// mostEmptyPasses is how many calls may pass with nothing left, if the count is to foretell a throttle.
	mostEmptyPasses = 4
)

// judge notes what an answer proves of q, before q takes its reading. It returns whether
// calls that wait should be looked at again.
func (q *quota) judge(now meter.Time, src *source, a *Answer, reports []throttle.Quota) (review bool) {
	p, r := &q.proof, q.among(reports)
	switch alike := &q.tracker.lookalikes; {
	case r == nil:
	case float64(r.Remaining) >= q.amount(a.Charge):
		p.hasShownRoom, p.emptyPasses = true, 0
		alike.acquit(q)
	case p.verdict == unproven && alike.wasDropped(now, q):
		// Counts that stand at zero cannot show whether this is the same quota, or only as untrue.
		p.verdict, p.emptyPasses = unenforced, mostEmptyPasses+1
		return true
	case a.Result == Accepted && !q.repeats(a, float64(r.Remaining)):
		p.emptyPasses++
		review = alike.noteEmptyPass(q)
	}
	switch {
	case a.Result == Throttled && q.mayHaveThrottled(now, src, a, reports):
		p.throttles++
		p.signsThrottles = p.signsThrottles || r != nil
		q.failTest(now)
		return p.throttles >= q.throttlesNeeded(now, a, r) && q.enforce(src, a)
	case a.Result == Accepted && r != nil:
		return q.judgePass(now, a, r) || review
	}
	return false
}

// mayBeStuck reports whether q's count may say "spent" whatever happens. A quota of
// one call never shows room either, but its reset still says when to go.
func (q *quota) mayBeStuck() bool {
	return !q.proof.hasShownRoom && (q.limit != 1 || !q.resets.timed)
}

// mayHaveThrottled reports whether q is the likeliest cause of a throttle.
func (q *quota) mayHaveThrottled(now meter.Time, src *source, a *Answer, reports []throttle.Quota) bool {
	if p := &q.proof; p.verdict == unenforced && p.emptyPasses > mostEmptyPasses {
		return false // the count did not foretell it
	}
	r := q.among(reports)
	// Even a bucket, which has one call back the soonest, would be full by then.
	fitsHint := func(reset time.Duration) bool {
		return a.Hint == 0 || q.resets.ignored || reset.Seconds() <= (a.Hint+time.Second).Seconds()*q.size
	}
	if r == nil {
		return !q.proof.signsThrottles && q.isTest(a) && !q.trial.hasPassed && SpentFor(reports) == 0 && fitsHint(q.count.lowest().soonest-now)
	}
	endsSooner := func(other throttle.Quota) bool {
		o := src.binding.find(&other)
		switch {
		case other.Remaining > 0:
			return false
		case o != nil && o.binds() && o.count.n > 0 && !o.resets.timed:
			return q.resets.timed && a.Hint == 0 // it may, for all that is known
		}
		return other.Reset > 0 && other.Reset+time.Second < r.Reset && a.Hint <= other.Wait()+time.Second
	}
	return float64(r.Remaining) < q.amount(a.Charge) && fitsHint(r.Reset) && !slices.ContainsFunc(reports, endsSooner)
}

// throttlesNeeded returns how many throttles in a row prove q, if a is the last of them.
// r is its report of q, or nil.
func (q *quota) throttlesNeeded(now meter.Time, a *Answer, r *throttle.Quota) int {
	p, isNoisy := &q.proof, now < q.tracker.noisyUntil
	// One call that passed and showed no room may simply have taken the last.
	isStuck := q.mayBeStuck() && p.emptyPasses != 1
	switch {
	case a.Hint > 0:
		return 1
	case q.isTest(a) && r != nil && (isNoisy || isStuck):
		return 2
	case q.isTest(a) && r != nil:
		return 1
	case isNoisy:
		return 2 * throttlesToEnforce
	}
	return throttlesToEnforce
}

// enforce takes a throttle that q caused, and reports whether that is news.
func (q *quota) enforce(src *source, a *Answer) (review bool) {
	p := &q.proof
	if p.verdict == unenforced {
		q.tracker.lookalikes.restore(q)
	}
	if p.verdict != enforced && a.Hint == 0 && !q.isTest(a) {
		// Calls that left together say nothing of how long the quota stays spent.
		// It holds calls again, but is tested before it refuses one.
		review = p.verdict == unenforced
		p.verdict = unproven
		return review
	}
	review = p.reach.noteThrottle(a.Source.Resource) || p.verdict != enforced || q.trial.isOn
	p.verdict = enforced
	q.tracker.lookalikes.acquit(q)
	p.holdsNewcomers = p.holdsNewcomers || q.isTest(a) && src.answers == 0 && q.isWide()
	q.trial.end()
	src.throttledBy = q
	src.replace(q, q)
	return review
}

// judgePass is judge for an accepted call that reported q.
func (q *quota) judgePass(now meter.Time, a *Answer, r *throttle.Quota) (review bool) {
	p := &q.proof
	p.throttles = 0
	q.noteReach(now, a, r)
	if q.isTest(a) {
		q.passTest(now, a, r)
	}
	isStuck := q.mayBeStuck() && (p.emptyPasses > 1 || p.verdict == enforced)
	isOverdrawn := q.overdrawn(now, a, r) || q.trial.empty >= emptyRounds || isStuck && p.emptyPasses > mostEmptyPasses
	switch {
	case p.verdict == unenforced && p.mayBeFree && float64(r.Remaining) < q.lastLeft:
		p.verdict, p.mayBeFree = unproven, false
		q.trial.end()
	case p.verdict == unenforced:
		return false
	case isOverdrawn:
		p.verdict, p.mayBeFree = unenforced, p.emptyPasses == 0
		if p.emptyPasses > 0 {
			q.tracker.lookalikes.drop(q, now+q.tracker.maxPause)
		}
	case isStuck: // each call that passes with a count that never moves casts doubt on it
		p.verdict, q.trial.isOn = unproven, true
	default:
		return false
	}
	return true
}

// overdrawn notes an accepted call. It reports whether the count has now stood still for
// more calls than can have come back, which no enforced quota allows.
func (q *quota) overdrawn(now meter.Time, a *Answer, r *throttle.Quota) bool {
	run, left, amount, test := &q.proof.standstill, float64(r.Remaining), q.amount(a.Charge), q.isTest(a)
	// Once calls are timed to meet quota as it returns, an honest count stands still too.
	timed := q.probed && !test
	// So does that of a sliding window that others filled, since their calls may come back at any time.
	wasFilled := len(q.proof.reach.throttled) > 0 && !q.history.whole
	if !run.begun || left != run.left || timed || wasFilled {
		*run = standstill{left: left, since: a.SentAt, begun: true}
		return false
	}
	run.since = min(run.since, a.SentAt)
	run.spent += amount
	if q.repeats(a, left) {
		return false // it counts only if a later call shows the same
	}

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
	blur := q.tracker.timing.spread() + 2*h.period/historyEntries // of the time of an entry
	expired := h.back(to+blur+h.period-q.resets.shortest) - h.back(from-blur)
	return max(rate*(to-from).Seconds(), expired)
}
