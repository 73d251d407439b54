package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// noise tells throttles that come whatever the rate from those of a limit.
//
// Under a limit, each episode cuts the rate to about the same value. Under noise each
// cuts it lower than the last, and that is a slide. After a slide of scattered throttles,
// those are taken for noise while they are no more than one answer in seven. A Pace
// that rests on no word of the provider's also watches for a much deeper slide, after
// which it takes all refusals for noise, however many.
type noise struct {
	scattered, deep slide

	until  meter.Time // throttles are taken for noise until then
	total  bool       // all of them are
	excess float64    // of throttles, over one in seven
	low    float64    // where the slide ended
}

// A slide follows the rates to which episodes have cut.
type slide struct {
	from, low float64
	lows      int // how many episodes have set a new low
	level     int // how many in a row have not
}

// add takes the rate of one more episode, and reports whether the slide has gone so deep.
func (s *slide) add(rate, depth float64) bool {
	const (
		lows  = 4 // make a slide
		level = 4 // episodes with no new low end one
	)
	switch {
	case rate >= s.from || s.level >= level:
		*s = slide{from: rate, low: rate}
	case rate < s.low*(1-trim/2):
		s.low, s.lows, s.level = rate, s.lows+1, 0
	default:
		s.level++
	}
	return s.lows >= lows && s.low <= depth*s.from
}

func (n *noise) isOn(now meter.Time) bool { return now < n.until }

func (n *noise) throttle() { n.excess = min(n.excess+1, 2*highPressure) }
func (n *noise) pass()     { n.excess = max(n.excess-1.0/6, 0) }

// explains reports whether the latest throttle is to be ignored.
func (n *noise) explains(now meter.Time) bool {
	return n.isOn(now) && (n.total || n.excess < highPressure)
}

// cut takes the rate to which the last episode has cut. If the cuts have proved useless,
// it returns the rate from before them, and otherwise 0. pressed means that throttles are
// too many to be scattered.
func (n *noise) cut(now meter.Time, rate float64, pressed bool) (uncut float64) {
	if pressed {
		n.scattered = slide{}
	}
	if n.isOn(now) || !n.scattered.add(rate, 0.85) {
		return 0
	}
	uncut = n.scattered.from
	*n = noise{until: now + time.Minute, low: rate, deep: n.deep}
	return uncut
}

// isFutile takes the rate that was accepted up to the last episode, and reports whether
// that keeps falling with the rate that is sent. Then all refusals are noise for a while.
func (n *noise) isFutile(now meter.Time, accepted float64) bool {
	if !n.deep.add(accepted, 0.25) {
		return false
	}
	*n = noise{until: now + 5*time.Minute, total: true}
	return true
}

// check takes the rate that an episode has measured, which noise did not explain. If
// going faster has gained nothing, the slide had a real cause.
func (n *noise) check(rate float64) {
	if rate < 1.1*n.low {
		n.until = 0
	}
}
