package storeclient

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	// usageLife is how long a process trusts what the store said a window held. Other
	// processes may have filled the window since.
	usageLife = time.Second
	// In an outage the fleet may overfill a window by 1/slack, so that a process which knows
	// nothing of a long window can still send a little. Shares may add up to a quarter over
	// their limit, and that makes a tenth.
	slack = 13
)

// A share is one process's part of a scope's limit, for an outage.
type share struct {
	meter.Meter
	whole   meter.Limit
	budgets []budget
}

// A budget is a process's part of the room that a window had left when the outage began.
// It holds until what was spent before then has left the window.
type budget struct {
	unit  string
	left  int64
	until meter.Time
}

// windows is what the store last said of a scope's windows.
type windows struct {
	usage      []throttle.Usage
	at, goodTo meter.Time
}

// keepUsage remembers what a reply says of windows. Until this process's turn there is no room for others to fill.
func keepUsage(now meter.Time, req *Request, reply throttle.Reply) {
	for i, s := range req.scopes {
		s.windows = windows{usage: reply.Windows[i], at: now, goodTo: now + usageLife}
		if i == reply.TurnScope {
			s.windows.goodTo = meter.Add(s.windows.goodTo, reply.Turn)
		}
	}
}

// ShareAt returns when this process's share of a scope lets own go, once ahead has
// gone. It is 0 unless there is an outage, or has just been one.
func (c *Client) ShareAt(now meter.Time, s *Scope, ahead, own meter.Charge) meter.Time {
	part := c.share(now, s, own)
	if part == nil {
		return 0
	}
	at := part.ReadyAt(now, ahead, own)
	for _, b := range part.budgets {
		if ahead.Of(b.unit)+own.Of(b.unit) > b.left {
			at = max(at, b.until)
		}
	}
	return min(at, c.outage.shareUntil)
}

func (s *share) spend(now, since meter.Time, charge meter.Charge) {
	s.Spend(now, since, charge)
	s.spendBudgets(charge)
}

func (s *share) spendBudgets(charge meter.Charge) {
	for i := range s.budgets {
		s.budgets[i].left -= charge.Of(s.budgets[i].unit)
	}
}

// settleShares counts the units that a call used beyond its estimate against this process's
// shares. If the call had no grant to correct, it reports them as sent.
func (c *Client) settleShares(now meter.Time, route *Scope, stamp Stamp, delta meter.Charge) {
	for _, u := range delta.Units {
		if u.N <= 0 {
			continue
		}
		debt := meter.Charge{Units: []meter.Unit{u}}
		for _, s := range c.scopes(Call{Route: route}) {
			if part := c.share(now, s, debt); part != nil {
				part.Settle(now, now, debt)
				part.spendBudgets(debt)
			}
			if s != nil && stamp == 0 {
				c.noteDeparture(now, s, debt)
			}
		}
	}
}

// share returns this process's share of s, or nil if none applies.
func (c *Client) share(now meter.Time, s *Scope, wanted meter.Charge) *share {
	o := &c.outage
	if now >= o.shareUntil || s == nil || s.isLearned || !c.hasShares() {
		return nil
	}
	if o.shares == nil {
		o.shares = map[*Scope]*share{}
	}
	own := o.shares[s]
	switch {
	case own == nil:
		own = &share{whole: s.Limit, budgets: c.budgets(s)}
		own.SetLimit(now, s.Limit.Share(c.processes()))
		// A share starts empty, since the other processes may have just spent the interval.
		own.Spend(now, now, meter.Charge{Cost: 1, Units: wanted.Units})
		o.shares[s] = own
	case !slices.Equal(own.whole.Rules(), s.Limit.Rules()):
		own.whole = s.Limit
		own.SetLimit(now, s.Limit.Share(c.processes()))
	}
	return own
}

// budgets returns one for each of a scope's windows. A window of which nothing recent is
// known may have been filled just before the outage.
func (c *Client) budgets(s *Scope) (all []budget) {
	began := c.outage.firstSent
	for i, id := range s.Limit.IDs() {
		rule := s.Limit.Rules()[i]
		if rule.Kind != meter.Window {
			continue
		}
		used, until := rule.N, meter.Add(began, rule.Per)
		known := slices.IndexFunc(s.windows.usage, func(u throttle.Usage) bool { return u.Rule == id })
		if known >= 0 && began <= s.windows.goodTo {
			used, until = s.windows.usage[known].Used, meter.Add(s.windows.at, s.windows.usage[known].Rest)
		}
		room := max(0, rule.N-used) + rule.N/slack
		all = append(all, budget{rule.Unit, room / int64(c.processes()), until})
	}
	return all
}

// A departure is the calls that left without a grant in one short stretch of time.
type departure struct {
	first, last meter.Time
	charge      meter.Charge
}

// noteDeparture puts a call that left without a grant in the outbox, if the store would
// otherwise give out its allowance again.
func (c *Client) noteDeparture(now meter.Time, s *Scope, charge meter.Charge) {
	const stretches = 64 // in the time that the limit remembers
	if s.Limit.Slots() > 0 {
		c.outbox.reportOn(s) // so that the lease grows
	}
	memory := s.Limit.Memory()
	if memory == 0 {
		return
	}
	r := c.outbox.reportOn(s)
	if n := len(r.departures); n == 0 || now-r.departures[n-1].first >= memory/stretches {
		r.departures = slices.DeleteFunc(r.departures, func(d departure) bool { return now-d.last >= memory })
		r.departures = append(r.departures, departure{first: now})
	}
	latest := &r.departures[len(r.departures)-1]
	latest.last = now
	latest.charge.Add(charge, 1)
}

// sent returns a report's departures as a request has them.
func (r *report) sent(now meter.Time) (all []throttle.Sent) {
	for _, d := range r.departures {
		all = append(all, throttle.Sent{Ago: now - d.last, Amount: d.charge.Cost})
		for _, u := range d.charge.Units {
			all = append(all, throttle.Sent{Ago: now - d.last, Unit: u.Name, Amount: u.N})
		}
	}
	return all
}
