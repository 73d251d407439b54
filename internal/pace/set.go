// Package pace learns a rate from throttles that report no quota, and spaces calls to it.
// It has no lock, timer or clock.
//
// Nothing is paced until the throttles of some scope look like a limit: they clearly
// outrun its successes, or they come at regular intervals. A [Pace] then starts for the
// widest scope that they span. Scattered throttles start nothing.
package pace

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

const (
	// memory is how long a scope's throttles are remembered.
	memory = 2 * time.Minute
	// maxCost keeps the sums from overflowing.
	maxCost = 1 << 32
)

// A Set is the paces of one queue, and the evidence for starting others. The zero Set paces nothing.
type Set struct {
	paces     scope.Table[*Pace]
	evidence  scope.Table[*evidence]
	throttled scope.Table[record]
	asides    scope.Table[*aside]
	expires   meter.Time

	apartUntil meter.Time // the latest of the paces'
}

// An Outcome is the answer to a call.
type Outcome struct {
	scope.Call
	Stamp     Stamp
	SentAt    meter.Time
	Cost      int64
	Throttled bool
	IsRetry   bool

	// The rest matters only for a throttle. Busy marks one that may as well be a failure,
	// such as a 503. Those start a pace only if they outnumber successes, and mix with them.
	Busy    bool
	Hint    time.Duration // zero if it had none
	Ceiling float64       // the configured rate; zero if there is none
	Recent  Traffic       // of the whole queue
	WonAt   meter.Time    // when a call of the fleet was last heard to pass
	// Stated means that the throttle is known to be about the scope Widest, and starts a
	// pace there by itself. Otherwise it is about no wider a scope.
	Stated bool
	Widest scope.Width
	// Again marks the scopes in which other calls have passed since this one was last throttled.
	Again [scope.Widths]bool
	// IsHintDoubted marks the scopes in which calls have passed while hints like this one ran.
	IsHintDoubted [scope.Widths]bool
	// Blocked means that no call of the scope Cause has been seen to pass, while other calls do.
	Blocked bool
	Cause   scope.Width

	isVetted bool               // it was set aside, and a retry has passed
	spared   [scope.Widths]bool // the scopes that it is not about, by their focus or its hint
}

// A Stamp ties an answer to its departure. It is zero for a call that no Pace covered.
type Stamp struct {
	pace   *Pace
	sent   int64         // Pace.sent, this call included
	idle   time.Duration // span.idle as the call left
	number uint32        // Pace.calls, this call included; 0 for another process's
	isTest bool          // it left early, to test the rate
}

// Find returns the Pace that spaces a call, or nil. That is the widest to cover it, unless the
// call has a limit of its own. Such calls would otherwise drag the wider one down.
func (s *Set) Find(now meter.Time, c scope.Call) *Pace {
	if p := s.findApart(now, c); p != nil {
		return p
	}
	for w := scope.Widths; w > 0; w-- {
		key := c.Key(w - 1)
		p := s.paces.Get(now, key)
		if p != nil && p.covers(c) && (p.isStated || s.focusOn(now, s.evidence.Get(now, key), c) < sureFocus) {
			return p
		}
	}
	return nil
}

// Sent records a departure. Had the timer been punctual, it would have been at since.
func (s *Set) Sent(now, since meter.Time, c scope.Call, cost int64) Stamp {
	p := s.Find(now, c)
	if p == nil {
		return Stamp{}
	}
	isTest := p.depart(now, since, min(cost, maxCost))
	s.expires = max(s.expires, p.expires)
	return Stamp{p, p.sent, p.span.idle, p.calls, isTest}
}

// Answered records an outcome, and reports whether waiting calls may now leave later
// than they were told.
func (s *Set) Answered(now meter.Time, o Outcome) (slower bool) {
	o.Cost = min(o.Cost, maxCost)
	if !o.Throttled {
		is := s.strangeness(now, o.Call)
		for w := range scope.Widths {
			switch e := s.evidence.Get(now, o.Key(w)); {
			case e == nil:
			case e.isRefutedBy(o, w):
				s.evidence.Delete(o.Key(w))
				s.paces.Delete(o.Key(w))
			default:
				e.pass(o)
				e.weighFocus(w, is, false)
				s.spareCredential(now, e, w, o.Call)
			}
		}
		if o.Stamp.pace != nil {
			o.Stamp.pace.pass(now, o)
		}
		return false
	}

	if p := s.findApart(now, o.Call); p != nil && !o.Stated && o.Widest.Covers(p.width) {
		o.Widest = p.width
	}
	s.gather(now, &o)
	p := s.paceFor(now, o)
	if p == nil {
		return false
	}
	o.Hint = p.believed(o)
	next, top := max(now, p.next), p.top
	isFresh := o.Stamp.pace == p && o.Stamp.sent > p.episode.cut
	p.throttle(now, o)
	s.expires = max(s.expires, p.expires)
	if isFresh && !p.isStated && !o.Busy && s.weighParts(now, p, o.Call) {
		return true
	}
	return p.next > next || p.isSettled(now) && p.top < top
}

