package concurrency

import (
	"math"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// headroom is the limit over the concurrency that the downstream serves at its base
	// latency. It keeps the downstream busy, and shows when that can take more.
	headroom = 1.25
	// tolerance is the ratio within which two latencies count as the same.
	tolerance = 1.1
	// probeFactor takes a limit with its headroom to just under the downstream's capacity.
	probeFactor = 0.7
	// rejectedFactor is the part of the successful concurrency that a rejecting downstream is sent.
	rejectedFactor = 0.9
	// leastRejectedShare is the share of quick failures under which no limit is tried. A downstream
	// that rejects so few still serves all that it can, and the trial would cost a flaky one calls.
	leastRejectedShare = 0.4
	// leastRejected is the concurrency under which rejections are a matter of rate, and left to the pace.
	leastRejected = 4

	slowestGrowth, fastestGrowth = 0.02, 1.0 // of the limit, in a round
	firstProbe, rarestProbe      = 8, 64     // rounds between probes
	rarestGrowth                 = 32        // rounds between tries at a limit that has brought failures
	mostStepsBack                = 2         // after one such try, or scattered failures would wear the limit away
	longestRound                 = 24        // latencies, once a round has enough outcomes
	longestDrain                 = 40        // calls sent with no success
	// lapseAfter is how long a limit lasts after the last call that filled it.
	lapseAfter = time.Minute
)

// A state is what a Limit is finding out.
type state uint8

const (
	// draining sends a call now and then, until a success shows that the downstream has worked off its backlog.
	draining state = iota
	// checking finds out whether a cut has ended the losses.
	checking
	// steady grows the limit while latency stays at its base.
	steady
	// probing finds out whether a lower limit lowers the latency.
	probing
)

// A Limit bounds the calls in flight.
type Limit struct {
	state    state
	size     int
	inFlight int
	// kept holds, in order, when the slots of lost calls come free. The downstream may still
	// be working on a call that timed out, and a quick failure must not speed up the rest.
	kept     []meter.Time
	filledAt meter.Time // when a call last took the last slot

	base, latency time.Duration // the downstream's when it is not busy, and the last round's
	isBaseSure    bool          // a lower limit has failed to lower the latency below the base
	round         round
	changedAt     meter.Time
	drainedAt     meter.Time // calls that left before then met the backlog

	// These describe the round before a cut or a probe. A size of zero means no limit.
	sizeBefore  int
	shareBefore float64

	// These describe the last cut, if that was for a backlog. Otherwise they are zero.
	waitBefore    time.Duration // how long calls took
	servedBefore  float64       // how many calls that succeeded were in flight
	isForTimeouts bool          // most of the losses were timeouts
	quickest      time.Duration // of the successes since

	// least is set if rejections began the limit. If they push it lower than that, or go on however
	// it steps back, they come with the rate, and the limit gives way to the pace.
	least int

	growth                 float64
	untilGrowth, growEvery int  // rounds
	stepsBack              int  // since growth was paused
	wasFaultless           bool // the round before had no failure
	untilProbe, probeEvery int  // rounds

	nextAt   meter.Time // while draining, when the next call may go
	interval time.Duration
	sent     int
}

// Size returns how many calls may be in flight.
func (l *Limit) Size() int { return l.size }

// Latency returns how long calls take under the limit.
func (l *Limit) Latency() time.Duration { return max(l.latency, l.base) }

// IsOnTrial reports whether a cut for a backlog has yet to show that it helps.
func (l *Limit) IsOnTrial() bool { return l.state <= checking && l.waitBefore > 0 }

// IsDraining reports whether calls go one by one, to test whether a backlog has drained.
func (l *Limit) IsDraining() bool { return l.state == draining }

func (l *Limit) lapsesAt() meter.Time { return l.filledAt + max(lapseAfter, 4*l.latency) }

// ReadyAt returns when a call may go behind so many others, if no answer comes first.
func (l *Limit) ReadyAt(now meter.Time, ahead int) meter.Time {
	switch over := l.inFlight + len(l.kept) + ahead - l.size; {
	case l.size == 0:
		return now
	case l.state == draining:
		return max(now, min(l.nextAt+time.Duration(ahead)*l.interval, l.lapsesAt()))
	case over < 0:
		return now
	case over < len(l.kept):
		return max(now, l.kept[over])
	}
	return max(now, l.lapsesAt())
}

