package storeclient

import (
	"cmp"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// retryAfter is how long after a failure the store is left alone.
	retryAfter = 250 * time.Millisecond
	// keepShareFor is how long a process keeps to its share once the store is back.
	// The others may not have noticed yet, and their shares would add to the limit.
	keepShareFor = 3 * time.Second
)

// outage is the state of a Client whose store has failed.
type outage struct {
	err            error // nil while the store answers
	since, retryAt meter.Time
	processes      int // on this key, at the last reply
	shares         map[*Scope]*share
	shareUntil     meter.Time
}

// A share is one process's part of a scope's limit.
type share struct {
	meter.Meter
	whole meter.Limit
}

// Down returns the store's error if the last request failed, and nil otherwise.
func (c *Client) Down() error { return c.outage.err }

// RetryAt returns the earliest time for the next request. It is in the past unless the store is down.
func (c *Client) RetryAt() meter.Time {
	if c.outage.err == nil {
		return 0
	}
	return c.outage.retryAt
}

// Bypasses reports whether the store is down, and a call may go without it.
func (c *Client) Bypasses(call Call) bool {
	return c.outage.err != nil && (!c.Limited(call) || c.hasShares() && !c.Capped(call))
}

func (c *Client) processes() int {
	return cmp.Or(max(c.link.policy.Processes, 0), c.outage.processes, int(c.link.processes.Load()))
}

func (c *Client) hasShares() bool { return !c.link.policy.Strict && c.processes() > 0 }

func (c *Client) fail(now meter.Time, req *Request, err error) {
	o := &c.outage
	if o.err == nil {
		o.since = now
	}
	o.err, o.retryAt, o.shareUntil = err, now+retryAfter, meter.Never
	clear(c.turns)
	c.keepNotes(req)
	c.outbox.unconfirmed, c.outbox.unconfirmedSeq = req.reports, req.body.Seq
}

func (c *Client) succeed(now meter.Time, processes int) {
	o := &c.outage
	if o.err != nil {
		o.err, o.shareUntil = nil, 0
		if len(o.shares) > 0 {
			o.shareUntil = now + keepShareFor
		}
	}
	if now < o.shareUntil {
		return
	}
	o.shares, o.processes = nil, processes
	if processes > 0 {
		c.link.processes.Store(int64(processes))
	}
}

// ShareAt returns when this process's share of a scope lets own go, once ahead has
// gone. It is 0 unless there is an outage, or has just been one.
func (c *Client) ShareAt(now meter.Time, s *Scope, ahead, own meter.Charge) meter.Time {
	m := c.share(now, s, own)
	if m == nil {
		return 0
	}
	return min(m.ReadyAt(now, ahead, own), c.outage.shareUntil)
}

// share returns the meter of this process's share of s, or nil if none applies.
func (c *Client) share(now meter.Time, s *Scope, wanted meter.Charge) *meter.Meter {
	o := &c.outage
	if now >= o.shareUntil || s == nil || !c.hasShares() {
		return nil
	}
	if o.shares == nil {
		o.shares = map[*Scope]*share{}
	}
	own := o.shares[s]
	switch {
	case own == nil:
		own = &share{whole: s.Limit}
		own.SetLimit(now, s.Limit.Share(c.processes()))
		// A share starts empty, since the other processes may have just spent the interval.
		own.Spend(now, now, meter.Charge{Cost: 1, Units: wanted.Units})
		o.shares[s] = own
	case !slices.Equal(own.whole.Rules(), s.Limit.Rules()):
		own.whole = s.Limit
		own.SetLimit(now, s.Limit.Share(c.processes()))
	}
	return &own.Meter
}
