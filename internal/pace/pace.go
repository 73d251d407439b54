// Package pace learns a rate from throttles that report no quota. It has no lock,
// timer or clock.
package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// paceMemory is how long a 429 is remembered at the least, so that the
	// next is not taken for the first.
	paceMemory = time.Minute

	// paceMaxCost and paceMaxHint keep the sums from overflowing.
	paceMaxCost = 1 << 32
	paceMaxHint = 24 * time.Hour
)

// Pace learns a rate from 429s that come with no quota, and spaces departures
// to it. The zero value is ready, and holds nothing back until the first 429.
// It is not safe for concurrent use.
//
// paceTargets sets aside the 429s that are about one URL, and paceEpisode groups
// the rest. paceSpan measures what was accepted between two episodes, paceSearch
// turns that into a rate, and paceClimb raises it until the next episode.
type Pace struct {
	ceiling float64
	sent    int64 // the cost of every departure so far

	// Where sent stood at two instants, the older at most two seconds before the
	// last departure: all that is known of the traffic when the first 429 comes.
	older, newer paceCount

	search *paceSearch // nil while no 429 is remembered
}

// paceCount is a running total of cost, as it stood at an instant.
type paceCount struct {
	at   meter.Time
	cost int64
}

// Stamp ties an answer to its departure.
type Stamp struct {
	sent int64         // Pace.sent, this call included
	idle time.Duration // paceSpan.idle as the call left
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

// Active reports whether a 429 is remembered. While it is false, ReadyAt need
// not be asked, and only 429s need be reported.
func (p *Pace) Active() bool { return p.search != nil }

// Sent records a departure. Had the timer been punctual, it would have been at since.
func (p *Pace) Sent(now, since meter.Time, cost int64) Stamp {
	cost = min(cost, paceMaxCost)
	if age := now - p.newer.at; age >= time.Second {
		p.older, p.newer = p.newer, paceCount{now, p.sent}
		if age >= 2*time.Second {
			p.older = p.newer
		}
	}
	p.sent += cost
	if p.search == nil || now >= p.search.restAt {
		p.search = nil
		return Stamp{sent: p.sent}
	}
	p.search.depart(now, since, cost, p.ceiling)
	return Stamp{p.sent, p.search.span.idle}
}

// ReadyAt returns when a call may leave that has the given cost waiting ahead
// of it. Those ahead count only once the rate is measured: a guess must not
// get a call refused.
func (p *Pace) ReadyAt(now meter.Time, ahead int64) meter.Time {
	s := p.search
	if s == nil || s.rate == 0 {
		return now
	}
	if ahead == 0 || !s.settled(now) {
		return s.next
	}
	return meter.Add(max(now, s.next), meter.Seconds(float64(ahead)/s.top))
}

// Answered records an answer, and reports whether waiting calls may now leave
// later than ReadyAt has said.
func (p *Pace) Answered(now meter.Time, o Outcome) (slowed bool) {
	o.Cost, o.Hint = min(o.Cost, paceMaxCost), min(o.Hint, paceMaxHint)
	if o.Throttled && (p.search == nil || now >= p.search.restAt) {
		p.search = &paceSearch{targets: paceTargets{share: paceFirstShare}}
	}
	s := p.search
	if s == nil {
		return false
	}
	if o.Throttled {
		s.restAt = max(s.restAt, now+o.Hint+paceMemory)
		if !s.targets.refused(now, o) {
			s.dismiss(now)
			return false
		}
	} else {
		s.episode.passed(o)
		withheld := s.targets.passed(o)
		if withheld == nil {
			return false
		}
		o = *withheld
	}
	next, top := max(now, s.next), s.top
	s.refuse(now, o, p)
	return s.next > next || s.settled(now) && s.top < top
}

// Rate returns the learned calls a second, or 0 if there is none.
func (p *Pace) Rate() float64 {
	if p.search == nil {
		return 0
	}
	return p.capped(p.search.rate)
}

// RestAt returns the time from which forgetting p loses nothing that matters.
func (p *Pace) RestAt() meter.Time {
	if p.search == nil {
		return 0
	}
	return p.search.restAt
}

func (p *Pace) capped(rate float64) float64 {
	if p.ceiling > 0 {
		return min(rate, p.ceiling)
	}
	return rate
}

// recent returns the cost sent a second of late. A shorter burst counts as one
// second's traffic, since that is the span of most limits.
func (p *Pace) recent(now meter.Time) float64 {
	return float64(p.sent-p.older.cost) / max(now-p.older.at, time.Second).Seconds()
}
