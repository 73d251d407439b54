package storeclient

import "github.com/sluice/sluice/internal/meter"

// A process's lease covers its calls in flight and its unused grants. Every request states
// that number for each of its scopes, so to renew a lease or shrink it takes only a request.

// Leased reports whether a call takes a slot that the store counts.
func (c *Client) Leased(call Call) bool {
	return c.Queue.Limit.Slots() > 0 || call.Route != nil && call.Route.Limit.Slots() > 0
}

// slotsHeld returns the size of the process's lease on a scope's slots.
func (c *Client) slotsHeld(s *Scope) int64 {
	if s.Limit.Slots() == 0 {
		return 0
	}
	held := s.InFlight()
	for _, g := range c.grants {
		if s == g.call.Route || s == &c.Queue {
			held++
		}
	}
	return held
}

// Renew has the next request renew the lease on a scope's slots, if the process holds any.
func (c *Client) Renew(s *Scope) {
	if c.slotsHeld(s) > 0 {
		c.outbox.reportOn(s)
	}
}

// Free reports that a call on a route, which may be nil, has given back its slots.
func (c *Client) Free(route *Scope) {
	for _, s := range c.scopes(Call{Route: route}) {
		if s == nil || s.Limit.Slots() == 0 {
			continue
		}
		c.outbox.reportOn(s).freed = true
		if t, ok := c.turns[s]; ok && t.noSlot {
			t.stale = true
			c.turns[s] = t
		}
	}
}

// WaitsForSlot reports whether the store's last word on a scope was that it has no slot free.
func (c *Client) WaitsForSlot(s *Scope) bool { return c.turns[s].noSlot }

// hasSlotShare reports whether a scope, which may be nil, has a slot for each process in an outage.
func (c *Client) hasSlotShare(s *Scope) bool {
	return s == nil || s.Limit.Slots() == 0 || s.Limit.Slots() >= int64(c.processes())
}

// SlotShareAt returns until when this process's share of a scope's slots is full, unless
// a call ends. It is 0 unless there is an outage, or has just been one.
func (c *Client) SlotShareAt(now meter.Time, s *Scope) meter.Time {
	if now >= c.outage.shareUntil || s == nil || s.Limit.Slots() == 0 || !c.hasShares() || !c.hasSlotShare(s) {
		return 0
	}
	if s.InFlight() < s.Limit.Slots()/int64(c.processes()) {
		return 0
	}
	return c.outage.shareUntil
}
