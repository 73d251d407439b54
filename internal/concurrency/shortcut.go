package concurrency

import (
	"cmp"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A shortcut is a quick success that has gone round a backlog, as from a cache. It looks like the
// quick success that disproves a backlog. What tells them apart is how the timeouts began: a backlog
// builds up, so its last answers all come just in time, and none comes in the middle.

const (
	shortcutShare = 0.25 // of a backlog's delay, within which a shortcut is answered
	alikeShare    = 0.7  // of the longest latency in a climb, above which another belongs to it
	leastClimb    = 8    // successes
	climbMemory   = 32   // successes over which a climb's spacing is taken
	climbLasts    = 4    // timeouts after its last success
)

// A climb is the latest successes that took about as long as each other, or ever longer. It leaves out far quicker ones.
type climb struct {
	top     time.Duration // the longest that one took
	last    meter.Time    // when the latest ended
	spacing time.Duration // the mean time between them
	length  int32         // up to climbMemory
}

func (c *climb) add(now meter.Time, took time.Duration) {
	switch share := ratio(took, c.top); {
	case share < shortcutShare:
	case share < alikeShare || share > 1/alikeShare:
		*c = climb{top: took, last: now}
	default:
		c.length = min(c.length+1, climbMemory)
		c.spacing += (now - c.last - c.spacing) / time.Duration(c.length)
		c.top, c.last = max(c.top, took), now
	}
}

// hasReached reports whether latency has lately climbed to about the given timeout.
func (c *climb) hasReached(now meter.Time, timeout time.Duration) bool {
	return c.length >= leastClimb && ratio(c.top, timeout) >= alikeShare && c.isRecent(now, timeout)
}

func (c *climb) isRecent(now meter.Time, timeout time.Duration) bool {
	return now-c.last < climbLasts*timeout
}

// shortcuts counts the outcomes of an endpoint's calls that no limit has held, since a climb ended in its timeouts.
type shortcuts struct {
	quick, timeouts int
	latency         time.Duration // the mean of the quick ones
	inFlight        int           // the most calls among which one left
	base            time.Duration // the Baseline's, at the first timeout
}

// add takes an outcome, and reports whether it is a shortcut that should not stand in
// a limit's way. timeout is how long the endpoint's calls take to time out.
func (s *shortcuts) add(now meter.Time, o *Outcome, b *Baseline, timeout time.Duration) bool {
	took := now - o.SentAt
	s.inFlight = max(s.inFlight, o.InFlight)
	switch {
	case !b.climb.hasReached(now, timeout):
		*s = shortcuts{}
	case o.Result != Succeeded:
		s.timeouts, s.base = s.timeouts+1, cmp.Or(s.base, b.base)
	case s.timeouts > 0 && ratio(took, timeout) < shortcutShare:
		s.quick++
		s.latency += (took - s.latency) / time.Duration(s.quick)
		b.accept(s.base) // or the shortcuts alone would set it, and make the limit far too low
		// The workers were all busy during the climb, so its spacing shows how many calls they can serve.
		return s.limitWouldHelp(ratio(timeout, b.climb.spacing))
	}
	return false
}

// limitWouldHelp reports whether a limit would let clearly more calls succeed than the shortcuts alone, if the
// workers serve so many within a timeout. Nothing shows beforehand which calls will take a shortcut, so a limit
// refuses its share of those too.
func (s *shortcuts) limitWouldHelp(served float64) bool {
	const clearly = 1.5
	// The calls in flight are those that came within a timeout, and took no shortcut.
	admitted := served / float64(max(s.inFlight, 1))
	return admitted > clearly*float64(s.quick)/float64(s.quick+s.timeouts)
}

// isLike reports whether a success that took so long is like the shortcuts from before a cut.
func (s *shortcuts) isLike(took time.Duration) bool { return took < 2*s.latency }
