package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A slope tests whether a quota is a bucket whose reset is when it is full
// again. If so, every reading gives the same rate: what is used, over the reset.
// A window's reset stays put while its count falls, which no one rate can fit.
type slope struct {
	least, most float64 // the rates that fit every reading of this run
	firstUsed   float64
	firstReset  time.Duration
	owed        float64 // how much more must be spent in this run for it to count
	assumed     bool    // on the word of the spelling
	proved      bool
	refuted     bool // an earlier run ended in a reading that did not fit
}

func (s *slope) holds() bool { return s.assumed || s.proved && s.owed <= 0 }

// disbelieve withdraws what was only assumed.
func (s *slope) disbelieve() {
	if s.assumed && !s.proved {
		s.assumed, s.refuted = false, true
	}
}

// note takes a reading of a quota of that size, from a call that took own. What is
// left may be up to hidden more than the count.
func (s *slope) note(r *throttle.Quota, size, own, hidden float64, trip time.Duration) {
	// The reset may be rounded either way, and a Date is rounded and late too.
	var blur, late time.Duration
	if r.Clock != 0 {
		blur, late = time.Second, trip
	}
	used := size - float64(r.Remaining)
	least := (used - hidden) / (max(r.Reset, 0) + r.Grain + late).Seconds()
	most := math.Inf(1)
	if shortest := r.Reset - r.Grain - blur; shortest > 0 {
		most = used / shortest.Seconds()
	}
	const tolerance = 1.05
	first := s.most == 0
	if first || max(s.least, least) > tolerance*min(s.most, most) {
		*s = slope{most: math.Inf(1), firstUsed: used, firstReset: r.Reset, refuted: !first}
		if !first {
			s.owed = size // a window fits for a while by chance, but not for a whole quota
		}
	}
	s.least, s.most = max(s.least, least), min(s.most, most)
	if r.Reset > 3*(r.Grain+blur) { // anything fits a reset as blurred as it is long
		s.owed -= own
	}
	if math.IsInf(s.most, 1) {
		return
	}
	s.assumed = s.assumed || r.Refills && first

	// To fit is no proof until use and reset have risen or fallen together, by
	// more than their rounding could account for.
	low, high, longer := s.firstUsed, used, r.Reset-s.firstReset
	if low > high {
		low, high, longer = high, low, -longer
	}
	if longer > blur && high >= low+2 && (high >= 1.5*low || longer > blur+3*r.Grain && high >= tolerance*tolerance*low) {
		s.proved = true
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
	// trickles means that some came back twice within a second, so it does not all come at a reset.
	trickles bool

	long, short, last total      // to measure the rate, to test for steady, and to spot a gain
	gainedAfter       meter.Time // the latest gain came after this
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

// note takes the newest reading and the lowest, and reports whether they prove a gain.
func (s *supply) note(newest, lowest *reading, flying, size float64, trip time.Duration) (gained bool) {
	here := total{newest.left + s.spent + flying, newest.sent}
	if s.last.most == 0 {
		s.long, s.short, s.last = here, here, here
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

	if lowest.counted-s.short.at >= shortestWindow {
		s.short = here
	} else if least-s.short.most > size {
		s.steady = true
	}

	gained = least > s.last.most
	if gained {
		s.trickles = s.trickles || s.hasGained() && lowest.counted-s.gainedAfter < shortestWindow
		s.gainedAfter, s.last = s.last.at, here
	}
	s.long.tighten(here)
	s.short.tighten(here)
	s.last.tighten(here)
	return gained
}

// hasGained reports whether any of the quota has been seen to come back.
func (s *supply) hasGained() bool { return s.gainedAfter > 0 }

// forget starts the measurement afresh.
func (s *supply) forget() {
	s.rate, s.steady, s.trickles = 0, false, false
	s.long, s.short = total{most: math.Inf(1)}, total{most: math.Inf(1)}
}
