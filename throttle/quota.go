package throttle

import "time"

// A Quota is what one answer said about one of a downstream's quotas. Only code that
// adds a protocol to package queue needs it.
type Quota struct {
	Name      uint64 // a hash of what the downstream calls the quota
	Unit      string // empty for calls; or "tokens", "input-tokens" or "output-tokens"
	Limit     int64  // its size; zero if that was not stated
	Remaining int64
	Slack     int64         // Remaining may be up to this much too low
	Period    time.Duration // the length of its window; zero if that was not stated

	Reset time.Duration // from the answer; negative if it has gone by
	Grain time.Duration // how finely Reset was written; zero if there was none
	Clock time.Duration // if Reset was written as an instant, the Unix time that it was measured from

	Refills bool // downstreams that write a quota this way refill it steadily
}

// Wait returns the time until the reset. A reset of zero may have been rounded down, so
// it counts as one Grain, up to a second.
func (q *Quota) Wait() time.Duration {
	if q.Reset == 0 {
		return min(q.Grain, time.Second)
	}
	return max(q.Reset, 0)
}
