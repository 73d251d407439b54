package pace

import (
	"cmp"
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

const (
	// leastGuess, in calls a second, is the lowest rate that is set without a measurement.
	leastGuess = 4
	// leastWindow is the shortest time that counts as a long window.
	leastWindow = 2 * time.Second
	// fewCalls is the number of calls under which a span says little.
	fewCalls = 8

	// To find the limit again costs at least one throttle. One in probeCalls is cheap,
	// yet a slow host must be probed too, and a fast one needs time to answer.
	probeCalls = 300
	leastProbe = 6 * time.Second
	mostProbe  = 30 * time.Second

	// tripsToClimb is the least number of round trips in which a climb gains its doubt.
	// It bounds how far the calls in flight can overshoot.
	tripsToClimb = 10

	// catchUpBelow is the interval below which a trimmed limit makes up for late timers.
	// At longer ones little is lost, and the short gap that catching up makes is the
	// very jitter that a strict provider refuses.
	catchUpBelow = 10 * time.Millisecond
)

// A basis says what a rate rests on.
type basis uint8

const (
	guessed  basis = iota // the traffic before the first throttle
	trimmed               // the configured rate
	measured              // a span between two episodes
)

// A Pace spaces the calls of one scope.
//
// The throttles of calls that were in flight together are one episode. The provider's
// allowance was spent at each episode, so the calls accepted between two of them, over
// the time between them, give its rate. Each episode cuts the rate to that, and by one
// trim at least. The rate then climbs until the next: slowly while it is well known, and
// fast while it is in doubt. A rate that holds no call back lapses.
//
// If lone throttles keep coming whatever the rate, or belong to a part of the scope, the
// scope is noisy. Then only high pressure counts as an episode.
type Pace struct {
	width    scope.Width
	members  scope.Members // only their calls are paced, unless the scope was stated
	isStated bool
	isBusy   bool // it was started by Busy outcomes, and so takes those too
	ceiling  float64
	expires  meter.Time

	climb
	basis basis
	unit  float64 // the cost of a call, going by the last one that was throttled
	sent  int64   // the cost of every departure so far

	next   meter.Time // no call leaves before it
	leftAt meter.Time // the last departure
	heldAt meter.Time // the last departure that had to wait for next

	guess      guess
	span       span
	mean, last float64 // the rates accepted in this span and the one before
	failed     float64 // the rate that brought on this episode
	unsure     float64 // the doubt at that moment

	episode episode
	window  time.Duration // of recent episodes and hints: the provider's window is no shorter

	pressure pressure
	noise    noise
	uncut    uncut
	rivals   rivals
}

// uncut is what the latest episode changed, and the call that began it.
type uncut struct {
	call  scope.Call
	climb climb
	from  count
	mean  float64
}

// A guess is the traffic before a Pace began, less what of it has been throttled.
type guess struct{ accepted, seconds float64 }

// An episode is a run of throttles with one cause. It takes in the calls that were in
// flight at the cut, and goes on for as long as no call passes, as in a spent window.
type episode struct {
	began     meter.Time // when the first throttled call left
	first     int64      // that call's place in Pace.sent
	cut       int64      // Pace.sent at the last cut; calls up to it are old news
	passed    int64      // the cost that has passed since first
	newest    int64      // the place of the latest call to pass
	throttles int
	afterLone bool // the episode before this had a single throttle

	endedAt meter.Time    // its last throttle, or the end of that one's hint
	trip    time.Duration // how long a throttle takes to come back
	hint    time.Duration // its longest hint
}

// start returns a Pace that has yet to hear of the throttle o.
func start(now meter.Time, w scope.Width, e *evidence, o Outcome) *Pace {
	p := &Pace{width: w, isBusy: o.Busy, ceiling: o.Ceiling, unit: float64(max(o.Cost, 1)), leftAt: o.SentAt}
	p.members = e.members.Clone()
	p.episode = episode{began: o.SentAt, trip: min(now-o.SentAt, 5*time.Second)}
	p.span.begin(o.SentAt)
	p.pressure = max(0, e.pressure-1)
	if o.Busy {
		p.pressure, p.noise.seen = highPressure, 0.5
	}
	sent, seconds := e.before.recent(now)
	p.guess = guess{sent - float64(e.refused-o.Cost), seconds}
	switch {
	case o.Stated && o.Ceiling > 0:
		p.basis = trimmed
		p.restart(o.Ceiling*(1-trim), trim)
	case !o.Stated && !o.Busy && !e.isPressed():
		p.basis = measured
		p.restart(e.acceptedRate()*p.unit, 8*trim)
	}
	return p
}

// Expires is for scope.Table.
func (p *Pace) Expires() meter.Time { return p.expires }

// Width returns how wide the pace is.
func (p *Pace) Width() scope.Width { return p.width }

// Rate returns the learned calls a second, or 0 if there is none.
func (p *Pace) Rate() float64 { return p.capped(p.rate) }

// IsMeasured reports whether the allowance has been seen to run out and come back.
func (p *Pace) IsMeasured() bool { return p.basis == measured }

// IsPressed reports whether so many calls are being throttled that the rate is still too high.
func (p *Pace) IsPressed() bool { return p.pressure.isHigh() }

func (p *Pace) capped(rate float64) float64 { return min(rate, cmp.Or(p.ceiling, rate)) }

// ReadyAt returns when a call may leave that has the given cost waiting ahead of it.
// Those ahead count only once the rate is settled, since a guess must not get a call refused.
func (p *Pace) ReadyAt(now meter.Time, ahead int64) meter.Time {
	switch {
	case p.rate == 0 || now >= p.expires:
		return now
	case ahead == 0 || !p.isSettled(now):
		return p.next
	}
	return meter.Add(max(now, p.next), meter.Seconds(float64(ahead)/p.top))
}

// isWindowed reports whether the provider seems to count over long windows. Those run on
// while calls pause, and one can be spent with no pace in force.
func (p *Pace) isWindowed() bool { return p.window >= leastWindow }

// isSettled reports whether the rate is sure enough to refuse calls by.
func (p *Pace) isSettled(now meter.Time) bool {
	return p.rate > 0 && now < p.expires && p.spread() <= trim && p.span.accepted() >= p.unit/trim
}

// depart spaces the next call, and climbs.
func (p *Pace) depart(now, since meter.Time, cost int64) {
	p.sent += cost
	p.leftAt = now
	if p.rate == 0 {
		return
	}
	gap := p.interval(p.unit)
	if since-p.next <= gap/2 {
		p.heldAt = now
		p.expires = max(p.expires, now+gap+time.Second)
	}
	if !p.isWindowed() {
		// Just after a throttle callers are backing off, which is no lack of demand.
		p.span.idle += max(0, since-max(p.next, p.episode.endedAt+time.Second))
	}
	// A rate in doubt that has long outlasted the episode is held back by no window.
	if p.doubt > 2*trim && now-p.episode.endedAt > min(16*p.window, 2*time.Minute) {
		p.fastest = min(p.fastest, tripsToClimb*p.episode.trip)
	}
	switch {
	case !p.rivals.found:
		p.advance(now)
	case p.heldAt == now:
		p.climbAmongRivals()
	}
	// The rate climbs a little past the ceiling, so that a throttle there still ends a span.
	if p.ceiling > 0 && p.rate >= 1.1*p.ceiling || p.rate >= unbounded*p.unit {
		p.rate = 0
		return
	}
	if p.ceiling > 0 && gap >= catchUpBelow {
		p.span.idle += now - since
		since = now
	}
	p.next = max(p.next, since) + p.interval(float64(cost))
	p.expires = max(p.expires, p.next)
}

func (p *Pace) pass(o Outcome) {
	p.pressure.pass()
	p.noise.pass()
	if e := &p.episode; o.Stamp.sent > e.cut && o.SentAt < e.endedAt-time.Second {
		// The call passed while a hint ran, so that hint was not about the whole scope.
		e.endedAt, e.hint, p.window = o.SentAt, 0, 0
		p.planClimb(o)
	}
	if p.span.reopen(o, p.window) {
		p.reopened(o.SentAt)
	}
	if e := &p.episode; o.Stamp.sent > e.first {
		e.passed += o.Cost
		e.newest = max(e.newest, o.Stamp.sent)
	}
}

// reopened is told when a call left that found a spent window open again.
func (p *Pace) reopened(at meter.Time) {
	p.episode.endedAt = max(p.episode.endedAt, at)
	if p.failed > 0 && p.rate > 0 {
		p.measure(false)
	}
}

// throttle takes a throttle of a call in the Pace's scope.
func (p *Pace) throttle(now meter.Time, o Outcome) {
	e := &p.episode
	if o.Stamp.pace != p {
		o.Stamp = Stamp{}
		if p.sent > 0 && p.basis != guessed {
			return // the Pace had no part in this call
		}
	}
	fresh := o.Stamp.sent > e.cut
	// The provider sees calls slightly out of order, so a few may have passed at the start.
	continues := fresh && e.newest <= e.cut && 5*e.passed <= o.Stamp.sent-e.first && p.sent-e.cut <= int64(fewCalls*p.unit)
	if p.isNoise(now, o, fresh && !continues) {
		p.span.refused += o.Cost
		return
	}

	p.unit, p.ceiling = float64(max(o.Cost, 1)), o.Ceiling
	if fresh && !continues {
		p.beginEpisode(now, o)
	}
	e.throttles++
	e.endedAt, e.hint = max(e.endedAt, now+o.Hint), max(e.hint, o.Hint)
	p.span.extend(o)
	if o.Hint > time.Second {
		p.window = max(p.window, min(o.Hint, time.Minute))
	}
	if age := o.SentAt - e.began; continues && p.rate > 0 && age > p.interval(4*p.unit) {
		p.window = max(p.window, min(age, time.Minute))
	}

	p.cut(o, fresh, continues)
	if fresh && !continues {
		p.noise.check(p.mean, p.start)
	}
	if fresh || p.sent == 0 {
		// The provider has nothing saved, and calls reach it unevenly.
		p.next = max(p.next, p.leftAt+p.interval(p.unit)+e.trip/5)
		e.cut = p.sent
	}
	p.planClimb(o)
}

// isNoise reports whether a throttle says nothing of the rate. isNew says whether it
// would begin an episode.
func (p *Pace) isNoise(now meter.Time, o Outcome, isNew bool) bool {
	if !o.concerns(p.width) || o.Busy && !p.isBusy {
		return true
	}
	p.pressure.throttle()
	if o.Again && p.pressure < surge && !p.rivals.found {
		if p.episode.throttles == 1 && p.uncut.call == o.Call {
			p.giveBack(now)
		}
		return true
	}
	p.noise.throttle()
	if isNew && !p.noise.explains(now) && p.rate > 0 && p.basis != guessed && !p.rivals.found {
		if rate := p.noise.uncut(now, p); rate > 0 {
			p.restart(rate, 0.5)
			p.at, p.next, p.window = now, min(p.next, now), 0
			p.period, p.fastest = 0, tripsToClimb*p.episode.trip
		}
	}
	if !p.noise.explains(now) {
		return false
	}
	if p.isBusy {
		p.noise.until = now + noiseLasts // for as long as the failures go on
	}
	p.expires = max(p.expires, p.noise.until)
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
	p.episode = episode{
		began: o.SentAt, first: o.Stamp.sent, afterLone: p.episode.throttles == 1, trip: min(now-o.SentAt, 5*time.Second),
	}
	sent, seconds := o.Recent.recent(now)
	if recent := max(sent/seconds, p.unit); p.rate == 0 || p.heldAt < o.SentAt && p.rate > 2*recent {
		p.restart(p.capped(recent), 1) // the pace held nothing back, so its rate means nothing
	}
	isFirst := p.failed == 0
	if p.basis == guessed {
		p.mean = max(p.mean, p.unit)
	}
	p.rivals.episode(p.mean, p.last)
	p.basis, p.last, p.failed, p.unsure = measured, p.mean, p.capped(p.before(p.episode.trip)), p.spread()
	// A part of a window says nothing of the whole, so it joins the span before.
	if isFirst || !p.isWindowed() || p.span.since(o) > p.window/2 || p.span.seconds() > 3*p.window.Seconds() {
		p.span.roll()
	}
	p.window -= p.window / 16
	switch {
	case p.rivals.found:
		p.failed = p.capped(p.rate)
	case p.noise.isOn(now) && p.noise.peak > 0 && !p.isBusy:
		p.rivals.found, p.noise.until, p.failed = true, 0, min(p.failed, p.noise.peak)
	}
}

// cut sets the rate from the episode so far.
func (p *Pace) cut(o Outcome, fresh, continues bool) {
	switch {
	case p.basis == guessed:
		if o.Stamp.pace == nil {
			p.guess.accepted -= float64(o.Cost)
		}
		// Some of what passed came out of a burst allowance, so the guess is below it.
		p.mean = max(p.guess.accepted, 0) / (p.guess.seconds + (o.SentAt - p.episode.began + o.Hint).Seconds())
		p.restart(max(p.capped(0.7*p.mean), leastGuess*p.unit), 1)
		p.noise.unpaced = p.mean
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
	if p.rivals.found {
		p.restart(max(min(p.rate, rivalCut*p.failed), leastShare*p.noise.peak), 4*trim)
		return
	}
	rate := (accepted + p.unit/4) / seconds
	// A provider that saves up gives the same mean each time. If the mean rose, there is more.
	if brief && p.last > 0 && p.mean > p.last {
		rate *= math.Sqrt(p.mean / p.last)
	}
	// A handful of calls is weak evidence, and so is a ban against a known rate.
	if accepted < fewCalls*p.unit || !brief && p.unsure <= 2*trim {
		rate = max(rate, p.failed/3)
	}
	rate = min(rate, p.rate, p.failed*(1-trim))

	doubt := (1 - rate/p.failed) / 2
	if seconds < 1 { // the span may have seen only the spent part of a window
		doubt = max(2*doubt, 0.6*p.unsure)
	}
	p.restart(rate, doubt)
}

// planClimb sets how fast the rate climbs back, and for how long it is remembered.
func (p *Pace) planClimb(o Outcome) {
	e := &p.episode
	p.at, p.period, p.fastest = max(e.endedAt, p.next), 0, tripsToClimb*e.trip
	if p.basis != guessed {
		cost := p.unit
		if p.doubt <= 2*trim {
			cost *= float64(e.throttles) // the next probe is likely to cost as many
		}
		p.period = min(max(meter.Seconds(probeCalls*cost/p.rate), leastProbe), mostProbe)
		if p.isNearCeiling(p.rate) { // there is little to gain
			p.period = mostProbe
		}
		// A probe that earns a hint also costs a pause.
		p.period = max(p.period, 60*min(e.hint, time.Second))
		p.fastest = max(p.fastest, 4*p.window)
	}
	// A guess lasts seconds, and a known rate minutes.
	sure := min(meter.Seconds(3/(p.doubt*p.doubt)), 5*time.Minute)
	p.expires = p.at + sure + 2*max(o.SentAt-e.began, 0) + 4*p.window
}
