package quota

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// isTested reports whether a call from s that cannot wait at all goes as a test.
func (r *rig) isTested(s Source) bool {
	r.Find(s).Hurry(r.now, r.now, meter.Charge{}, oneCall)
	return r.Find(s).Hold(r.now, r.now, meter.Charge{}, oneCall)
}

func TestTestsAreNotSpentOnAResourceThatHasBeenThrottled(t *testing.T) {
	r := newRig()
	r.pass(channel(0), 1, 0)
	for id := range int64(2) {
		r.isTested(channel(id))
		r.call(channel(id), Throttled, 0, r.hourly(0))
	}
	require.True(t, r.isTested(channel(2)))
	assert.Zero(t, r.wait(channel(2)))
	for id := range int64(2) {
		assert.NotSame(t, r.Find(channel(2)), r.Find(channel(id)), "they wait in different lines")
		assert.False(t, r.isTested(channel(id)))
		assert.Positive(t, r.wait(channel(id)))
	}
}

func TestAResourceIsTestedAgainIfTheCountMayNowBeAnothers(t *testing.T) {
	r := newRig()
	r.pass(channel(0), 1, 0)
	r.call(channel(0), Throttled, time.Second, windowReading(100, 0, time.Second))
	r.now += time.Second
	r.pass(channel(1), 1, 0)
	assert.True(t, r.isTested(channel(0)))
}

func TestTheLastTokensOfAQuotaShowThatResourcesShareIt(t *testing.T) {
	for passes, tests := range map[int64]int{3: 5, 5: 1, 9: 1} {
		r := newRig()
		call := func(id int64, result Result, left int64) {
			report := r.hourly(left)
			report.Unit, report.Limit = "tokens", 1000
			r.call(channel(id), result, 0, report)
		}
		for id := range passes {
			call(id, Accepted, 10*(passes-id-1))
		}
		throttles := 0
		for id := passes; r.isTested(channel(id)); id++ {
			call(id, Throttled, 0)
			throttles++
		}
		assert.Equal(t, tests, throttles, "after %d passes", passes)
	}
}

func TestCountsThatRepeatShowThatResourcesDoNotShareAQuota(t *testing.T) {
	for name, c := range map[string]struct {
		counts []int64
		shared bool
	}{
		"each has its own count": {[]int64{17, 16, 15, 14, 13, 12, 19, 18, 11, 10, 9, 8}, true},
		"counts repeat":          {[]int64{17, 16, 15, 14, 16, 15, 17, 16, 13, 12, 11, 10}, false},
	} {
		r := newRig()
		var flight []Answer
		for id := range int64(len(c.counts)) {
			flight = append(flight, Answer{Source: channel(id), Mark: r.Sent(r.now, channel(id), oneCall), Charge: oneCall})
		}
		r.now += time.Second
		for i, a := range flight {
			r.Answered(r.now, a, []throttle.Quota{r.hourly(c.counts[i])})
		}
		r.call(channel(0), Throttled, time.Hour, r.hourly(0))
		assert.Equal(t, c.shared, r.Find(channel(99)) != nil && !r.isTested(channel(99)), name)
	}
}