// spareCredential notes that a call has passed in e's scope, of width w.
func (s *Set) spareCredential(now meter.Time, e *evidence, w scope.Width, c scope.Call) {
	if !w.Anyone() {
		return
	}
	e.members.Spare(c, w)
	if p := s.paces.Get(now, c.Key(w)); p != nil {
		p.members.Spare(c, w)
	}
}

// concerns reports whether a throttle may be about the call's scope of width w.
func (o *Outcome) concerns(w scope.Width) bool {
	isExplained := o.Blocked && w.Covers(o.Cause)
	return o.Widest.Covers(w) && !isExplained && !o.spared[w]
}

// gather adds a throttle to the evidence of each scope that it may be about.
func (s *Set) gather(now meter.Time, o *Outcome) {
	const many = 100
	isSudden := now >= s.expires && o.Recent.sent >= many
	for w := range scope.Widths {
		key := o.Key(w)
		e := s.evidence.Get(now, key)
		if e != nil && o.Again[w] && o.IsHintDoubted[w] {
			e.futility.again(o)
		}
		o.spared[w] = s.isPartsHint(now, e, w, o)
		if o.spared[w] || o.Blocked && o.Cause.Covers(w) {
			s.paces.Delete(key) // no rate for this scope would get these calls through
			continue
		}
		if !o.concerns(w) {
			continue
		}
		if e == nil {
			e = &evidence{isSudden: isSudden}
			s.evidence.Put(now, key, e)
		}
		e.weighFutility(now, o, w)
		o.spared[w] = s.spares(now, e, w, o)
		if !o.spared[w] {
			e.throttle(now, *o, w)
		}
		s.expires = max(s.expires, e.expires)
	}
	for _, part := range parts {
		s.throttled.Put(now, o.Key(part), record(now+o.Hint+memory))
	}
}

// paceFor returns the Pace that is to hear of a throttle, which may be a new one, or nil.
func (s *Set) paceFor(now meter.Time, o Outcome) *Pace {
	for w := scope.Widths; w > 0; w-- {
		key := o.Key(w - 1)
		if p := s.paces.Get(now, key); p != nil && o.concerns(key.Width) {
			p.members.Add(o.Call, key.Width)
			p.sorts.Add(o.Call)
			return p
		}
		e := s.evidence.Get(now, key)
		// Under a configured rate, a first throttle with a hint is more likely a ban than a limit.
		stated := e != nil && o.Stated && key.Width == o.Widest && (o.Hint == 0 || o.Ceiling == 0 || e.gaps[0].passed > 0)
		if e == nil || !o.concerns(key.Width) || !stated && !e.showsLimit(key.Width, o.Busy) {
			continue
		}
		o.Stated = stated
		p := start(now, key.Width, e, o)
		p.isStated, p.isVetted = stated, stated || o.Busy || o.isVetted
		s.paces.Put(now, key, p)
		return p
	}
	return s.Find(now, o.Call)
}

// ForgetBusy drops the evidence from the Busy outcomes of calls like c, which an outage has explained.
func (s *Set) ForgetBusy(now meter.Time, c scope.Call) {
	for _, e := range s.evidence.Path(now, c) {
		if e != nil {
			e.busy = busy{}
		}
	}
}

// TakesBusy reports whether a Pace spaces a call on account of Busy outcomes.
func (s *Set) TakesBusy(now meter.Time, c scope.Call) bool {
	p := s.Find(now, c)
	return p != nil && p.isBusy && p.rate > 0 && !p.noise.isOn(now)
}

// SuspectsBusy reports whether the Busy outcomes of calls like c lead their successes, so that a Pace may soon start.
func (s *Set) SuspectsBusy(now meter.Time, c scope.Call) bool {
	e := s.evidence.Get(now, c.Key(scope.OwnEndpoint))
	return e != nil && e.busy.lead > 1 && s.Find(now, c) == nil
}

// Rate returns the lowest learned rate in calls a second, or 0 if there is none.
func (s *Set) Rate(now meter.Time) (lowest float64) {
	for p := range s.paces.All(now) {
		if rate := p.Rate(); rate > 0 && (lowest == 0 || rate < lowest) {
			lowest = rate
		}
	}
	return lowest
}

// RaiseCeiling is told that a configured rate has been raised or removed. It may have hidden
// how much more the provider accepts.
func (s *Set) RaiseCeiling(now meter.Time) {
	for p := range s.paces.All(now) {
		p.ceiling = 0
		p.search(now, p.rate)
	}
}

// Expires returns the time from which the Set knows nothing.
func (s *Set) Expires() meter.Time { return s.expires }

// believed returns a throttle's hint, or zero if the other calls of p's scope have not had to wait for such hints.
func (p *Pace) believed(o Outcome) time.Duration {
	if o.IsHintDoubted[p.width] && !p.isStated {
		return 0
	}
	return o.Hint
}

// covers reports whether p paces a call of its scope.
func (p *Pace) covers(c scope.Call) bool {
	return p.isStated || p.members.Has(c, p.width) && p.sorts.Has(c)
}

// Refused records that p has cost a call.
func (p *Pace) Refused() { p.episode.isCostly = true }
