// Package retry has the rules for trying a call again: how many attempts, how long
// between them, and how many retries a failing downstream can bear. It knows no
// protocol, and has no lock, timer or clock.
package retry

import (
	"cmp"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// DefaultAttempts is how many attempts a call gets if nothing says otherwise.
const DefaultAttempts = 5

// PlainBackoff is how long a client that only retries, such as go-retryablehttp, waits between
// as many attempts in all.
const PlainBackoff = 15 * time.Second

// Rules are the settings for a call's retries. The zero Rules are the defaults.
type Rules struct {
	MaxAttempts int
	// Backoff makes the waits of one call. If it is nil or returns nil, the zero Schedule does.
	Backoff func() backoff.BackOff
}

// A State is how far one call has got through its backoff. It starts as the zero State.
type State struct{ waits backoff.BackOff }

// Next returns how long to wait after so many attempts, and false if there is to be
// no other. hint is the least wait that the downstream asked for.
func (s *State) Next(rules Rules, attempts int, hint time.Duration) (time.Duration, bool) {
	if attempts >= cmp.Or(rules.MaxAttempts, DefaultAttempts) {
		return 0, false
	}
	if s.waits == nil {
		if rules.Backoff != nil {
			s.waits = rules.Backoff()
		}
		if s.waits == nil {
			s.waits = Schedule{}.New()
		}
		s.waits.Reset()
	}
	wait := s.waits.NextBackOff()
	return max(wait, hint, 0), wait != backoff.Stop
}

// spreadAges holds a call's age at each of its last attempts, the very last first. Each
// is a little over the length of a common window.
var spreadAges = [...]time.Duration{61 * time.Second, 11 * time.Second, 1500 * time.Millisecond}

// SpreadAge returns how old a call should be at its next attempt, if it keeps being
// throttled with no hint, so that its attempts outlast a spent window. The ages shrink
// to fit a call that has less time. The first retry is never put off.
func (r Rules) SpreadAge(attempts int, available time.Duration) time.Duration {
	later := cmp.Or(r.MaxAttempts, DefaultAttempts) - attempts - 1
	if attempts < 2 || later < 0 || later >= len(spreadAges) {
		return 0
	}
	const usable = 0.8
	return time.Duration(float64(spreadAges[later]) * min(1, usable*float64(available)/float64(spreadAges[0])))
}
