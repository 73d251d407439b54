package transporttest

import (
	"fmt"
	"math"
	"time"
)

// Limit is an allowance that a [Provider] enforces. It counts calls, or what they cost
// under a [Rule] that has a Cost. The zero Limit accepts every call.
type Limit struct {
	kind kind
	n    int
	per  time.Duration
	size int // the most calls that can pass at one instant
}

type kind int

const (
	unlimited kind = iota
	bucket
	fixedWindow
	slidingWindow
	inFlight
)

// Bucket is a token bucket that holds burst calls, starts full, and refills
// steadily by n in each per. With a burst of 1 it demands even spacing.
// It panics unless all three are positive.
func Bucket(n int, per time.Duration, burst int) Limit { return newLimit(bucket, n, per, burst) }

// FixedWindow accepts n calls, and counts afresh whenever the clock reaches a
// multiple of per: on the minute, say. It panics unless both are positive.
func FixedWindow(n int, per time.Duration) Limit { return newLimit(fixedWindow, n, per, n) }

// SlidingWindow accepts a call if it has accepted fewer than n in the last per.
// It panics unless both are positive.
func SlidingWindow(n int, per time.Duration) Limit { return newLimit(slidingWindow, n, per, n) }

// InFlight accepts a call while fewer than n are being answered. It cannot know when one
// of those will end, so it tells a refused call to wait a second. It panics unless n is positive.
func InFlight(n int) Limit { return newLimit(inFlight, n, time.Second, n) }

func newLimit(k kind, n int, per time.Duration, size int) Limit {
	if n <= 0 || per <= 0 || size <= 0 {
		panic(fmt.Sprintf("transporttest: a limit of %d per %v, %d at once: all must be positive", n, per, size))
	}
	return Limit{kind: k, n: n, per: per, size: size}
}

// Quota is the state of a [Provider]'s allowance, for writing quota headers.
// With no limit, only RetryAfter is ever set.
type Quota struct {
	Limit      int           // a window's count, a bucket's burst, or the most in flight
	Remaining  int           // how much more the limit would accept now
	Reset      time.Duration // until Remaining is back at Limit
	RetryAfter time.Duration // until this call would have been accepted; zero if it was
}

// rounding is how early a bucket lets a call be. An interval such as a third
// of a second is no whole number of nanoseconds, so no client can hit it.
const rounding = 2 * time.Nanosecond

// allowance is what is left of a Limit at the instant now.
type allowance struct {
	Limit
	now      time.Time
	tokens   float64  // in a bucket
	accepted []charge // in the current window, oldest first
	used     int      // the sum of accepted
	running  int      // the cost of the calls that are being answered, under any kind of limit
}

// A charge is one call in a window.
type charge struct {
	at   time.Time
	cost int
}

func (a *allowance) change(now time.Time, l Limit) {
	a.advance(now)
	if l.kind != a.kind {
		a.tokens, a.accepted, a.used = float64(l.size), nil, 0
	}
	a.Limit = l
}

func (a *allowance) advance(now time.Time) {
	if a.kind == bucket {
		a.tokens = min(a.tokens+a.refill(now.Sub(a.now)), float64(a.size))
	}
	a.now = now
	for len(a.accepted) > 0 && a.expiry(0) <= 0 {
		a.used -= a.accepted[0].cost
		a.accepted = a.accepted[1:]
	}
}

func (a *allowance) remaining() int {
	switch a.kind {
	case bucket:
		return a.wholeTokens()
	case inFlight:
		return max(a.size-a.running, 0)
	default:
		return max(a.size-a.used, 0)
	}
}

// wait is the time until a call can be accepted. If that cannot be known, or the call
// is too large ever to pass, it is one period.
func (a *allowance) wait(cost int) time.Duration {
	switch {
	case a.kind == unlimited || cost <= a.remaining():
		return 0
	case a.kind == inFlight || cost > a.size:
		return a.per
	case a.kind == bucket:
		return a.timeToHold(cost)
	}
	last := 0 // of the calls that the window has to forget
	for excess := a.used + cost - a.size; excess > a.accepted[last].cost; last++ {
		excess -= a.accepted[last].cost
	}
	return a.expiry(last)
}

func (a *allowance) spend(cost int) {
	a.running += cost
	switch a.kind {
	case bucket:
		a.tokens = max(a.tokens-float64(cost), 0)
	case fixedWindow, slidingWindow:
		a.accepted = append(a.accepted, charge{a.now, cost})
		a.used += cost
	case unlimited, inFlight:
	}
}

func (a *allowance) quota(retryAfter time.Duration) Quota {
	q := Quota{Limit: a.size, Remaining: a.remaining(), RetryAfter: retryAfter}
	switch {
	case a.kind == bucket:
		q.Reset = a.timeToHold(a.size)
	case len(a.accepted) > 0:
		q.Reset = a.expiry(len(a.accepted) - 1)
	}
	return q
}

// expiry is the time until a window forgets the call accepted[i].
func (a *allowance) expiry(i int) time.Duration {
	from := a.accepted[i].at
	if a.kind == fixedWindow {
		from = from.Truncate(a.per)
	}
	return from.Add(a.per).Sub(a.now)
}

func (a *allowance) refill(d time.Duration) float64 {
	return float64(d) * float64(a.n) / float64(a.per)
}

func (a *allowance) wholeTokens() int { return min(int(a.tokens+a.refill(rounding)), a.size) }

func (a *allowance) timeToHold(tokens int) time.Duration {
	return time.Duration(math.Round((float64(tokens) - a.tokens) * float64(a.per) / float64(a.n)))
}
