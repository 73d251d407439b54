package storeclient

import (
	"context"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A Read asks what the whole fleet has spent. It changes nothing in the store or in the
// Client, and its failure is no outage.
type Read struct {
	link *Link
	body throttle.Request
	down error // set if the store is known to be down, and is not to be asked yet
}

// A State is what a store holds for one scope. The zero State holds no call.
type State struct {
	Paused time.Duration // for how much longer

	limit   meter.Limit
	now     time.Time // the store's
	tallies []throttle.Tally
	usage   []throttle.Usage
}

// NewRead returns a Read of the whole queue, and then of the given routes.
func (c *Client) NewRead(now meter.Time, routes ...*Scope) *Read {
	r := &Read{link: c.link, body: throttle.Request{Key: c.key}}
	if now < c.RetryAt() {
		r.down = c.Down()
	}
	for _, s := range append([]*Scope{&c.Queue}, routes...) {
		r.body.Scopes = append(r.body.Scopes, throttle.Scope{Route: s.Route, Limit: meter.Box[throttle.Limit](s.Limit)})
	}
	return r
}

// Send makes the round trip, and returns a State for each scope. After an error they are zero.
func (r *Read) Send(ctx context.Context) ([]State, error) {
	states := make([]State, len(r.body.Scopes))
	if r.down != nil {
		return states, r.down
	}
	reply, err := r.link.ask(ctx, r.body)
	if err != nil {
		return states, err
	}
	for i, s := range r.body.Scopes {
		states[i] = State{limit: meter.Unbox(s.Limit), now: reply.Now, tallies: reply.Tallies[i], usage: reply.Windows[i]}
	}
	for i, paused := range reply.Paused {
		states[i].Paused = paused
	}
	return states, nil
}

// ask makes one request within the Link's bounds. It returns as soon as ctx ends.
func (l *Link) ask(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	type result struct {
		reply throttle.Reply
		err   error
	}
	done := make(chan result, 1)
	go func() {
		permit, err := l.Acquire()
		if err != nil {
			done <- result{err: err}
			return
		}
		limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), l.Timeout())
		defer cancel()
		// A store may ignore its context, so the timeout does not wait for it to return.
		stopTimeout := context.AfterFunc(limited, func() {
			permit.Release(true)
			done <- result{err: l.ErrTimeout()}
		})
		reply, err := spend(limited, l.store, req)
		if stopTimeout() {
			permit.Release(false)
			done <- result{reply, err}
		}
	}()
	select {
	case r := <-done:
		return r.reply, r.err
	case <-ctx.Done():
		return throttle.Reply{}, ctx.Err()
	}
}

// CapWait returns how long it is until the caps that have no room for own, once ahead has
// gone, start afresh. It is 0 if all have room.
func (s State) CapWait(ahead, own meter.Charge) (wait time.Duration) {
	ids := s.limit.IDs()
	for _, t := range s.tallies {
		i := slices.Index(ids, t.Rule)
		if i < 0 {
			continue
		}
		rule := s.limit.Rules()[i]
		amount := own.Of(rule.Unit)
		if amount > 0 && t.Used+max(0, ahead.Of(rule.Unit))+amount > rule.N {
			_, end := rule.Period(s.now)
			wait = max(wait, end.Sub(s.now))
		}
	}
	return wait
}

// RateWait estimates how long it is until the rates have room for own, once ahead has gone.
// It takes what is in use to come back evenly, as it does in a bucket.
func (s State) RateWait(ahead, own meter.Charge) (wait time.Duration) {
	ids := s.limit.IDs()
	for _, u := range s.usage {
		i := slices.Index(ids, u.Rule)
		if i < 0 || u.Used <= 0 {
			continue
		}
		rule := s.limit.Rules()[i]
		excess := u.Used + ahead.Of(rule.Unit) + own.Of(rule.Unit) - rule.Most()
		if own.Of(rule.Unit) > 0 && excess > 0 {
			wait = max(wait, meter.Seconds(u.Rest.Seconds()*float64(min(excess, u.Used))/float64(u.Used)))
		}
	}
	return wait
}
