package queue

import (
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/ramp"
)

// This file ramps up a cold start. The ramp begins when a host with no limit, which has
// not spoken of one either, first has a crowd of calls. It is the guess that holds those that no other guess does.

// crowd is how many calls leave at once at a cold start.
const crowd = 32

var rampKey = guessKey{ramp: true}

// mayRamp reports whether a call on p could meet the ramp now. It is quick to say no.
func (q *hostQueue) mayRamp(now meter.Time, p *path) bool {
	if q.gate.inFlight()+int64(q.gate.waiting()) < crowd {
		return false
	}
	isCold := !q.ramp.HasBegun() && q.counts.Throttled == 0 && q.quotas == nil
	if !isCold && !q.ramp.IsOn(now) {
		return false
	}
	for _, g := range p[routeLevel:] {
		if g != nil && (!g.meter.Limit().IsZero() || g.maxInFlight.Load() > 0) {
			return false
		}
	}
	return q.engine.ramps && !q.policy.NoLearning
}

// takesRamp reports whether w goes by the ramp, and begins that if w is the first.
func (q *hostQueue) takesRamp(now meter.Time, w *waiter, p *path) bool {
	if !q.mayRamp(now, p) {
		return false
	}
	began := now
	if q.ramp.HasBegun() {
		began = q.ramp.Began()
	}
	from := max(w.Arrival, began) // a retry may have used up its time before the ramp
	if w.aimsFor(now, p)-from < ramp.LeastTime {
		return false
	}
	if q.usual.samples == 0 && w.deadline-from < ramp.LeastTimeUntimed { // its answer may need nearly all of that
		return false
	}
	if !q.ramp.HasBegun() {
		q.ramp = ramp.Begin(now, crowd)
	}
	return true
}

// slowRamp takes a throttle. The first sets the ramp back, so that the rest of that
// flight is heard before many more calls leave.
func (q *hostQueue) slowRamp(now meter.Time) {
	if q.ramp.IsOn(now) && q.counts.Throttled == 0 {
		q.ramp = ramp.Begin(now, crowd/4)
	}
}

// rampReadyAt is gate.readyAt for the ramp's gate. A forecast leaves the ramp out, since
// it refuses nobody.
func (q *hostQueue) rampReadyAt(now meter.Time, ask *query) (meter.Time, cause) {
	if ask.forecast {
		return now, byRamp
	}
	return q.ramp.ReadyAt(now, q.gate.inFlight()+ask.callsAhead), byRamp
}

// isRamp reports whether g, which may be nil, is the ramp's gate.
func (g *gate) isRamp() bool { return g != nil && g.guesses != nil && g.guesses.ramp }

// countRamped adds n to the waiters that q's ramp holds. They take no room in a queue.
func (q *hostQueue) countRamped(n int32) {
	q.gate.ramped.Add(n)
	if q.total != nil {
		q.total.ramped.Add(n)
	}
}
