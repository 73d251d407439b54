package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A pressure rises with each throttle and falls with each success. It builds only while
// more than a quarter of the answers are throttles, which noise does not keep up.
type pressure float64

const (
	highPressure, maxPressure = 5, 10
	// A Pace starts at startPressure, or once the pressure has reached surge startSurges
	// times in short order. Noise of one in ten seldom does either in 10,000 calls.
	startPressure, surge, startSurges = 7, 3.5, 3
	// It also starts at startStrain, which such noise reaches more seldom still.
	startStrain = 18
)

func (p *pressure) throttle() { *p = min(*p+1, maxPressure) }
func (p *pressure) pass()     { *p = max(*p-1.0/3, 0) }

// evidence is what the answers of one scope show of a limit.
type evidence struct {
	expires  meter.Time
	pressure pressure
	spread   scope.Spread
	members  scope.Members
	sorts    scope.Sorts
	refused  int64   // the cost of the throttles since the pressure was last zero
	before   Traffic // as it was then

	// Callers that all wait out a hint build up less pressure, but do so time after time.
	surges    float64 // rises with each surge, and falls a little with each lesser rise
	hasSurged bool    // since the pressure was last zero
	isSudden  bool    // many calls had passed before the first throttle, so there was no noise
	calms     int     // how often it has fallen to zero

	// Callers that each back off can keep throttles at a fifth of the answers for good, which
	// builds no pressure. Strain builds more slowly, while they are over a seventh.
	strain float64

	busy     busy
	focus    [len(parts)]focus
	futility futility

	// A few callers never build up pressure, since each backs off at its first throttle.
	// But a limit then lets about as many calls through each time, and noise does not.
	gaps [regularThrottles]gap // newest first
	open gap                   // the one that no throttle has ended yet

	began   meter.Time // when the call left whose throttle began that gap
	heardAt meter.Time // when that throttle came back
	last    scope.Call // the latest call to be throttled
	// That call's hint surely ran between these times.
	hintFrom, hintTo meter.Time
}

// regularThrottles is how many throttles have to lie between gaps that are alike.
const regularThrottles = 7

// A gap is the successes between two throttles.
type gap struct {
	throttles int // in a row before it, if they were several and the same call then passed; otherwise 1
	passed    int
	length    time.Duration
}

// Expires is for scope.Table.
func (e *evidence) Expires() meter.Time { return e.expires }

// isRefutedBy reports whether a success shows that the limit is narrower than the scope, of
// width w: another credential or endpoint was served while the last was told to wait.
func (e *evidence) isRefutedBy(o Outcome, w scope.Width) bool {
	isOther := w.Anyone() && o.Credential != e.last.Credential || w >= scope.OwnEverything && o.Endpoint != e.last.Endpoint
	return isOther && o.SentAt >= e.hintFrom && o.SentAt < e.hintTo
}

func (e *evidence) pass(o Outcome) {
	e.busy.pass(o)
	wasPressed := e.pressure > 0
	e.pressure.pass()
	e.strain = max(e.strain-1.0/6, 0)
	e.futility.pass()
	if e.isNoisy() {
		e.pressure.pass()
	}
	if wasPressed && e.pressure == 0 {
		e.calms++
		if !e.hasSurged {
			e.surges = max(0, e.surges-0.25)
		}
		e.hasSurged = false
	}
	const longRun = 3 // noise often makes a shorter one
	if e.open.passed == 0 && (o.Call != e.last || e.open.throttles < longRun) {
		e.open.throttles = 1
	}
	e.open.passed++
}

func (e *evidence) throttle(now meter.Time, o Outcome, w scope.Width) {
	e.members.Add(o.Call, w)
	e.sorts.Add(o.Call)
	if o.Busy {
		e.refuse(now, o, w)
		return
	}
	isFirst := e.open.throttles == 0
	if isFirst || e.open.passed > 0 && o.SentAt >= e.heardAt {
		if !isFirst {
			copy(e.gaps[1:], e.gaps[:])
			e.gaps[0], e.gaps[0].length = e.open, o.SentAt-e.began
		}
		e.open, e.began, e.heardAt = gap{}, o.SentAt, now
	}
	if e.pressure == 0 {
		e.refused, e.before = 0, o.Recent
		if len(e.alike()) < 2 {
			e.spread = scope.Spread{}
			if !isFirst {
				e.spread.Add(e.last, w)
			}
		}
	}
	e.open.throttles++
	e.open.passed, e.last, e.expires = 0, o.Call, now+o.Hint+memory
	e.hintFrom, e.hintTo = now, o.SentAt+o.Hint-time.Second
	if o.IsHintDoubted[scope.OwnEndpoint] {
		e.hintTo = 0 // calls just like this one pass during such hints, so it shows nothing that others do
	}
	e.refused += o.Cost
	e.pressure.throttle()
	e.strain = min(e.strain+1, startStrain+1)
	if e.pressure >= surge && !e.hasSurged {
		e.surges, e.hasSurged = e.surges+1, true
	}
	e.spread.Add(o.Call, w)
}

