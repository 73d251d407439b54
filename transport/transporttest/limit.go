package transporttest

import (
	"fmt"
	"math"
	"time"
)

// Limit is the rule that a [Provider] enforces. The zero Limit accepts every call.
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

func newLimit(k kind, n int, per time.Duration, size int) Limit {
	if n <= 0 || per <= 0 || size <= 0 {
		panic(fmt.Sprintf("transporttest: a limit of %d per %v, %d at once: all must be positive", n, per, size))
	}
	return Limit{kind: k, n: n, per: per, size: size}
}

// Quota is the state of a [Provider]'s allowance, for writing quota headers.
// With no limit, only RetryAfter is ever set.
type Quota struct {
	Limit      int           // a window's count, or a bucket's burst
	Remaining  int           // how many more calls the limit would accept now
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
	tokens   float64     // in a bucket
	accepted []time.Time // in the current window, oldest first
}

func (a *allowance) change(now time.Time, l Limit) {
	a.advance(now)
	if l.kind != a.kind {
		a.tokens, a.accepted = float64(l.size), nil
	}
	a.Limit = l
}

func (a *allowance) advance(now time.Time) {
	if a.kind == bucket {
		a.tokens = min(a.tokens+a.refill(now.Sub(a.now)), float64(a.size))
	}
	a.now = now
	for len(a.accepted) > 0 && a.expiry(0) <= 0 {
		a.accepted = a.accepted[1:]
	}
}

// wait is the time until a call can be accepted.
func (a *allowance) wait() time.Duration {
	switch {
	case a.kind == bucket && a.wholeTokens() == 0:
		return a.timeToHold(1)
	case a.kind != unlimited && len(a.accepted) >= a.n:
		return a.expiry(len(a.accepted) - a.n)
	}
	return 0
}

func (a *allowance) spend() {
	switch a.kind {
	case bucket:
		a.tokens = max(a.tokens-1, 0)
	case fixedWindow, slidingWindow:
		a.accepted = append(a.accepted, a.now)
	case unlimited:
	}
}

func (a *allowance) quota() Quota {
	q := Quota{Limit: a.size, Remaining: max(a.size-len(a.accepted), 0)}
	switch {
	case a.kind == bucket:
		q.Remaining, q.Reset = a.wholeTokens(), a.timeToHold(a.size)
	case len(a.accepted) > 0:
		q.Reset = a.expiry(len(a.accepted) - 1)
	}
	return q
}

// expiry is the time until a window forgets the call accepted[i].
func (a *allowance) expiry(i int) time.Duration {
	from := a.accepted[i]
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
