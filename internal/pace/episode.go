package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file is how a Pace takes throttles: it groups them into episodes, and cuts its rate at each.

// throttle takes a throttle of a call in the Pace's scope.
func (p *Pace) throttle(now meter.Time, o Outcome) {
	e := &p.episode
	if o.Stamp.pace != p {
		o.Stamp = Stamp{}
		if p.sent > 0 && p.basis != guessed {
			return // the Pace had no part in this call
		}
	}
	if o.Stamp.isTest {
		p.span.refused += o.Cost
		if e.newest <= e.cut {
			e.cut = max(e.cut, o.Stamp.sent)
		}
		p.answerTest(now, o)
		return
	}
	fresh := o.Stamp.sent > e.cut
	// The provider sees calls slightly out of order, so a few may have passed at the start.
	continues := fresh && e.newest <= e.cut && 5*e.passed <= o.Stamp.sent-e.first && p.sent-e.cut <= int64(fewCalls*p.unit)+p.unheard
	isNew := fresh && !continues
	if p.beginsBan(o, continues) {
		p.ban = ban{began: o.SentAt, ended: meter.Never}
	}
	if o.SentAt < p.ban.ended {
		p.expires = max(p.expires, now+o.Hint+time.Minute)
		p.span.refused += o.Cost
		return
	}
	if p.isNoise(now, o, isNew) {
		p.span.refused += o.Cost
		return
	}

	p.unit, p.ceiling, p.isUntested = float64(max(o.Cost, 1)), o.Ceiling, false
	if isNew {
		p.beginEpisode(now, o)
	}
	e.throttles++
	e.endedAt = max(e.endedAt, now+o.Hint)
	p.span.extend(o)
	if o.Hint > 0 && e.throttles == 1 {
		p.strays.noteHint()
	}
	if o.Hint > time.Second {
		p.window = max(p.window, min(o.Hint, time.Minute))
	}
	if age := o.SentAt - e.began; continues && !o.Busy && p.rate > 0 && age > p.interval(4*p.unit) {
		p.window = max(p.window, min(age, time.Minute))
	}

	p.cut(o, fresh, continues)
	if fresh || p.sent == 0 {
		// The provider has nothing saved, and calls reach it unevenly.
		p.next = max(p.next, p.leftAt+p.interval(p.unit)+e.trip/5)
		e.cut = p.sent
	}
	if isNew || fresh && o.Busy {
		p.followSlide(now, o)
	}
	p.planClimb(o)
}

// A ban is a time in which the provider refused every call, whatever the rate.
type ban struct{ began, ended meter.Time }

// beginsBan reports whether a throttle shows a ban. That is the first time that a provider stays
// shut far longer than usual. Either its limit has been measured over many calls, or it says how long
// it will stay shut, some calls after its last throttle. A second time shows that both were a spent window.
func (p *Pace) beginsBan(o Outcome, continues bool) bool {
	shut, usual := o.Hint, p.window
	if continues {
		shut, usual = max(shut, o.SentAt-p.episode.began), p.episode.window
	}
	isFirst := p.ban.ended == 0 || o.SentAt-banMemory > p.ban.ended
	wasOpen := o.Hint > 0 && float64(o.Stamp.sent-p.span.edge) >= fewCalls*p.unit
	isKnown := p.basis == measured && p.sent >= int64(probeCalls/3*p.unit)
	return isFirst && (wasOpen || isKnown) && shut > max(leastWindow, 3*usual)
}

// isNoise reports whether a throttle says nothing of the rate. isNew says whether it
// would begin an episode.
func (p *Pace) isNoise(now meter.Time, o Outcome, isNew bool) bool {
	if !o.concerns(p.width) || o.Busy && !p.isBusy {
		return true
	}
	p.pressure.throttle()
	if o.Again[p.width] && p.pressure < surge {
		if p.episode.throttles == 1 && p.uncut.call == o.Call {
			p.giveBack(now)
		}
		return true
	}
	p.noise.throttle()
	if !p.noise.explains(now) {
		return isNew && !p.noise.isOn(now) && p.mayBeStray(o)
	}
	p.expires = max(p.expires, p.noise.until+leastProbe)
	return isNew
}

// giveBack undoes the last cut, since its call has trouble of its own.
func (p *Pace) giveBack(now meter.Time) {
	p.climb, p.span.from, p.mean = p.uncut.climb, p.uncut.from, p.uncut.mean
	p.at, p.uncut = now, uncut{}
}

// beginEpisode ends a span.
func (p *Pace) beginEpisode(now meter.Time, o Outcome) {
	p.uncut = uncut{o.Call, p.climb, p.span.from, p.mean}
	if float64(p.episode.passed) >= fewCalls*p.unit {
		p.solid, p.solidAt = min(p.start, mostSolid*p.unit), now
	}
	p.episode = episode{
		began: o.SentAt, first: o.Stamp.sent, afterLone: p.episode.throttles == 1,
		trip: min(now-o.SentAt, longestTrip), window: p.window,
	}
	if recent := max(perSecond(o.Recent.recent(now)), p.unit); p.rate == 0 || p.heldAt < o.SentAt && p.rate > 2*recent {
		// The pace held nothing back, so go by the traffic. That is weak evidence: it may be the first call after a lull.
		p.restart(p.capped(max(recent, min(p.rate, p.start)/deepestCut)), 1)
		p.episode.wasSlack = p.rate > 0
	}
	isFirst := p.failed == 0
	if p.basis == guessed {
		p.mean = max(p.mean, p.unit)
	}
	p.agreed = min(p.agreed+1, mostAgreed)
	if math.Abs(p.mean-p.last) > trim*p.mean || p.span.accepted() < p.unit/trim { // short spans agree by chance
		p.agreed = 0
	}
	p.basis, p.last, p.failed, p.unsure = measured, p.mean, p.capped(p.before(p.episode.trip)), p.spread()
	if isFirst && p.strays.hasFailed {
		p.last = 0 // it was a guess, so the first mean is no rise
	}
	// A part of a window says nothing of the whole, so it joins the span before.
	if isFirst || !p.isWindowed() || p.span.since(o) > p.window/2 || p.span.seconds() > 3*p.window.Seconds() {
		p.span.roll()
	}
	p.window -= p.window / 16
}

