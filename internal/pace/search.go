package pace

import (
	"cmp"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// paceLeastGuess, in calls a second, spaces calls no wider than the first backoff.
	paceLeastGuess = 4

	// paceFew is the number of calls under which a span says little.
	paceFew = 8

	// A probe costs at least one 429. One in paceProbeCalls is cheap, yet a
	// slow host must be probed too, and a fast one needs time to answer.
	paceProbeCalls = 300
	paceLeastProbe = 6 * time.Second
	paceMostProbe  = 30 * time.Second

	// paceLags is the least number of round trips in which a climb gains its
	// doubt. It bounds how far the calls in flight can overshoot.
	paceLags = 10

	// paceCatchUp is the interval below which a trimmed limit makes up for late
	// timers. At longer ones little is lost, and the short gap that catching
	// up makes is the very jitter that a strict provider refuses.
	paceCatchUp = 10 * time.Millisecond
)

// paceStage says what the rate rests on.
type paceStage uint8

const (
	paceGuessed  paceStage = iota // the traffic before the first 429
	paceTrimmed                   // the configured rate
	paceMeasured                  // a span between two episodes
)

// paceSearch is all that is known once a 429 has come.
type paceSearch struct {
	paceClimb
	stage paceStage
	unit  float64 // the cost of a call, going by the last one refused

	next   meter.Time // no call leaves before it
	scout  bool       // the next call tests an outage, and goes alone
	leftAt meter.Time // the last departure
	heldAt meter.Time // the last that had to wait for next
	until  meter.Time // the rate lapses, unless it still holds calls back
	restAt meter.Time // the rest is forgotten

	span       paceSpan
	mean, last float64 // the rates accepted in this span and the one before
	failed     float64 // the rate that brought on this episode
	unsure     float64 // the doubt at that moment
	peak       float64 // the best mean since 429s were last dense

	episode   paceEpisode
	afterOne  bool          // the one before it refused a single call
	losses    float64       // its 429s, if it ended a sawtooth
	refusedAt meter.Time    // its last 429, or the end of that one's hint
	lag       time.Duration // how long a 429 takes to come back
	hint      time.Duration // its longest hint
	longest   time.Duration // of recent outages and hints: the provider's window is no shorter

	targets paceTargets
}

// windowed reports whether the provider seems to count over long windows.
// Those run on while calls pause, and one can be spent unpaced.
func (s *paceSearch) windowed() bool { return s.longest >= 2*time.Second }

// settled reports whether the rate is sure enough to refuse calls by.
func (s *paceSearch) settled(now meter.Time) bool {
	return s.rate > 0 && now < s.until && s.width() <= paceTrim && s.span.accepted() >= s.unit/paceTrim
}

// depart spaces the next call, and climbs.
func (s *paceSearch) depart(now, since meter.Time, cost int64, ceiling float64) {
	s.leftAt, s.episode.resumed = now, min(s.episode.resumed, now)
	if s.rate == 0 {
		return
	}
	gap := s.interval(s.unit)
	if since-s.next <= gap/2 {
		s.heldAt = now
		s.keep(now + time.Second)
	}
	// Just after a 429 callers are backing off, which is no lack of demand.
	if !s.windowed() {
		s.span.idle += max(0, since-max(s.next, s.refusedAt+time.Second))
	}
	// A rate in doubt that has long outlasted the outage or ban is held by no window.
	if s.doubt > 2*paceTrim && now-s.refusedAt > min(16*s.longest, 2*time.Minute) {
		s.fastest = min(s.fastest, paceLags*s.lag)
	}
	s.advance(now)
	// It climbs a little past the ceiling, so that a 429 there still closes a span.
	if now >= s.until || ceiling > 0 && s.rate >= 1.1*ceiling || s.rate >= paceUnbounded*s.unit {
		s.rate = 0
		return
	}
	if ceiling > 0 && gap >= paceCatchUp {
		s.span.idle += now - since
		since = now
	}
	s.next = max(s.next, since) + s.interval(float64(cost))
	if s.scout {
		s.next, s.scout = max(s.next, now+s.lag*5/4), false
	}
	s.restAt = max(s.restAt, s.next)
}

// keep makes the rate last until t.
func (s *paceSearch) keep(t meter.Time) {
	s.until, s.restAt = max(s.until, t), max(s.restAt, t)
}

