// Package outage is a circuit breaker that queues: when nearly every call of a scope
// fails, the rest wait while one at a time tests it. It has no lock, timer or clock.
//
// A call passes six breakers, one for each of its scopes. Twelve failures in a row open a
// breaker, if they come from more than one part of its scope. An open breaker lets a test
// through every fifth of the outage's age, between 0.1 and 4 s, whether or not earlier tests
// have been answered. A success that left after the first failure closes it, and the calls
// that waited then go by a ramp.
//
// A lone caller cannot fail twelve times within one call's attempts. So the breaker of a single
// resource also opens when one call has failed again and again, and no other has passed.
//
// These rules keep a breaker from holding calls that would pass:
//
//   - A failure that an open breaker explains counts against no wider one.
//   - A retry's failure does not count if others have passed since the call first failed.
//   - A breaker for everything does not hold an endpoint whose last call passed, or a
//     family of endpoints that has had no failure.
//   - Among equal tests, the first to go is one from outside any part that has an outage of its
//     own, and one whose fingerprint is unlike those of the latest failures.
//   - Brief calls come from other callers than the rest, and those of one caller
//     may all be bad. So if the failures look like bad items, or have cost a brief call, neither sort takes all the tests.
//   - Failures often come back sooner than successes, and so look like a run. A breaker
//     closes again if most calls that left beside them have outlasted them.
//   - A pool whose workers all have items that always fail looks like an outage. Only new
//     items can show that it is none, so those that repeat are sent sooner than other tests.
package outage

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Set is the breakers of one queue. The zero Set holds nothing.
type Set struct {
	Pool Pool

	breakers scope.Table[*breaker]
	expires  meter.Time
	openTo   meter.Time // no breaker is open after this
}

// A Call is what a Set needs to know of a call that is about to leave.
type Call struct {
	scope.Call
	Fingerprint uint64 // tells it from other calls of its resource
	Safe        bool   // it may be repeated, and so makes the better test
	History
	// TimeLeft is how long it can wait. If that is short, only a breaker that has been tested holds it.
	TimeLeft time.Duration
}

func (c Call) sort() sort { return sort{safe: c.Safe, brief: c.Brief} }

// A History is what a call has been through. The zero History is that of a new call.
type History uint8

const (
	// Calls that have failed take turns as the test, in two groups. A test moves to the
	// other group, so a call that can never pass does not keep an outage from ending.
	failedEven History = iota + 1
	failedOdd
	histories

	// Hurried is a flag for Find, on a call that has used up much of the time until its
	// deadline. As a test it might time out, though the downstream is back.
	Hurried History = 1 << 7
)

// Failed returns the call's History after a failure.
func (h History) Failed(wasTest bool) History {
	if wasTest && h != failedOdd {
		return failedOdd
	}
	if wasTest || h == 0 {
		return failedEven
	}
	return h
}

// A Failure is an attempt that failed.
type Failure struct {
	scope.Call
	Fingerprint uint64 // as in Call
	SentAt      meter.Time
	Stamp       Stamp
	// Since is when the call's first failed attempt left, or its first since a breaker held it.
	Since meter.Time
	// Silent means that the host has never answered any call. No breaker opens then.
	Silent bool
	// Unreached means that the attempt never got to the host, so its item cannot be at fault.
	Unreached bool
	// Particular means that the answer is one that a healthy downstream gives for a bad item.
	Particular bool
	// NewItem means that this was the call's first failure.
	NewItem bool
	// Batch is set for such a call if it can wait as long as a batch's. It counts the calls that
	// wait or are in flight, and so estimates the batch's workers.
	Batch int
	// Repeats means that the call will wait to be sent again, and so keeps its worker busy.
	Repeats bool
	// Late means that the outage is so old that no call is repeated.
	Late bool
	// Alone means that the call is running out of attempts, and that no other has passed since its first.
	Alone bool
}

// A Stamp is an attempt's place among those that have passed each of its breakers.
type Stamp [scope.Widths]uint32

// A Change is the widest breaker that an outcome has opened or closed, if Happened is set.
type Change struct {
	Happened bool
	Scope    scope.Width
	Age      time.Duration // of the outage
}

// path is a call's breakers, by width. Any may be nil.
type path [scope.Widths]*breaker

func (s *Set) pathOf(now meter.Time, c scope.Call) path { return s.breakers.Path(now, c) }

// explains reports whether an open breaker inside the scope of width w accounts for the call's failure.
func (p *path) explains(w scope.Width) bool {
	for v, b := range p[:w] {
		if b != nil && b.open && w.Covers(scope.Width(v)) {
			return true
		}
	}
	return false
}

// exempts reports whether the breaker of width w leaves the call alone, because the
// last call to its endpoint passed or because none of its family has failed.
func (p *path) exempts(w scope.Width, c scope.Call) bool {
	if w < scope.OwnEverything {
		return false
	}
	endpoint := p[scope.AnyEndpoint]
	return endpoint != nil && endpoint.lastPassed || p[w].open && !p[w].families.Has(c, scope.OwnEverything)
}

// isUntried reports whether the call is in a part of the scope of width w that has had no failure.
func (p *path) isUntried(w scope.Width) bool {
	const oneKindNarrower = scope.OwnEndpoint - scope.OwnResource
	isClean := func(v scope.Width) bool { return p[v] == nil || p[v].failures == 0 }
	return w == scope.OwnResource || w.Anyone() && isClean(w-1) || w >= scope.OwnEndpoint && isClean(w-oneKindNarrower)
}

