package storeclient

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A turn is this process's place in the store's line for one scope.
type turn struct {
	at     meter.Time  // when to ask again
	call   Call        // the call that it was given for
	limit  meter.Limit // the scope's, at the time
	noSlot bool        // it is only a time to see whether a slot has been freed
	stale  bool        // a refund or a freed slot may have brought it forward, or its news is too old

	// lightest is the least of each unit among call and the calls whose turns this one replaced before they
	// had come. Two calls that are each lighter in some unit would otherwise ask by turns without end.
	lightest meter.Charge

	heardAt  meter.Time // when its request was sent
	nextMove meter.Time // no call of its priority leaves before this, in any process

	// above is a turn for a higher priority that this one replaced before it had come, or nil. If it
	// were forgotten, a heavy call and a light one of lower priority would ask by turns without end.
	above *turn
}

// setTurn records a turn in s.
func (c *Client) setTurn(now meter.Time, s *Scope, t turn) {
	old := c.turnOf(s, t.call.Priority+1)
	if old.at > now {
		t.above = &old
	}
	t.lightest = t.call.Charge
	if replaced := c.turnOf(s, t.call.Priority); replaced.at > now && replaced.call.Priority == t.call.Priority {
		t.at = min(t.at, replaced.at) // it now stands for both calls
		for _, rule := range s.Limit.Rules() {
			t.lightest = t.lightest.With(rule.Unit, min(t.lightest.Of(rule.Unit), replaced.lightest.Of(rule.Unit)))
		}
	}
	c.turns[s] = t
}

// turnOf returns the turn in s that holds calls of a priority, or the zero turn.
func (c *Client) turnOf(s *Scope, priority int) turn {
	t, ok := c.turns[s]
	if !ok || t.stale {
		return turn{}
	}
	for priority > t.call.Priority && t.above != nil {
		t = *t.above
	}
	if priority > t.call.Priority || !slices.Equal(t.limit.Rules(), s.Limit.Rules()) {
		return turn{}
	}
	return t
}

// Turn returns when to ask the store again for calls of a priority that spend s, or 0
// for any time. A turn does not hold a higher priority than it was given for.
func (c *Client) Turn(s *Scope, priority int) meter.Time { return c.turnOf(s, priority).at }

// TurnFor is Turn for one call, after ahead. A turn says nothing of a lighter
// call than it was given for, and asking sooner does not lose it.
func (c *Client) TurnFor(s *Scope, ahead meter.Charge, call Call) meter.Time {
	t := c.turnOf(s, call.Priority)
	lighter := func(rule meter.Rule) bool {
		return ahead.Of(rule.Unit)+call.Charge.Of(rule.Unit) < t.lightest.Of(rule.Unit)
	}
	if t.at > 0 && slices.ContainsFunc(s.Limit.Rules(), lighter) {
		return 0
	}
	return t.at
}

// MovedAt returns when the store last granted a call of a priority in s, to any process, as
// far as turns have told. It is 0 if none has, or if s is nil.
func (s *Scope) MovedAt(priority int) meter.Time {
	if s == nil {
		return 0
	}
	return s.moves[priority]
}

// noteMove keeps what a reply, which came now with a turn for a call of the given priority, says of s.
func (s *Scope) noteMove(now meter.Time, priority int, reply throttle.Reply) {
	if reply.Moved.IsZero() {
		return
	}
	if s.moves == nil {
		s.moves = map[int]meter.Time{}
	}
	s.moves[priority] = max(s.moves[priority], now-max(0, reply.Now.Sub(reply.Moved)))
}

// NextMove is Forecast for the front of the whole fleet's line, and not for this process's place in it.
func (c *Client) NextMove(now meter.Time, s *Scope, ahead meter.Charge, call Call) meter.Time {
	return max(c.ShareAt(now, s, ahead, call.Charge), min(c.Forecast(now, s, ahead, call), c.turnOf(s, call.Priority).nextMove))
}

// Recheck has the process ask again without waiting for its turn in s, if it was given that
// turn before the given time. It keeps its place. Recheck reports whether it has to ask.
func (c *Client) Recheck(s *Scope, since meter.Time) bool {
	t, ok := c.turns[s]
	if !ok || t.stale || t.heardAt >= since {
		return false
	}
	t.stale = true
	c.turns[s] = t
	return true
}

// NextTurn returns the first turn after now in any scope, or meter.Never.
func (c *Client) NextTurn(now meter.Time) meter.Time {
	next := meter.Never
	for _, t := range c.turns {
		if t.at > now {
			next = min(next, t.at)
		}
	}
	return next
}

// leaveTurns gives up the turns that no call waits for, since other processes stand
// in line behind them.
func (c *Client) leaveTurns(now meter.Time) {
	if c.KeepsTurns {
		return
	}
	for s, t := range c.turns {
		if s.HasWaiters {
			continue
		}
		delete(c.turns, s)
		if t.at <= now {
			continue
		}
		c.outbox.reportOn(s).leave = true
		if t.call.Route != nil {
			c.outbox.reportOn(t.call.Route).leave = true
		}
	}
}
