package pace

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// This file copies a Pace from one process to the others.
//
// While the Pace holds calls back, some process sums it up again from time to time. So an old Summary is of a
// Pace that nobody is using, and the limit may be gone. One that a configured rate has capped says nothing
// to a process without that rate. A copy of either is untested until a call is throttled: it climbs as fast
// as a guess, and is to hold only the calls that can wait.

const (
	// renewEvery is well within aloneAfter, so that the Summary of a Pace in use never looks old.
	renewEvery = aloneAfter / 2
	// leastAdopted is one call an hour. A lower rate was never learned, and would stop every process.
	leastAdopted = 1.0 / 3600
)

// A Summary is what another process needs to copy a Pace. It is a stored format.
type Summary struct {
	Rate  float64 `json:"rate"`
	Doubt float64 `json:"doubt"`
	Unit  float64 `json:"unit"`
	// Ceiling is the configured rate, if Rate is near it.
	Ceiling float64 `json:"ceiling,omitempty"`

	Period  time.Duration `json:"period"`
	Fastest time.Duration `json:"fastest"`
	Window  time.Duration `json:"window,omitempty"`

	Who      []uint64 `json:"who,omitempty"`
	What     []uint64 `json:"what,omitempty"`
	Everyone bool     `json:"everyone,omitempty"`

	Busy bool `json:"busy,omitempty"` // it was started by Busy outcomes
	// Partial means that Rate is only what one process had accepted, and the others are to add theirs.
	Partial bool `json:"partial,omitempty"`
	// Renewal means that no throttle prompted it, so it is no news to a copy that has kept up.
	Renewal bool `json:"renewal,omitempty"`
}

// Summary returns p's.
func (f *Fleet) Summary(p *Pace) Summary {
	sum := Summary{
		Rate: p.rate, Doubt: p.spread(), Unit: p.unit, Period: p.period, Fastest: p.fastest, Window: p.window,
		Everyone: p.isStated, Busy: p.isBusy, Partial: f.isPartial(p),
	}
	sum.Who, sum.What = p.members.Parts()
	if p.isNearCeiling(p.rate) {
		sum.Ceiling = p.ceiling
	}
	return sum
}

// Renewal returns a Summary to replace one that is so old, and false if none is due.
func (f *Fleet) Renewal(now meter.Time, p *Pace, age time.Duration) (Summary, bool) {
	if age < renewEvery || p.heldAt <= now-renewEvery || p.isUntested {
		return Summary{}, false
	}
	sum := f.Summary(p)
	sum.Partial, sum.Renewal = false, true
	return sum, true
}

// isOld reports whether a Summary of that age would have been renewed, had its Pace been in use.
// No call leaves while a window is spent, or between two calls of a slow Pace.
func (sum Summary) isOld(age time.Duration) bool {
	return age-aloneAfter > min(max(sum.Window, meter.Seconds(sum.Unit/sum.Rate)), time.Minute)
}

// IsUntested reports whether p, which may be nil, was copied from an old or capped Summary, and no throttle has borne it out.
func (p *Pace) IsUntested() bool { return p != nil && p.isUntested }

// UntestedWait estimates how long an untested Pace holds the last of so many calls, if none is throttled.
func (p *Pace) UntestedWait(now meter.Time, calls int) time.Duration {
	if p.rate == 0 {
		return 0
	}
	// The rate grows e-fold in a second, but by only half at each call. So the intervals add up to three at least.
	const firstIntervals = 3
	return max(0, p.next-now) + firstIntervals*p.interval(p.unit) + meter.Seconds(math.Log1p(float64(calls)*p.unit/p.rate))
}

// Adopt copies a Pace that another process has summed up so long ago. isCapped says
// whether the Summary's Ceiling applies here too.
func (s *Set) Adopt(now meter.Time, key scope.Key, sum Summary, age time.Duration, isCapped bool) {
	if !(sum.Rate >= leastAdopted && sum.Unit >= 1) {
		return
	}
	p := s.paces.Get(now, key)
	if sum.Renewal && p != nil && !p.isUntested {
		return
	}
	isUntested := sum.isOld(age) || sum.Ceiling > 0 && !isCapped
	if isUntested {
		sum.Doubt, sum.Period, sum.Fastest = 1, 0, 0
	}
	if p == nil {
		p = &Pace{width: key.Width, basis: measured, unit: sum.Unit, leftAt: now, episode: episode{began: now, endedAt: now}}
		p.span.begin(now)
		p.restart(sum.Rate, sum.Doubt)
		p.planClimb(Outcome{SentAt: now})
		s.paces.Put(now, key, p)
	}
	p.restart(sum.Rate, sum.Doubt)
	p.basis, p.at, p.period, p.fastest, p.window = measured, now, sum.Period, sum.Fastest, sum.Window
	p.isUntested = isUntested
	if sum.Ceiling > 0 && isCapped {
		p.ceiling = sum.Ceiling // for when this copy renews the Summary
	}
	p.sent = max(p.sent, 1) // so that it ignores the throttles of calls that it did not pace
	p.expires = max(p.expires, now+aloneAfter)
	p.members.AddParts(sum.Who, sum.What)
	p.sorts = scope.BothSorts
	p.isVetted = true // it is for the process that found it to undo
	p.isStated, p.isBusy = p.isStated || sum.Everyone, p.isBusy || sum.Busy
	s.expires = max(s.expires, p.expires)
}
