package quota

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A link is what is known of the way to a server: how long the trip takes, and
// what its clock says.
type link struct {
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

func (l *link) noteTrip(d time.Duration, warm bool) {
	if l.trips == 0 {
		l.fastest[0] = d
	}
	if l.trips%tripBlock == 0 {
		l.fastest[0], l.fastest[1] = d, l.fastest[0]
	}
	l.trips++
	l.fastest[0] = min(l.fastest[0], d)
	n := min(l.trips, tripBlock)
	l.mean += (d - l.mean) / time.Duration(n)
	if warm {
		l.warm++
	}
	if l.warm >= warmTrips {
		// The fastest of n trips is slower than the fastest possible by about
		// their spread over √n.
		fastest := min(l.fastest[0], l.fastest[1])
		doubt := 4 * float64(max(l.mean-fastest, 0)) / math.Sqrt(float64(n))
		l.lead = max(fastest-fastest/64-time.Duration(doubt), 0)
	}
}

// spread is how much later than another a call that left with it may arrive.
func (l *link) spread() time.Duration { return 2 * (l.mean - l.lead) }

// patience is how long to wait for an answer before doing without it.
func (l *link) patience() time.Duration { return max(2*l.mean, time.Second) }

// soon is how long to wait before asking again when an answer could come at any time.
func (l *link) soon() time.Duration { return min(max(l.mean/8, time.Millisecond), 50*time.Millisecond) }

// noteClock takes the time that an answer showed, which may have been rounded
// down to a second. It reports false for one that must be an old copy.
func (l *link) noteClock(sent, now meter.Time, clock time.Duration) bool {
	const trustFor = time.Minute // after which it is likelier that the clock was put back
	if clock < l.newest-(now-sent)-2*time.Second && now-l.shownAt < trustFor {
		return false
	}
	if l.newest == 0 || clock-now > l.offset || clock+time.Second-sent <= l.offset {
		l.offset, l.newest = clock-now, clock
	}
	l.newest, l.shownAt = max(l.newest, clock), now
	return true
}

// A sighting is a throttle.Quota placed in our own time. Its times are those of
// departure: a call that leaves at due arrives after the reset.
type sighting struct {
	left          float64
	sent, counted meter.Time // the count was taken between these
	soonest, due  meter.Time // the reset falls between these; due is Never if there is none
	seq           uint64     // calls with a greater seq left after the answer came
}

// stale reports whether a reading is an old copy: its clock has gone backwards,
// or its reset came before the call even left.
func (l *link) stale(sent, now meter.Time, r *throttle.Quota) bool {
	return r.Clock != 0 && (!l.noteClock(sent, now, r.Clock) || r.Clock+r.Reset+r.Grain-l.offset < sent)
}

// place turns a reading into a sighting.
func (l *link) place(sent, now meter.Time, r *throttle.Quota) sighting {
	s := sighting{left: float64(r.Remaining), sent: sent, counted: max(now-l.lead, sent), soonest: sent, due: meter.Never}
	if r.Grain > 0 {
		s.soonest, s.due = sent+r.Reset-r.Grain, s.counted+r.Wait()
		if r.Clock != 0 {
			// No lead here: the Date may have been written after all the server's work.
			s.soonest, s.due = s.soonest-time.Second, r.Clock-l.offset+min(r.Reset, 0)+r.Wait()
		}
		if r.Grain < time.Second {
			s.due += min(r.Grain, 10*time.Millisecond) // fractions are as often cut off as rounded up
		}
	}
	if r.Hint > 0 && now+r.Hint < s.due {
		s.soonest, s.due = min(s.soonest, sent), now+r.Hint
	}
	return s
}
