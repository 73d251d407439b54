package pace

import (
	"cmp"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// noise tells throttles that come whatever the rate from those of a limit.
//
// Under a limit, about the same rate is accepted from one episode to the next. Under noise
// each cut lowers it again. Other clients of the same allowance cause such a slide too, so it
// is tested: just after a throttle, a few calls go at once. A limit is spent at that moment
// and refuses them. Noise refuses only its usual share. One test can pass by luck, as when a
// window opens, so a larger one follows if the slide goes on. If that passes too, the cuts are undone, and
// for a while throttles are ignored unless their share grows.
type noise struct {
	top      float64 // the highest rate that an episode has cut to since the last test
	peak     float64 // the same, whatever the tests showed
	failures int     // of tests, in a row. Each makes the next wait for a slide twice as deep.
	wins     int     // the same, for tests that passed
	test     test
	latency  time.Duration // of the latest call to pass

	// These count the answers of the last few episodes. Runs of throttles over successes
	// is the share of noise, since a spent window adds only one run.
	runs, throttles, passed float64
	inRun                   bool

	lasts  time.Duration // for how long the latest test was trusted
	until  meter.Time    // throttles are taken for noise until then
	share  float64       // of the answers, that noise may explain
	excess float64       // of throttles, over that share
}

// A test is a few calls that leave faster than the rate.
type test struct {
	began, lastSent    meter.Time
	speed              float64 // times the rate; zero if its calls go at once
	unsent, unanswered int
	// The test passes once needed is zero. That grows by regains in each second, as a limit's allowance might.
	needed, regains float64
}

// stages are the first test, which is cheap, and the second, which is sure. So many of a test's calls must pass,
// besides those that a limit might regain. Other clients may be spending most of the allowance, so that
// can come back outrun times as fast as the rate.
var stages = [...]struct{ passes, outrun float64 }{{2, 2}, {4, 6}}

const (
	// mostFailures bounds the depth of a slide, at about a quarter of its top.
	mostFailures = 5
	// likelyLimit is the failures that a limit counts as, if throttles came all at once or outgrew the noise.
	likelyLimit = 2
	// mostCalls bounds what a test costs under a real limit.
	mostCalls = 32
	// A provider that allows no burst fails calls that go at once, at any rate. So under
	// light noise, the tests that follow mostFailures only go testLead times as fast as a limit might regain.
	testLead = 4
	// Busy outcomes start a Pace only if they outnumber successes, so their noise is no less than this.
	busyShare = 0.7

	// Tests that pass are trusted for longer each time, unless the throttles outgrow the noise.
	firstNoise, longestNoise = 30 * time.Second, 5 * time.Minute
	// Noise may explain leastShare of the answers at least.
	leastShare = 1.0 / 6
)

// usualShare returns the share of answers that are throttles, if those are noise.
func (p *Pace) usualShare() float64 {
	if p.isBusy {
		return busyShare
	}
	return min(p.noise.runs/max(p.noise.passed, 1), busyShare)
}

func (n *noise) isOn(now meter.Time) bool { return now < n.until }

// explains reports whether the latest throttle is to be ignored.
func (n *noise) explains(now meter.Time) bool { return n.isOn(now) && n.excess < highPressure }

func (n *noise) throttle() {
	if !n.inRun {
		n.runs++
	}
	n.throttles, n.inRun = n.throttles+1, true
	n.excess += 1 - n.share
}

func (n *noise) pass() {
	n.passed, n.inRun = n.passed+1, false
	n.excess = max(n.excess-n.share, 0)
}

// followSlide is told that an episode has cut the rate, and begins a test if one is due.
func (p *Pace) followSlide(now meter.Time, o Outcome) {
	const kept = 0.8
	n := &p.noise
	n.runs, n.throttles, n.passed = kept*n.runs, kept*n.throttles, kept*n.passed
	if n.isOn(now) {
		n.failures, n.lasts = likelyLimit, 0
	}
	n.until, n.top, n.peak = 0, max(n.top, min(p.rate, cmp.Or(p.mean, p.rate))), max(n.peak, p.rate)
	if !p.isBusy && n.throttles > 2*n.passed { // the rate is on its way down to a limit
		n.top = p.rate
	}
	depth := math.Pow(1-trim, math.Exp2(float64(n.failures)))
	if n.wins > 0 {
		depth = 1 - trim/2
	}
	if !n.isTesting(now) && p.rate <= n.top*depth {
		p.beginTest(now, o)
	}
}

// isTesting reports whether a test may still be decided. Some answers never come, as when a connection is lost.
func (n *noise) isTesting(now meter.Time) bool {
	t := &n.test
	return t.unsent > 0 || t.unanswered > 0 && now < t.lastSent+time.Second+4*n.latency
}

// beginTest begins a test that is long enough for noise to pass. o is the latest throttle.
func (p *Pace) beginTest(now meter.Time, o Outcome) {
	t, stage := test{began: now}, stages[p.noise.wins]
	if p.isBusy { // the provider has not spoken of a limit, so one test is enough
		stage = stages[1]
	}
	if p.ceiling == 0 { // a configured limit keeps the test from outrunning anything
		t.regains = stage.outrun * p.rate / p.unit
	}
	const margin = 0.7 // noise seldom lets so much less than its usual share through
	passing := margin * (1 - p.usualShare())
	if p.noise.failures == mostFailures && p.usualShare() <= leastShare {
		t.speed = testLead * stage.outrun
		passing -= 1.0 / testLead
	}
	t.needed = min(stage.passes+t.regains*p.episode.trip.Seconds(), mostCalls*passing)
	t.unsent = int(math.Ceil(t.needed / passing))
	t.unanswered = t.unsent
	p.noise.test = t
	if o.Hint == 0 {
		p.next = now
	}
}

// space returns the time that is to follow a call that leaves, and whether the call is part of a test.
func (p *Pace) space(now meter.Time, cost int64) (_ time.Duration, isTest bool) {
	interval, t := p.interval(float64(cost)), &p.noise.test
	if t.unsent == 0 {
		return time.Duration(float64(interval) / p.strays.depart(p.heldAt == now)), false
	}
	t.unsent, t.lastSent = t.unsent-1, now
	switch {
	case t.unsent == 0:
		return interval, true
	case t.speed == 0:
		return 0, true
	}
	return time.Duration(float64(interval) / t.speed), true
}

// answerTest takes the answer to a call that tested p's rate.
func (p *Pace) answerTest(now meter.Time, o Outcome) {
	n, t := &p.noise, &p.noise.test
	if t.unanswered == 0 {
		return
	}
	t.unanswered--
	if !o.Throttled {
		t.needed--
	}
	switch lacking := math.Floor(t.needed + t.regains*(o.SentAt-t.began).Seconds()); {
	case lacking > float64(t.unanswered):
		n.test, n.top, n.wins, n.failures = test{}, p.rate, 0, min(n.failures+1, mostFailures)
		if p.isBusy || n.lasts > 0 { // noise is likely all the same
			n.failures = min(n.failures, likelyLimit)
		}
	case lacking > 0:
	case n.wins == 0 && !p.isBusy:
		n.test, n.top, n.wins = test{}, p.start, 1
	default:
		p.takeForNoise(now)
	}
}

// takeForNoise undoes the cuts, and has p ignore throttles for a while.
func (p *Pace) takeForNoise(now meter.Time) {
	p.undoCuts(now)
	passing := 1 - p.usualShare()
	lasts := min(max(firstNoise, 4*p.noise.lasts), longestNoise)
	p.noise = noise{lasts: lasts, until: now + lasts, share: max(1-passing*passing, leastShare)}
	p.expires = p.noise.until
	p.strays.expect()
}

// undoCuts has p look for the limit afresh, from the highest rate that an episode has cut to.
func (p *Pace) undoCuts(now meter.Time) {
	if p.rate > 0 {
		p.search(now, max(p.noise.peak, p.rate))
		p.next = min(p.next, now+p.interval(p.unit))
	}
}
