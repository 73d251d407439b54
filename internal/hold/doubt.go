package hold

import (
	"math"
	"math/bits"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/scope"
)

// Where many parts of a scope each have a limit of their own, their throttles can come in a run by
// chance, and look like a ban. What tells the two apart is what became of earlier throttles. They were
// a part's own if other calls passed while their hints ran, or while their retries failed.

// A doubt is that evidence for the scopes of one width. A provider scopes all its limits alike, so those share one.
type doubt struct {
	// retries rises for each retry that fails just after another call has passed, and falls for each that passes.
	retries    fading
	failsUntil meter.Time    // a while after that was last high
	failing    scope.Members // the kinds of path whose retries have failed
	// runs has the longest run of throttles that was not about the whole scope. Hints of very
	// different lengths come from different limits, and are kept apart.
	runs [8]fading
}

const (
	// From likelyOwn on, a throttle is more likely a part's own than not.
	likelyOwn, mostRetries = 3.5, 12
	// Under forgotten, the retries that failed are too old to say which kinds of path are bad.
	forgotten = 0.5

	// A run confirms a breaker once it is outrun times as long as any that came by chance.
	// With longestRun, that bounds what a real ban can cost.
	outrun, longestRun = 3, 64
)

// retryFailed takes a retry that was throttled just after another call had passed.
func (d *doubt) retryFailed(now meter.Time, c scope.Call) {
	if now >= d.failsUntil && d.retries.at(now) < forgotten {
		d.failing = scope.Members{}
	}
	d.failing.Add(c, scope.OwnEverything)
	d.retries = fading{min(d.retries.at(now)+1, mostRetries), now}
	if d.retries.value >= likelyOwn {
		d.failsUntil = now + memory
	}
}

// FoundBadCalls takes proof that some calls for paths like c's are throttled whatever the rate.
func (s *Set) FoundBadCalls(now meter.Time, c scope.Call) {
	for w := scope.AnyResource; w < scope.Widths; w++ {
		d := &s.doubts[w]
		d.retries = fading{max(d.retries.at(now), likelyOwn), now}
		d.retryFailed(now, c)
	}
}

// retryPassed takes a call that has passed after so many throttles. It takes off more than those can have
// added, so the sum stays low under a limit that all calls share.
func (d *doubt) retryPassed(now meter.Time, throttles float64) {
	d.retries = fading{max(d.retries.at(now)-throttles-1, 0), now}
	if throttles >= outnumber && d.retries.value < likelyOwn {
		d.failsUntil = 0 // what looked like a bad call was only unlucky
	}
}

// retriesFail reports whether throttled calls for paths like c's have of late tended to be throttled again while others pass.
func (d *doubt) retriesFail(now meter.Time, c scope.Call) bool {
	return now < d.failsUntil && d.failing.Has(c, scope.OwnEverything)
}

// run returns the entry of runs for a hint, which is zero if the throttles have none.
func (d *doubt) run(hint time.Duration) *fading {
	const bitsPerEntry = 3 // so hints of 1 to 7 s share one, and those of 8 to 63 s the next
	seconds := uint64(hint / time.Second)
	return &d.runs[min((bits.Len64(seconds)+bitsPerEntry-1)/bitsPerEntry, len(d.runs)-1)]
}

func (d *doubt) noteRun(now meter.Time, hint time.Duration, length float64) {
	run := d.run(hint)
	*run = fading{max(run.at(now), length), now}
}

// runNeeded returns how long a run of throttles with such a hint must be, to be no matter of chance.
func (d *doubt) runNeeded(now meter.Time, hint time.Duration) float64 {
	return min(math.Round(outrun*d.run(hint).at(now)), longestRun)
}

// A fading is a number that halves in each memory.
type fading struct {
	value float64
	since meter.Time
}

func (f fading) at(now meter.Time) float64 {
	if f.value == 0 {
		return 0
	}
	return f.value * math.Exp2(-float64(now-f.since)/float64(memory))
}
