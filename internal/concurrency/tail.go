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

	// Timeouts of shortestPoll or more are taken for long polls at pollTurns, which three turns reach despite their fading.
	shortestPoll          = 10 * time.Second
	pollTurns, turnMemory = 2.5, 64
	// leastTurnShare is the least share of turns among the midway successes of polls. A slow endpoint on which some calls get stuck has fewer.
	leastTurnShare = 0.25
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
	// midway counts the successes that came midway through a timeout, and turns those of them that ended a run. Both fade with every quick one.
	midway, turns float64
	// countsSlow means that a cut has failed to make answers quicker, so any success counts as quick.
	countsSlow bool
}

// expects reports whether the timeout of a call that left at the given time would be a usual one.
func (t *tail) expects(sentAt meter.Time) bool {
	return t.isPolling() || t.gaps > 0 && sentAt <= t.passLeft || float64(t.run+1) <= usualRun*t.gap
}

// isPolling reports whether long timeouts have taken turns with successes that came at any moment before them. A backlog
// has none of those, and a cache only very quick ones. Any run of timeouts may then be long polls in a quiet spell.
func (t *tail) isPolling() bool {
	return t.timeout >= shortestPoll && t.turns >= max(pollTurns, leastTurnShare*t.midway)
}

// timedOut records a timeout, and reports whether it is a usual one.
func (t *tail) timedOut(now, sentAt meter.Time) (isUsual bool) {
	isUsual = t.expects(sentAt)
	t.run++
	t.timeout = max(now-sentAt, t.timeout-t.timeout/tailMemory)
	return isUsual
}

// passed records a success, and reports whether it was quick.
func (t *tail) passed(now meter.Time, o *Outcome) (isQuick bool) {
	if !t.countsSlow && ratio(now-o.SentAt, t.timeout) >= quickShare || t.timeout == 0 {
		return false
	}
	t.gaps = min(t.gaps+1, tailMemory)
	t.gap += (float64(min(t.run, longestGap)) - t.gap) / float64(t.gaps)
	t.countTurn(now, o)
	t.passLeft, t.run = max(t.passLeft, o.SentAt), 0
	t.countsSlow = t.countsSlow && t.gap > hardlyAny
	return true
}

// countTurn takes a quick success, before that ends the run.
func (t *tail) countTurn(now meter.Time, o *Outcome) {
	share := ratio(now-o.SentAt, t.timeout)
	isMidway := share >= shortcutShare && share < alikeShare
	wasHeld := o.Slot != nil && o.Slot.IsOnTrial() // a poll may then find its event waiting
	t.midway -= t.midway / turnMemory
	t.turns -= t.turns / turnMemory
	if isMidway || wasHeld {
		t.midway++
		t.turns += float64(min(t.run, 1))
	}
}

// accept records that a cut has not ended the timeouts, so that they start no other soon.
func (t *tail) accept() {
	t.gap, t.gaps = max(t.gap, float64(min(max(t.run, roundSize), longestGap))), tailMemory
	t.run, t.countsSlow = 0, true
}