// cut sets the rate from the episode so far.
func (p *Pace) cut(o Outcome, fresh, continues bool) {
	switch {
	case p.basis == guessed:
		if o.Stamp.pace == nil {
			p.guess.accepted -= float64(o.Cost)
		}
		// Some of what passed came out of a burst allowance, so the guess is below it.
		p.mean = perSecond(max(p.guess.accepted, 0), p.guess.over+o.SentAt-p.episode.began+o.Hint)
		p.restart(max(p.capped(0.7*p.mean), leastGuess*p.unit), 1)
	case p.failed == 0: // the first episode has no span before it
	case fresh && !continues && p.isJitter(o):
		p.restart(p.failed*(1-trim/2), trim)
	case fresh || o.Hint > time.Second:
		// Calls that were in flight are left out: a provider that allows no burst
		// throttles every other one of them, however slight the excess.
		p.measure(!continues && o.Hint <= time.Second)
	}
}

// isJitter reports whether a throttle looks like one more call that came a little
// early: alone, soon after the last, and close to the configured rate. So short a span
// would measure the delay that bunched the calls, and not the limit.
func (p *Pace) isJitter(o Outcome) bool {
	return p.isNearCeiling(p.failed) && o.Hint == 0 && p.episode.afterLone && p.pressure < 3 && p.span.seconds() < leastProbe.Seconds()
}

func (p *Pace) isNearCeiling(rate float64) bool { return p.ceiling > 0 && rate > 0.85*p.ceiling }

// measure sets the rate from the span. The limit lies between the span's mean and the
// rate that failed: at the mean if the provider saves up what is not used, and at the
// other end if it does not. brief means that the provider did not stay shut for long.
func (p *Pace) measure(brief bool) {
	accepted, seconds := p.span.accepted(), p.span.seconds()
	p.mean = accepted / seconds
	// No span can show less than one call in its length. A rate that was well known counts as
	// a few more calls, or two throttles that came close together by chance would halve it.
	known := fewCalls * p.unit * max(0, 0.5-p.unsure)
	rate := (max(accepted+p.unit/4, p.unit) + known) / (seconds + known/p.failed)
	// A provider that saves up gives the same mean each time. If the mean rose, there is more.
	if brief && p.last > 0 && p.mean > p.last {
		rate *= math.Sqrt(p.mean / p.last)
	}
	// A handful of calls is weak evidence, and so is a ban against a known rate.
	if accepted < fewCalls*p.unit || !brief && p.unsure <= 2*trim {
		rate = max(rate, p.failed/(deepestCut+5*p.unsure))
	}
	highest := max(rate, p.failed) // a fleet's calls can outrun one copy's rate
	rate = min(rate, p.rate, p.failed*(1-trim))

	doubt := (1 - rate/highest) / 2
	if !p.strays.hasFailed { // a young Pace has seen too few calls to be sure
		doubt = max(doubt, 3*p.unit/float64(p.sent))
	}
	if float64(p.sent) >= probeCalls*p.unit {
		// An older one keeps the doubt that a span began with, until enough calls have dispelled it.
		doubt = max(doubt, p.uncut.climb.doubt*(1-trim*accepted/p.unit))
	}
	if p.episode.wasSlack { // the traffic may have been a lull, far below the limit
		doubt = max(doubt, 0.5)
	}
	p.restart(rate, doubt)
}

// planClimb sets how fast the rate climbs back, and for how long it is remembered.
func (p *Pace) planClimb(o Outcome) {
	e := &p.episode
	p.at, p.period, p.fastest = max(e.endedAt, p.next), 0, tripsToClimb*e.trip
	if p.doubt < 1 {
		interval := p.unit / p.rate
		// The longer that the limit has stayed the same, the less there is to find.
		p.period = min(max(meter.Seconds(probeCalls*interval), leastProbe), time.Duration(1+p.agreed)*mostProbe)
		if p.isNearCeiling(p.rate) { // there is little to gain
			p.period = max(p.period, mostProbe)
		}
		// Under a few calls a second even mostProbe holds too few calls. The period grows more slowly
		// than the interval, so that the slowest of several clients of one allowance gains on the rest.
		p.period = max(p.period, meter.Seconds(slowProbe.Seconds()*math.Sqrt(interval)))
		p.fastest = max(p.fastest, 4*p.window, meter.Seconds(callsToClimb*interval))
	}
	p.planRetest()
	// A guess lasts seconds, and a known rate minutes.
	sure := min(meter.Seconds(3/(p.doubt*p.doubt)), 5*time.Minute)
	p.expires = p.at + sure + 2*max(o.SentAt-e.began, 0) + 4*p.window
}

// planRetest bounds how long a rate is trusted if it is far below the last solid one. A spell of throttles
// leaves such a rate, and a climb from there would take hours. Others who share the allowance cause one
// too, so it is trusted for longer the longer that this has gone on.
func (p *Pace) planRetest() {
	const farBelow, partOfSpell = 4, 4
	ended := p.episode.endedAt
	p.trustedTo = meter.Never
	if p.failed > 0 && p.rate > 0 && p.rate < p.solid/farBelow {
		p.trustedTo = ended + max(p.window, leastProbe, (ended-p.solidAt)/partOfSpell)
		p.next = min(p.next, p.trustedTo)
	}
}
