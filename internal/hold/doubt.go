package hold

import (
	"math/bits"
	"time"
)

// Where many parts of a scope each have a limit of their own, their throttles can come in a run by
// chance, and look like a ban. What tells the two apart is what became of earlier throttles. One was
// a part's own if other calls passed while its hint ran, or while its retry failed.

// A doubt counts the throttles that have proved to be a part's own, in the scopes of one width. A provider
// scopes all its limits alike, so those scopes share one. Hints of very different lengths come from
// different limits, and are counted apart.
type doubt [8]int

const (
	// retryPassed is what a retry that passes takes off. Under a limit that all calls share,
	// that happens as often as the opposite, and so the count stays low.
	retryPassed = 2
	// From likelyOwn on, a throttle is taken to be a part's own.
	likelyOwn = 4
	// Each count after the first adds runPerDoubt throttles to the run that confirms a breaker.
	// With mostDoubt, that bounds what a real ban can cost.
	runPerDoubt, mostDoubt = 6, 12
)

// of returns the count for throttles with such a hint, which is zero if they have none.
func (d *doubt) of(hint time.Duration) *int {
	const bitsPerCount = 3 // so hints of 1 to 7 s share one, and those of 8 to 63 s the next
	seconds := uint64(hint / time.Second)
	return &d[min((bits.Len64(seconds)+bitsPerCount-1)/bitsPerCount, len(d)-1)]
}

func (d *doubt) add(hint time.Duration, n int) {
	count := d.of(hint)
	*count = min(max(*count+n, 0), mostDoubt)
}

func (d *doubt) isHigh(hint time.Duration) bool { return *d.of(hint) >= likelyOwn }

// extraRun returns how many more throttles a breaker needs for the doubt.
func (d *doubt) extraRun(hint time.Duration) int { return runPerDoubt * max(*d.of(hint)-1, 0) }
