package storeclient

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	// retryAfter is how long after a failure the store is left alone.
	retryAfter = 250 * time.Millisecond
	// keepShareFor is how long a process keeps to its share once the store is back.
	// The others may not have noticed yet, and their shares would add to the limit.
	keepShareFor = 3 * time.Second
	// countLife is how long a number of processes can be trusted. After that the store has
	// stopped counting this process, and has given its share to the others.
	countLife = 10 * time.Second
)

// outage is the state of a Client whose store has failed.
type outage struct {
	err            error // nil while the store answers
	since, retryAt meter.Time
	firstSent      meter.Time // when the first request that failed was sent
	successes      uint64     // the link's, at the last failure
	processes      int        // on this key, at the last reply; 0 if this process has no share
	members        int        // at the last reply that had any, however old that is
	countGoodTo    meter.Time
	shares         map[*Scope]*share
	shareUntil     meter.Time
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
	return c.outage.err != nil && (!c.Limited(call) || c.hasShares() && !c.Capped(call) && c.hasSlotShare(call.Route) && c.hasSlotShare(&c.Queue))
}

// Members returns how many processes the store last said use this key, or 0.
func (c *Client) Members() int { return c.outage.members }

func (c *Client) processes() int {
	return cmp.Or(max(c.link.policy.Processes, 0), c.outage.processes)
}

func (c *Client) hasShares() bool { return !c.link.policy.Strict && c.processes() > 0 }

func (c *Client) fail(now meter.Time, req *Request, err error) {
	o := &c.outage
	if o.err == nil {
		o.since, o.firstSent = now, req.sentAt
		if req.sentAt > o.countGoodTo {
			o.processes = 0
		}
		if now >= o.shareUntil {
			o.shares = nil // an earlier outage's know nothing of what has been spent since
		}
	}
	o.err, o.retryAt, o.shareUntil = err, now+retryAfter, meter.Never
	o.successes = c.link.health.successes.Load()
	c.link.health.note(now, meter.Never)
	clear(c.turns)
	c.keepNotes(req)
	c.outbox.unconfirmed, c.outbox.unconfirmedSeq = req.reports, req.body.Seq
}

func (c *Client) succeed(now meter.Time, req *Request, reply throttle.Reply) {
	c.link.health.successes.Add(1)
	c.link.health.note(now, now-req.sentAt)
	o := &c.outage
	if o.err != nil {
		o.err, o.shareUntil = nil, 0
		if len(o.shares) > 0 {
			o.shareUntil = now + keepShareFor
		}
	}
	count := reply.Members
	if reply.NoShare {
		count = 0
	}
	if now < o.shareUntil {
		count = max(count, o.processes) // the others may not have come back yet
	} else {
		o.shares = nil
	}
	if reply.Members > 0 {
		o.members = reply.Members
		o.processes, o.countGoodTo = count, max(o.countGoodTo, meter.Add(req.sentAt+countLife, reply.Turn))
	}
}
