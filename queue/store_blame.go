package queue

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A store holds a call for a round trip, which is the store's doing, or until a turn or a
// grant comes due. That is the doing of a limit that other processes spend too. This file
// tells the two apart, for HeldBy.

// noteTurn records that the store has a call of w's priority wait at g until the given time.
func (g *gate) noteTurn(w *waiter, until meter.Time) {
	if g.waits != nil && g.scope != nil {
		g.waits.turnAt[w.opts.class().Priority] = until
	}
}

// noteGrant is noteTurn for a grant that is not good yet. The store does not say which limit
// delayed that, so the narrowest is blamed, unless a turn has shown which it is.
func (s *storeSide) noteGrant(w *waiter, p *path, until meter.Time) {
	if g, _ := w.lastTurn(p); g != nil {
		g.noteTurn(w, until)
		return
	}
	for _, g := range p {
		if g != nil && s.scopeOf(g) != nil && !g.scope.Limit.IsZero() {
			g.noteTurn(w, until)
			return
		}
	}
}

// lastTurn returns the gate of the last turn to come since w arrived, or nil, and the time of that turn.
func (w *waiter) lastTurn(p *path) (last *gate, at meter.Time) {
	at = w.Arrival
	for _, g := range p {
		if g != nil && g.waits != nil && g.waits.turnAt[w.opts.class().Priority] > at {
			last, at = g, g.waits.turnAt[w.opts.class().Priority]
		}
	}
	return last, at
}

// blameStore notes the cause of w's wait, when no more than the store holds it now. by is byStore or notHeld.
func (w *waiter) blameStore(now meter.Time, p *path, by cause) {
	g, turn := w.lastTurn(p)
	unexplained := w.heldBy == notHeld || w.heldBy == byStore
	switch {
	case unexplained && p.pollsForSlot():
		w.heldBy, w.heldWidth = byInFlight, 0
	case g != nil && (turn-now > now-w.Arrival || unexplained && turn-w.Arrival >= now-turn):
		w.heldBy = g.sharedCause()
		w.heldWidth = g.widthOf(w.heldBy)
	case w.heldBy == notHeld && (by == byStore || now > w.Arrival):
		w.heldBy = byStore
	}
}

// pollsForSlot reports whether the store's last word on one of the gates was that it has no slot free.
func (p *path) pollsForSlot() bool {
	return slices.ContainsFunc(p[:], func(g *gate) bool {
		return g.storeScope() != nil && g.queue.store.client.WaitsForSlot(g.scope)
	})
}

// blameTrip blames the store for the waits that a round trip, which ends now, has been most of.
// The first part of a round trip costs nothing, since a call asks before its gates open.
func (s *storeSide) blameTrip(now meter.Time, trip *roundTrip) {
	lost := now - trip.startedAt - s.lead()
	for _, w := range trip.waiters {
		if w.ending == nil && w.heldBy != byManualPause && 2*lost > now-w.Arrival {
			w.heldBy, w.heldWidth = byStore, 0
		}
	}
}

// sharedCause returns the cause for the limit that a store applies at g.
func (g *gate) sharedCause() cause {
	if g.scope != nil && g.scope.Counted {
		return byPace
	}
	return g.limitCause()
}
