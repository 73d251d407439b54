package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// Some calls are throttled whatever the rate, as when an item is blocked or a user has spent the day's
// allowance. Each would cut the rate, and no cut would help. So while such calls are about, each
// throttle is set aside, and is taken only if a retry of that call passes.

// asideFor is how long a throttle waits for that, besides its hint. An older one says little of the rate.
const asideFor = 10 * time.Second

// An aside is a throttle that has been set aside.
type aside struct {
	Outcome
	heardAt, expires meter.Time
}

// Expires is for scope.Table.
func (a *aside) Expires() meter.Time { return a.expires }

// SetAside is Answered for a throttle while such calls are about. It reports false, and does nothing,
// if the throttle cannot wait.
func (s *Set) SetAside(now meter.Time, o Outcome) bool {
	if o.Stated || o.Stamp.isTest {
		return false
	}
	for _, p := range s.paces.Path(now, o.Call) {
		if p != nil && !p.isVetted {
			p.vet(now)
		}
	}
	a := &aside{o, now, now + o.Hint + asideFor}
	s.asides.Put(now, o.Key(scope.OwnResource), a)
	s.expires = max(s.expires, a.expires)
	return true
}

// UndoCuts is told that calls like c have proved to be throttled whatever the rate.
func (s *Set) UndoCuts(now meter.Time, c scope.Call) {
	for _, p := range s.paces.Path(now, c) {
		if p != nil && !p.isStated && p.width != scope.OwnResource {
			p.vet(now)
		}
	}
}

// vet undoes p's cuts, if they may rest on nothing but such throttles.
func (p *Pace) vet(now meter.Time) {
	if !p.isSettled(now) {
		p.isVetted = true
		p.undoCuts(now)
	}
}

// TakeAside is told that a call has passed, which left at sentAt. It returns the throttle of its credential
// and resource, if one was set aside before then. That has then to be passed to Answered.
func (s *Set) TakeAside(now, sentAt meter.Time, c scope.Call) (Outcome, bool) {
	key := c.Key(scope.OwnResource)
	a := s.asides.Get(now, key)
	if a == nil || sentAt < a.heardAt {
		return Outcome{}, false
	}
	s.asides.Delete(key)
	a.isVetted, a.Hint = true, 0 // the hint is over
	return a.Outcome, true
}
