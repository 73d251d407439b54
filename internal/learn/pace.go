package learn

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Pace learns a rate from 429s that come with no quota, and spaces departures
// to it. The zero value is ready, and holds nothing back until the first 429.
// It is not safe for concurrent use.
type Pace struct {
	ceiling float64
	sent    int64 // the cost of every departure so far

	// Where sent stood at two instants, the older one or two seconds back: all
	// that is known of the traffic when the first 429 comes.
	older, newer tally

	rate   float64
	next   meter.Time
	cut    int64
	restAt meter.Time
}

type tally struct {
	at   meter.Time
	sent int64
}

// Stamp ties an answer to its departure.
type Stamp struct {
	sent int64
}

// Outcome is the answer to one attempt.
type Outcome struct {
	Stamp     Stamp
	SentAt    meter.Time
	Cost      int64
	Target    uint64 // a hash of method and URL; 0 if the call has none
	Attempt   int    // from 1
	Throttled bool
	Hint      time.Duration // how long the scheduler pauses for it; 0 for a bare 429
}

// SetCeiling sets the configured sustained rate, or 0 for none.
func (p *Pace) SetCeiling(perSecond float64) { p.ceiling = perSecond }

// Active reports whether anything is remembered. While it is false, ReadyAt
// need not be asked, and only 429s need be reported.
func (p *Pace) Active() bool { return p.rate > 0 }

// Sent records a departure. Had the timer been punctual, it would have been at since.
func (p *Pace) Sent(now, since meter.Time, cost int64) Stamp {
	if now-p.newer.at >= time.Second {
		p.older, p.newer = p.newer, tally{now, p.sent}
	}
	p.sent += cost
	if p.rate > 0 {
		p.next = meter.Add(since, meter.Seconds(float64(cost)/p.rate))
		p.rate *= 1.01
		if now >= p.restAt {
			p.rate = 0
		}
	}
	return Stamp{p.sent}
}

// ReadyAt returns when a call may leave that has the given cost waiting ahead of it.
func (p *Pace) ReadyAt(_ meter.Time, _ int64) meter.Time { return p.next }

// Answered records an answer, and reports whether it lowered the rate.
func (p *Pace) Answered(now meter.Time, o Outcome) (slowed bool) {
	if !o.Throttled || o.Hint > 0 || o.Stamp.sent <= p.cut {
		return false
	}
	switch {
	case p.rate > 0:
		p.rate = max(p.rate*0.7, 4)
	case p.ceiling > 0:
		p.rate = p.ceiling * 0.96
	default:
		p.rate = max(float64(p.sent-p.older.sent)/max(now-p.older.at, time.Second).Seconds(), 4)
	}
	p.cut, p.restAt = p.sent, meter.Add(now, 20*time.Second)
	return true
}

// Rate returns the learned calls a second, or 0 if there is none.
func (p *Pace) Rate() float64 { return p.rate }

// RestAt returns the time from which forgetting p loses nothing that matters.
func (p *Pace) RestAt() meter.Time { return p.restAt }
