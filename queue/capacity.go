package queue

import (
	"cmp"
	"iter"
	"math"
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// This file keeps a queue within its Capacity. A full queue refuses the call that has the least
// claim to a place: one of a lower priority, one that a crowded hold keeps waiting, or one of a larger tenant.

// room returns how many more calls may wait at g. With countRunning, a call whose leaky
// interval is still running takes a place.
func (p *path) room(now meter.Time, g *gate, countRunning bool) int {
	if p[guessLevel].isRamp() {
		return math.MaxInt
	}
	room, route := g.capacity-(g.waiting()-int(g.ramped.Load())), p[routeLevel]
	if countRunning && room <= 1 && (g.meter.Running(now) || g.level == queueLevel && route != nil && route.meter.Running(now)) {
		room--
	}
	return room
}

// makeRoom refuses a waiter in favour of w, which is new and has overfilled a gate.
func (gr *group) makeRoom(now meter.Time, w *waiter, p *path) {
	for _, g := range p[queueLevel:] {
		for g != nil && p.room(now, g, !w.Retry) < 0 {
			victim := cmp.Or(p.victim(now, g, w), w)
			theirs := victim.path()
			gr.refuse(victim, victim.noRoom(now, &theirs, g))
			// A noWait waiter takes no room, so to refuse one makes none.
			if !victim.noWait {
				return
			}
		}
	}
}

// victim returns the waiter that the gate full would refuse in favour of w, or nil.
func (p *path) victim(now meter.Time, full *gate, w *waiter) *waiter {
	priority := func(w *waiter) int { return w.opts.class().Priority }
	byClass, byHold := p.victimByClass(full, w), p.victimByHold(now, w)
	if byHold != nil && priority(byHold) <= priority(cmp.Or(byClass, w)) {
		return byHold
	}
	return byClass
}

// victimByClass returns a waiter whose priority, tenant or age gives it less claim than w, or nil.
// If a gate names one that w may not displace, the search goes on at w's narrower gates.
func (p *path) victimByClass(full *gate, w *waiter) *waiter {
	for _, g := range slices.Backward(p[:full.level+1]) {
		if g == nil || g.waits == nil {
			continue
		}
		victim := g.waits.Victim(&w.Entry, w.opts.class())
		if victim == nil || p.mayDisplace(w, victim) {
			return victim
		}
	}
	return nil
}

// mayDisplace reports whether w, whose path is p, may take the place of a victim.
func (p *path) mayDisplace(w, victim *waiter) bool {
	theirs := victim.path()
	if theirs[guessLevel].isRamp() {
		return false // it has no place to give
	}
	// A retry's age counts only among the calls that wait as it does.
	isAlike := func(l level) bool { return p[l] == nil || p[l] == theirs[l] }
	return victim.opts.class() != w.opts.class() || isAlike(guessLevel) && isAlike(routeLevel)
}

// victimByHold returns the last waiter of the most crowded route or guess, if the calls that wait as w
// does are fewer. It returns nil otherwise. So calls to a dead endpoint cannot keep all others out.
func (p *path) victimByHold(now meter.Time, w *waiter) *waiter {
	q := p.queue()
	var (
		crowded   *gate
		own, held int
	)
	for g := range q.holdingGates(now) {
		held += g.waiting()
		if p[g.level] == g {
			own = max(own, g.waiting())
		} else if crowded == nil || g.waiting() > crowded.waiting() {
			crowded = g
		}
	}
	if crowded == nil {
		return nil
	}
	theirs := crowded.waiting()
	if own == 0 {
		// Many small holds, as of many credentials, crowd out the other calls as one large hold does.
		own, theirs = q.gate.waiting()-held, held
	}
	if !w.hasJoined() {
		own++
	}
	if own >= theirs {
		return nil
	}
	return crowded.waits.Last()
}

// holdingGates yields the gates of routes and guesses that keep calls waiting now, however wide
// their scopes. It leaves out the ramp, whose calls take no room.
func (q *hostQueue) holdingGates(now meter.Time) iter.Seq[*gate] {
	holds := func(g *gate) bool {
		if g.waiting() == 0 || g.isRamp() {
			return false
		}
		at, _ := g.readyAt(now, &query{own: meter.Charge{Cost: 1}})
		return at > now || g.front() != nil
	}
	return func(yield func(*gate) bool) {
		for _, g := range q.guessGates {
			if holds(g) && !yield(g) {
				return
			}
		}
		for _, g := range q.routes {
			if holds(g) && !yield(g) {
				return
			}
		}
	}
}
