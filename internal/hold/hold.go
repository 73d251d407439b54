// Package hold stops calls after throttles, but only as far as the evidence reaches. It
// has no lock, timer or clock.
//
// A call passes six circuit breakers, one for each of its scopes. A throttle counts
// against all six, and a success that left after it clears all six. A breaker is in one
// of three states:
//
//   - Closed: calls pass. Throttles with no hint must outnumber successes to change that,
//     so that scattered ones hold nobody.
//   - Suspect: a throttle had a hint, but nothing shows that it is about this whole scope.
//     One call tests that at once, and the others wait a moment for its answer.
//   - Confirmed: the throttles span the scope. Its calls wait, and one at a time tests
//     it, ever further apart. A hint for one credential and resource is a fact, and is not
//     tested before it ends.
//
// A confirmed breaker that closes lets its calls go by a ramp.
//
// A throttle that a confirmed breaker explains counts against no wider one. The best test
// of a wide breaker is a stranger: a call unlike any that has been throttled. Strangers have
// a schedule of their own, which the failures of others do not delay. A brief call
// tests at once if none has been throttled, and so does any other if only brief calls have.
//
// The more throttles have proved to be about a part of a scope, the more it takes to confirm the whole (doubt.go).
package hold

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Set is the breakers of one queue. The zero Set holds nothing.
type Set struct {
	breakers scope.Table[*breaker]
	passedAt meter.Time // when the latest call to pass left; 0 if none has
	// unproven holds the breakers that hold calls only for as long as nothing passes.
	unproven []*breaker
	holdsTo  meter.Time // the end of the longest hint
	expires  meter.Time

	doubts [scope.Widths]doubt // that of OwnResource stays empty, since it has no parts
}

// A Call is what a Set needs to know of a call.
type Call struct {
	scope.Call
	Safe bool // it may be repeated, and so makes the better test
	// HasThrottledParent means that other resources of its parent, such as an account, have been throttled.
	HasThrottledParent bool
	// TimeLeft is how long it can wait. If that is short, only a proven breaker holds it.
	TimeLeft time.Duration
}

// An Outcome is the answer to a call.
type Outcome struct {
	scope.Call
	SentAt    meter.Time
	Throttled bool
	Hint      time.Duration // zero if it had none
	Stated    time.Duration // the hint before any bound shortened it, if that is believable
	Widest    scope.Width   // the throttle is known to be about no wider a scope
	IsSample  bool          // it was picked to go out of turn
	Renews    bool          // it comes from an allowance that is known to come back soon
}

// A Finding is what a throttle has shown.
type Finding struct {
	// Held means that a breaker has begun to hold calls, or will hold them longer.
	// Scope is then the widest one that is confirmed.
	Held  bool
	Scope scope.Width
	// Again marks the scopes in which other calls have passed since this one was last throttled.
	Again [scope.Widths]bool
	// IsHintDoubted marks the scopes in which calls have passed while hints like this one ran.
	IsHintDoubted [scope.Widths]bool
	// Blocked means that no call of the scope Cause has been seen to pass, while other calls do.
	Blocked bool
	Cause   scope.Width
	// Spent is the most throttles in a row that a blocked scope of the call has had, if they began so lately
	// that it may have only spent a window.
	Spent int
	// Recurs means that the calls that are held are in a slow line, and not in a stall.
	Recurs bool
	// Changes lists what other processes should know. An answer of any kind may have some.
	Changes []Change
}

// A Change says that a confirmed hold with a hint lasts until a time, or that a call has
// cleared the hold before then.
type Change struct {
	Key     scope.Key
	Until   meter.Time
	Cleared bool
}

func (s *Set) pathOf(now meter.Time, c scope.Call) path { return s.breakers.Path(now, c) }

