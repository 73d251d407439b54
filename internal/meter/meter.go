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

// A Meter tracks what has been spent under a Limit. It ignores caps, which only
// a store can count. The zero Meter limits nothing. The times given to it must
// not go backwards.
type Meter struct {
	limit Limit
	parts []part
	held  Time // the end of the latest Hold
}

type part struct {
	*Rule
	gauge
}

// A gauge is the state of one rule.
type gauge interface {
	// readyAt returns when n may go, once ahead has gone as soon as it can.
	readyAt(now Time, ahead, n int64) Time
	spend(now, since Time, n int64)
	// settle corrects, by delta, a charge made at the time at.
	settle(now, at Time, delta int64)
	// balance returns how much could go now, which is negative in debt, and how
	// much has been spent and not yet regained.
	balance(now Time) (free, spent float64)
	// restAt returns when the gauge becomes as good as new.
	restAt(now Time) Time
}

// Limit returns the limit in force.
func (m *Meter) Limit() Limit { return m.limit }

// ReadyAt returns the earliest time, not before now, at which own may go once
// ahead has gone. With nothing ahead it is exact; otherwise it may be early.
func (m *Meter) ReadyAt(now Time, ahead, own Charge) Time {
	at := now
	for _, p := range m.parts {
		if n := own.Of(p.Unit); p.holds(n) {
			at = max(at, p.readyAt(now, ahead.Of(p.Unit), n))
		}
	}
	return at
}

// Ready reports whether c may go now.
func (m *Meter) Ready(now Time, c *Charge) bool {
	for i := range m.parts {
		p := &m.parts[i]
		if n := c.Of(p.Unit); p.holds(n) && p.readyAt(now, 0, n) > now {
			return false
		}
	}
	return true
}

// holds reports whether a call that takes n of the rule's unit has to wait for it.
// One with no units still waits out a debt, as it may settle some later.
func (r *Rule) holds(n int64) bool { return n > 0 || r.Unit != "" }

// Spend charges c at now. since is when the call would have left had its timer
// been punctual, no more than CatchUp ago.
func (m *Meter) Spend(now, since Time, c Charge) {
	for _, p := range m.parts {
		if n := c.Of(p.Unit); n > 0 {
			p.spend(now, since, n)
		}
	}
}

// Settle corrects a charge made at the time at. Negative amounts in delta are
// refunds, which count only as far as they would have had the charge been right
// from the start. Positive ones are debts, which start now.
func (m *Meter) Settle(now, at Time, delta Charge) {
	for _, p := range m.parts {
		if n := delta.Of(p.Unit); n != 0 {
			p.settle(now, at, n)
		}
	}
}

// Hold keeps bursts from being saved up between now and until.
func (m *Meter) Hold(now, until Time) {
	m.held = max(m.held, until)
	for _, p := range m.parts {
		if b, ok := p.gauge.(*bucket); ok {
			b.hold(now, until)
		}
	}
}

// Running reports whether a call's interval under a leaky rule has yet to end.
func (m *Meter) Running(now Time) bool {
	return slices.ContainsFunc(m.parts, func(p part) bool { return p.Kind == Leaky && p.restAt(now) > now })
}

// RestAt returns when m becomes as good as new, and so may be forgotten.
func (m *Meter) RestAt(now Time) Time {
	var at Time
	for _, p := range m.parts {
		at = max(at, p.restAt(now))
	}
	return at
}

// SetLimit changes the limit. Each new rule takes over from the most similar
// old rule on its unit, so that debts stay and no fresh burst is granted.
func (m *Meter) SetLimit(now Time, l Limit) {
	var parts []part
	for i := range l.rules {
		if r := &l.rules[i]; !r.IsCap() {
			parts = append(parts, part{r, newGauge(now, r, m.closest(r))})
		}
	}
	m.limit, m.parts = l, parts
	if m.held > now {
		m.Hold(now, m.held)
	}
}

// closest returns the gauge of the rule most like r, or nil if none counts r's unit.
func (m *Meter) closest(r *Rule) gauge {
	var best gauge
	bestScore := -1
	for _, p := range m.parts {
		score := 0
		for _, same := range []bool{p.Kind == r.Kind, p.Per == r.Per, p.N == r.N, p.Burst == r.Burst} {
			if score *= 2; same {
				score++
			}
		}
		if p.Unit == r.Unit && score > bestScore {
			best, bestScore = p.gauge, score
		}
	}
	return best
}

// newGauge returns a gauge for r that takes over from old, which may be nil.
func newGauge(now Time, r *Rule, old gauge) gauge {
	switch r.Kind {
	case Leaky:
		return newLeaky(now, r, old)
	case Token:
		return newBucket(now, r, old)
	default:
		return newWindow(now, r, old)
	}
}