// take gives a slot to a call that leaves now.
func (l *Limit) take(now meter.Time) {
	free, _ := slices.BinarySearch(l.kept, now+1)
	l.kept = l.kept[free:]
	l.inFlight++
	// A circuit breaker's tests go sooner than the drain's own. If they counted, it would give up before the backlog had gone.
	if l.state == draining && now >= l.nextAt {
		l.nextAt, l.filledAt = now+l.interval, now
		l.sent++
	}
	if l.inFlight+len(l.kept) >= l.size {
		l.filledAt = now
	}
}

// free ends a call that took a slot.
func (l *Limit) free(now meter.Time, o *Outcome) {
	l.inFlight--
	until := o.SentAt + l.latency
	if o.Result != Succeeded && o.Result != Ignored && until > now {
		i, _ := slices.BinarySearch(l.kept, until)
		l.kept = slices.Insert(l.kept, i, until)
	}
}

// resize sets the limit, and begins a round once the calls that are in flight have had time to end.
func (l *Limit) resize(now meter.Time, s state, size int) {
	began := now
	if size != l.size || s == checking {
		began += l.latency
	}
	l.state, l.size, l.changedAt, l.round = s, max(size, 1), now, round{began: began}
	if size < l.least && s != probing {
		l.size = 0
	}
}

// drain cuts the limit after a round that found the downstream swamped.
func (l *Limit) drain(now meter.Time, r round, size int) {
	l.sizeBefore, l.shareBefore, l.growth = l.size, r.share(), fastestGrowth
	l.least, l.interval = 0, r.slowest()*3/4
	if l.sizeBefore == 0 && r.successes.n >= few && r.isMostlyLate(l.base) {
		// Some calls make it with no limit, so any backlog is short, and a test that times out may only be unlucky.
		l.interval /= 4
	}
	waits := r.waits(l.base, 0)
	l.servedBefore = r.concurrency()
	l.waitBefore, l.isForTimeouts, l.quickest = waits.mean(), r.isMostlyLate(l.base), meter.Never
	l.nextAt, l.filledAt, l.drainedAt, l.sent = now, now, now, 0
	l.resize(now, draining, size)
}

// trim cuts the limit after a round that found the downstream rejecting.
func (l *Limit) trim(now meter.Time, r round) {
	l.sizeBefore, l.shareBefore, l.growth = l.size, r.share(), slowestGrowth
	l.waitBefore, l.isForTimeouts = 0, false
	if l.size == 0 {
		l.least = max(leastRejected-1, int(r.concurrency()/2))
		l.growth = headroom - 1 // A first estimate is low if a breaker or a pace held calls in its round.
	}
	l.latency, l.filledAt = r.latency(), now
	l.resize(now, checking, int(math.Round(rejectedFactor*r.concurrency())))
}

// A finding is what an outcome has shown about a Limit.
type finding uint8

const (
	nothing finding = iota
	cut             // Losses have lowered it.
	useless         // The last cut did not help, and has been undone.
)

// answered takes the outcome of a call that the limit covers. A size of zero afterwards
// means that there is to be no limit.
func (l *Limit) answered(now meter.Time, o *Outcome, usual float64) finding {
	if o.SentAt < l.drainedAt {
		return nothing
	}
	if o.Result == Succeeded {
		l.quickest = min(l.quickest, now-o.SentAt)
	}
	if l.state == draining {
		l.drainAnswered(now, o)
		return nothing
	}
	if now < l.round.began {
		return nothing
	}
	// The calls from before a cut may have spent an allowance, so its check begins once a call passes again.
	isQuickFailure := o.Result == Failed && now-o.SentAt < l.latency
	if l.state == checking && l.round.size() == 0 && (isQuickFailure || o.SentAt < l.changedAt) {
		l.round.began = now
		return nothing
	}
	l.round.add(now, o)
	r := l.round
	v := r.judge(now, l.base, usual)
	switch {
	case l.state == checking && l.isStillRejecting(now):
		return l.undo(now)
	case l.isNoQuicker(now) && l.mayBeTooHigh():
		l.drain(now, r, l.size/4)
	case l.isNoQuicker(now):
		l.size = 0
		return useless
	case v == undecided, v == clean && !l.hasMeasured(now):
		return nothing
	case l.state == checking && !l.hasHelped(v):
		return l.undo(now)
	case v == swamped && l.state == checking:
		l.drain(now, r, l.size/4)
	case v == swamped:
		l.drain(now, r, l.size/2)
	case v == rejecting && l.hasOutgrown():
		l.stepBack(now)
		return nothing
	case v == rejecting:
		l.trim(now, r)
	default:
		l.adjust(now, r.latency())
		return nothing
	}
	return cut
}

