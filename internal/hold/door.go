package hold

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// A Door is the way through a breaker for one sort of call. Calls that wait at the same
// Door may go at the same time.
type Door struct {
	breaker    *breaker
	isStranger bool
	isNewSort  bool // no call of its sort has been throttled in the scope
	rank       int  // how poor a test its calls are
}

func (b *breaker) door(want Door) *Door {
	want.breaker = b
	for _, d := range b.doors {
		if *d == want {
			return d
		}
	}
	b.doors = append(b.doors, new(want))
	return b.doors[len(b.doors)-1]
}

func (b *breaker) wakeAll(wake func(*Door)) {
	for _, d := range b.doors {
		wake(d)
	}
}

// Width returns how wide the hold is.
func (d *Door) Width() scope.Width { return d.breaker.width }

// MovedAt returns when a call last passed the breaker, by any of its doors, or was throttled by trouble
// that recurs. The breaker is then likely to open again, so its calls are in a slow line, and not in a stall.
func (d *Door) MovedAt() meter.Time { return max(d.breaker.passedAt, d.breaker.recurredAt) }

// ReadyAt returns when a call may pass the door. A forecast assumes that a test that is
// under way passes at once.
func (d *Door) ReadyAt(now meter.Time, forecast bool) meter.Time {
	b := d.breaker
	switch {
	case b.isFact(now):
		return b.hintEnds
	case b.state == closed && !forecast:
		return b.ramp.ReadyAt(now, b.released)
	case b.state == closed || b.state == confirmed && !b.holds(now):
		return now
	case b.testing && forecast:
		return now
	case b.testing:
		// A throttle would have come back by then, so a slower test has been accepted.
		return b.testAt + b.testTimeout()
	case b.state == suspect || d.isNewSort && b.width != scope.OwnResource:
		return now
	}

	at := b.nextTest
	if !d.isStranger {
		at = b.nextRetest
	}
	if b.hintEnds > 0 && b.width == scope.OwnResource {
		return b.hintEnds
	}
	if b.hintEnds > 0 {
		at = min(at, b.hintEnds)
	}
	// The best test that waits gets there first.
	const headStart = 100 * time.Microsecond
	rank := d.rank
	if !d.isStranger {
		rank += ranks
	}
	return min(at+time.Duration(rank)*headStart, b.holdsUntil())
}

func (b *breaker) testTimeout() time.Duration {
	switch {
	case b.state == suspect:
		return ShortTest
	case b.width == scope.OwnResource:
		return max(3*b.latency, probeTimeout)
	}
	return max(3*b.latency, ShortTest)
}