// Find returns the door that holds a call longest, or nil if the call may go.
func (s *Set) Find(now meter.Time, c Call) *Door {
	var longest *Door
	p, until := s.pathOf(now, c.Call), now
	for w, b := range p {
		if b == nil || !b.mayHold(now, c.TimeLeft) {
			continue
		}
		door := b.door(Door{isStranger: p.isStranger(c.Call, scope.Width(w)), isNewSort: !b.sorts.Has(c.Call), rank: p.rank(c, scope.Width(w))})
		if at := door.ReadyAt(now, false); at > until {
			longest, until = door, at
		}
	}
	return longest
}

// FindFact is Find for only a hint about the call's own credential and resource.
func (s *Set) FindFact(now meter.Time, c scope.Call) *Door {
	b := s.breakers.Get(now, c.Key(scope.OwnResource))
	if b == nil || !b.isFact(now) {
		return nil
	}
	return b.door(Door{})
}

// Doors calls visit for each door of the breakers that a call has to pass.
func (s *Set) Doors(now meter.Time, c scope.Call, visit func(*Door)) {
	for _, b := range s.pathOf(now, c) {
		if b != nil {
			b.wakeAll(visit)
		}
	}
}

// StatedUntil returns the time for which the provider has asked a call to wait, or 0. That can
// be later than the hold's end. A hint about other calls counts only once a test has borne it out.
func (s *Set) StatedUntil(now meter.Time, c scope.Call) (until meter.Time) {
	for _, b := range s.pathOf(now, c) {
		if b != nil && (b.width == scope.OwnResource || b.isProven(now)) {
			until = max(until, b.statedEnds)
		}
	}
	return until
}

// Sent records that a call leaves, and reports whether it tests a breaker. wake is as for Answered.
func (s *Set) Sent(now meter.Time, c scope.Call, wake func(*Door)) (isTest bool) {
	for _, b := range s.pathOf(now, c) {
		if b == nil {
			continue
		}
		b.released++
		if b.state != closed && !b.testing {
			b.testing, b.testAt, isTest = true, now, true
			b.wakeAll(wake) // if the test goes unanswered, they open before their own tests are due
		}
	}
	return isTest
}

// Unsent undoes Sent, for a call that was given back. wake is as for Answered.
func (s *Set) Unsent(now, sentAt meter.Time, c scope.Call, wake func(*Door)) {
	for _, b := range s.pathOf(now, c) {
		if b != nil && b.testing && b.testAt == sentAt {
			b.testing = false
			b.wakeAll(wake)
		}
	}
}

// Answered records an outcome. It calls wake for each door that may now open sooner.
func (s *Set) Answered(now meter.Time, o Outcome, wake func(*Door)) Finding {
	p := s.pathOf(now, o.Call)
	if o.Throttled {
		return s.throttled(now, &p, o, wake)
	}
	var found Finding
	var throttles float64
	if p.isRetry(o.SentAt) {
		throttles = p[scope.OwnResource].lead
	}
	for _, b := range p {
		if b == nil {
			continue
		}
		if throttles > 0 {
			b.doubt.retryPassed(now, throttles)
		}
		b.members.Spare(o.Call, b.width)
		sharedTo := b.sharedTo
		b.hasJustPassed = b.state != confirmed && !o.IsSample
		if b.pass(now, o.SentAt) {
			b.wakeAll(wake)
		}
		if sharedTo > now && b.state == closed {
			found.Changes = append(found.Changes, Change{Key: o.Key(b.width), Until: sharedTo, Cleared: true})
		}
	}
	s.passedAt = max(s.passedAt, o.SentAt)
	kept := s.unproven[:0]
	for _, b := range s.unproven {
		if b.state == confirmed && s.passedAt <= b.since {
			kept = append(kept, b)
			continue
		}
		b.unproven = false
		b.wakeAll(wake)
	}
	clear(s.unproven[len(kept):])
	s.unproven = kept
	return found
}

