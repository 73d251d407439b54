package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// trim is the least that an episode cuts, and so the depth of the
	// sawtooth that a known rate follows. At 40 a second it is a millisecond,
	// which is about how late a timer fires.
	trim = 0.04

	// A climb may go reach times its doubt above its start, which is a little past the rate
	// that failed. For each part that it goes further, it gains surprise parts of doubt.
	reach, surprise = 3, 8

	// unbounded, in calls a second, is as good as no limit.
	unbounded = 1e6
)

// A climb is the rate between two episodes. It rises all the time, with the
// square of its doubt: a known rate takes a whole period to win back one trim,
// and a guess doubles within a second. Past top the limit must have risen, so
// the doubt grows.
type climb struct {
	rate       float64 // cost a second; 0 holds nothing back
	doubt      float64 // how far off the rate may be, from trim to 1
	start, top float64

	at      meter.Time    // it has climbed up to here
	period  time.Duration // for winning back one trim
	fastest time.Duration // the least time for gaining its doubt, so that 429s can keep up
}

// restart begins a new climb.
func (c *climb) restart(rate, doubt float64) {
	c.rate, c.start, c.doubt = rate, rate, min(max(doubt, trim), 1)
	// A quarter trim of room lets a sawtooth reach the limit without speeding up.
	c.top = rate * (1 + 1.25*trim + reach*(c.doubt-trim))
}

// advance climbs up to now. One call can vouch for only so much, however long
// the silence before it.
func (c *climb) advance(now meter.Time) {
	if now > c.at {
		c.rate *= 1 + min(c.growth()*(now-c.at).Seconds(), c.spread()/2)
		c.at = now
	}
}

// before returns the rate as it was d ago.
func (c *climb) before(d time.Duration) float64 {
	return c.rate * math.Exp(-c.growth()*d.Seconds())
}

// spread returns the doubt at the present height.
func (c *climb) spread() float64 {
	return min(c.doubt+surprise*max(c.rate/c.top-1, 0), 1)
}

// growth returns the share by which the rate rises in a second.
func (c *climb) growth() float64 {
	w := c.spread()
	return w / max(c.period.Seconds()*trim/w, c.fastest.Seconds(), 1)
}

// interval returns how long a call of that cost holds the next. A minute at
// most, so that no mistake can become an outage.
func (c *climb) interval(cost float64) time.Duration {
	return min(meter.Seconds(cost/c.rate), time.Minute)
}
