package learn

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A slope tests whether a quota is a bucket whose reset is when it is full
// again. If so, every reading gives the same rate: what is used, over the reset.
// A window's reset stays put while its count falls, which no one rate can fit.
type slope struct {
	least, most float64 // the rates that fit every reading since the last that did not
	firstUsed   float64
	firstReset  time.Duration
	shown       bool // it is such a bucket
	refuted     bool // some reading did not fit
}

// note takes a reading that had used so much, of which own by its own call.
func (s *slope) note(r *Reading, used, own float64, trip time.Duration) {
	// The reset may be rounded either way, and a Date is rounded and late too.
	var blur, late time.Duration
	if r.Clock != 0 {
		blur, late = time.Second, trip
	}
	least := max(used-1, min(own, used)) / (max(r.Reset, 0) + r.Grain + late).Seconds()
	most := math.Inf(1)
	if shortest := r.Reset - r.Grain - blur; shortest > 0 {
		most = used / shortest.Seconds()
	}
	const tolerance = 1.1
	if s.most == 0 || max(s.least, least) > tolerance*min(s.most, most) {
		*s = slope{most: math.Inf(1), firstUsed: used, firstReset: r.Reset, refuted: s.most != 0}
	}
	s.least, s.most = max(s.least, least), min(s.most, most)
	longer := r.Reset - s.firstReset
	together := longer > blur && used > s.firstUsed || longer < -blur && used < s.firstUsed
	if !math.IsInf(s.most, 1) && (together || r.Refills && !s.refuted) {
		s.shown = true
	}
}

// A supply measures how fast a quota comes back, from its counts alone. What is
// left plus all that we have spent is the total supplied, and only a refill
// raises that.
type supply struct {
	spent float64
	rate  float64 // it has come back at least this fast
	// steady means that more than the whole quota came back within a second. No
	// window is that short, so it is a bucket.
	steady bool

	long, short, last total         // to measure the rate, to test for steady, and to spot a gain
	gainAt            meter.Time    // when the last gain was seen
	usual             time.Duration // how long that one took
	quiet             time.Duration // how long after it there had been no other
}

// A total is the most that can have been supplied by some time.
type total struct {
	most float64
	at   meter.Time
}

// tighten moves t to a later total that is no greater.
func (t *total) tighten(later total) {
	if later.most <= t.most {
		*t = later
	}
}

// note takes the newest sighting and the lowest, and reports whether they prove a gain.
func (s *supply) note(newest, lowest *sighting, flying, size float64, trip time.Duration) (gained bool) {
	here := total{newest.left + s.spent + flying, newest.sent}
	if s.last.most == 0 {
		s.long, s.short, s.last, s.gainAt = here, here, here, newest.sent
	}
	least := lowest.left + s.spent
	const rounding = 1 // of the counts

	gain, span := least-s.long.most-rounding, lowest.counted-s.long.at
	if span > 0 {
		s.rate = max(s.rate, gain/span.Seconds())
	}
	if gain > 20 && span > max(20*trip, 2*time.Second) {
		s.long = here
	}

	if lowest.counted-s.short.at >= 950*time.Millisecond {
		s.short = here
	} else if least-s.short.most > size {
		s.steady = true
	}

	if gained = least > s.last.most; gained {
		s.last, s.gainAt, s.usual, s.quiet = here, newest.sent, newest.sent-s.gainAt, 0
	} else {
		s.quiet = max(s.quiet, newest.sent-s.gainAt)
	}
	s.long.tighten(here)
	s.short.tighten(here)
	s.last.tighten(here)
	return gained
}

// forget starts the measurement afresh.
func (s *supply) forget() {
	s.rate, s.steady = 0, false
	s.long, s.short = total{most: math.Inf(1)}, total{most: math.Inf(1)}
}