func (s *Set) throttled(now meter.Time, p *path, o Outcome, wake func(*Door)) (found Finding) {
	isRetry := p.isRetry(o.SentAt)
	var bearings [scope.Widths]bearing
	for w := range scope.Widths {
		bearings[w] = p.bearing(o, w, isRetry)
	}
	for w := range scope.Widths {
		b, is := p[w], bearings[w]
		if b != nil {
			b.weighRetry(now, o.Call, is)
		}
		doubt := &s.doubts[w]
		found.Again[w], found.IsHintDoubted[w] = is.isAgain, o.Hint > 0 && doubt.runNeeded(now, o.Hint) > 0
		is.isExplained = is.isExplained || isRetry && doubt.retriesFail(now, o.Call)
		if b == nil && is.isExplained {
			continue
		}
		if b == nil {
			b = s.add(now, o.Key(w))
		}
		b.throttle(now, o, is)
		b.wakeAll(wake)
		s.expires = max(s.expires, b.expires)
		if b.state != confirmed {
			continue
		}
		if b.hintEnds > max(now, b.sharedTo) {
			b.sharedTo = b.hintEnds
			found.Changes = append(found.Changes, Change{Key: o.Key(w), Until: b.hintEnds})
		}
		othersPass := s.passedAt > b.since
		if !othersPass && !b.unproven && len(s.unproven) < scope.MaxEntries {
			b.unproven = true
			s.unproven = append(s.unproven, b)
		}
		if b.recurs(now) {
			b.recurredAt = max(b.recurredAt, o.SentAt)
		}
		if b.holds(now) {
			found.Held, found.Scope, found.Recurs = true, w, b.recurs(now)
		}
		if othersPass {
			found.noteBlocked(now, b)
		}
	}
	s.holdsTo = max(s.holdsTo, now+o.Hint)
	return found
}

// noteBlocked takes a confirmed breaker, while calls outside its scope pass. Narrower ones come first.
func (f *Finding) noteBlocked(now meter.Time, b *breaker) {
	if b.hasServed || b.lead < outnumber-1 {
		return
	}
	if !f.Blocked {
		f.Blocked, f.Cause = true, b.width
	}
	if now-b.since <= time.Minute {
		f.Spent = max(f.Spent, int(b.lead))
	}
}

func (s *Set) add(now meter.Time, key scope.Key) *breaker {
	b := &breaker{width: key.Width, doubt: &s.doubts[key.Width]}
	s.breakers.Put(now, key, b)
	return b
}

// Adopt takes over a confirmed hold that another process has found, and reports whether
// it is news.
func (s *Set) Adopt(now meter.Time, key scope.Key, until meter.Time) bool {
	b := s.breakers.Get(now, key)
	if until <= now || b != nil && b.state == confirmed && until <= b.hintEnds {
		return false
	}
	if b == nil {
		b = s.add(now, key)
	}
	b.adopt(now, until)
	s.holdsTo, s.expires = max(s.holdsTo, until), max(s.expires, b.expires)
	return true
}

// Clear ends a shared hold that a call of another process has cleared.
func (s *Set) Clear(now meter.Time, key scope.Key) {
	b := s.breakers.Get(now, key)
	if b != nil && b.sharedTo > 0 && !b.isFact(now) {
		b.run = run{}
	}
}

// Paused returns what is left of the longest hint that holds calls, and how wide that hold is.
func (s *Set) Paused(now meter.Time) (left time.Duration, width scope.Width) {
	if s.holdsTo <= now {
		return 0, 0
	}
	for b := range s.breakers.All(now) {
		if b.state == confirmed && b.hintEnds > now && (b.width > width || b.width == width && b.hintEnds-now > left) {
			left, width = b.hintEnds-now, b.width
		}
	}
	return left, width
}

// RetriesFail reports whether some calls for paths like c's seem to be throttled whatever the rate: of late,
// throttled calls have tended to be throttled again while others pass.
func (s *Set) RetriesFail(now meter.Time, c scope.Call) bool {
	for w := range s.doubts {
		if s.doubts[w].retriesFail(now, c) {
			return true
		}
	}
	return false
}

// HoldsTo returns when the last hint ends. Until then the Set must not be forgotten.
func (s *Set) HoldsTo() meter.Time { return s.holdsTo }

// Expires returns the time from which the Set knows nothing.
func (s *Set) Expires() meter.Time { return s.expires }
