package concurrency

import (
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	// quickShare is the part of a timeout within which a success counts as quick.
	quickShare = 0.85
	tailMemory = 16 // successes over which the gap is taken
	// longestGap bounds what one run of timeouts, such as an outage, can teach.
	longestGap = 256
	// usualRun is how many gaps long a run of timeouts may be. Chance exceeds it once in 20,000 runs.
	usualRun  = 10
	hardlyAny = 0.01 // losses for each call
)

// A tail tells the timeouts that a healthy downstream has, as with long polls or a latency near
// the callers' deadline, from those of a backlog. A backlog delays every call. So a quick success
// shows that the timeouts before it had another cause, and teaches how many of those come in a row.
type tail struct {
	timeout  time.Duration // the longest that a call has lately taken to time out
	passLeft meter.Time    // when the latest quick success left
	run      int           // the timeouts since a quick success
	gap      float64       // the mean length of such a run
	gaps     int
	// countsSlow means that a cut has failed to make answers quicker, so any success counts as quick.
	countsSlow bool
}

// expects reports whether the timeout of a call that left at the given time would be a usual one.
func (t *tail) expects(sentAt meter.Time) bool {
	return t.gaps > 0 && sentAt <= t.passLeft || float64(t.run+1) <= usualRun*t.gap
}

// timedOut records a timeout, and reports whether it is a usual one.
func (t *tail) timedOut(now, sentAt meter.Time) (isUsual bool) {
	isUsual = t.expects(sentAt)
	t.run++
	t.timeout = max(now-sentAt, t.timeout-t.timeout/tailMemory)
	return isUsual
}

// passed records a success, and reports whether it was quick.
func (t *tail) passed(now, sentAt meter.Time) (isQuick bool) {
	if !t.countsSlow && ratio(now-sentAt, t.timeout) >= quickShare || t.timeout == 0 {
		return false
	}
	t.gaps = min(t.gaps+1, tailMemory)
	t.gap += (float64(min(t.run, longestGap)) - t.gap) / float64(t.gaps)
	t.passLeft, t.run = max(t.passLeft, sentAt), 0
	t.countsSlow = t.countsSlow && t.gap > hardlyAny
	return true
}

// accept records that a cut has not ended the timeouts, so that they start no other soon.
func (t *tail) accept() {
	t.gap, t.gaps = max(t.gap, float64(min(max(t.run, roundSize), longestGap))), tailMemory
	t.run, t.countsSlow = 0, true
}