// refuse is throttle for a Busy outcome.
func (e *evidence) refuse(now meter.Time, o Outcome, w scope.Width) {
	if e.busy.lead == 0 {
		e.busy = busy{since: now}
		if e.pressure == 0 {
			e.refused, e.before, e.spread = 0, o.Recent, scope.Spread{}
		}
	}
	if !o.IsRetry {
		e.busy.lead = min(e.busy.lead+1, 2*busyLead)
	}
	e.busy.isMixed = e.busy.isMixed || e.busy.passedAt > 0 && o.SentAt >= e.busy.passedAt
	e.refused, e.expires = e.refused+o.Cost, now+memory
	e.spread.Add(o.Call, w)
}

// busy is a run of Busy outcomes that have kept ahead of successes.
type busy struct {
	lead     int        // among first attempts, since a broken resource fails all its retries
	since    meter.Time // when the first came back
	passedAt meter.Time // when the first call left that passed after that
	// isMixed means that calls are refused after others have passed again, so that this
	// is not an outage, nor the end of one.
	isMixed bool
}

// busyLead is the lead that shows a limit. One failure in three gets there once in a thousand runs.
const busyLead = 10

func (b *busy) pass(o Outcome) {
	if !o.IsRetry {
		b.lead = max(0, b.lead-1)
	}
	if b.passedAt == 0 && o.SentAt > b.since {
		b.passedAt = o.SentAt
	}
}

// alike returns the latest gaps that let about as many calls through.
func (e *evidence) alike() []gap {
	least, most, ratio := math.MaxInt, 0, 1.5
	if e.isNoisy() {
		ratio = 1.1
	}
	for i, g := range e.gaps {
		least, most = min(least, g.passed), max(most, g.passed)
		if least == 0 || float64(most) > ratio*float64(least)+1 {
			return e.gaps[:i]
		}
	}
	return e.gaps[:]
}

// isNoisy reports whether throttles have come and gone many times with no need of a Pace.
// Noise would in the end look like a limit by chance, so from then on more pressure is needed, or more regular gaps.
func (e *evidence) isNoisy() bool { return e.calms >= 10 }

// isPressed reports whether throttles come too thickly to be noise.
func (e *evidence) isPressed() bool {
	switch {
	case e.strain >= startStrain:
		return true
	case e.isNoisy():
		return e.pressure >= maxPressure
	case e.isSudden && e.calms == 0 && e.hasSurged:
		return true
	}
	return e.pressure >= startPressure || e.hasSurged && e.surges >= startSurges
}

// showsLimit reports whether the scope, of width w, has a limit of its own.
func (e *evidence) showsLimit(w scope.Width, isBusy bool) bool {
	if isBusy {
		return e.busy.lead >= busyLead && e.busy.isMixed && e.spread.Spans(w, scope.MaxSpread)
	}
	if e.futility.spans(w) {
		return true
	}
	if e.isPressed() {
		return e.spread.Spans(w, scope.MaxSpread)
	}
	alike := e.alike()
	return len(alike) > 1 && sum(alike).throttles >= regularThrottles && e.spread.Spans(w, min(len(alike), scope.MaxSpread))
}

// acceptedRate returns the successes a second over the gaps that are alike.
func (e *evidence) acceptedRate() float64 {
	all := sum(e.alike())
	return float64(all.passed) / max(all.length, time.Millisecond).Seconds()
}

func sum(gaps []gap) (all gap) {
	for _, g := range gaps {
		all.throttles += g.throttles
		all.passed += g.passed
		all.length += g.length
	}
	return all
}

// Traffic counts what a queue has sent of late, which is all that is known of its rate
// when the first throttle comes. The zero Traffic has sent nothing.
type Traffic struct {
	sent int64
	// Where sent stood at two instants, the older at most two seconds before the last departure.
	older, newer count
}

// A count is a running total of cost, as it stood at an instant.
type count struct {
	at   meter.Time
	cost int64
}

// Add records a departure.
func (t *Traffic) Add(now meter.Time, cost int64) {
	if age := now - t.newer.at; age >= time.Second {
		t.older, t.newer = t.newer, count{now, t.sent}
		if age >= 2*time.Second {
			t.older = t.newer
		}
	}
	t.sent += min(cost, maxCost)
}

// IsRush reports whether several calls left in the last second or two of the traffic.
func (t *Traffic) IsRush() bool {
	const several = 4
	return t.sent-t.older.cost >= several
}

// recent returns the cost sent of late, and over how long.
func (t *Traffic) recent(now meter.Time) (cost float64, over time.Duration) {
	return float64(t.sent - t.older.cost), now - t.older.at
}

// perSecond returns a rate. A shorter burst counts as one second's traffic, since that is the span of most limits.
func perSecond(cost float64, over time.Duration) float64 {
	return cost / max(over, time.Second).Seconds()
}
