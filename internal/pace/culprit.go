package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A busy part that has a small limit of its own soon fills the front of a wide Pace's line. The Pace then
// measures that part's limit, and holds all the others to it. So a part that draws nearly all the
// throttles is set apart: it takes the measured rate with it, and the rest look for their limit afresh.
// That is a trial. Unless the rest then pass faster than that rate, there was one limit, and the part comes back.

// A culprit is the part, of one width, that a Pace's latest throttles have mostly fallen on.
type culprit struct {
	key  scope.Key
	lead int // rises with each throttle of that part, and falls faster with each of another's
}

// A part is to blame at a lead of sureCulprit. A throttle of another part takes acquittal off.
const sureCulprit, acquittal = 5, 2

func (c *culprit) add(key scope.Key) {
	switch {
	case key == c.key:
		c.lead++
	case c.lead > acquittal:
		c.lead -= acquittal
	default:
		*c = culprit{key, 1}
	}
}

// A split is what a Pace knows of the parts that it could set apart, or has.
type split struct {
	culprits [scope.Widths]culprit
	failures int // of trials. Each adds to the lead that the next one needs.
	trial    *trial
}

// A trial is the time just after a part was set apart.
type trial struct {
	part      scope.Key
	began     meter.Time
	climb     climb // the wide Pace's, before
	window    time.Duration
	passed    float64 // the cost of the rest's calls
	throttles int
}

// A trial fails at trialThrottles. It succeeds once trialPasses more calls have passed than one limit could allow.
const trialThrottles, trialPasses = 5, 2

// weighParts takes a throttle of a call that left since p's last cut. It reports whether some calls now have another Pace.
func (s *Set) weighParts(now meter.Time, p *Pace, c scope.Call) bool {
	if t := p.split.trial; t != nil && now < t.began+memory {
		t.throttles++
		if t.throttles < trialThrottles {
			return false
		}
		s.rejoin(now, p)
		return true
	}
	part, isFound := p.blame(c)
	// Under one limit, the rate stays the same whichever part is at the front.
	if !isFound || p.rate == 0 || p.rate > p.noise.peak/2 {
		return false
	}
	if own := s.paces.Get(now, c.Key(part)); own != nil && own.isStated {
		return false
	}
	s.setApart(now, p, c, part)
	return true
}

// blame takes a throttle, and returns the width of the narrowest part that is to blame, if any is.
func (p *Pace) blame(c scope.Call) (part scope.Width, isFound bool) {
	for w := range p.width {
		culprit := &p.split.culprits[w]
		culprit.add(c.Key(w))
		if !isFound && p.width.Covers(w) && culprit.key == c.Key(w) && culprit.lead >= sureCulprit*(1+p.split.failures) {
			part, isFound = w, true
		}
	}
	return part, isFound
}

// setApart gives a call's scope of width w a copy of p, which no wider Pace overrides for a while.
func (s *Set) setApart(now meter.Time, p *Pace, c scope.Call, w scope.Width) {
	own := *p
	own.width, own.members, own.split, own.apartUntil = w, p.members.Within(w), split{}, now+memory
	s.paces.Put(now, c.Key(w), &own)
	s.apartUntil = own.apartUntil

	p.split = split{failures: p.split.failures, trial: &trial{part: c.Key(w), began: now, climb: p.climb, window: p.window}}
	p.undoCuts(now)
}

// rejoin undoes setApart.
func (s *Set) rejoin(now meter.Time, p *Pace) {
	t := p.split.trial
	s.paces.Delete(t.part)
	p.split = split{failures: p.split.failures + 1}
	p.climb, p.window = t.climb, t.window
	p.at = now
}

// pass takes a call of the rest that was not throttled.
func (s *split) pass(o Outcome, unit float64) {
	t := s.trial
	if t == nil || o.SentAt < t.began {
		return
	}
	t.passed += float64(o.Cost)
	if t.passed >= t.climb.rate*(o.SentAt-t.began).Seconds()+trialPasses*unit {
		*s = split{}
	}
}

// findApart returns the Pace that a call's part has been set apart with, or nil.
func (s *Set) findApart(now meter.Time, c scope.Call) *Pace {
	if now >= s.apartUntil {
		return nil
	}
	var narrowest *Pace
	for _, p := range s.paces.Path(now, c) {
		switch {
		case p == nil:
		case p.isStated:
			return nil // that is no guess
		case narrowest == nil && now < p.apartUntil && p.covers(c):
			narrowest = p
		}
	}
	return narrowest
}
