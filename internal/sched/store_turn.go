package sched

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A booking is a turn that the store has given this process at one gate.
type booking struct {
	at     meter.Time // when to ask again
	route  *gate      // with charge, the call that it was given for
	charge meter.Charge
	limit  meter.Limit // the gate's, at the time
	stale  bool        // a refund may have brought it forward
}

// bookedAt returns when to ask the store again for calls that pass g.
func (r *remote) bookedAt(g *gate) meter.Time {
	if b, ok := r.turns[g]; ok && !b.stale && slices.Equal(b.limit.Rules(), g.meter.Limit().Rules()) {
		return b.at
	}
	return 0
}

// turnAt is bookedAt for own, after ahead. A turn is no guide to a lighter call
// than it was given for, and asking sooner does not lose it.
func (r *remote) turnAt(g *gate, ahead, own meter.Charge) meter.Time {
	at := r.bookedAt(g)
	lighter := func(rule meter.Rule) bool {
		return ahead.Of(rule.Unit)+own.Of(rule.Unit) < r.turns[g].charge.Of(rule.Unit)
	}
	if at > 0 && slices.ContainsFunc(g.meter.Limit().Rules(), lighter) {
		return 0
	}
	return at
}

// hasten has the store asked again before the turn at g.
func (r *remote) hasten(g *gate) {
	if b, ok := r.turns[g]; ok {
		b.stale = true
		r.turns[g] = b
	}
}

// leaveTurns gives up the turns that nobody waits for any more, since other
// processes stand in line behind them.
func (r *remote) leaveTurns(now meter.Time) {
	for g, b := range r.turns {
		if g.crowd != nil {
			continue
		}
		if delete(r.turns, g); b.at > now {
			if r.noteFor(g).leave = true; b.route != nil {
				r.noteFor(b.route).leave = true
			}
		}
	}
}
