package concurrency

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Baseline is what a downstream does when it is well. It is all that is kept for one
// that has had no losses. The zero Baseline has seen no success.
type Baseline struct {
	mean, base time.Duration // the recent mean latency, and the least that it has been
	peak       float64       // successes a second
	since      meter.Time    // when the present count began
	count      int32
	samples    int32
	climb      climb
}

const (
	baselineMemory = 8   // successes over which the mean is taken, and the fewest in a count
	baselineDrift  = 256 // counts over which the base and the peak are forgotten
)

// Add records a success that took so long.
func (b *Baseline) Add(now meter.Time, latency time.Duration) {
	b.climb.add(now, latency)
	if b.samples < baselineMemory {
		b.samples++
		b.mean += (latency - b.mean) / time.Duration(b.samples)
		b.base = b.mean
		if b.samples == 1 {
			b.since = now
		}
	} else {
		b.mean += (latency - b.mean) / baselineMemory
		b.base = min(b.base, b.mean)
	}
	// Answers come in bunches, so a count spans several latencies.
	if span := now - b.since; b.count >= baselineMemory && span > 2*b.base {
		b.peak = max(float64(b.count)/span.Seconds(), b.peak-b.peak/baselineDrift)
		b.base += (b.mean - b.base) / baselineDrift
		b.since, b.count = now, 0
	}
	b.count++
}

// accept records that the downstream takes so long even when it is not busy.
func (b *Baseline) accept(latency time.Duration) {
	b.base, b.mean = max(b.base, latency), max(b.mean, latency)
}

// concurrency returns how many calls the downstream has been seen to serve at once
// without slowing down.
func (b *Baseline) concurrency(now meter.Time) float64 {
	unfinished := float64(b.count) / max(now-b.since, b.base, 1).Seconds()
	return max(b.peak, unfinished) * b.base.Seconds()
}

// rulesOutBacklog reports whether so many calls in flight, which all take as long as timeout, cannot have
// been slowed by each other. They came no faster than calls have been served, and latency did not climb first.
func (b *Baseline) rulesOutBacklog(now meter.Time, timeout time.Duration, inFlight int) bool {
	hasClimbed := b.climb.isRecent(now, timeout) && b.climb.top > slowFactor*b.base || b.climb.hasReached(now, timeout)
	return float64(inFlight) <= headroom*b.peak*timeout.Seconds() && !hasClimbed
}