// dismiss handles a 429 that is about its URL alone. If the others may all have
// been too, what they cut is given back, in steps in case they were not.
func (s *paceSearch) dismiss(now meter.Time) {
	if s.rate > 0 && s.targets.unlimited() {
		s.start(min(2*s.rate, paceUnbounded*s.unit), 1)
		s.next = min(s.next, now)
	}
}

// refuse handles a 429 that counts.
func (s *paceSearch) refuse(now meter.Time, o Outcome, p *Pace) {
	e := &s.episode
	fresh := e.fresh(o)
	outage := fresh && e.continues(o, now-o.SentAt) && (s.rate > 0 || o.Hint > 0)
	s.unit = float64(max(o.Cost, 1))
	if fresh {
		s.lag = min(now-o.SentAt, 5*time.Second)
	}
	if fresh && !outage {
		s.begin(now, o, p)
	}
	e.refused(o, s.targets.struck(o))
	s.span.extend(o)
	s.refusedAt = max(s.refusedAt, now+o.Hint)
	s.hint = max(s.hint, o.Hint)
	if o.Hint > time.Second {
		s.longest = max(s.longest, min(o.Hint, time.Minute))
	}
	if s.rate > 0 {
		shut := outage && s.shutOut(now, o, p.ceiling)
		// One stubborn call must not cut again and again.
		stubborn := outage && !shut && o.Hint == 0 && (e.worst >= 3 || o.Attempt > 1 && s.stage == paceGuessed)
		if !stubborn {
			s.estimate(o, fresh, outage, p.ceiling)
		}
		if fresh {
			// The provider has nothing saved, and calls reach it unevenly.
			s.next = max(s.next, s.leftAt+s.interval(s.unit)+s.lag/5)
		}
		switch {
		case shut:
			s.waitOut(o)
		case stubborn: // It has its backoff. Its turn goes to another, whose fate will tell.
			s.next = now
		case fresh && o.Attempt == 4 && s.stage == paceMeasured:
			// Its last attempt is due within this time, and is to find the provider rested.
			s.next = max(s.next, now+3*time.Second)
		}
		s.plan(o, p.ceiling)
	}
	if fresh {
		e.cut, e.due, e.resumed = max(p.sent, 1), max(s.next, s.refusedAt), meter.Never
	}
}

// begin starts an episode. It ends a span, unless the pace had no part in it:
// then the search starts over.
func (s *paceSearch) begin(now meter.Time, o Outcome, p *Pace) {
	first, recent := s.episode.cut == 0, max(p.recent(now), s.unit)
	s.afterOne = s.episode.calls() <= 1
	s.episode, s.losses, s.hint = paceEpisode{began: o.SentAt, first: o.Stamp.sent}, 0, 0
	busy := !first && now-s.refusedAt <= 2*time.Second
	if paced := s.rate > 0 && (s.heldAt >= o.SentAt || s.rate <= 2*recent); paced || busy || s.windowed() {
		if s.rate == 0 {
			s.start(cmp.Or(p.ceiling, recent), 1)
		}
		s.stage, s.last, s.failed, s.unsure = paceMeasured, s.mean, p.capped(s.before(s.lag)), s.width()
		// A part of a window says nothing of the whole, so it joins the span before.
		if !s.windowed() || s.span.since(o) > s.longest/2 || s.span.seconds() > 3*s.longest.Seconds() {
			s.span.roll()
		}
		s.longest -= s.longest / 16
		return
	}
	s.mean, s.last, s.peak, s.longest = 0, 0, 0, 0
	s.span.open(paceCount{min(p.older.at, o.SentAt-time.Second), p.older.cost}, o, p.sent)
	switch {
	case p.ceiling == 0:
		s.stage = paceGuessed
		s.start(recent, 1)
	case first && o.Hint > 0: // A ban, for all that is known, and the pause sees to that.
	default:
		s.stage = paceTrimmed
		s.start(p.ceiling*(1-paceTrim), paceTrim)
	}
}

// estimate sets the rate from the episode so far.
func (s *paceSearch) estimate(o Outcome, fresh, outage bool, ceiling float64) {
	switch {
	case s.stage == paceGuessed:
		// Some of what passed came out of a burst allowance, so guess below it.
		s.mean = s.span.accepted() / s.span.seconds()
		s.start(max(0.7*s.mean, paceLeastGuess*s.unit), 1)
	case s.stage == paceMeasured && fresh && !outage && s.jitter(o, ceiling):
		s.start(s.failed*(1-paceTrim/2), paceTrim)
	case s.stage == paceMeasured && (fresh || o.Hint > time.Second):
		// Calls that were in flight are left out: a provider with no burst
		// refuses every other one of them, however slight the excess.
		s.measure(!outage && o.Hint <= time.Second)
	}
}

