package sched

import (
	"cmp"
	"math"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
)

// A level is a gate's place on a call's path, from narrow to wide.
type level uint8

const (
	quotaLevel level = iota
	routeLevel
	queueLevel
	totalLevel
	levels
)

// A path is the gates that one call has to pass. Only the queue's is always there.
type path [levels]*gate

// A gate is one allowance, with the calls that wait for it.
type gate struct {
	// sent less done is how many calls are in flight. done is atomic so that a
	// plain success takes no lock, and slots so that it can tell when it must.
	sent  int64
	done  atomic.Int64
	slots atomic.Int64 // MaxInFlight

	level    level
	untested bool   // a pause has ended, or will, and no call has gone since
	crowd    *crowd // nil while nobody waits
	paused   meter.Time
	probing  meter.Time // until then, or its answer, the first call after a pause goes alone
	meter    meter.Meter
	pace     learn.Pace
	latency  latency
	capacity int

	q     *Queue // nil at totalLevel
	route *Route // at routeLevel
	lane  *lane  // at quotaLevel
}

// A lane is the calls of one route that the same learned quotas bind. Lanes never
// span routes, or one that waits for a slow route would hold up the rest.
type lane struct {
	credential uint64
	route      *gate
	quota      *learn.Binding
}

const (
	probeWait = time.Second // the longest that calls wait for the answer to a probe
	staleTest = time.Minute // a pause that ended this long ago needs no probe
)

func (g *gate) setBounds(now meter.Time, b Bounds) {
	g.meter.SetLimit(now, b.Limit)
	g.pace.SetCeiling(b.Limit.Rate())
	if g.capacity = cmp.Or(b.Capacity, defaultCapacity); g.level == totalLevel {
		g.capacity = cmp.Or(b.Capacity, math.MaxInt) // each queue has its own bound
	}
	g.slots.Store(int64(b.MaxInFlight))
}

func (g *gate) inFlight() int64 { return g.sent - g.done.Load() }

// pattern returns the name of a route's gate, and "" for any other or for nil.
func (g *gate) pattern() string {
	if g == nil {
		return ""
	}
	return g.route.pattern()
}

func (g *gate) limitName() hold {
	return [levels]hold{byQuota, byRouteLimit, byLimit, byTotalLimit}[g.level]
}

// estimate returns the earliest that own can pass once ahead has, and what
// decides that. It predicts no answers, and so no slots.
func (g *gate) estimate(now meter.Time, ahead, own meter.Charge) (meter.Time, hold) {
	if g.lane != nil {
		return g.lane.quota.ReadyAt(now, ahead, own), byQuota
	}
	at, by, from := g.meter.ReadyAt(now, ahead, own), g.limitName(), max(now, g.paused)
	if g.level == routeLevel && ahead.Cost > 0 {
		from = max(from, g.q.gate.paused)
	}
	if g.pace.Active() {
		if t := g.pace.ReadyAt(from, ahead.Cost); t > at {
			at, by = t, byPace
		}
	}
	if from > now {
		return max(at, meter.Add(from, g.meter.Limit().Span(ahead, own))), byPause
	}
	return at, by
}

// readyAt returns when c can pass, unless an answer comes sooner.
func (g *gate) readyAt(now meter.Time, c meter.Charge) (meter.Time, hold) {
	if n := g.slots.Load(); n > 0 && g.inFlight() >= n {
		if g.level == totalLevel {
			return meter.Never, byTotalSlots
		}
		return meter.Never, bySlots
	}
	at, by := g.estimate(now, meter.Charge{}, c)
	if g.probing > at {
		return g.probing, byPause
	}
	return at, by
}

// open reports whether c can pass now. It is readyAt with a short cut for a gate
// that has only its limit to consult.
func (g *gate) open(now meter.Time, c *meter.Charge) bool {
	if g.lane == nil && g.slots.Load() == 0 && !g.pace.Active() && max(g.paused, g.probing) <= now {
		return g.meter.Ready(now, c)
	}
	at, _ := g.readyAt(now, *c)
	return at <= now
}

// spend charges a call that leaves now, and reports whether it is a probe.
func (g *gate) spend(now, since meter.Time, c meter.Charge) (probe bool) {
	g.sent++
	g.meter.Spend(now, since, c)
	if g.untested {
		g.untested = false
		if probe = now-g.paused < staleTest; probe {
			g.probing = now + probeWait
		}
	}
	return probe
}

// pause shuts the gate until the given time, and reports whether that is news.
func (g *gate) pause(now, until meter.Time) bool {
	if until <= max(now, g.paused) {
		return false
	}
	g.paused, g.untested, g.probing = until, true, 0
	g.meter.Hold(now, until)
	return true
}

// weigh returns how much of this gate's allowance c takes, on a scale of its own.
func (g *gate) weigh(c meter.Charge) float64 {
	var w float64
	if g.lane != nil {
		w = g.lane.quota.Weight(c)
	} else {
		w = g.meter.Limit().Weight(c)
	}
	// With no limit that counts it, a call still takes a slot or a learned interval.
	const nominal = 1e-3
	return cmp.Or(w, nominal*float64(max(c.Cost, 1)))
}