func (l *Limit) undo(now meter.Time) finding {
	l.resize(now, steady, l.sizeBefore)
	l.size, l.growth = l.sizeBefore, headroom-1
	if l.least > 0 || l.isForTimeouts {
		l.size = 0
	}
	return useless
}

// hadNoBacklog reports whether a quick success disproves the backlog that l is draining. It
// does if it left before the cut, since it would then have met that backlog.
func (l *Limit) hadNoBacklog(o *Outcome) bool {
	return l.state == draining && l.isForTimeouts && o.Slot != l && l.sizeBefore == 0
}

// isNoQuicker reports whether the first calls after a drain have taken about as long as those
// before it. The cut has then not raised the successes a second, unless it has ended the losses and
// lets about as many calls succeed at once. A whole round under a needless limit would cost many calls.
func (l *Limit) isNoQuicker(now meter.Time) bool {
	const aboutAsLong = 0.7
	r := &l.round
	waits := r.waits(l.base, l.waitBefore)
	if !l.IsOnTrial() || waits.n < float64(min(few, 2*l.size)) || ratio(min(now-l.changedAt, waits.mean()), l.waitBefore) < aboutAsLong {
		return false
	}
	return r.share() >= l.helpedShare() || float64(l.size) < aboutAsLong*l.servedBefore
}

// mayBeTooHigh reports whether the limit itself may be making calls time out, though a lone call is quick.
func (l *Limit) mayBeTooHigh() bool {
	return l.size > few && l.quickest < l.waitBefore/2 && l.round.isMostlyLate(l.base)
}

// isStillRejecting reports whether the round after a cut has had too many quick failures
// for the cut to prove helpful. To wait for the round's end would cost a healthy downstream calls.
func (l *Limit) isStillRejecting(now meter.Time) bool {
	r := &l.round
	isQuick := max(r.latency(), r.failures.mean()) <= slowFactor*l.base
	return isQuick && r.successes.n > 0 && now-r.began >= l.latency && r.failures.n >= max(r.size(), 2*roundSize)*l.helpedShare()
}

// skipTest reports whether l is draining, and can do without an outcome. If that was a test, the next may go at once.
func (l *Limit) skipTest(now meter.Time, o *Outcome) bool {
	if l.state != draining || l.sent >= longestDrain {
		return false
	}
	if o.SentAt >= l.drainedAt {
		l.nextAt = now
	}
	return true
}

func (l *Limit) drainAnswered(now meter.Time, o *Outcome) {
	switch {
	case o.Result == Succeeded:
		l.latency = max(l.base, time.Microsecond)
		l.drainedAt = now
		l.resize(now, checking, l.size)
	case l.sent >= longestDrain:
		l.size = 0 // This is an outage, and no backlog.
	}
}

// hasMeasured reports whether a clean round has lasted long enough to show the latency.
func (l *Limit) hasMeasured(now meter.Time) bool {
	r := &l.round
	latencies := (now - r.began) / r.latency()
	isLongEnough := latencies >= longestRound || latencies >= 1 && r.successes.isPrecise()
	if l.state != checking {
		return isLongEnough
	}
	// A few quick answers say nothing for a cut while most calls are still out.
	return isLongEnough && r.size() >= float64(l.inFlight) && (r.size() >= 2*roundSize || r.share() == 0)
}

// helpedShare returns the share of losses under which a cut has helped. It is a third of a low
// share before the cut, which chance alone could halve, and half of a high one.
func (l *Limit) helpedShare() float64 { return l.shareBefore * min(max(l.shareBefore, 1.0/3), 0.5) }

// hasHelped reports whether the round after a cut, with the given verdict, speaks for keeping a limit.
func (l *Limit) hasHelped(v verdict) bool {
	if v == swamped && l.round.share() >= collapsedShare {
		return l.mayBeTooHigh()
	}
	return l.round.share() < l.helpedShare()
}

