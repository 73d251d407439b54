package meter

import (
	"math"
	"time"
)

// Time is an instant, as the time since an epoch that the caller picks. It is
// one word, and the monotonic clock alone yields it.
type Time = time.Duration

// Never is later than every other Time.
const Never Time = math.MaxInt64

// Add returns t+d, or Never if that overflows.
func Add(t Time, d time.Duration) Time {
	if d > 0 && t > Never-d {
		return Never
	}
	return t + d
}

// Seconds converts s to the nearest nanosecond, and holds it within ±Never.
func Seconds(s float64) time.Duration {
	ns := math.Round(s * float64(time.Second))
	switch {
	case ns >= float64(Never):
		return Never
	case ns <= -float64(Never):
		return -Never
	}
	return time.Duration(ns)
}

// times returns n×d, or Never if that overflows. Neither may be negative.
func times(d time.Duration, n int64) time.Duration {
	if n > 0 && d > Never/time.Duration(n) {
		return Never
	}
	return d * time.Duration(n)
}
