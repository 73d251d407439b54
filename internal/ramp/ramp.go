// Package ramp lets a crowd of calls go by stages, so that a downstream can object before
// all of them have left. It has no lock, timer or clock.
package ramp

import (
	"math/bits"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// Step is how often a Ramp doubles the calls that may be in flight.
	Step = 100 * time.Millisecond
	// Length is how long a Ramp lasts. After that it holds nothing.
	Length = 12 * Step
	// LeastTime is the time that a call needs to have, or it should skip a Ramp. The ramp
	// then takes at most half of it.
	LeastTime = 2 * Length
	// LeastTimeUntimed is the same for the time until a deadline, while no answer has been timed.
	LeastTimeUntimed = 8 * Length
)

// A Ramp bounds the calls in flight for a short while. The zero Ramp has not begun.
type Ramp struct {
	ends  meter.Time
	first int64
}

// Begin returns a Ramp that at first allows so many calls in flight.
func Begin(now meter.Time, first int64) Ramp { return Ramp{ends: now + Length, first: first} }

// HasBegun reports whether r came from Begin.
func (r Ramp) HasBegun() bool { return r.first > 0 }

// IsOn reports whether r has begun and not yet ended.
func (r Ramp) IsOn(now meter.Time) bool { return now < r.ends }

// Began returns when r began.
func (r Ramp) Began() meter.Time { return r.ends - Length }

// ReadyAt returns when a call may join so many others in flight, if none of them ends.
func (r Ramp) ReadyAt(now meter.Time, inFlight int64) meter.Time {
	if !r.IsOn(now) {
		return now
	}
	doublings := bits.Len64(uint64(max(inFlight, 0) / r.first))
	return max(now, min(r.Began()+time.Duration(doublings)*Step, r.ends))
}