// adjust moves the limit after a clean round with the given latency.
func (l *Limit) adjust(now meter.Time, latency time.Duration) {
	before := l.latency
	l.latency = latency
	if l.state == probing {
		l.endProbe(now, before)
		return
	}
	if l.hasOutgrown() {
		l.stepBack(now)
		return
	}
	l.wasFaultless, l.sizeBefore = l.round.failures.n == 0, l.size
	l.untilGrowth--
	if l.base == 0 || ratio(l.base, latency) > tolerance {
		l.base = latency
	}
	// By Little's law, this is the rate of successes times the base latency, with headroom.
	wanted := ceil(headroom * float64(l.size) * ratio(l.base, latency))
	l.untilProbe--
	switch {
	case l.filledAt < l.changedAt:
		l.resize(now, steady, l.size) // The limit held no call, so the round says nothing of it.
	case l.size > 1 && (float64(wanted+1)*tolerance < float64(l.size) || l.untilProbe < 0 && wanted <= l.size+l.size/10):
		l.probe(now)
	case l.untilGrowth > 0 && l.round.failures.n > 0 && l.stepsBack < mostStepsBack:
		l.stepsBack++ // Calls that a downstream had saved up room for made the size look better than it is.
		l.resize(now, steady, l.size-ceil(float64(l.size)*l.round.share()))
	case l.untilGrowth > 0 && l.round.failures.n > 0 && l.least > 0:
		l.size = 0
	case l.untilGrowth > 0:
		l.resize(now, steady, l.size)
	case ratio(latency, l.base) <= tolerance:
		l.resize(now, steady, ceil(float64(l.size)*(1+l.growth)))
		l.growth = min(l.growth*3/2, fastestGrowth)
	default:
		l.resize(now, steady, max(l.size, min(wanted, ceil(float64(l.size)*(1+l.growth)))))
	}
}

// hasOutgrown reports whether growth has brought failures where there were none.
func (l *Limit) hasOutgrown() bool {
	return l.state == steady && l.wasFaultless && l.size > l.sizeBefore && l.round.failures.n > 0
}

// stepBack takes back the part of the last growth that failed. A downstream that rejects calls
// gives no warning in its latency, so each try at a higher limit costs some, and they get rarer.
func (l *Limit) stepBack(now meter.Time) {
	size := max(l.sizeBefore, min(l.size-1, int(float64(l.size)*(1-l.round.share()))))
	l.pauseGrowth()
	l.resize(now, steady, size)
}

func (l *Limit) pauseGrowth() {
	l.growEvery = min(max(2*l.growEvery, firstProbe), rarestGrowth)
	l.untilGrowth, l.growth, l.wasFaultless, l.stepsBack = l.growEvery, slowestGrowth, false, 0
}

func (l *Limit) probe(now meter.Time) {
	l.sizeBefore = l.size
	l.resize(now, probing, int(probeFactor*float64(l.size)))
}

// endProbe takes the latency under a lower limit for the base. If the limit has cost next to no
// successes, then calls may still queue at the downstream, and the probe goes on.
func (l *Limit) endProbe(now meter.Time, before time.Duration) {
	const nearlyAll = 0.93
	isSame := func(a, b time.Duration) bool { return max(ratio(a, b), ratio(b, a)) <= tolerance }
	l.isBaseSure = isSame(l.latency, before) || l.isBaseSure && isSame(l.latency, l.base)
	l.base = min(l.latency, before)
	served, servedBefore := float64(l.size)*ratio(l.base, l.latency), float64(l.sizeBefore)*ratio(l.base, before)
	if served >= nearlyAll*servedBefore && !l.isBaseSure && l.size > 1 {
		l.probe(now)
		return
	}
	l.probeEvery = min(max(2*l.probeEvery, firstProbe), rarestProbe)
	l.untilProbe, l.growth = l.probeEvery, min(l.growth, headroom-1)
	l.resize(now, steady, ceil(headroom*max(served, servedBefore)))
}

func ratio(a, b time.Duration) float64 { return float64(a) / float64(max(b, 1)) }

func ceil(x float64) int { return int(math.Ceil(min(x, math.MaxInt32))) }
