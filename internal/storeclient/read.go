package storeclient

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Read asks what the whole fleet has spent. It changes nothing in the store or in the
// Client, and its failure is no outage.
type Read struct {
	link   *Link
	keys   Keys
	scopes []throttle.Scope
	down   error // set if the store is known to be down, and is not to be asked yet
}

// A State is what a store holds for one scope. The zero State holds no call.
type State struct {
	Paused time.Duration // for how much longer

	rules []meter.Rule
	uses  []Use // one for each rule
}

// NewRead returns a Read of the whole queue, and then of the given routes.
func (c *Client) NewRead(now meter.Time, routes ...*Scope) *Read {
	r := &Read{link: c.link, keys: Keys{Own: c.keys.Own}}
	if now < c.RetryAt() {
		r.down = c.Down()
	}
	for _, s := range append([]*Scope{&c.Queue}, routes...) {
		r.scopes = append(r.scopes, throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.Limit)})
		if s.Limit.HasCap() && !s.HasTallies() {
			r.keys = c.keys // only a call makes the cap inherit the other keys' counts
		}
	}
	return r
}

// Send makes the round trip, and returns a State for each scope. After an error they are zero.
func (r *Read) Send(ctx context.Context) ([]State, error) {
	states := make([]State, len(r.scopes))
	if r.down != nil {
		return states, r.down
	}
	reply, err := r.link.read(ctx, r.keys, r.scopes)
	if err != nil {
		return states, err
	}
	for i, s := range r.scopes {
		var usage []throttle.Usage
		if i < len(reply.Usage) {
			usage = reply.Usage[i]
		}
		limit := meter.Unbox(s.Limit)
		states[i] = State{rules: limit.Rules(), uses: useOf(limit, reply.Now, usage, reply.Tallies[i])}
	}
	for i, paused := range reply.Paused {
		states[i].Paused = paused
	}
	return states, nil
}

// excess returns by how much own would overfill a rule, once ahead has gone.
func (s State) excess(rule int, ahead, own meter.Charge) int64 {
	r := s.rules[rule]
	if own.Of(r.Unit) == 0 {
		return 0
	}
	return s.uses[rule].Amount + max(0, ahead.Of(r.Unit)) + own.Of(r.Unit) - r.Size()
}

// CapWait returns how long it is until the caps that have no room for own, once ahead has
// gone, start afresh. It is 0 if all have room.
func (s State) CapWait(ahead, own meter.Charge) (wait time.Duration) {
	for i, rule := range s.rules {
		if rule.IsCap() && s.excess(i, ahead, own) > 0 {
			wait = max(wait, s.uses[i].Rest)
		}
	}
	return wait
}

// RateWait estimates how long it is until the rates have room for own, once ahead has gone.
// It takes what is in use to come back evenly, as it does in a bucket.
func (s State) RateWait(ahead, own meter.Charge) (wait time.Duration) {
	for i, use := range s.uses {
		needed := min(s.excess(i, ahead, own), use.Amount)
		if s.rules[i].IsRate() && needed > 0 {
			wait = max(wait, meter.Seconds(use.Rest.Seconds()*float64(needed)/float64(use.Amount)))
		}
	}
	return wait
}
