package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// noise tells throttles that come whatever the rate from those of a limit.
//
// Under a limit, about the same rate is accepted from one episode to the next. Under noise
// each cut lowers it again. Other clients of the same allowance cause such a slide too, so it
// is tested: just after a throttle, a few calls go at once. A limit is spent at that moment
// and refuses them, and the cuts stand. Noise refuses only its usual share. The cuts are then
// undone, and for a while throttles are ignored while their share does not grow.
type noise struct {
	slide
	test
	peak      float64 // the highest rate that an episode has cut to
	failures  int     // of tests, in a row. Each makes the next wait for a deeper slide.
	isDoubted bool    // tests come sooner, the first at any fall

	lasts  time.Duration // for how long the latest test was trusted
	until  meter.Time
	share  float64 // of the answers, that noise may explain
	excess float64 // of throttles, over that share
}

// A slide follows the rates to which episodes have cut.
type slide struct {
	from, to float64
	lows     int // how many episodes have set a new low
	level    int // how many in a row have not

	// Runs of throttles over successes is the share of noise, and a spent window adds only one run.
	runs, passed float64
	inRun        bool
}

// A test is a few calls that leave faster than the rate.
type test struct {
	began              meter.Time
	unsent, unanswered int
	passes             float64
	saved, regains     float64 // the calls that a limit might let through: at once, and in each second
}

const (
	// A slide is tested once it has set so many lows and fallen to that depth, or four times deeper.
	slideLows, slideDepth = 5, 0.85

	// leastPasses is how many calls of a test must pass, besides those that a limit might regain.
	leastPasses = 4
	// mostCalls bounds what a test costs under a real limit.
	mostCalls = 32
	// burstTests is how many tests in a row send their calls at once. A provider that allows
	// no burst fails those at any rate, so under light noise later ones only go testSpeed times as fast.
	burstTests, testSpeed = 3, 8

	// A test can pass by luck, so it is trusted briefly at first, and longer each time.
	firstNoise, longestNoise = 4 * time.Second, 5 * time.Minute
	// Noise may explain leastShare of the answers at least. Busy outcomes start a Pace only if
	// they outnumber successes, so their noise is heavy.
	leastShare, leastBusyShare = 1.0 / 6, 0.9
)

// add takes the rate of one more episode.
func (s *slide) add(rate float64) {
	switch {
	case rate >= s.from || s.level >= slideLows:
		*s = slide{from: rate, to: rate}
	case rate < s.to*(1-trim/2):
		s.to, s.lows, s.level = rate, s.lows+1, 0
	default:
		s.level++
	}
}

// usualShare returns the share of answers that are throttles, if those are noise.
func (s *slide) usualShare() float64 { return min(s.runs/max(s.passed, 1), 0.75) }

func (n *noise) isOn(now meter.Time) bool { return now < n.until }

// explains reports whether the latest throttle is to be ignored.
func (n *noise) explains(now meter.Time) bool { return n.isOn(now) && n.excess < highPressure }

func (n *noise) throttle() {
	if !n.inRun {
		n.runs++
	}
	n.inRun = true
	n.excess += 1 - n.share
}

func (n *noise) pass() {
	n.passed, n.inRun = n.passed+1, false
	n.excess = max(n.excess-n.share, 0)
}

// cutTo takes the rate that an episode has cut to, and reports whether a test is due.
func (n *noise) cutTo(rate float64) bool {
	// More throttles have come than noise explains, so the test may have passed by luck.
	n.share, n.excess = max(0.75*n.share, leastShare), min(n.excess, highPressure/2)
	n.peak = max(n.peak, rate)
	n.add(rate)
	if n.isDoubted {
		return n.lows > 0 && (n.failures < burstTests || n.to <= n.from/2)
	}
	deepEnough := n.from * math.Pow(slideDepth, math.Exp2(float64(min(n.failures, burstTests))))
	return n.lows >= slideLows && n.to <= deepEnough || n.to <= deepEnough/4
}

// beginTest begins a test that is long enough for noise to pass.
func (n *noise) beginTest(now meter.Time, saved, regains float64) {
	const margin = 0.7 // noise seldom lets so much less than its usual share through
	passing := margin * (1 - n.usualShare())
	saved = max(0, min(saved, mostCalls*passing-leastPasses))
	calls := int(math.Ceil((leastPasses + saved) / passing))
	n.test, n.lows = test{began: now, unsent: calls, unanswered: calls, saved: saved, regains: regains}, 0
}

// space takes the interval that the rate puts after a call that leaves. If the call is
// part of a test, it returns a shorter one.
func (n *noise) space(interval time.Duration) (_ time.Duration, isTest bool) {
	if n.unsent == 0 {
		return interval, false
	}
	n.unsent--
	switch {
	case n.unsent == 0:
		return interval, true
	case n.failures < burstTests || n.usualShare() > leastShare:
		return 0, true
	}
	return interval / testSpeed, true
}

// answerTest takes the answer to a call that was part of a test. If that shows the throttles
// to be noise, it returns the rate from before their cuts, and otherwise 0.
func (n *noise) answerTest(now meter.Time, o Outcome) (uncut float64) {
	if n.unanswered == 0 {
		return 0
	}
	n.unanswered--
	if !o.Throttled {
		n.passes++
	}
	needed := leastPasses + math.Floor(n.saved+n.regains*(o.SentAt-n.began).Seconds())
	switch {
	case n.passes >= needed:
		passing := 1 - n.usualShare()
		uncut = n.peak
		lasts := min(max(8*n.lasts, firstNoise), longestNoise)
		*n = noise{isDoubted: true, lasts: lasts, until: now + lasts, share: max(1-passing*passing, leastShare)}
	case n.passes+float64(n.unanswered) < needed:
		n.slide, n.test = slide{}, test{}
		n.failures++
	}
	return uncut
}

// beginTest tests whether p's throttles, of which o is the latest, are noise.
func (p *Pace) beginTest(now meter.Time, o Outcome) {
	// Other clients may be spending the same allowance, so it can come back faster than the rate.
	regains := 3 * p.start / p.unit
	// After a deep cut it has also saved what came back while the throttle was on its way.
	saved := 2 * (p.noise.peak - p.start) / p.unit * p.episode.trip.Seconds()
	if p.ceiling > 0 {
		saved, regains = 0, 0 // the configured limit keeps the test from outrunning anything
	}
	p.noise.beginTest(now, saved, regains)
	if o.Hint == 0 {
		p.next = now
	}
}

// answerTest takes the answer to a call that tested p's rate.
func (p *Pace) answerTest(now meter.Time, o Outcome) {
	uncut := p.noise.answerTest(now, o)
	if uncut == 0 || p.rate == 0 {
		return
	}
	if p.isBusy {
		p.noise.share = max(p.noise.share, leastBusyShare)
	}
	if p.noise.share < 2*leastShare {
		// Light noise costs little to trust. It starts no Pace, so this one lasts only while it holds calls.
		p.noise.until = max(p.noise.until, now+time.Minute)
		p.expires = p.noise.until
	}
	p.restart(max(uncut, p.rate), 0.5)
	p.at, p.window = now, 0
	p.period, p.fastest = 0, tripsToClimb*p.episode.trip
}
