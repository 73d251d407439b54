package ramp

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestARampDoublesEachStepUntilItEnds(t *testing.T) {
	const began = time.Second
	r := Begin(began, 32)
	for inFlight, wait := range map[int64]time.Duration{
		0: 0, 31: 0, 32: Step, 63: Step, 64: 2 * Step, 30_000: 10 * Step, 1 << 40: Length,
	} {
		assert.Equal(t, began+wait, r.ReadyAt(began, inFlight), "%d in flight", inFlight)
	}
	assert.False(t, r.IsOn(began+Length))
	assert.Equal(t, began+Length, r.ReadyAt(began+Length, 1<<40))
}

func TestTheZeroRampHoldsNothing(t *testing.T) {
	assert.False(t, Ramp{}.HasBegun())
	assert.Zero(t, Ramp{}.ReadyAt(0, 1000))
}
