package learn

import "time"

// A Unit is what a quota counts.
type Unit uint8

// The units that providers report.
const (
	Calls Unit = iota
	Tokens
	InputTokens
	OutputTokens
)

// unitNames holds each Unit's name in a Charge.
var unitNames = [...]string{Calls: "", Tokens: "tokens", InputTokens: "input-tokens", OutputTokens: "output-tokens"}

// A Reading is what one answer said about one quota.
type Reading struct {
	Name      uint64 // a hash of what the provider calls the quota
	Unit      Unit
	Limit     int64 // its size; zero if not stated
	Remaining int64
	Slack     int64         // Remaining may be up to this much too low
	Period    time.Duration // the length of its window; zero if not stated

	Reset time.Duration // from the answer; negative if it has gone by
	Grain time.Duration // how finely Reset was written; zero if there was none
	Clock time.Duration // if Reset was written as an instant, the Unix time it was measured from
	Hint  time.Duration // the answer's Retry-After, if the quota is used up

	Refills bool // providers that use this spelling refill steadily
}

// Wait returns the time until the reset. A reset of "now" in whole seconds may
// be all but a second away.
func (r *Reading) Wait() time.Duration {
	if r.Reset == 0 {
		return min(r.Grain, time.Second)
	}
	return max(r.Reset, 0)
}
