package quota

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A search finds out when quota returns, where the headers leave that open. Only an answer
// can tell, and with nothing left every question risks a 429. So the last calls of the quota
// are reserved, and each asks one of two things. A look goes soon after the last call: is this
// a bucket? A trial goes a round number of seconds after the first: is this the period?
type search struct {
	out    bool // a reserved call has not been answered
	sentAt meter.Time
	trial  time.Duration // the period that it tests; zero if it looks for a bucket

	run    int           // looks in a row that found a bucket; if negative, that did not
	lost   bool          // the last look found nothing
	since  meter.Time    // when the quota last came back after a drought
	missed time.Duration // the longest trial that has failed since then
	passed time.Duration // the last trial that succeeded
	period time.Duration // one that succeeded twice running
}

// roundPeriods are the trials for a quota that gives no time at all.
var roundPeriods = [...]time.Duration{
	time.Second, 2 * time.Second, 5 * time.Second, 10 * time.Second,
	20 * time.Second, 30 * time.Second, time.Minute,
}

const (
	maxReserved = float64(len(roundPeriods) + 1)
	sureRun     = 4 // looks that found a bucket, after which one reserved call is enough
	firstLook   = 250 * time.Millisecond
	// A reset in whole seconds says too little of a period this short to tell a
	// bucket from a window.
	shortPeriod = 3 * time.Second
	// Next to a period longer than this, a second is not worth a trial.
	longPeriod = 40 * time.Second
)

// note takes an answer to a call that left at sent, whether it proved a gain of the kind that
// it asked about, and whether it proved any.
func (s *search) note(sent meter.Time, gained, gainedAny bool) {
	if gained && s.passed <= time.Second {
		s.since = sent // no long drought yet, so it may be a bucket
	}
	if !s.out || sent < s.sentAt {
		return
	}
	s.out = false
	switch {
	case s.trial == 0 && gained:
		s.run, s.lost = min(max(s.run, 0)+1, sureRun), false
		s.since, s.missed = sent, 0
	case s.trial == 0:
		s.run, s.lost = s.run-1, !gainedAny // a later look could not tell a bucket from a reset
	case gained:
		// Once may be luck: a window on the clock ends early for a client that came late.
		if s.trial == s.passed {
			s.period = s.trial
		}
		s.since, s.missed, s.passed = sent, 0, s.trial
	default:
		s.missed = s.trial
	}
}

// disbelieve gives up a period that a 429 has put in doubt. The search starts again from that
// call, since the time for which the period served was no drought.
func (s *search) disbelieve(sent meter.Time) {
	if s.period > 0 {
		s.period, s.missed, s.since = 0, s.period, sent
	}
}

// A plan says how many of the last calls are reserved, and when the next should go.
type plan struct {
	reserved float64
	at       meter.Time
	trial    time.Duration
}

func (q *quota) plan() plan {
	switch {
	case q.rate > 0 || q.window.slides():
		return plan{}
	case q.blind():
		return q.planBlind()
	case !q.probed || q.unit != Calls:
		// There is a safe way on, so no call is held until some have had to wait.
		return plan{}
	case q.size < 2:
		return q.planProbe()
	}
	s, t, period := &q.search, &q.resets, q.history.period
	p, gap := q.planTrial(), meter.Seconds(1.5*period.Seconds()/q.size)
	vague := t.grain == 0 || (t.grain >= time.Second || t.blurred) && period <= shortPeriod
	looked := s.sentAt > max(s.since, q.probedAt)
	if vague && s.run > -2 && gap < min(period/2, shortPeriod) && (p.reserved == 0 || !looked) {
		// Calls that trickle back could put the look off for ever, and waste its call.
		return plan{reserved: p.reserved + 1, at: min(q.lastSent+gap, meter.Add(max(s.sentAt, q.probedAt)+period, period))}
	}
	return p
}

// planTrial tests a period that rounding, and our doubt of the server's clock,
// may have made seem up to a second too long.
func (q *quota) planTrial() plan {
	period := q.history.period
	trial := (period - 2*time.Millisecond).Truncate(time.Second)
	if !q.resets.blurred || q.search.period > 0 || q.search.missed > 0 || trial <= 0 || period > longPeriod {
		return plan{}
	}
	if q.inFlight() > 0 {
		return plan{1, q.lastSent + trial, trial} // until their answers say which call is the oldest
	}
	low := q.count.lowest()
	at := q.history.fallsTo(q.size-low.left-1) - (period - trial)
	if at >= low.due {
		return plan{}
	}
	return plan{1, at, trial}
}

// planProbe is planTrial for a quota of one call, which has none to reserve. Its trial
// risks a 429, and so is made only for a round period.
func (q *quota) planProbe() plan {
	p := q.planTrial()
	if !slices.Contains(roundPeriods[:], p.trial) {
		return plan{}
	}
	return plan{at: p.at, trial: p.trial}
}

// early reports whether a gain came sooner than any window could have given it.
func (q *quota) early(s *reading) bool {
	var excess time.Duration
	if q.resets.blurred && q.search.period == 0 {
		excess = min(time.Second, q.history.period/2)
	}
	return q.blind() || !q.history.whole || q.size-s.left < q.history.out(s.counted+excess)
}

// blind reports whether nothing says when the quota comes back.
func (q *quota) blind() bool { return !q.resets.timed && !q.history.trusted }

// planBlind plans for a quota that has neither a reset nor a period.
func (q *quota) planBlind() plan {
	s := &q.search
	p := plan{reserved: min(maxReserved, float64(int(q.size)/4)), at: q.lastSent + firstLook}
	if s.run == sureRun {
		p.reserved = 1
	}
	if q.supply.rate > 0 {
		p.at = q.lastSent + min(meter.Seconds(1/q.supply.rate), max(s.passed, 5*time.Second/4))
	}
	if s.lost && s.sentAt > s.since && q.count.n == 1 {
		for _, p.trial = range roundPeriods {
			p.at = s.since + p.trial + q.tracker.timing.spread()
			if p.trial > s.missed && p.trial >= s.passed && p.at > q.lastSent {
				return p
			}
		}
		// It is a long window. A rare 429 costs less than holding calls for minutes.
		return plan{at: q.lastSent + roundPeriods[len(roundPeriods)-1], trial: p.trial}
	}
	return p
}
