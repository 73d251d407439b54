package learn

import "time"

// A Reading is what one answer said about one quota.
type Reading struct {
	Name      uint64        // a hash of what the provider calls the quota
	Unit      string        // the unit of a Charge that it counts; empty for calls
	Limit     int64         // its size; zero if not stated
	Remaining int64         // what was left of it
	Reset     time.Duration // the time until it resets; zero if not stated
}