// jitter reports whether a 429 looks like one more call that came a little
// early: alone, soon after the last, and close to the configured rate. So short
// a span would measure the delay that bunched it, and not the limit.
func (s *paceSearch) jitter(o Outcome, ceiling float64) bool {
	return paceNear(s.failed, ceiling) && o.Hint == 0 && s.afterOne && s.targets.share < 0.5 &&
		s.span.seconds() < paceLeastProbe.Seconds()
}

func paceNear(rate, ceiling float64) bool { return ceiling > 0 && rate > 0.85*ceiling }

// measure sets the rate from the span. The limit lies between the span's mean
// and the rate that failed: at the mean if the provider saves up what is not
// used, and at the other end if it does not.
func (s *paceSearch) measure(steady bool) {
	accepted, seconds := s.span.accepted(), s.span.seconds()
	s.mean = accepted / seconds
	rate := (accepted + s.unit/4) / seconds
	// A provider that saves up gives the same mean each time. If it rose, there is more.
	if steady && s.last > 0 && s.mean > s.last {
		rate *= math.Sqrt(s.mean / s.last)
	}
	// A handful of calls is weak evidence, and so is a ban against a known rate.
	if accepted < paceFew*s.unit || !steady && s.unsure <= 2*paceTrim {
		rate = max(rate, s.failed/3)
	} else {
		s.peak = max(s.peak, min(s.mean, s.failed))
	}
	rate = min(rate, s.rate, s.failed*(1-paceTrim))

	doubt := (1 - rate/s.failed) / 2
	if seconds < 1 { // It may have seen only the spent part of a window.
		doubt = max(doubt, 0.6*s.unsure)
	}
	// Trims would follow scattered 429s down to nothing. If a quarter off has not
	// stopped them, the rate is not their cause.
	if s.targets.dense() {
		s.peak = rate
	} else if rate < 0.75*s.peak {
		rate, doubt, s.failed, s.peak = s.peak, 0.5, s.peak, 0.9*s.peak
	}
	s.start(rate, doubt)
}

// shutOut reports whether enough calls have been refused in a row to hold all
// others back. A mistake keeps the good URLs from showing otherwise, so it takes
// more where no limit is known, and before the long waits. Past the longest
// common window, the calls that test the outage may be its only cause.
func (s *paceSearch) shutOut(now meter.Time, o Outcome, ceiling float64) bool {
	e := &s.episode
	switch {
	case o.Hint > 0 || o.SentAt-e.began >= time.Minute || s.targets.doubts(now):
		return false
	case o.Target != 0 && !s.targets.proven && ceiling == 0:
		return s.served() && e.calls() >= 5
	}
	return e.calls() >= 4 || e.calls() >= 2 && e.worst < 3
}

// served reports whether the provider has accepted anything of late.
func (s *paceSearch) served() bool { return s.span.accepted() > 0 || s.last > 0 }

// waitOut holds calls back in an outage, and then lets one test it.
func (s *paceSearch) waitOut(o Outcome) {
	window, age := s.served(), o.SentAt-s.episode.began
	s.next, s.scout = max(s.next, o.SentAt+s.episode.wait(o, window)), true
	if window && age > s.interval(4*s.unit) {
		s.longest = max(s.longest, age)
	}
}

// plan says how fast to climb back, and for how long to remember the rate.
func (s *paceSearch) plan(o Outcome, ceiling float64) {
	s.at, s.period, s.fastest = max(s.refusedAt, s.next), 0, paceLags*s.lag
	if s.stage != paceGuessed {
		if s.doubt <= 2*paceTrim {
			s.losses++
		}
		s.period = min(max(meter.Seconds(paceProbeCalls*s.unit*max(s.losses, 1)/s.rate), paceLeastProbe), paceMostProbe)
		if paceNear(s.rate, ceiling) { // There is little to gain.
			s.period = paceMostProbe
		}
		// A probe that earns a hint also costs a pause.
		s.period = max(s.period, 60*min(s.hint, time.Second))
		s.fastest = max(s.fastest, 4*s.longest)
	}
	// A guess lasts seconds, and a known rate minutes.
	sure := min(meter.Seconds(3/(s.doubt*s.doubt)), 5*time.Minute)
	s.until = 0
	s.keep(s.at + sure + max(o.SentAt-s.episode.began, 0) + 4*s.longest)
}
