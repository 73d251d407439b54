package queue

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// latency follows how long a downstream takes to answer.
type latency struct {
	mean, dev time.Duration
	sampledAt meter.Time
	gap       time.Duration // the usual time between samples
	samples   int8
}

// halfLife is how quickly a latency fades once its samples have stopped. Calls that are
// refused for it bring no samples, so without that it could refuse them for good.
const halfLife = 2 * time.Second

// freshness returns how much of l still counts, from 1 down to 0.
func (l *latency) freshness(now meter.Time) float64 {
	overdue := now - l.sampledAt - max(halfLife, 2*l.gap)
	if overdue <= 0 {
		return 1
	}
	return math.Exp2(-float64(overdue) / float64(halfLife))
}

// bound returns the time within which nearly all answers have come.
func (l *latency) bound() time.Duration { return l.mean + 4*l.dev }

// room returns the time that a call should have left when it leaves.
func (l *latency) room(now meter.Time) time.Duration {
	return time.Duration(float64(l.bound()) * l.freshness(now))
}

// Expires returns when l has faded to nothing, for package scope.
func (l *latency) Expires() meter.Time { return l.sampledAt + 2*l.gap + time.Minute }

// add takes the outcome of an attempt that took d.
func (l *latency) add(now meter.Time, d time.Duration, o *Outcome) {
	const memory = 16 // samples
	// A call that was cut short shows only that an answer takes at least so long.
	fresh := l.freshness(now)
	if !o.acted() || o.Err != nil && float64(d) <= float64(l.mean)*fresh {
		return
	}
	if l.samples == 0 {
		*l = latency{mean: d, dev: d / 8, sampledAt: now, samples: 1}
		return
	}
	// One stalled call must not make every deadline look too short. A real change
	// raises this ceiling within a few samples.
	d = min(d, 2*l.bound()+100*time.Millisecond)
	if fresh < 1 && d < l.mean {
		l.mean, l.dev = max(d, time.Duration(float64(l.mean)*fresh)), time.Duration(float64(l.dev)*fresh)
	}
	l.gap += (min(now-l.sampledAt, 2*l.gap+halfLife) - l.gap) / 4
	l.sampledAt, l.samples = now, min(l.samples+1, memory)
	share := func(change time.Duration) time.Duration {
		if l.samples == memory {
			return change / memory // a constant needs no division
		}
		return change / time.Duration(l.samples)
	}
	l.dev += share((d - l.mean).Abs() - l.dev)
	l.mean += share(d - l.mean)
}
