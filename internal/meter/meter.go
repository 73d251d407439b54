// Package meter is the arithmetic of limits: given a time and a charge, when
// may the call go? It has no goroutines, timers or locks, and reads no clock.
package meter

import (
	"slices"
	"time"
)

// CatchUp is the most lateness that a leaky rule makes up for. Go's timers fire
// up to about a millisecond late; anything longer is a stall, and catching up
// on a stall is a burst.
const CatchUp = 2 * time.Millisecond

// A Meter tracks what has been spent under a Limit. It ignores slots, and also caps,
// which only a store can count. The zero Meter limits nothing. The times given to it must
// not go backwards.
type Meter struct {
	limit   Limit
	metered []meteredRule
	held    Time // the end of the latest Hold
}

// A meteredRule is a rule with the counter of what has been spent under it.
type meteredRule struct {
	*Rule
	counter
}

// A counter tracks what has been spent under one rule. Each kind of rate has its own.
type counter interface {
	// readyAt returns when n may go, once ahead has gone as soon as it can.
	readyAt(now Time, ahead, n int64) Time
	// spend charges n. Meter.Spend describes since.
	spend(now, since Time, n int64)
	// settle corrects, by delta, a charge made at the time at.
	settle(now, at Time, delta int64)
	// balance returns how much could go now, which is negative in debt, and how
	// much has been spent and not yet regained.
	balance(now Time) (free, spent float64)
	// restAt returns when everything spent has been regained.
	restAt(now Time) Time
}

// Limit returns the limit in force.
func (m *Meter) Limit() Limit { return m.limit }

// ReadyAt returns the earliest time, not before now, at which own may go once
// ahead has gone. With nothing ahead it is exact; otherwise it may be early.
func (m *Meter) ReadyAt(now Time, ahead, own Charge) Time {
	at := now
	for _, mr := range m.metered {
		if n := own.Of(mr.Unit); mr.appliesTo(n) {
			at = max(at, mr.readyAt(now, ahead.Of(mr.Unit), n))
		}
	}
	return at
}

// Ready reports whether c may go now.
func (m *Meter) Ready(now Time, c *Charge) bool {
	for i := range m.metered {
		mr := &m.metered[i]
		if n := c.Of(mr.Unit); mr.appliesTo(n) && mr.readyAt(now, 0, n) > now {
			return false
		}
	}
	return true
}

// appliesTo reports whether a call that takes n of the rule's unit has to wait for it.
// A call that declares no units still waits while the unit is in debt, because it may
// report some when it is settled.
func (r *Rule) appliesTo(n int64) bool { return n > 0 || r.Unit != "" }

// Spend charges c at now. since is when the call would have left had its timer
// been punctual, no more than CatchUp ago.
func (m *Meter) Spend(now, since Time, c Charge) {
	for _, mr := range m.metered {
		if n := c.Of(mr.Unit); n > 0 {
			mr.spend(now, since, n)
		}
	}
}

// Settle corrects a charge made at the time at. Negative amounts in delta are
// refunds. A refund never leaves more allowance than a correct charge would have left.
// Positive amounts are debts, which start now.
func (m *Meter) Settle(now, at Time, delta Charge) {
	for _, mr := range m.metered {
		if n := delta.Of(mr.Unit); n != 0 {
			mr.settle(now, at, n)
		}
	}
}

// Hold keeps bursts from being saved up between now and until.
func (m *Meter) Hold(now, until Time) {
	m.held = max(m.held, until)
	for _, mr := range m.metered {
		if b, ok := mr.counter.(*bucket); ok {
			b.hold(now, until)
		}
	}
}

// Running reports whether a call's interval under a leaky rule has yet to end.
func (m *Meter) Running(now Time) bool {
	return slices.ContainsFunc(m.metered, func(mr meteredRule) bool { return mr.Kind == Leaky && mr.restAt(now) > now })
}

// RestAt returns when m will have regained everything spent, and so may be forgotten.
func (m *Meter) RestAt(now Time) Time {
	var at Time
	for _, mr := range m.metered {
		at = max(at, mr.restAt(now))
	}
	return at
}

// SetLimit changes the limit. Each new rule takes over from the most similar
// old rule on its unit, so that debts stay and no fresh burst is granted.
func (m *Meter) SetLimit(now Time, l Limit) {
	if slices.Equal(l.rules, m.limit.rules) { // as for most limits at most updates
		m.limit = l
		return
	}
	var metered []meteredRule
	for i := range l.rules {
		if r := &l.rules[i]; r.IsRate() {
			metered = append(metered, meteredRule{r, newCounter(now, r, m.closest(r))})
		}
	}
	m.limit, m.metered = l, metered
	if m.held > now {
		m.Hold(now, m.held)
	}
}

// closest returns the counter of the rule most like r, or nil if none counts r's unit.
func (m *Meter) closest(r *Rule) counter {
	var best counter
	bestScore := -1
	for _, mr := range m.metered {
		score := 0
		for _, same := range []bool{mr.Kind == r.Kind, mr.Per == r.Per, mr.N == r.N, mr.Burst == r.Burst} {
			score *= 2
			if same {
				score++
			}
		}
		if mr.Unit == r.Unit && score > bestScore {
			best, bestScore = mr.counter, score
		}
	}
	return best
}

// newCounter returns a counter for r that takes over from old, which may be nil.
func newCounter(now Time, r *Rule, old counter) counter {
	switch r.Kind {
	case Leaky:
		return newLeaky(now, r, old)
	case Token:
		return newBucket(now, r, old)
	default:
		return newWindow(now, r, old)
	}
}
