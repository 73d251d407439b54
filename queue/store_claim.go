package queue

import "github.com/sluice/sluice/internal/meter"

// Many queues may wait for one wide gate, such as a total's. If all asked the store
// whenever that gate was about to open, one would use its grant and the rest would hand
// theirs back. So a call asks only if the gate has room for it after all that have asked.

// A claim is the calls that have asked the store, and have yet to leave or be turned down.
type claim struct {
	charge         meter.Charge
	calls, granted int64
}

func (c *claim) add(d claim, sign int64) {
	c.charge.Add(d.charge, sign)
	c.calls += sign * d.calls
	c.granted += sign * d.granted
}

// updateClaim brings the queue's claim on the total, and on its Overall limit, up to date.
func (s *storeSide) updateClaim() {
	q := s.queue
	s.updateOverallClaim()
	q.engine.addClaim(s.claim, -1)
	s.claim = claim{}
	if q.total == nil {
		return
	}
	// A grant for later must not keep the total idle until then.
	for charge := range s.client.Granted(q.engine.now() + storeLead) {
		s.claim.add(claim{charge, 1, 1}, 1)
	}
	if s.trip != nil {
		s.claim.add(s.trip.claim, 1)
	}
	q.engine.addClaim(s.claim, 1)
}

func (e *Engine) addClaim(c claim, sign int64) {
	if c.calls > 0 { // so a queue outside the shared group touches nothing of that group's
		e.claims.add(c, sign)
	}
}

// updateOverallClaim claims an Overall grant for each call that the queue is asking for, or
// that it has been granted for a time too near to fetch another.
func (s *storeSide) updateOverallClaim() {
	s.addOverallClaim(-1)
	s.claimsOf, s.claimsOn = 0, s.overall()
	if s.claimsOn == nil {
		return
	}
	for range s.client.Granted(s.queue.engine.now() + s.overallLead()) {
		s.claimsOf++
	}
	if s.trip != nil {
		s.claimsOf += int(s.trip.claim.calls)
	}
	s.addOverallClaim(1)
}

func (s *storeSide) addOverallClaim(sign int) {
	if s.claimsOf > 0 {
		s.claimsOn.claimed += sign * s.claimsOf
		s.claimsOn.queue.gate.mark()
	}
}

// behindOthers returns a query for a call that goes after those that other queues have
// asked for, and how many of those are granted.
func (s *storeSide) behindOthers(ask query) (query, int64) {
	var others claim
	others.add(s.queue.engine.claims, 1)
	others.add(s.claim, -1)
	others.charge.Add(ask.ahead, 1)
	ask.ahead = others.charge
	ask.callsAhead += others.calls
	return ask, others.granted
}

// heldByClaims returns until when other queues' claims keep w from asking the store, if
// g is where w has to wait for that.
func (s *storeSide) heldByClaims(now meter.Time, g *gate, w *waiter, p *path) meter.Time {
	total := p[totalLevel]
	if total == nil || s.isOverall() || s.queue.engine.claims.calls == s.claim.calls {
		return 0
	}
	ask, granted := s.behindOthers(query{own: w.Charge()})
	at, _ := total.readyAt(now, &ask)
	if at != meter.Never {
		at -= s.lead()
	}
	switch {
	case granted == 0 && g == total:
		return at
	case granted > 0 && g == p[queueLevel]:
		// The call steps aside for a moment, since a granted call may be behind it.
		return min(at, now+storeLead)
	}
	return 0
}
