package queue

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// This file answers two questions: when may a call go, and what holds it until then?
// gate.readyAt lists what can hold a call, and gate.guessReadyAt lists the guesses. A new
// kind of hold needs a step in one of them and a cause below, and must mark its gate when
// it changes. A step in readyAt must also turn off the shortcut in gate.isOpen.

// A cause is what holds a call.
type cause uint8

const (
	notHeld cause = iota
	byLimit
	byRouteLimit
	byOverall
	byTotalLimit
	bySlots
	byTotalSlots
	byInFlight
	byManualPause
	byPause
	byPace
	byQuota
	byBackoff
	byStore
	byCap
	byRamp
	byOutage
	byConcurrency
	byRoom
)

// String returns the cause as Event.HeldBy has it.
func (c cause) String() string {
	return [...]string{
		notHeld: "", byLimit: HeldByLimit, byRouteLimit: HeldByRouteLimit, byOverall: HeldByOverall, byTotalLimit: HeldByTotalLimit,
		bySlots: HeldByMaxInFlight, byTotalSlots: HeldByTotalMaxInFlight, byInFlight: HeldByInFlight, byCap: HeldByCap,
		byManualPause: HeldByManualPause, byPause: HeldByPause, byOutage: HeldByOutage, byRamp: HeldByRamp, byBackoff: HeldByBackoff,
		byPace: HeldByLearnedRate, byQuota: HeldByLearnedQuota, byConcurrency: HeldByLearnedConcurrency,
		byRoom: HeldByRoom, byStore: HeldByStore,
	}[c]
}

// limitCause returns the cause for g's own limit.
func (g *gate) limitCause() cause {
	return [levels]cause{byQuota, byRouteLimit, byLimit, byOverall, byTotalLimit}[g.level]
}

// slotsCause returns the cause for g's bound on calls in flight.
func (g *gate) slotsCause() cause {
	switch {
	case g.meter.Limit().Slots() == g.maxInFlight.Load():
		return byInFlight
	case g.level == totalLevel:
		return byTotalSlots
	}
	return bySlots
}

// A query asks when a call could pass a gate.
type query struct {
	own   meter.Charge
	ahead meter.Charge // of the calls that go first
	// callsAhead is how many those are. It does not matter to a forecast.
	callsAhead int64
	// forecast assumes that answers come at once, so that no slot or probe holds the
	// call. It errs early, and so may be used to refuse a call.
	forecast bool
	// skipShared leaves out the limits that a store applies too.
	skipShared bool
	// forOverall means that the call is to ask for an Overall grant, and for its key's after that.
	forOverall bool
	// testBy, if set, is the time past which an untested guess may not hold the call, which came at arrival.
	testBy, arrival meter.Time
	// provenOnly leaves out the quotas that would have to be tested, and starts no test.
	provenOnly bool
}

// readyAt returns when a call can pass g, and what holds it until then. The time is
// meter.Never if only an answer can let it pass.
func (g *gate) readyAt(now meter.Time, ask *query) (meter.Time, cause) {
	if g.guesses != nil {
		return g.queue.guessReadyAt(now, g.guesses, ask)
	}
	if g.stoppedUntil > now {
		// It is looked at first, so that it takes the blame whatever else holds the call.
		later := g.meter.ReadyAt(now, ask.ahead, ask.own)
		return max(later, g.pausedUntil, meter.Add(g.stoppedUntil, g.meter.Limit().Span(ask.ahead, ask.own))), byManualPause
	}
	if most := g.maxInFlight.Load(); most > 0 && !ask.forecast && g.inFlight()+ask.callsAhead >= most {
		return meter.Never, g.slotsCause()
	}

	at, by := now, g.limitCause()
	if !ask.skipShared || g.scope == nil {
		at = g.meter.ReadyAt(now, ask.ahead, ask.own)
	}
	resumes := max(now, g.pausedUntil)
	if g.level == routeLevel && ask.ahead.Cost > 0 {
		resumes = max(resumes, g.queue.gate.pausedUntil, g.queue.gate.stoppedUntil) // the calls ahead wait for that too
	}
	if resumes > now {
		at, by = max(at, meter.Add(resumes, g.meter.Limit().Span(ask.ahead, ask.own))), byPause
		if g.level == routeLevel && resumes == g.queue.gate.stoppedUntil {
			by = byManualPause
		}
	}

	switch {
	case ask.forecast:
	case g.needsProbe && ask.callsAhead > 0:
		return meter.Never, byPause
	case g.probeUntil > at:
		return g.probeUntil, byPause
	}
	return at, by
}

// isOpen reports whether readyAt would let a charge pass now, with nothing ahead. It
// is quicker for a gate that has only its limit to consult.
func (g *gate) isOpen(now meter.Time, c *meter.Charge) bool {
	if g.guesses == nil && g.maxInFlight.Load() == 0 && max(g.stoppedUntil, g.pausedUntil, g.probeUntil) <= now {
		return g.meter.Ready(now, c)
	}
	at, _ := g.readyAt(now, &query{own: *c})
	return at <= now
}

// isOpen reports whether a charge could pass every gate now, with nothing ahead.
func (p *path) isOpen(now meter.Time, c meter.Charge) bool {
	for _, g := range p {
		if g != nil && !g.isOpen(now, &c) {
			return false
		}
	}
	return true
}