// Find returns the door that holds a call longest, or the zero Door if the call may go.
func (s *Set) Find(now meter.Time, c Call) (longest Door) {
	p, until := s.pathOf(now, c.Call), now
	for w := range scope.Widths {
		b := p[w]
		if b == nil || !b.mayHold(now, c.TimeLeft) || p.exempts(w, c.Call) {
			continue
		}
		door := Door{breaker: b, history: c.History &^ Hurried, sort: c.sort(), hurried: c.History&Hurried != 0}
		door.isNew = door.history == 0
		// A part with an outage of its own makes a poor test of the whole. Its calls may never
		// answer in time, as with long polls.
		door.hurried = door.hurried || p.explains(w)
		door.unlike = b.open && !slices.Contains(b.fingerprints[:], c.Fingerprint) && c.Fingerprint != 0
		if !p.isUntried(w) {
			door.history = door.history.Failed(false)
		}
		if at := door.ReadyAt(now); at > now && at >= until {
			longest, until = door, at
		}
	}
	return longest
}

// IsTest reports whether an open breaker lets a call go only as a test.
func (s *Set) IsTest(now meter.Time, c Call) bool {
	p := s.pathOf(now, c.Call)
	for w := range scope.Widths {
		if p[w] != nil && p[w].open && p[w].mayHold(now, c.TimeLeft) && !p.exempts(w, c.Call) {
			return true
		}
	}
	return false
}

// Sent records that a call leaves, and sets its stamp. If it tests a breaker, Sent returns
// true and the outage's age. It calls wake for each door that may now open sooner.
func (s *Set) Sent(now meter.Time, c Call, stamp *Stamp, wake func(Door)) (age time.Duration, isTest bool) {
	p := s.pathOf(now, c.Call)
	for w := range scope.Widths {
		b := p[w]
		if b == nil {
			continue
		}
		b.released++
		stamp[w] = b.sent
		b.sent++
		if !b.open || p.exempts(w, c.Call) {
			continue
		}
		b.test(now, c)
		b.wakeAll(wake)
		if b.open {
			age, isTest = max(age, now-b.since), true
			s.keep(now, b)
		}
	}
	return age, isTest
}

// Unsent takes back a call to Sent that was made at sentAt, for a call that did not leave after
// all. If that call was a test, the next may go at once. wake is as for Sent.
func (s *Set) Unsent(now, sentAt meter.Time, c scope.Call, wake func(Door)) {
	for _, b := range s.pathOf(now, c) {
		if b != nil {
			b.takeBack(sentAt)
			b.wakeAll(wake)
		}
	}
}

// Failed records a failure. It returns the breaker that it has opened, and whether the
// failure is part of an outage or of a run that is well on its way to being one.
func (s *Set) Failed(now meter.Time, f Failure) (opened Change, inOutage bool) {
	p := s.pathOf(now, f.Call)
	var explained [scope.Widths]bool
	for w := range scope.Widths {
		explained[w] = p.explains(w)
	}
	var widest *breaker
	for w := range scope.Widths {
		b := p[w]
		if b == nil && explained[w] {
			continue
		}
		if b == nil {
			b = s.add(now, f.Key(w))
		}
		b.fail(now, f, explained[w])
		s.keep(now, b)
		inOutage = inOutage || b.open || !f.Silent && b.hasRun(runLength/2)
		if b.open {
			widest = b
		}
	}
	if widest != nil && !widest.announced {
		widest.announced = true
		opened = Change{Happened: true, Scope: widest.width, Age: now - widest.since}
	}
	return opened, inOutage
}

// Passed records that the host dealt with a call, and returns the breaker that this has
// closed. wake is as for Sent.
func (s *Set) Passed(now, sentAt meter.Time, c scope.Call, wake func(Door)) (closed Change) {
	p := s.pathOf(now, c)
	if p[scope.AnyEndpoint] == nil {
		p[scope.AnyEndpoint] = s.add(now, c.Key(scope.AnyEndpoint))
	}
	for _, b := range p {
		if b == nil {
			continue
		}
		wasHolding, age := b.open || b.ramp.IsOn(now), now-b.since
		b.pass(now, sentAt)
		if wasHolding {
			b.wakeAll(wake)
		}
		if b.announced && !b.open {
			b.announced, closed = false, Change{Happened: true, Scope: b.width, Age: age}
		}
	}
	return closed
}

func (s *Set) add(now meter.Time, key scope.Key) *breaker {
	b := &breaker{width: key.Width, expires: now + memory, pool: &s.Pool, passedAt: -1}
	s.breakers.Put(now, key, b)
	return b
}

// keep puts off the time at which b, and the Set, are forgotten.
func (s *Set) keep(now meter.Time, b *breaker) {
	b.expires, s.expires = now+memory, now+memory
	if b.open {
		s.openTo = b.expires
	}
}

// Down returns the age of the widest outage, and how wide it is. The age is zero if there is none.
func (s *Set) Down(now meter.Time) (age time.Duration, width scope.Width) {
	if now >= s.openTo {
		return 0, 0
	}
	for b := range s.breakers.All(now) {
		if b.open && (b.width > width || b.width == width && now-b.since >= age) {
			age, width = max(now-b.since, 1), b.width
		}
	}
	return age, width
}

// Expires returns the time from which the Set knows nothing.
func (s *Set) Expires() meter.Time { return s.expires }
