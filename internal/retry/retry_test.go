package retry_test

import (
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/retry"
)

func TestDefaultWaitsDoubleWithJitterForFiveAttempts(t *testing.T) {
	var s retry.State
	for i, least := range []time.Duration{250 * time.Millisecond, 500 * time.Millisecond, time.Second, 2 * time.Second} {
		wait, ok := s.Next(retry.Rules{}, i+1, 0)
		assert.True(t, ok)
		assert.InDelta(t, least*5/4, wait, float64(least/4))
	}
	_, ok := s.Next(retry.Rules{}, 5, 0)
	assert.False(t, ok)
}

func TestHintIsTheLeastWaitButDoesNotOverruleAStop(t *testing.T) {
	wait, _ := new(retry.State).Next(retry.Rules{}, 1, time.Minute)
	assert.Equal(t, time.Minute, wait)
	_, ok := new(retry.State).Next(retry.Rules{Backoff: func() backoff.BackOff { return &backoff.StopBackOff{} }}, 1, time.Minute)
	assert.False(t, ok)
}

func TestBudgetIsAFloorAndATenthOfRecentCalls(t *testing.T) {
	var b retry.Budget
	takeAll := func(now time.Duration, calls int64) (n int) {
		for b.Take(now, calls) {
			n++
		}
		return n
	}
	assert.Equal(t, 10, takeAll(0, 0))
	assert.Equal(t, 95, takeAll(time.Second, 1000), "the first 50 calls repay half of the floor")
	assert.Equal(t, 0, takeAll(50*time.Second, 1000))
	assert.Equal(t, 10, takeAll(2*time.Minute, 1000), "the floor returns after a quiet minute")
}