// readyFor is readyAt for the waiter at the front of a line, which a store may hold too.
func (g *gate) readyFor(now meter.Time, w *waiter) (meter.Time, cause) {
	store := w.queue().store
	if store != nil {
		return store.readyFor(now, g, store.next(w))
	}
	return g.opensFor(now, w)
}

// opensFor is readyFor without the store.
func (g *gate) opensFor(now meter.Time, w *waiter) (meter.Time, cause) {
	ask := query{own: w.Charge()}
	if g.guesses != nil {
		ask.testBy, ask.arrival = w.testBy(now, new(w.path())), w.Arrival
	}
	return g.readyAt(now, &ask)
}

// A wait is how long a waiter is held, and where.
type wait struct {
	until meter.Time
	gate  *gate // the one that holds it longest; nil if it may go
	// shut means that a gate holds it, and not only the calls ahead or a store's round trip.
	shut bool
}

// wait returns how long w's gates hold it, and notes the cause in w.
func (w *waiter) wait(now meter.Time, p *path) wait {
	longest, longestBy := wait{until: now}, notHeld
	for _, g := range p {
		if g == nil {
			continue
		}
		at, by := g.readyFor(now, w)
		longest.shut = longest.shut || at > now && by != byStore
		// A gate that has a line takes calls from there alone, or they would be overtaken.
		if g != p.root() && g.waits.candidate != w && !w.skipsLine(g, p) {
			if g.waits.candidate != nil {
				at = max(at, now+1)
			} else if g.front() != nil {
				at = max(at, now+1, g.waits.opens.at)
			}
		}
		if at > now && at >= longest.until {
			longest.until, longest.gate, longestBy = at, g, by
		}
	}
	w.setHolder(cmp.Or(longest.gate, p.root()).level)
	switch {
	case longestBy == byStore || longestBy == notHeld && p.queue().store != nil:
		w.blameStore(now, p, longestBy)
	// The last few moments of a long wait do not explain it.
	case w.heldBy == notHeld || longestBy == byOutage || longestBy == byManualPause || longest.until-now > now-w.Arrival,
		w.heldBy == byStore && longestBy == byInFlight: // each wait for a slot is short, since the store is polled
		w.heldBy, w.heldWidth = longestBy, longest.gate.widthOf(longestBy)
	}
	return longest
}

// A forecast says when a waiter that has not joined its gates yet can leave.
type forecast struct {
	at meter.Time // at best
	// late means that the call's time will be up by then.
	late bool
	// counts says at which gates it should count towards the backlog: those that hold it
	// at least as long as any narrower one does.
	counts [levels]bool
}

// forecast returns w's forecast, and notes in w what holds it. Gates wider than top do not delay it.
func (gr *group) forecast(now meter.Time, w *waiter, p *path, top level) forecast {
	f, holder := forecast{at: now}, cmp.Or(p[guessLevel], p.root())
	if w.backingOff {
		f.at, w.heldBy = max(now, w.alarmAt), byBackoff
	}
	for _, g := range p {
		if g == nil {
			continue
		}
		ready, by := w.forecastAt(now, p, g, gr.ahead(w, g))
		f.counts[g.level] = max(ready, now) >= f.at
		if ready >= f.at && ready > now && g.level <= top {
			f.at, holder = ready, g
			w.heldBy, w.heldWidth = by, g.widthOf(by)
		}
	}
	w.holder = holder.level
	f.late = f.at >= w.leaveBy(p)
	outageEnds, _ := w.outageWaitEnds(p)
	if f.late && f.at < min(w.lastChance(p), outageEnds) && !w.noWait && p.queue().policy.boundsStall(w.opts, w.patience) {
		f.late = w.willStall(now, f.at, p, holder, gr.ahead(w, holder))
	}
	return f
}

// ahead returns the backlog that would go before w at g. It is good until the next call.
func (gr *group) ahead(w *waiter, g *gate) meter.Charge {
	gr.scratch.Reset()
	if g.waits != nil {
		g.waits.Ahead(&w.Entry, w.opts.class(), &gr.scratch)
	}
	return gr.scratch
}

// forecastAt returns the earliest that w can pass g behind a backlog, and what holds it until then.
func (w *waiter) forecastAt(now meter.Time, p *path, g *gate, ahead meter.Charge) (meter.Time, cause) {
	ready, by := w.ownForecastAt(now, p, g, ahead)
	if g.scope != nil {
		if shared := g.queue.store.client.Forecast(now, g.scope, ahead, g.queue.store.call(w, p)); shared > ready {
			return shared, g.sharedCause()
		}
	}
	return ready, by
}

// ownForecastAt is forecastAt without the store.
func (w *waiter) ownForecastAt(now meter.Time, p *path, g *gate, ahead meter.Charge) (meter.Time, cause) {
	return g.readyAt(now, &query{
		own: w.Charge(), ahead: ahead, forecast: true, testBy: w.testBy(now, p), arrival: w.Arrival, provenOnly: w.opts.imagined,
	})
}

// expectedWait returns how long a call would wait behind the whole of g's backlog.
func (g *gate) expectedWait(now meter.Time) time.Duration {
	ask := query{own: meter.Charge{Cost: 1}, forecast: true}
	if g.waits != nil {
		ask.ahead = g.waits.Backlog()
	}
	at, _ := g.readyAt(now, &ask)
	return max(0, at-now)
}
