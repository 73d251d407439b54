package storeclient

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// resendFor is how far into an outage reports are sent again with no call to prompt
// that. A Ledger remembers a request's number for longer.
const resendFor = 4 * time.Minute

// An outbox holds what a queue has yet to tell its store.
type outbox struct {
	reports map[*Scope]*report
	notes   map[string]note // by name
	// unconfirmed holds the reports of a failed request, which the store may have had.
	// They are sent again, alone and under the same number, so that each counts once.
	unconfirmed    map[*Scope]*report
	unconfirmedSeq uint64
}

// A report is the news about one scope.
type report struct {
	pausedUntil meter.Time
	freed       bool // a slot has been given back
	leave       bool
	settlements []throttle.Settlement
	departures  []departure
}

func (o *outbox) reportOn(s *Scope) *report {
	if o.reports == nil {
		o.reports = map[*Scope]*report{}
	}
	if o.reports[s] == nil {
		o.reports[s] = new(report)
	}
	return o.reports[s]
}

// Pause reports that a scope is paused until the given time.
func (c *Client) Pause(s *Scope, until meter.Time) { c.outbox.reportOn(s).pausedUntil = until }

// Settle corrects what a call was charged by delta, in which a refund is negative.
func (c *Client) Settle(now meter.Time, route *Scope, stamp Stamp, delta meter.Charge) {
	c.settleGrant(route, stamp, delta)
	c.settleShares(now, route, stamp, delta)
}

func (c *Client) settleGrant(route *Scope, stamp Stamp, delta meter.Charge) {
	c.settle(route, stamp, "", delta.Cost, false)
	for _, u := range delta.Units {
		c.settle(route, stamp, u.Name, u.N, false)
	}
}

// Unbill takes a call that was made, but not acted on, off its caps. Its rates still count it.
func (c *Client) Unbill(route *Scope, stamp Stamp, cost int64) {
	c.settle(route, stamp, "", -cost, true)
}

func (c *Client) settle(route *Scope, stamp Stamp, unit string, delta int64, capsOnly bool) {
	for _, s := range c.scopes(Call{Route: route}) {
		c.settleScope(s, stamp, unit, delta, capsOnly)
	}
}

// settleScope corrects a grant in one scope, which may be nil.
func (c *Client) settleScope(s *Scope, stamp Stamp, unit string, delta int64, capsOnly bool) {
	applies := func(rule meter.Rule) bool { return rule.Unit == unit && (rule.IsCap() || rule.IsRate() && !capsOnly) }
	if stamp == 0 || delta == 0 || s == nil || !slices.ContainsFunc(s.Limit.Rules(), applies) {
		return
	}
	r := c.outbox.reportOn(s)
	r.settlements = append(r.settlements, throttle.Settlement{At: time.Unix(0, int64(stamp)), Unit: unit, Delta: delta, CapsOnly: capsOnly})
	if t, ok := c.turns[s]; ok && delta < 0 && !capsOnly {
		t.stale = true
		c.turns[s] = t
	}
}

// LeftLate reports that a call has left so long after the time of its grant. A window would
// otherwise free the call's place that much too soon. A report may take a round trip of its own, so it
// ignores a delay of up to a five-hundredth of the period, within the bounds below.
func (c *Client) LeftLate(call Call, stamp Stamp, late time.Duration) {
	const least, most = meter.CatchUp, 20 * time.Millisecond
	if stamp == 0 || late <= least {
		return
	}
	matters := func(rule meter.Rule) bool {
		return rule.Kind == meter.Window && rule.Unit == "" && late > min(rule.Per/500, most)
	}
	for _, s := range c.scopes(call) {
		if s != nil && slices.ContainsFunc(s.Limit.Rules(), matters) {
			r := c.outbox.reportOn(s)
			// The tick makes up for a stamp that was rounded down.
			r.settlements = append(r.settlements, throttle.Settlement{At: time.Unix(0, int64(stamp)), Late: late + meter.Tick, Cost: call.Charge.Cost})
		}
	}
}

// HasReports reports whether the outbox holds anything.
func (c *Client) HasReports() bool {
	return len(c.outbox.reports) > 0 || len(c.outbox.notes) > 0 || c.Resending()
}

// Resending reports whether the next request repeats a failed one, and so can take no calls.
func (c *Client) Resending() bool { return len(c.outbox.unconfirmed) > 0 }

// ResendAt returns when to send the outbox if no call takes it along, or meter.Never
// once an outage has lasted too long for that.
func (c *Client) ResendAt(now meter.Time) meter.Time {
	switch age := now - c.outage.since; {
	case c.outage.err == nil:
		return now
	case age >= resendFor:
		return meter.Never
	default:
		return max(c.outage.retryAt, now+age/4)
	}
}

// takeReports moves the next reports from the outbox into req, and numbers it.
func (c *Client) takeReports(now meter.Time, req *Request) {
	o := &c.outbox
	mayBeForgotten := c.Resending() && c.ResendAt(now) == meter.Never
	if c.Resending() {
		req.reports, req.body.Seq = o.unconfirmed, o.unconfirmedSeq
		o.unconfirmed = nil
	} else {
		req.reports, req.body.Seq = o.reports, c.link.seq.Add(1)
		o.reports = nil
	}
	for s, r := range req.reports {
		if mayBeForgotten {
			// The store may have forgotten the request's number. To count a debt twice is
			// safe, but to count a refund twice is not.
			r.settlements = slices.DeleteFunc(slices.Clone(r.settlements), func(s throttle.Settlement) bool { return s.Delta < 0 })
		}
		i := req.scopeIndex(s)
		scope := &req.body.Scopes[i]
		scope.Settlements, scope.Leave, scope.Pause = r.settlements, r.leave, max(0, r.pausedUntil-now)
		scope.Sent = r.sent(now)
	}
}
