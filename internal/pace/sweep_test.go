package pace_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// paceCrowds returns w with pools and latencies that can outrun its limit.
func paceCrowds(w paceWorld) (worlds []paceWorld) {
	for i, c := range []struct {
		workers int
		latency time.Duration
	}{{10, 2 * time.Millisecond}, {50, 20 * time.Millisecond}, {40, 150 * time.Millisecond}} {
		if float64(c.workers)/c.latency.Seconds() > 1.3*w.rate*max(w.change, 1) {
			w.workers, w.latency, w.seed, w.oneURL = c.workers, c.latency, uint64(i), i == 1
			worlds = append(worlds, w)
		}
	}
	return worlds
}

// The bounds for windows are looser: a spent one takes several 429s to wait out.
func TestPaceFindsTheRate(t *testing.T) {
	const long, late = 4 * time.Minute, 1200 * time.Microsecond
	for name, c := range map[string]struct {
		world        paceWorld
		used, per100 float64
	}{
		"bucket at 4":             {paceWorld{rate: 4, burst: 4, jitter: 0.2, length: long}, 95, 2},
		"bucket at 40":            {paceWorld{rate: 40, burst: 40, jitter: 0.2, length: long}, 95, 0.75},
		"bucket, late timers":     {paceWorld{rate: 600, burst: 60, late: late, length: time.Minute}, 95, 0.4},
		"deep bucket":             {paceWorld{rate: 40, burst: 400, jitter: 0.2, length: long}, 95, 0.75},
		"no burst":                {paceWorld{rate: 40, burst: 1, length: long}, 95, 0.75},
		"calls that cost ten":     {paceWorld{rate: 400, burst: 400, cost: 10, length: long}, 95, 0.75},
		"falls to a quarter":      {paceWorld{rate: 40, burst: 40, change: 0.25, jitter: 0.2, length: long}, 95, 0.8},
		"triples":                 {paceWorld{rate: 40, burst: 40, change: 3, jitter: 0.2, length: long}, 95, 0.8},
		"fixed second":            {paceWorld{rate: 40, window: time.Second, jitter: 0.2, length: long}, 95, 1},
		"sliding second, counted": {paceWorld{rate: 40, window: time.Second, sliding: true, counted: true, jitter: 0.2, length: long}, 90, 1},
		"fixed ten seconds":       {paceWorld{rate: 10, window: 10 * time.Second, jitter: 0.2, length: long}, 75, 4},
		"sliding minute":          {paceWorld{rate: 10, window: time.Minute, sliding: true, jitter: 0.2, length: 3 * long}, 80, 2},
		"bucket with hints":       {paceWorld{rate: 40, burst: 40, hints: true, jitter: 0.2, length: long}, 95, 0.75},
		"no burst, with hints":    {paceWorld{rate: 40, burst: 1, hints: true, length: long}, 90, 0.75},
		"minute with hints":       {paceWorld{rate: 10, window: time.Minute, sliding: true, hints: true, jitter: 0.2, length: 3 * long}, 95, 1},
		"told a little too much":  {paceWorld{rate: 40, burst: 1, ceiling: 44, length: long}, 95, 0.75},
		"told far too much":       {paceWorld{rate: 40, burst: 40, ceiling: 400, jitter: 0.2, length: long}, 95, 1},
		"and bad URLs":            {paceWorld{rate: 40, burst: 40, badURLs: 30, jitter: 0.2, length: long}, 85, 3},
	} {
		t.Run(name, func(t *testing.T) {
			worlds := paceCrowds(c.world)
			assert.NotEmpty(t, worlds)
			for _, w := range worlds {
				r := w.run()
				assert.GreaterOrEqual(t, r.used(), c.used, "%+v", w)
				assert.LessOrEqual(t, r.per100(), c.per100, "%+v", w)
				assert.Zero(t, r.failed, "%+v", w)
			}
		})
	}
}

func TestPaceServesOpenArrivals(t *testing.T) {
	r := paceWorld{rate: 40, burst: 4, arrivals: 44, latency: 50 * time.Millisecond, length: 4 * time.Minute}.run()
	assert.GreaterOrEqual(t, r.used(), 95.0)
	assert.LessOrEqual(t, r.per100(), 0.75)
	assert.Zero(t, r.failed)
}

// A provider with no burst refuses a call that follows a late one on time.
func TestPaceTrimsAwayTimerJitter(t *testing.T) {
	for seed := range uint64(20) {
		r := paceWorld{
			rate: 40, burst: 1, ceiling: 40, workers: 200, latency: time.Millisecond,
			late: 1200 * time.Microsecond, length: 5600 * time.Millisecond, seed: seed,
		}.run()
		assert.GreaterOrEqual(t, r.accepted, 200)
		assert.LessOrEqual(t, r.refused, 4)
	}
}

func TestPaceIgnoresURLsThatAlwaysGet429(t *testing.T) {
	for _, w := range []paceWorld{
		{workers: 10, latency: 100 * time.Millisecond},
		{workers: 10, latency: 500 * time.Millisecond, oneURL: true},
		{workers: 1, latency: 50 * time.Millisecond},
	} {
		w.length = 30 * time.Second
		alone := w.run().accepted
		for _, w.badURLs = range []int{1, 30, 300} {
			for w.seed = range uint64(3) {
				r := w.run()
				assert.GreaterOrEqual(t, r.accepted, alone*9/10, "%+v", w)
				assert.Zero(t, r.failed, "%+v", w)
			}
		}
	}
}

// Workers that all sit in the backoff of bad URLs must not be taken for an outage.
func TestPaceIgnoresBadURLsInTheSamePool(t *testing.T) {
	w := paceWorld{workers: 50, latency: 50 * time.Millisecond, badShare: 0.02, length: time.Minute}
	perCall := w.latency.Seconds() + w.badShare*(4*w.latency.Seconds()+4.7) // a bad call's retries and backoffs
	assert.Greater(t, float64(w.run().accepted), 0.9*float64(w.workers)*w.length.Seconds()/perCall)
}

func TestScattered429sDoNotGrindThePaceDown(t *testing.T) {
	w := paceWorld{workers: 10, latency: 100 * time.Millisecond, length: 4 * time.Minute}
	alone := w.run().accepted
	w.strays = 0.01
	assert.Greater(t, w.run().accepted, alone*2/3)
}
