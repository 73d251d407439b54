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
