package queue

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storeclient"
)

// This file says how long a store holds a waiter.

// mustAsk reports whether w may not leave until s has got it a grant.
func (s *storeSide) mustAsk(now meter.Time, w *waiter, p *path) bool {
	return !s.hasGrant(w, p) && now < s.patience(w, p)
}

// patience returns until when w waits for the store. A call with no limit has only a
// pause to learn from the store, and must not fail for want of it.
func (s *storeSide) patience(w *waiter, p *path) meter.Time {
	call := s.call(w, p)
	bypasses := s.client.Bypasses(call)
	switch {
	case bypasses && !s.mayMissPause(w):
		return 0
	case !bypasses && s.client.Limited(call):
		return meter.Never
	}
	halfway := w.Arrival + w.spareTime(p)
	if w.Arrival < s.giveUpAt {
		halfway = min(halfway, s.giveUpAt)
	}
	// A call under a learned limit waits for its turn, and gives up only on a request that is overdue.
	switch {
	case call.Learned == nil:
		return halfway
	case s.trip == nil:
		return meter.Never
	}
	return max(halfway, s.trip.startedAt+2*s.lead())
}

// spareTime returns how long w can wait for a store that it could do without.
func (w *waiter) spareTime(p *path) time.Duration { return (w.aimsFor(w.Arrival, p) - w.Arrival) / 2 }

// arrived keeps the calls ahead of a new waiter from waiting for the store longer than it can.
func (s *storeSide) arrived(now meter.Time, w *waiter, p *path) {
	if s.isListening(now) {
		s.queue.scheduleUpkeep(now + listenEvery)
	}
	if o := s.overall(); o != nil {
		o.arrived(now, w, p)
	}
	at := s.patience(w, p)
	if at == meter.Never {
		return
	}
	if !w.noWait && !w.Retry {
		s.queue.engine.noteSpare(w.spareTime(p))
	}
	if s.call(w, p).Learned == nil && s.queue.engine.link.SlowerThan(now, w.spareTime(p)) {
		// To wait would only use up the call's time. It still asks, for the sake of later calls.
		at = min(at, now+1)
	}
	if at > now && at != s.giveUpAt {
		s.giveUpAt = at
		s.queue.gate.mark()
	}
}

// next returns the call to act for when w is at the front of a line. That is w, unless w
// has no grant and has overtaken a call of its own priority during that call's round trip.
// That call then goes first, or its grant would be wasted.
func (s *storeSide) next(w *waiter) *waiter {
	if unused, _ := s.client.Grants(); unused == 0 || w.noWait {
		return w
	}
	p := w.path()
	if s.hasGrant(w, &p) {
		return w
	}
	for _, other := range s.grantees {
		if other.ending != nil || other.opts.priority < w.opts.priority || other.path() != p {
			continue
		}
		if s.hasGrant(other, &p) {
			return other
		}
	}
	return w
}

// readyFor is gate.readyFor for a queue that has a store.
func (s *storeSide) readyFor(now meter.Time, g *gate, w *waiter) (meter.Time, cause) {
	if g.level == overallLevel {
		p := w.path()
		at, by := s.overallReadyAt(now, w, &p)
		if !awaitsAnswer(at, by) && s.holdsBothGrants(w, &p) {
			return now, by
		}
		return at, by
	}
	at, by := g.opensFor(now, w)
	at, by = s.readyAt(now, g, w, at, by)
	if s.queue.overall == nil || g.level != queueLevel {
		return at, by
	}
	if p := w.path(); s.holdsBothGrants(w, &p) {
		if overall, held := s.overallReadyAt(now, w, &p); overall > at && !awaitsAnswer(overall, held) {
			return overall, held
		}
	}
	return at, by
}

// awaitsAnswer reports whether an answer can end a hold. An answer wakes only the gate that was full, so the call must wait at that gate.
func awaitsAnswer(until meter.Time, by cause) bool { return until == meter.Never || by == byInFlight }

// skipsLine reports whether w may pass g ahead of the calls in g's line.
func (w *waiter) skipsLine(g *gate, p *path) bool {
	s := p.queue().store
	return g.level == overallLevel && s != nil && (s.holdsBothGrants(s.next(w), p) || s.asksKeyFirst(w, p))
}

// readyAt is given when g itself opens for w, and why. It returns when dispatch has
// something to do for w: to ask the store, or to let it go.
func (s *storeSide) readyAt(now meter.Time, g *gate, w *waiter, at meter.Time, by cause) (meter.Time, cause) {
	p := w.path()
	call, scope, down := s.call(w, &p), s.scopeOf(g), s.client.Down() != nil
	if shared := s.client.ShareAt(now, scope, meter.Charge{}, call.Charge); shared > at {
		at, by = shared, s.queue.gate.limitCause()
	}
	if full := s.client.SlotShareAt(now, scope); full > at {
		at, by = full, byInFlight
	}

	var held meter.Time
	grantAt, granted := s.grant(w, &p)
	patience := s.patience(w, &p)
	switch {
	case granted && g == s.ownGate(&p):
		held = grantAt
		if held > max(now, at) {
			s.noteGrant(w, &p, held)
		}
	case !granted && now < patience:
		sooner := s.overallTrip(now, w, &p)
		switch {
		case w.noWait || at == meter.Never:
		case (by == byLimit || by == byRouteLimit || by == byOverall) && w.Seq != s.lastLeader && !down && s.asksAtOnce(call):
			at = now
		default:
			at -= s.lead() + sooner
		}
		// A round trip holds the whole queue, but in an outage only the route that needs it.
		waitsForTrip := &s.queue.gate
		if down {
			waitsForTrip = s.ownGate(&p)
		}
		held = patience
		if s.trip == nil || g != waitsForTrip {
			turn := s.client.TurnFor(scope, meter.Charge{}, call)
			held = min(held, max(turn-sooner, s.heldByClaims(now, g, w, &p)))
			if turn > max(now, at) && !s.client.WaitsForSlot(scope) {
				g.noteTurn(w, turn)
			}
		}
	}
	if held > at && !granted && s.trip == nil && s.client.WaitsForSlot(scope) {
		return held, byInFlight
	}
	if held > at {
		return held, byStore
	}
	return at, by
}

// asksAtOnce reports whether a call that this process's own count of a shared limit holds is to
// ask the store now, and not when that wait is nearly over.
func (s *storeSide) asksAtOnce(call storeclient.Call) bool {
	// Only the store knows whether a cap is spent, and the wait for nothing.
	if s.client.Capped(call) {
		return true
	}
	// The store keeps other processes' lower priorities back only for a call that it knows of.
	// A key under an Overall limit cannot tell it so early, since its Overall grant would lapse.
	return call.Priority > int(Low) && s.client.Members() > 1 && s.overall() == nil
}
