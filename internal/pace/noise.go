package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// noise tells throttles that come whatever the rate from those of a limit.
//
// Under a limit, about the same rate is accepted from one episode to the next. Under noise
// each cut lowers it again. So the cuts are undone after a short slide of scattered
// throttles, or after a collapse in which throttles have stayed common. For a minute,
// throttles are then ignored while their share of the answers does not grow.
type noise struct {
	slide
	peak float64 // the highest rate that has been accepted
	seen float64 // the share of recent answers that were throttles
	// A Pace that has cost calls is doubted sooner, and against the rate that was accepted before it.
	isCostly bool
	unpaced  float64

	until  meter.Time
	share  float64 // of the answers, that noise may explain
	excess float64 // of throttles, over that share
	low    float64 // going faster has to gain more than this rate
}

// A slide follows the rates to which episodes have cut.
type slide struct {
	from, to float64
	lows     int // how many episodes have set a new low
	level    int // how many in a row have not
}

// add takes the rate of one more episode, and reports whether the slide is now a clear one.
func (s *slide) add(rate float64) bool {
	const episodes, depth = 4, 0.85
	switch {
	case rate >= s.from || s.level >= episodes:
		*s = slide{from: rate, to: rate}
	case rate < s.to*(1-trim/2):
		s.to, s.lows, s.level = rate, s.lows+1, 0
	default:
		s.level++
	}
	return s.lows >= episodes && s.to <= depth*s.from
}

const (
	recentAnswers = 12
	noiseLasts    = time.Minute
)

func (n *noise) isOn(now meter.Time) bool { return now < n.until }

func (n *noise) throttle() {
	n.seen += (1 - n.seen) / recentAnswers
	n.excess += 1 - n.share
}

func (n *noise) pass() {
	n.seen -= n.seen / recentAnswers
	n.excess = max(n.excess-n.share, 0)
}

// explains reports whether the latest throttle is to be ignored.
func (n *noise) explains(now meter.Time) bool { return n.isOn(now) && n.excess < highPressure }

// uncut is told that an episode is about to begin. If p's cuts have proved useless, it
// returns the rate from before them, and otherwise 0.
func (n *noise) uncut(now meter.Time, p *Pace) (rate float64) {
	const common = 0.25
	collapse, margin := 1.0/50, 0.25
	if p.isBusy { // the provider has not spoken of a limit, so less will do
		collapse, margin = 0.5, 0.6
	}
	// Noise is neither a flood, nor so rare that hundreds of calls pass in a row.
	if p.pressure.isHigh() || float64(p.sent-p.episode.first) > probeCalls*p.unit {
		n.slide = slide{}
	}
	best := max(n.peak, n.unpaced)
	switch {
	case n.isCostly && p.start < 0.75*best, n.seen > common && p.start < collapse*n.peak:
		rate = n.peak
		if n.isCostly {
			rate = best
		}
		*n = noise{seen: n.seen, until: now + noiseLasts, share: n.seen + margin*(1-n.seen), low: math.Inf(1)}
	case !n.isOn(now) && n.add(p.start):
		rate = n.from
		*n = noise{seen: n.seen, peak: n.peak, unpaced: n.unpaced, until: now + noiseLasts, share: 1.0 / 7, low: 1.1 * p.start}
	}
	return rate
}

// check takes the rate that an episode has measured, and the one that it has cut to. If
// going faster has gained nothing, the cuts had a real cause.
func (n *noise) check(accepted, rate float64) {
	n.peak = max(n.peak, min(accepted, rate))
	n.excess = min(n.excess, highPressure)
	if rate < n.low {
		n.until = 0
	}
}
