package meter

import (
	"math"
	"time"
)

// This file says how much of each rate is in use, for people to read. No call's wait depends on it.

// Size returns how much a rule holds when nothing has been spent.
func (r Rule) Size() int64 {
	if r.Kind == Token {
		return r.Burst
	}
	return r.N
}

// Used returns how much of a rate's Size is in use, and how long it is until none is. rule
// is an index into the limit's rules. A debt can make the amount larger than the Size.
func (m *Meter) Used(now Time, rule int) (amount int64, rest time.Duration) {
	for _, mr := range m.metered {
		if mr.Rule != &m.limit.rules[rule] {
			continue
		}
		_, spent := mr.balance(now)
		if l, isLeaky := mr.counter.(*leaky); isLeaky {
			spent = max(spent, l.recent.within(now, l.period()))
		}
		return int64(math.Ceil(min(spent, float64(MaxAmount)) - sameLevel)), max(0, mr.unusedAt(now)-now)
	}
	return 0, 0
}

// unusedAt returns from when Used gives zero.
func (mr meteredRule) unusedAt(now Time) Time {
	if l, isLeaky := mr.counter.(*leaky); isLeaky {
		return max(l.next, l.recent.endsAt(l.period()))
	}
	return mr.restAt(now)
}

// period returns the rule's period in whole ticks, so that a store's script counts alike.
func (l *leaky) period() time.Duration { return Ticks(l.rule.Per) }

// recent is what a leaky rule has let go lately, in two spans of under a period each, the
// newer first. A leaky rule saves nothing up, so its own state is the same whether
// calls use all of it or hardly any.
type recent [2]entry

// add counts n, which is negative for a refund.
func (r *recent) add(now Time, period time.Duration, n int64) {
	if n > 0 && now-r[0].first >= period {
		r[1], r[0] = r[0], entry{}
	}
	if r[0].n == 0 {
		r[0].first = now
	}
	if n > 0 {
		r[0].last = now
	}
	r[0].n = min(max(0, r[0].n+n), MaxAmount)
}

// within estimates how much went in the last period. It takes each span's amount to be evenly spread.
func (r *recent) within(now Time, period time.Duration) (sum float64) {
	from := now - period
	for _, span := range r {
		switch {
		case span.last <= from:
		case span.first > from:
			sum += float64(span.n)
		default:
			sum += float64(span.n) * float64(span.last-from) / float64(span.last-span.first)
		}
	}
	return sum
}

// endsAt returns from when within gives zero.
func (r *recent) endsAt(period time.Duration) Time {
	for _, span := range r {
		if span.n > 0 {
			return Add(span.last, period)
		}
	}
	return 0
}
