package meter

import (
	"math/bits"
	"time"
)

// leaky spaces calls evenly: an amount of n delays the next call for n intervals.
type leaky struct {
	rule *Rule
	next Time   // when the next call may go
	frac uint64 // and this many N-ths of a nanosecond, so that rounding never drifts
	last Time   // when the latest charge was made

	recent recent
}

func newLeaky(now Time, r *Rule, old counter) *leaky {
	l := &leaky{rule: r}
	if o, ok := old.(*leaky); ok {
		l.recent = o.recent
		if o.rule.N == r.N && o.rule.Per == r.Per {
			l.next, l.frac, l.last = o.next, o.frac, o.last
			return l
		}
		l.last = o.last
	}
	if old != nil {
		free, _ := old.balance(now)
		l.next = Add(now, Seconds(max(0, 1-free)/r.Rate()))
	}
	return l
}

// span returns the length of n intervals plus frac, and the remainder.
func (l *leaky) span(n int64, frac uint64) (time.Duration, uint64) {
	hi, lo := bits.Mul64(uint64(n), uint64(l.rule.Per))
	lo, carry := bits.Add64(lo, frac, 0)
	hi += carry
	if hi >= uint64(l.rule.N) {
		return Never, 0
	}
	d, rem := bits.Div64(hi, lo, uint64(l.rule.N))
	return time.Duration(min(d, uint64(Never))), rem
}

func (l *leaky) readyAt(now Time, ahead, _ int64) Time {
	if ahead == 0 {
		return l.next
	}
	after := leaky{rule: l.rule, next: l.next, frac: l.frac}
	after.advance(now, now, ahead)
	return after.next
}

func (l *leaky) spend(now, since Time, n int64) {
	l.recent.add(now, l.period(), n)
	l.advance(now, since, n)
}

// advance delays the next call by n intervals.
func (l *leaky) advance(now, since Time, n int64) {
	if since > l.next {
		l.next, l.frac = since, 0
	}
	d, frac := l.span(n, l.frac)
	l.next, l.frac, l.last = Add(l.next, d), frac, now
}

func (l *leaky) settle(now, at Time, delta int64) {
	if delta > 0 || at >= l.recent[0].first {
		l.recent.add(now, l.period(), delta)
	}
	switch {
	case delta > 0:
		l.advance(l.last, now, delta)
	case at >= l.last && l.next > now:
		// Only an interval that is still running can be shortened, since a leaky rule
		// does not save up idle time.
		d, frac := l.span(-delta, 0)
		if frac > l.frac {
			d, l.frac = Add(d, 1), l.frac+uint64(l.rule.N)
		}
		l.next, l.frac = l.next-d, l.frac-frac
		if l.next < now {
			l.next, l.frac = now, 0
		}
	}
}

func (l *leaky) balance(now Time) (free, spent float64) {
	spent = max(0, l.next-now).Seconds() * l.rule.Rate()
	return 1 - spent, spent
}

func (l *leaky) restAt(Time) Time { return l.next }
