package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
)

// spentRig has spent the last calls of an hour's window.
func spentRig() *rig {
	r := newRig()
	for left := int64(20); left >= 0; left-- {
		r.pass(orders, left)
	}
	return r
}

func TestAChallengeLetsOneCallGoAtATime(t *testing.T) {
	r := spentRig()
	require.Equal(t, maxPause, r.wait(orders))
	require.True(t, r.challenge(orders))
	assert.Zero(t, r.wait(orders))
	assert.Equal(t, r.now, r.Find(orders).ReadyAt(r.now, meter.Charge{Cost: 1000}, oneCall), "a forecast refuses nobody")
	r.Sent(r.now, orders, oneCall)
	assert.Positive(t, r.wait(orders))
	r.now += 2 * time.Second
	assert.Zero(t, r.wait(orders), "a slow test does not hold up the next")
}

func TestOnlyTheQuotaThatIsTheCauseIsTested(t *testing.T) {
	r := newRig()
	r.call(orders, Accepted, 0, r.hourly(0), windowReading(5, 0, 3*time.Second))
	require.True(t, r.challenge(orders))
	assert.Equal(t, 3*time.Second, r.wait(orders))
}

func TestATestThatPassesDropsTheQuotaUntilThrottlesShowOtherwise(t *testing.T) {
	r := spentRig()
	r.challenge(orders)
	assert.True(t, r.call(orders, Accepted, 0, r.hourly(0)))
	for range throttlesToEnforce {
		assert.Zero(t, r.wait(orders))
		assert.Zero(t, r.Rate(r.now))
		r.call(orders, Throttled, 0, r.hourly(0))
	}
	assert.Equal(t, maxPause, r.wait(orders))
	assert.False(t, r.challenge(orders))
}

func TestWhatProvesAQuota(t *testing.T) {
	for name, c := range map[string]struct {
		test   bool
		result Result
		hint   time.Duration
		left   int64
		proved bool
	}{
		"a throttled test":             {true, Throttled, 0, 0, true},
		"a throttle with a hint":       {false, Throttled, time.Hour, 0, true},
		"one bare throttle":            {false, Throttled, 0, 0, false},
		"a test that failed":           {true, Failed, 0, 0, false},
		"a test that was never sent":   {true, NotSent, 0, 0, false},
		"a throttle with quota to use": {false, Throttled, time.Hour, 5, false},
	} {
		r := spentRig()
		if c.test {
			r.challenge(orders)
		}
		review := r.call(orders, c.result, c.hint, r.hourly(c.left))
		assert.Equal(t, c.proved, r.Find(orders).quotas[0].proof == enforced, name)
		if c.proved {
			assert.True(t, review, name)
			assert.False(t, r.challenge(orders), name)
		}
	}
}

func TestACountThatStandsStillDropsTheQuotaWithNoTest(t *testing.T) {
	for gap, dropped := range map[time.Duration]bool{0: true, 40 * time.Second: false} {
		r := newRig()
		for range 4 {
			r.now += gap // A bucket of this size regains a call in 36 s.
			r.call(orders, Accepted, 0, windowReading(100, 2, time.Hour))
		}
		assert.Equal(t, dropped, r.Find(orders).quotas[0].proof == unenforced, gap)
	}
}

func TestAHintWinsOverTheReset(t *testing.T) {
	for _, reset := range []time.Duration{time.Second, time.Hour} {
		r := newRig()
		r.call(orders, Throttled, 5*time.Second, windowReading(100, 0, reset))
		assert.Equal(t, 5*time.Second, r.wait(orders), reset)
	}
}

func TestAFarResetThatMayBeABucketsIsProbedOnce(t *testing.T) {
	r := newRig()
	r.call(orders, Throttled, 0, r.hourly(0))
	r.challenge(orders)
	r.call(orders, Throttled, 0, r.hourly(0))
	assert.InDelta(t, 36, r.wait(orders).Seconds(), 1)
	r.now += r.wait(orders)
	r.call(orders, Throttled, 0, r.hourly(0))
	assert.Equal(t, maxPause, r.wait(orders))
}
