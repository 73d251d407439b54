package pace

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A caller sends one call after another, as soon as its Set lets it.
type caller struct {
	Set
	now     meter.Time
	traffic Traffic
	calls   uint64
	busy    bool // refusals are Busy outcomes
	inFleet bool // calls of other processes pass all the time
}

const latency = 2 * time.Millisecond

func (c *caller) next() scope.Call { return scope.Call{Credential: 1, Endpoint: 1, Resource: c.calls} }

// run calls for a while, and returns how many calls passed and how many did not.
func (c *caller) run(span time.Duration, accepts func() bool) (passed, refused float64) {
	for end := c.now + span; c.now < end; c.calls++ {
		if p := c.Find(c.now, c.next()); p != nil {
			c.now = max(c.now, p.ReadyAt(c.now, 0))
		}
		c.traffic.Add(c.now, 1)
		o := Outcome{Call: c.next(), SentAt: c.now, Cost: 1, Recent: c.traffic, Widest: scope.AnyEverything}
		o.Stamp, o.Throttled, o.Busy = c.Sent(c.now, c.now, c.next(), 1), !accepts(), c.busy
		if c.inFleet {
			o.WonAt = c.now
		}
		c.now += latency
		c.Answered(c.now, o)
		if o.Throttled {
			refused++
		} else {
			passed++
		}
	}
	return passed, refused
}

func (c *caller) bucket(perSecond int) func() bool {
	limiter := rate.NewLimiter(rate.Limit(perSecond), perSecond)
	return func() bool { return limiter.AllowN(time.Unix(0, 0).Add(c.now), 1) }
}

func randomly(share float64) func() bool {
	r := rand.New(rand.NewPCG(1, 2))
	return func() bool { return r.Float64() >= share }
}

func always() bool { return true }

func TestAPaceFindsALimitAndFollowsItAtLittleCost(t *testing.T) {
	for _, busy := range []bool{false, true} {
		c := caller{busy: busy}
		for _, limit := range []int{40, 10, 100} {
			accepts := c.bucket(limit)
			c.run(2*time.Minute, accepts)
			passed, refused := c.run(2*time.Minute, accepts)
			assert.InEpsilon(t, 120*limit, passed, 0.05)
			assert.Less(t, refused, passed/100)
			assert.InEpsilon(t, limit, c.Rate(c.now), 0.1)
		}
	}
}

func TestAPaceHoldsOnlyTheScopeThatWasThrottled(t *testing.T) {
	var c caller
	c.run(10*time.Second, c.bucket(40))
	require.NotNil(t, c.Find(c.now, c.next()))
	assert.Equal(t, scope.OwnEndpoint, c.Find(c.now, c.next()).Width())
	assert.Nil(t, c.Find(c.now, scope.Call{Credential: 2, Endpoint: 1}))
	assert.Nil(t, c.Find(c.now, scope.Call{Credential: 1, Endpoint: 2}))
}

func TestAPaceLapsesOnceTheLimitIsGone(t *testing.T) {
	var c caller
	c.run(time.Minute, c.bucket(40))
	c.run(7*time.Minute, always)
	assert.Zero(t, c.Rate(c.now))
}

func TestNoiseHardlySlowsACaller(t *testing.T) {
	for _, share := range []float64{0.01, 0.05, 0.1} {
		var c caller
		passed, refused := c.run(time.Minute, randomly(share))
		assert.Greater(t, passed+refused, 0.95*float64(time.Minute/latency), share)
	}
}

func TestAnUnbrokenRunOfBusyOutcomesStartsNoPace(t *testing.T) {
	c := caller{busy: true}
	c.run(time.Second, always)
	c.run(5*time.Second, func() bool { return false })
	c.run(time.Second, always)
	assert.Nil(t, c.Find(c.now, c.next()))
}

func TestBusyOutcomesLeaveAPaceOfThrottlesAlone(t *testing.T) {
	var c caller
	c.run(time.Minute, c.bucket(40))
	c.busy = true
	c.run(2*time.Second, randomly(0.5))
	assert.InEpsilon(t, 40, c.Rate(c.now), 0.1)
}

func TestHeavyNoiseIsFoundOutAndItsCutsAreUndone(t *testing.T) {
	var c caller
	passed, refused := c.run(time.Minute, randomly(0.3))
	assert.Greater(t, passed+refused, 0.5*float64(time.Minute/latency))
}

// shutOut has a second of calls pass, and then one refused every two seconds until there is a Pace.
func (c *caller) shutOut() *Pace {
	c.run(time.Second, always)
	for c.Find(c.now, c.next()) == nil {
		c.now += 2 * time.Second
		c.run(latency, func() bool { return false })
	}
	return c.Find(c.now, c.next())
}

func TestAPaceOutlivesTheTestsOfASpentWindow(t *testing.T) {
	var c caller
	c.shutOut()
	assert.NotNil(t, c.Find(c.now+15*time.Second, c.next()))
}

func TestThrottlesInARowAreNoWindowWhileTheFleetGetsThrough(t *testing.T) {
	alone, inFleet := caller{}, caller{inFleet: true}
	assert.Positive(t, alone.shutOut().window)
	assert.Zero(t, inFleet.shutOut().window)
}

func TestALullSavesUpOneWindowAtMost(t *testing.T) {
	var c caller
	p := c.shutOut()
	c.run(latency, always)
	require.True(t, p.isWindowed())
	before, now := p.span.idle, c.now+time.Second
	for range 6 {
		now += p.window / 2
		p.noteIdle(now, p.window/2)
	}
	assert.InDelta(t, 2*p.window, p.span.idle-before, float64(latency))
}
