package concurrency

import (
	"cmp"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	roundSize = 32 // the fewest outcomes that are judged together
	// lossyShare is the share of losses above which a round is lossy, until a usual share is known.
	lossyShare = 0.15
	// collapsedShare is the share of timeouts that a healthy downstream with a long tail does not reach.
	collapsedShare = 0.8
	slowFactor     = 2 // times the base latency
	few            = 4 // the fewest calls that show a latency
)

// A round is the outcomes that are judged together.
type round struct {
	began                         meter.Time
	successes, failures, timeouts durations

	busy     time.Duration // during which a call that succeeded was in flight
	passedAt meter.Time    // when the last of those ended

	firstLossAt  meter.Time // when the first loss came back
	lastLossLeft meter.Time // when the latest call to be lost left
	passLeft     meter.Time // when the first call left that passed after firstLossAt, or zero
}

// durations sums how long some calls took, in seconds.
type durations struct{ n, sum, squares float64 }

func (d *durations) add(took time.Duration) {
	s := took.Seconds()
	d.n, d.sum, d.squares = d.n+1, d.sum+s, d.squares+s*s
}

func (d *durations) mean() time.Duration {
	return time.Duration(d.sum / max(d.n, 1) * float64(time.Second))
}

// isPrecise reports whether the standard error of the mean is within a twenty-fifth of it.
func (d *durations) isPrecise() bool { return d.squares/(d.sum*d.sum)-1/d.n <= 0.04*0.04 }

func (r *round) add(now meter.Time, o *Outcome) {
	took := now - o.SentAt
	switch o.Result {
	case Succeeded:
		r.successes.add(took)
		r.busy, r.passedAt = r.busy+min(took, now-max(r.passedAt, r.began)), now
	case Failed:
		r.failures.add(took)
	default:
		r.timeouts.add(took)
	}
	switch {
	case o.Result != Succeeded:
		r.firstLossAt, r.lastLossLeft = cmp.Or(r.firstLossAt, now), max(r.lastLossLeft, o.SentAt)
	case r.firstLossAt > 0 && o.SentAt >= r.firstLossAt:
		r.passLeft = min(cmp.Or(r.passLeft, o.SentAt), o.SentAt)
	}
}

// isMixed reports whether calls were lost again after others had passed again. That tells
// losses among successes from the two edges of an outage.
func (r *round) isMixed() bool { return r.passLeft > 0 && r.lastLossLeft >= r.passLeft }

// isAboutRate reports whether the round's rejections are better left to the pace. They are if few calls
// succeeded at once, or if one failed among so few that a downstream short of workers would have taken it.
func (r *round) isAboutRate(failedAmong int) bool {
	served := r.concurrency()
	return served < leastRejected || failedAmong > 0 && float64(failedAmong) < served
}

func (r *round) size() float64 { return r.successes.n + r.failures.n + r.timeouts.n }

func (r *round) losses() float64 { return r.failures.n + r.timeouts.n }

// lateLosses returns the timeouts. Failures that took long are timeouts too, such as a gateway's.
func (r *round) lateLosses(base time.Duration) durations {
	late := r.timeouts
	if r.failures.mean() > slowFactor*base && r.failures.mean() > r.latency()*5/4 {
		late.n, late.sum = late.n+r.failures.n, late.sum+r.failures.sum
	}
	return late
}

// isMostlyLate reports whether most of the losses were timeouts.
func (r *round) isMostlyLate(base time.Duration) bool { return r.lateLosses(base).n > r.losses()/2 }

// waits returns how long the calls took that were not turned away at once. A timeout shows only
// that an answer takes longer, so it counts for the given time at least.
func (r *round) waits(base, least time.Duration) durations {
	late := r.lateLosses(base)
	return durations{n: late.n + r.successes.n, sum: max(late.sum, late.n*least.Seconds()) + r.successes.sum}
}

func (r *round) share() float64 { return 1 - r.successes.n/r.size() }

// latency returns the mean time to a success, which is never zero.
func (r *round) latency() time.Duration { return max(r.successes.mean(), time.Microsecond) }

// slowest returns the mean time taken by the kind of outcome that took longest.
func (r *round) slowest() time.Duration {
	return max(r.latency(), r.failures.mean(), r.timeouts.mean())
}

// concurrency returns how many successful calls were in flight, on average. It leaves out the
// times when none was, as while a circuit breaker held them.
func (r *round) concurrency() float64 {
	return r.successes.sum / max(r.busy, r.latency()).Seconds()
}

// A verdict is what a round shows.
type verdict uint8

const (
	undecided verdict = iota
	clean             // No more calls were lost than is usual.
	rejecting         // The downstream turns away some calls, and serves the rest at its usual speed.
	swamped           // Calls are lost because they pile up at the downstream.
)

// judge returns the round's verdict, given the downstream's base latency and usual share of losses.
func (r *round) judge(now meter.Time, base time.Duration, usual float64) verdict {
	n, age := r.size(), now-r.began
	// The timeouts of a burst all come at one instant, so a round has to last until the calls sent next could pass.
	if n < roundSize || age < r.slowest()/8 {
		return undecided
	}
	const deviations = 3.5
	if r.share() <= max(lossyShare, usual+deviations*math.Sqrt(usual*(1-usual)/n)) {
		return clean
	}

	late := r.lateLosses(base)
	isSlow := r.successes.n >= few && r.latency() > slowFactor*base
	switch {
	case late.n >= collapsedShare*n:
		return swamped
	case r.isMostlyLate(base):
		// In a long tail, most successes are far quicker than the timeouts. In a queue they only just make it.
		if isSlow && r.latency() > late.mean()*7/10 {
			return swamped
		}
		if age < r.slowest() {
			return undecided
		}
		return clean
	case isSlow:
		return swamped
	case r.isMixed() && n >= 2*roundSize && age >= 2*r.latency():
		return rejecting
	}
	return undecided
}
