package retry

import (
	"cmp"
	"math"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// A Schedule is a wait that grows with each retry. Zero fields take their defaults.
type Schedule struct {
	Initial    time.Duration // 250 ms, or Max if that is less
	Max        time.Duration // 30 s, or Initial if that is more
	Multiplier float64       // 2
}

// New returns the waits of one call. Jitter adds up to half to each.
func (s Schedule) New() backoff.BackOff {
	most := cmp.Or(s.Max, max(s.Initial, 30*time.Second))
	return jittered{backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(cmp.Or(s.Initial, min(most, 250*time.Millisecond))),
		backoff.WithMultiplier(cmp.Or(s.Multiplier, 2)),
		backoff.WithMaxInterval(most),
		backoff.WithRandomizationFactor(0), // the library's jitter can also shorten a wait
		backoff.WithMaxElapsedTime(0),      // MaxWait bounds that
	)}
}

type jittered struct{ backoff.BackOff }

func (j jittered) NextBackOff() time.Duration {
	d := j.BackOff.NextBackOff()
	return d + rand.N(min(d/2, math.MaxInt64-d)+1)
}
