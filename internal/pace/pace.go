package pace

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

const (
	// leastGuess, in calls a second, is the lowest rate that is set without a measurement.
	leastGuess = 4
	// mostSolid, in calls a second, bounds Pace.solid. A rate near it or above climbs soon enough by itself.
	mostSolid = 2
	// leastWindow is the shortest time that counts as a long window.
	leastWindow = 2 * time.Second
	// banMemory is how soon after a ban another shows that both were a spent window.
	banMemory = 2 * time.Minute
	// longestTrip bounds what one slow throttle says of the next.
	longestTrip = 5 * time.Second
	// fewCalls is the number of calls under which a span says little.
	fewCalls = 8
	// Weak evidence divides a sure rate by no more than deepestCut, and an unsure one by somewhat more.
	deepestCut = 3

	// To find the limit again costs at least one throttle. One in probeCalls is cheap,
	// yet a slow host must be probed too, and a fast one needs time to answer.
	probeCalls = 360
	leastProbe = 6 * time.Second
	mostProbe  = 30 * time.Second
	slowProbe  = 50 * time.Second // at one call a second

	// Each span in a row that agrees with the last adds a mostProbe, up to mostAgreed of them.
	mostAgreed = 6

	// A climb takes so many round trips and calls at least to gain its doubt. That bounds
	// how far it can overshoot before a throttle comes back.
	tripsToClimb, callsToClimb = 10, 5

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
// Throttles that belong to a part of the scope cut nothing, nor do strays (stray.go), nor
// those that a test has shown to be noise (noise.go).
type Pace struct {
	width    scope.Width
	members  scope.Members // only their calls are paced, unless the scope was stated
	sorts    scope.Sorts   // likewise
	isStated bool
	isVetted bool // it cannot have been started by calls that are throttled whatever the rate
	isBusy   bool // it was started by Busy outcomes, and so takes those too
	ceiling  float64
	expires  meter.Time

	isUntested bool // see Fleet

	climb
	basis   basis
	unit    float64 // the cost of a call, going by the last one that was throttled
	unheard int64   // the cost that other processes may send before this one hears of it
	sent    int64   // the cost of every departure so far
	calls   uint32  // how many of those were this process's

	next     meter.Time // no call leaves before it
	leftAt   meter.Time // the last departure
	passedAt meter.Time // the last departure that passed
	heldAt   meter.Time // the last departure that had to wait for next

	guess      guess
	span       span
	mean, last float64 // the rates accepted in this span and the one before
	failed     float64 // the rate that brought on this episode
	unsure     float64 // the doubt at that moment
	agreed     int     // how many spans in a row have measured the same as the one before

	// solid is the latest rate under which more than a handful of calls passed. See planRetest.
	solid              float64
	solidAt, trustedTo meter.Time

	hasReopened bool // after a spent window
	ban         ban  // the latest
	episode     episode
	window      time.Duration // of recent episodes and hints: the provider's window is no shorter

	pressure pressure
	noise    noise
	strays   strays
	uncut    uncut

	split      split
	apartUntil meter.Time // until then, no wider Pace has a say in its calls
}

// uncut is what the latest episode changed, and the call that began it.
type uncut struct {
	call  scope.Call
	climb climb
	from  count
	mean  float64
}

// A guess is the traffic before a Pace began, less what of it has been throttled.
type guess struct {
	accepted float64
	over     time.Duration
}

// An episode is a run of throttles with one cause. It takes in the calls that were in
// flight at the cut, and goes on for as long as no call passes, as in a spent window.
type episode struct {
	began     meter.Time // when the first throttled call left
	first     int64      // that call's place in Pace.sent
	cut       int64      // Pace.sent at the last cut; calls up to it are old news
	passed    int64      // the cost that has passed since first
	newest    int64      // the place of the latest call to pass
	throttles int
	wasSlack  bool // the pace was holding nothing back, so the rate comes from recent traffic
	afterLone bool // the episode before this had a single throttle
	isCostly  bool // the Pace has had a call refused since

	endedAt meter.Time    // its last throttle, or the end of that one's hint
	trip    time.Duration // how long a throttle takes to come back
	window  time.Duration // Pace.window as it began
	saved   time.Duration // idle time since, whose allowance was still to be had: one window at most
}

// start returns a Pace that has yet to hear of the throttle o.
func start(now meter.Time, w scope.Width, e *evidence, o Outcome) *Pace {
	p := &Pace{width: w, isBusy: o.Busy, ceiling: o.Ceiling, unit: float64(max(o.Cost, 1)), leftAt: o.SentAt, trustedTo: meter.Never}
	p.members, p.sorts = e.members.Within(w), e.sorts
	p.episode = episode{began: o.SentAt, trip: min(now-o.SentAt, longestTrip)}
	p.span.begin(o.SentAt)
	p.solid, p.solidAt = mostSolid*p.unit, now
	if !o.Busy && o.Hint == 0 && o.WonAt <= e.began {
		p.window = min(o.SentAt-e.began, time.Minute) // nothing has passed for so long
	}
	p.pressure = max(0, e.pressure-1)
	if o.Busy {
		p.pressure = highPressure
	}
	if !o.Busy && e.calms == 0 {
		p.noise.failures = likelyLimit
	}
	sent, over := e.before.recent(now)
	p.guess = guess{sent - float64(e.refused-o.Cost), over}
	switch {
	case o.Stated && o.Ceiling > 0:
		p.basis = trimmed
		p.restart(o.Ceiling*(1-trim), trim)
	case !o.Stated && !o.Busy && !e.isPressed() && !e.futility.isShown():
		p.basis = measured
		p.restart(e.acceptedRate()*p.unit, 8*trim)
		p.noise.peak = p.rate
	}
	return p
}

// Expires is for scope.Table.
func (p *Pace) Expires() meter.Time { return p.expires }

// Width returns how wide the pace is.
func (p *Pace) Width() scope.Width { return p.width }

// Rate returns the learned calls a second, or 0 if there is none.
func (p *Pace) Rate() float64 { return p.capped(p.rate) }

// PassedAt returns when the latest of its calls to pass left.
func (p *Pace) PassedAt() meter.Time { return p.passedAt }

// IsMeasured reports whether the allowance has been seen to run out and come back.
func (p *Pace) IsMeasured() bool { return p.basis == measured }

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

// depart spaces the next call, and climbs. It reports whether the call tests the rate.
func (p *Pace) depart(now, since meter.Time, cost int64) (isTest bool) {
	p.sent += cost
	p.calls++
	p.leftAt = now
	if p.rate == 0 {
		return false
	}
	gap := p.interval(p.unit)
	if since-p.next <= gap/2 {
		p.heldAt = now
		p.expires = max(p.expires, now+gap+time.Second)
	}
	p.noteIdle(since, since-p.next)
	// A rate that refuses calls has to be tested soon, since the limit may have gone.
	if p.episode.isCostly && now-p.episode.endedAt > max(p.window, leastProbe) {
		p.period, p.fastest = 0, min(p.fastest, tripsToClimb*p.episode.trip)
	}
	if now >= p.trustedTo {
		const retestBelow = 8
		p.search(now, max(p.rate, p.solid/retestBelow))
	}
	p.advance(now)
	// The rate climbs a little past the ceiling, so that a throttle there still ends a span.
	if p.ceiling > 0 && p.rate >= 1.1*p.ceiling || p.rate >= unbounded*p.unit {
		p.rate = 0
		return false
	}
	if p.ceiling > 0 && gap >= catchUpBelow {
		p.span.idle += now - since
		since = now
	}
	if p.isUntested && now < p.next {
		return false // the call could not wait, and must not put off those that do
	}
	spacing, isTest := p.space(now, cost)
	p.next = min(max(p.next, since)+spacing, p.trustedTo)
	p.expires = max(p.expires, p.next)
	return isTest
}

// noteIdle takes a time d, up to now, in which calls could have left and none came.
func (p *Pace) noteIdle(now meter.Time, d time.Duration) {
	// Just after a throttle callers are backing off, which is no lack of demand.
	d = max(0, min(d, now-p.episode.endedAt-time.Second))
	if p.isWindowed() {
		if !p.span.isOpen {
			return
		}
		saved := min(d, max(0, p.window-p.episode.saved))
		p.episode.saved += saved
		d -= saved
	}
	p.span.idle += d
}

func (p *Pace) pass(now meter.Time, o Outcome) {
	if o.Stamp.isTest {
		p.answerTest(now, o)
	}
	if o.SentAt > p.ban.began {
		p.ban.ended = min(p.ban.ended, o.SentAt)
	}
	p.passedAt = max(p.passedAt, o.SentAt)
	p.pressure.pass()
	p.noise.pass()
	p.noise.latency = now - o.SentAt
	p.strays.pass(o)
	p.split.pass(o, p.unit)
	if e := &p.episode; o.Stamp.sent > e.cut && o.SentAt < e.endedAt-time.Second {
		// The call passed while a hint ran, so that hint was not about the whole scope.
		e.endedAt, p.window = o.SentAt, 0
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

// search has p climb from a rate as fast as throttles can keep up with.
func (p *Pace) search(now meter.Time, rate float64) {
	p.restart(rate, 1)
	p.at, p.window, p.trustedTo = now, 0, meter.Never
	p.period, p.fastest = 0, tripsToClimb*p.episode.trip
}

// reopened is told when a call left that found a spent window open again.
func (p *Pace) reopened(at meter.Time) {
	p.episode.endedAt = max(p.episode.endedAt, at)
	isFirst := !p.hasReopened
	p.hasReopened = true
	if p.failed == 0 || p.rate == 0 {
		return
	}
	p.measure(false)
	if isFirst && float64(p.span.to.cost) < 2*fewCalls*p.unit { // the Pace has seen only the end of a window, which others may have spent
		window := p.window
		p.search(at, p.rate)
		p.window = window
	}
}
