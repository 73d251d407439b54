package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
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

func TestThrottlesThatTheCountDidNotForetellProveNothing(t *testing.T) {
	for name, counts := range map[string][]int64{
		"it always says spent":        {0, 0, 0, 0, 0},
		"it understates what is left": {2, 1, 0, 0, 0, 0, 0},
	} {
		r := newRig()
		for _, left := range counts {
			r.pass(orders, left)
			r.challenge(orders)
		}
		for range 2 * throttlesToEnforce {
			r.call(orders, Throttled, time.Hour, r.hourly(0))
		}
		assert.Zero(t, r.wait(orders), name)
		assert.True(t, r.Find(orders).IsSpentInName(oneCall), name)

		r.now += time.Hour
		r.call(orders, Accepted, 0, windowReading(100, 1, time.Minute))
		r.call(orders, Accepted, 0, windowReading(100, 0, time.Minute))
		r.call(orders, Throttled, time.Minute, windowReading(100, 0, time.Minute))
		assert.Equal(t, time.Minute, r.wait(orders), "%s: this one was foretold", name)
	}
}

func TestAQuotaThatLooksLikeAnUnenforcedOneHoldsNothing(t *testing.T) {
	r := spentRig()
	r.challenge(orders)
	r.pass(orders, 0)
	r.call(theirs, Throttled, time.Hour, r.hourly(0))
	assert.Zero(t, r.wait(theirs))
}

func TestOneFailedTestIsNoProofAmongThrottlesAtRandom(t *testing.T) {
	r := spentRig()
	r.call(invoices, Throttled, 0)
	r.challenge(orders)
	r.call(orders, Throttled, 0, r.hourly(0))
	assert.Zero(t, r.wait(orders))
	r.call(orders, Throttled, 0, r.hourly(0))
	assert.Equal(t, maxPause, r.wait(orders))
}

func TestACountThatIsStillSpentAfterItsResetIsTested(t *testing.T) {
	r := newRig()
	r.call(orders, Accepted, 0, windowReading(100, 0, time.Minute))
	r.now += r.wait(orders)
	r.call(orders, Accepted, 0, windowReading(100, 0, time.Minute))
	assert.Zero(t, r.wait(orders))
	r.call(orders, Throttled, 0, windowReading(100, 0, time.Minute))
	assert.Equal(t, time.Second, r.wait(orders), "a limit on each second may have caused that")
}

func TestThrottlesOfTwoResourcesDoNotProveAQuotaForAThird(t *testing.T) {
	r := newRig()
	for id := range int64(2) {
		r.call(channel(id), Accepted, 0, windowReading(1, 0, time.Hour))
		r.call(channel(id), Throttled, time.Hour, windowReading(1, 0, time.Hour))
	}
	r.challenge(channel(2))
	assert.Zero(t, r.wait(channel(2)))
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
	assert.Positive(t, r.Rate(r.now))
	require.True(t, r.challenge(orders))
	r.call(orders, Throttled, 0, r.hourly(0))
	assert.Equal(t, maxPause, r.wait(orders))
	assert.False(t, r.challenge(orders))
}

func TestBareThrottlesThatWereNoTestsRefuseNoCall(t *testing.T) {
	r := spentRig()
	for range 2 * throttlesToEnforce {
		r.call(orders, Throttled, 0, r.hourly(0))
	}
	assert.Equal(t, maxPause, r.wait(orders))
	assert.True(t, r.challenge(orders))
}

func TestALongHintIsNotAboutAQuotaThatResetsSooner(t *testing.T) {
	r := newRig()
	second := windowReading(5, 0, time.Second)
	r.call(orders, Throttled, maxPause, second, r.hourly(0))
	assert.Equal(t, maxPause, r.wait(orders))
	assert.Equal(t, r.now+time.Second, r.Find(orders).find(&second).count.lowest().due)
}

func TestAContestsGapIsTestedBeforeItRefusesACall(t *testing.T) {
	r := newRig()
	r.now = time.Minute
	for _, left := range []int64{9, 3, 0} {
		r.call(orders, Accepted, 0, windowReading(10, left, 10*time.Second))
	}
	r.call(orders, Throttled, 10*time.Second, windowReading(10, 0, 10*time.Second))
	require.False(t, r.isTested(orders), "the provider has said when to come back")
	r.now += r.wait(orders)
	r.call(orders, Accepted, 0, windowReading(10, 5, 10*time.Second))
	require.Positive(t, r.wait(orders))
	assert.True(t, r.isTested(orders))
	assert.Zero(t, r.wait(orders))
}

func TestATokenQuotaThatIsSpentAtTheFirstCallReleasesNoBacklog(t *testing.T) {
	r := newRig()
	report := windowReading(1000, 0, time.Minute)
	report.Unit, report.Refills = "tokens", true
	r.call(orders, Throttled, 0, report)
	r.now += r.wait(orders)
	r.Sent(r.now, orders, oneCall)
	assert.Positive(t, r.wait(orders))
}

func TestASearchStartsAfreshWhenItsPeriodFailsOrATestPasses(t *testing.T) {
	s := search{period: 2 * time.Second}
	s.disbelieve(time.Minute)
	assert.Equal(t, time.Minute, s.since)

	r := newRig()
	r.call(orders, Accepted, 0, throttle.Quota{Limit: 1})
	q := r.Find(orders).quotas[0]
	q.search.passed = time.Minute
	require.True(t, r.isTested(orders))
	r.call(orders, Accepted, 0, throttle.Quota{Limit: 1})
	assert.Zero(t, q.search.passed)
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
		assert.Equal(t, c.proved, r.Find(orders).quotas[0].proof.verdict == enforced, name)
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
		assert.Equal(t, dropped, r.Find(orders).quotas[0].proof.verdict == unenforced, gap)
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

func TestACountTooSteadyToShowWhoSharesItIsTestedForOnlySoManyResources(t *testing.T) {
	r := newRig()
	for id := range int64(50) {
		r.now += time.Second
		r.call(channel(id), Accepted, 0, windowReading(1, 0, time.Second))
	}
	for id := range int64(mostResourcesTested) {
		require.True(t, r.isTested(channel(id)), id)
		r.call(channel(id), Throttled, time.Second, windowReading(1, 0, time.Second))
	}
	assert.False(t, r.isTested(channel(99)))
}
