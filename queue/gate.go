package queue

import (
	"cmp"
	"math"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/fair"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// A level is a gate's place on a call's path, from narrow to wide.
type level uint8

const (
	guessLevel level = iota
	routeLevel
	queueLevel
	overallLevel
	totalLevel
	levels
)

// layer numbers the levels for package fair. Every waiter has a queue, so that level
// gets layer 0, which allocates nothing.
func (l level) layer() uint8 { return uint8((l + levels - queueLevel) % levels) }

// A path is the gates that one call has to pass, all in one step. Only the queue's gate
// is always there.
type path [levels]*gate

// root returns the widest gate.
func (p *path) root() *gate { return cmp.Or(p[totalLevel], p[queueLevel]) }

// own returns the call's route's gate, or its queue's if it has no route.
func (p *path) own() *gate { return cmp.Or(p[routeLevel], p[queueLevel]) }

// route returns the call's route, or nil.
func (p *path) route() *Route {
	if p[routeLevel] == nil {
		return nil
	}
	return p[routeLevel].route
}

func (p *path) queue() *hostQueue { return p[queueLevel].queue }

// A gate is one allowance, with the calls that wait for it. Its group's lock guards
// all but the atomic fields.
type gate struct {
	// sent less done is how many calls are in flight. done is atomic so that a plain
	// success needs no lock, and maxInFlight so that it can tell when it does.
	sent        int64
	done        atomic.Int64
	maxInFlight atomic.Int64
	ramped      atomic.Int32 // how many of its waiters a ramp holds

	level        level
	needsProbe   bool       // no call has left since a pause
	waits        *waitSet   // nil while no call waits
	stoppedUntil meter.Time // the end of a manual pause; at queueLevel
	pausedUntil  meter.Time
	statedUntil  meter.Time // when that pause would end without MaxPause, if this process heard so
	probeUntil   meter.Time // until then, or until its answer, the first call after a pause goes alone
	meter        meter.Meter
	latency      latency
	capacity     int

	queue   *hostQueue         // nil at totalLevel
	route   *Route             // at routeLevel
	guesses *guessKey          // at guessLevel
	scope   *storeclient.Scope // nil unless a store applies the gate's limit, or shares its pauses
}

// A waitSet is the waiters that have to pass a gate. Some of them stand in its line.
type waitSet struct {
	fair.Set[*waiter, *gate]
	group     *group
	candidate *waiter // has gone from this line to the root's, and has yet to leave
	opens     alarm   // when the front of the line can pass, while there is no candidate
	marked    bool    // the gate is in group.marked
	// borrowed holds the calls that came to a route's line as the candidates of a breaker or a ramp.
	borrowed []*waiter
	// When a waiter of each priority last left. Tests do not count for movedAt.
	leftAt, movedAt [fair.Priorities]meter.Time
	// turnAt is when a store last told each priority that it could pass.
	turnAt [fair.Priorities]meter.Time

	latest         [fair.Priorities]*waiter    // the last of each priority to join, while it waits
	contestedUntil [fair.Priorities]meter.Time // see contestedFor
	hangUps        hangUps                     // at queueLevel
}

const (
	probeTimeout = time.Second // the longest that calls wait for the answer to a probe
	probeWithin  = time.Minute // a pause that ended this long ago needs no probe
)

// configure sets the limit, and takes Capacity and MaxInFlight from p.
func (g *gate) configure(now meter.Time, limit meter.Limit, p *Policy) {
	if was := g.meter.Limit().Rate(); g.queue != nil && g.queue.throttles != nil && was > 0 && cmp.Or(limit.Rate(), math.Inf(1)) > was {
		g.queue.throttles.paces.RaiseCeiling(now)
	}
	g.meter.SetLimit(now, limit)
	slots := int64(p.MaxInFlight)
	if n := limit.Slots(); n > 0 && (slots == 0 || n < slots) {
		slots = n
	}
	g.maxInFlight.Store(slots)
	g.capacity = cmp.Or(p.Capacity, defaultCapacity)
	if g.level > queueLevel {
		g.capacity = cmp.Or(p.Capacity, math.MaxInt) // each queue has its own bound
	}
	if g.scope != nil {
		if (g.sent > 0 || g.queue.store.trip != nil) && limit.HasCapBeyond(g.scope.Limit) {
			g.queue.store.client.AddCap(now, g.scope)
		}
		g.scope.Route, g.scope.Limit = g.routeName(), limit
		if limit.Slots() > 0 {
			g.scope.InFlight = g.inFlight
		}
	}
}

func (g *gate) setRoute(now meter.Time, r *Route) {
	g.route = r
	g.configure(now, meter.Unbox(r.Limit), &Policy{})
}

// routeName returns the pattern of a route's gate, and "" for any other gate or for nil.
func (g *gate) routeName() string {
	if g == nil {
		return ""
	}
	return g.route.name()
}

// hasSlots reports whether g, which may be nil, bounds the calls in flight. It needs no lock.
func (g *gate) hasSlots() bool { return g != nil && g.maxInFlight.Load() > 0 }

func (g *gate) inFlight() int64 { return g.sent - g.done.Load() }

// spend charges a call that leaves now, and reports whether it is a probe.
func (g *gate) spend(now, since meter.Time, c meter.Charge) (probe bool) {
	g.sent++
	g.meter.Spend(now, since, c)
	probe = g.needsProbe && now-g.pausedUntil < probeWithin
	g.needsProbe = false
	if probe {
		g.probeUntil = now + probeTimeout
	}
	return probe
}

// pause shuts the gate until the given time, and reports whether that is later than before.
func (g *gate) pause(now, until meter.Time) bool {
	if until <= max(now, g.pausedUntil) {
		return false
	}
	if now >= g.pausedUntil {
		g.statedUntil = 0 // it was about an earlier pause
	}
	g.pausedUntil, g.needsProbe, g.probeUntil = until, true, 0
	g.meter.Hold(now, until)
	return true
}

// Weigh returns how much of the gate's allowance c takes, for package fair.
func (g *gate) Weigh(c meter.Charge) float64 {
	var weight float64
	if g.guesses != nil {
		weight = g.guesses.weigh(c)
	} else {
		weight = g.meter.Limit().Weight(c)
	}
	// A call that no limit counts still takes a slot, or an interval of a learned pace.
	const nominal = 1e-3
	return cmp.Or(weight, nominal*float64(max(c.Cost, 1)))
}

// join adds w to g's waiters. counts is as for fair.Set.Count.
func (g *gate) join(gr *group, w *waiter, counts bool) {
	if g.waits == nil {
		g.waits = &waitSet{Set: fair.NewSet[*waiter](g, g.level.layer()), group: gr, opens: alarm{gate: g}}
		if g.scope != nil {
			g.scope.HasWaiters = true
		}
	}
	g.waits.Join(&w.Entry, w.opts.class())
	g.waits.Count(&w.Entry, counts)
	g.waits.latest[w.opts.class().Priority] = w
	if g.isRamp() {
		g.queue.countRamped(1)
	}
}

// leave undoes join.
func (g *gate) leave(w *waiter) {
	w.movedAt = w.lastMove()
	g.waits.Leave(&w.Entry)
	if latest := &g.waits.latest[w.opts.class().Priority]; *latest == w {
		*latest = nil
	}
	if g.isRamp() {
		g.queue.countRamped(-1)
	}
	if g.waits.candidate == w {
		g.waits.candidate = nil
	}
	g.mark()
}

// mark notes that g, which may be nil, has changed in a way that could let a waiter
// go. Unlocking the group looks at it again.
func (g *gate) mark() {
	if g == nil || g.waits == nil || g.waits.marked {
		return
	}
	gr := g.waits.group
	g.waits.marked = true
	gr.marked = append(gr.marked, g)
}

func (g *gate) waiting() int {
	if g.waits == nil {
		return 0
	}
	return g.waits.Len()
}

// front returns the first waiter in g's line, or nil.
func (g *gate) front() *waiter {
	if g.waits == nil {
		return nil
	}
	return g.waits.Front()
}
