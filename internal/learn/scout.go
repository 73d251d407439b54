package learn

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Where the headers leave it open when quota returns, only an answer can tell,
// and with nothing left every question risks a 429. So the last calls of the
// quota are held back to ask it. They are its scouts.
//
// A scout asks one of two things. Soon after the last call: is this a bucket?
// A round number of seconds after the first: is this the period?
type scouts struct {
	out    bool // one has not been answered
	sentAt meter.Time
	trial  time.Duration // the period that it tests; zero if it looks for a bucket

	run    int           // looks in a row that found a bucket; if negative, that did not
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
	firstLook = 250 * time.Millisecond
	// A reset in whole seconds says too little of a period this short to tell a
	// bucket from a window.
	shortPeriod = 3 * time.Second
	// Next to a period longer than this, a second is not worth a trial.
	longPeriod = 40 * time.Second
)

// note takes an answer to a call that left at sent, and whether it proved a gain.
func (s *scouts) note(sent meter.Time, gained bool) {
	if !s.out || sent < s.sentAt {
		return
	}
	switch s.out = false; {
	case s.trial == 0 && gained:
		s.run = max(s.run, 0) + 1
		s.since, s.missed = sent, 0
	case s.trial == 0:
		s.run = min(s.run, 0) - 1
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

// A plan says that the last n calls are scouts, and when the next should go.
type plan struct {
	n     float64
	at    meter.Time
	trial time.Duration
}

func (q *quota) plan() plan {
	switch {
	case q.rate > 0:
		return plan{}
	case q.blind():
		return q.planBlind()
	case !q.waited || q.size < 2 || q.unit != Calls:
		// There is a safe way on, so no call is held until some have had to wait.
		return plan{}
	}
	p := q.planTrial()
	s, period := &q.scouts, q.ledger.period
	gap := meter.Seconds(1.5 * period.Seconds() / q.size)
	if s.run > 0 && q.supply.rate > 0 {
		gap, p = meter.Seconds(1/q.supply.rate), plan{}
	}
	vague := q.grain == 0 || (q.grain >= time.Second || q.inferred) && period <= shortPeriod
	if vague && s.run > -2 && gap < shortPeriod && (p.n == 0 || s.sentAt <= max(s.since, q.probedAt)) {
		return plan{n: p.n + 1, at: q.lastSent + gap}
	}
	return p
}

// planTrial tests a period that was worked out from instants, whose rounding
// and our doubt of the server's clock make it seem up to a second too long.
func (q *quota) planTrial() plan {
	period := q.ledger.period
	trial := (period - 2*time.Millisecond).Truncate(time.Second)
	if !q.inferred || q.scouts.period > 0 || q.scouts.missed > 0 || trial <= 0 || period > longPeriod {
		return plan{}
	}
	if q.inFlight() > 0 {
		return plan{1, q.lastSent + trial, trial} // until their answers say which call is the oldest
	}
	low := q.count.lowest()
	at := q.ledger.fallsTo(0, q.size-low.left-1) - (period - trial)
	if at >= low.due {
		return plan{}
	}
	return plan{1, at, trial}
}

// blind reports whether nothing says when the quota comes back.
func (q *quota) blind() bool { return !q.timed && !q.ledger.trusted }

// planBlind plans for a quota that has neither a reset nor a period.
func (q *quota) planBlind() plan {
	s := &q.scouts
	p := plan{n: min(float64(len(roundPeriods)+1), float64(int(q.size)/4)), at: q.lastSent + firstLook}
	if s.run >= 3 {
		p.n = 1
	}
	if q.supply.rate > 0 {
		p.at = q.lastSent + min(meter.Seconds(1/q.supply.rate), max(s.passed, time.Second))
	}
	if s.run < 0 && s.sentAt > s.since {
		for _, p.trial = range roundPeriods {
			if p.trial > s.missed && p.trial >= s.passed && s.since+p.trial > q.lastSent {
				p.at = s.since + p.trial + q.book.link.spread()
				return p
			}
		}
		// It is a long window. A rare 429 costs less than holding calls for minutes.
		return plan{at: q.lastSent + roundPeriods[len(roundPeriods)-1], trial: p.trial}
	}
	return p
}
