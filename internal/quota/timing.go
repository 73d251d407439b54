package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// timing is what is known of the way to a server: how long the trip takes, and
// what its clock says.
type timing struct {
	mean    time.Duration
	fastest [2]time.Duration // of this block of trips, and of the last
	trips   int
	warm    int // trips that began after the first answer
	// lead is surely no longer than any trip. So a call that leaves at t arrives
	// after every call whose answer came by t+lead.
	lead time.Duration

	offset  time.Duration // the server's clock is at least this far ahead of ours
	newest  time.Duration // the latest time that it has shown
	shownAt meter.Time
}

const (
	tripBlock = 256
	// The first calls pay for handshakes, and so say little of later ones.
	warmTrips = 4
)

func (t *timing) noteTrip(d time.Duration, warm bool) {
	if t.trips == 0 {
		t.fastest[0] = d
	}
	if t.trips%tripBlock == 0 {
		t.fastest[0], t.fastest[1] = d, t.fastest[0]
	}
	t.trips++
	t.fastest[0] = min(t.fastest[0], d)
	n := min(t.trips, tripBlock)
	t.mean += (d - t.mean) / time.Duration(n)
	if warm {
		t.warm++
	}
	if t.warm >= warmTrips {
		// The fastest of n trips is slower than the fastest possible by about
		// their spread over √n.
		fastest := min(t.fastest[0], t.fastest[1])
		doubt := 4 * float64(max(t.mean-fastest, 0)) / math.Sqrt(float64(n))
		t.lead = max(fastest-fastest/64-time.Duration(doubt), 0)
	}
}

// spread is how much later than another a call that left with it may arrive.
func (t *timing) spread() time.Duration { return 2 * (t.mean - t.lead) }

// patience is how long to wait for an answer before doing without it.
func (t *timing) patience() time.Duration { return max(2*t.mean, time.Second) }

// soon is how long to wait before asking again when an answer could come at any time.
func (t *timing) soon() time.Duration {
	return min(max(t.mean/8, time.Millisecond), 50*time.Millisecond)
}

// noteClock takes the time that an answer showed, which may have been rounded
// down to a second. It reports false for one that must be an old copy.
func (t *timing) noteClock(sent, now meter.Time, clock time.Duration) bool {
	const trustFor = time.Minute // after which it is likelier that the clock was put back
	if clock < t.newest-(now-sent)-2*time.Second && now-t.shownAt < trustFor {
		return false
	}
	if t.newest == 0 || clock-now > t.offset || clock+time.Second-sent <= t.offset {
		t.offset, t.newest = clock-now, clock
	}
	t.newest, t.shownAt = max(t.newest, clock), now
	return true
}

// A reading is a throttle.Quota placed in our own time. Its times are those of
// departure: a call that leaves at due arrives after the reset.
type reading struct {
	left, slack   float64    // what is left may be up to slack more
	spent         bool       // the call was counted
	hinted        bool       // due is by a hint
	sent, counted meter.Time // the count was taken between these
	soonest, due  meter.Time // the reset falls between these; due is Never if there is none
	seq           uint64     // calls with a greater seq left after the answer came
}

// stale reports whether a reading is an old copy: its clock has gone backwards,
// or its reset came before the call even left.
func (t *timing) stale(sent, now meter.Time, r *throttle.Quota) bool {
	return r.Clock != 0 && (!t.noteClock(sent, now, r.Clock) || r.Clock+r.Reset+r.Grain-t.offset < sent)
}

// cameBefore reports whether a reset, as written, had come before its call was counted. A Date does not
// show that by itself: it is written last, and the reset may have come while the server worked.
// A throttle takes no work.
func (t *timing) cameBefore(a *Answer, r *throttle.Quota) bool {
	return r.Reset <= 0 && (r.Clock == 0 || !a.spent() || r.Clock+r.Reset-t.offset <= a.SentAt)
}

// place turns a reading into a reading.
func (t *timing) place(sent, now meter.Time, r *throttle.Quota) reading {
	s := reading{left: float64(r.Remaining), slack: float64(r.Slack), sent: sent, counted: max(now-t.lead, sent), soonest: sent, due: meter.Never}
	if r.Grain > 0 {
		s.soonest, s.due = sent+r.Reset-r.Grain, s.counted+r.Wait()
		if r.Clock != 0 {
			// No lead here: the Date may have been written after all the server's work.
			s.soonest, s.due = s.soonest-time.Second, r.Clock-t.offset+min(r.Reset, 0)+r.Wait()
		}
		if r.Grain < time.Second {
			s.due += min(r.Grain, 10*time.Millisecond) // fractions are as often cut off as rounded up
		}
	}
	return s
}
