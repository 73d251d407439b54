package storeclient

import (
	"slices"

	"github.com/sluice/sluice/internal/meter"
)

// A turn is this process's place in the store's line for one scope.
type turn struct {
	at     meter.Time  // when to ask again
	call   Call        // the call that it was given for
	limit  meter.Limit // the scope's, at the time
	noSlot bool        // it is only a time to see whether a slot has been freed
	stale  bool        // a refund or a freed slot may have brought it forward
}

// Turn returns when to ask the store again for calls of a priority that spend s, or 0
// for any time. A turn does not hold a higher priority than it was given for.
func (c *Client) Turn(s *Scope, priority int) meter.Time {
	t, ok := c.turns[s]
	if !ok || t.stale || priority > t.call.Priority || !slices.Equal(t.limit.Rules(), s.Limit.Rules()) {
		return 0
	}
	return t.at
}

// TurnFor is Turn for one call, after ahead. A turn says nothing of a lighter
// call than it was given for, and asking sooner does not lose it.
func (c *Client) TurnFor(s *Scope, ahead meter.Charge, call Call) meter.Time {
	at := c.Turn(s, call.Priority)
	lighter := func(rule meter.Rule) bool {
		return ahead.Of(rule.Unit)+call.Charge.Of(rule.Unit) < c.turns[s].call.Charge.Of(rule.Unit)
	}
	if at > 0 && slices.ContainsFunc(s.Limit.Rules(), lighter) {
		return 0
	}
	return at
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
