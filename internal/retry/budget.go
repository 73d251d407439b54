package retry

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	budgetShare  = 0.1
	budgetFloor  = 10
	budgetMemory = time.Minute
)

// A Budget keeps the retries of failures to a tenth of recent calls, plus a floor, so
// that retries cannot multiply the load on a downstream that is in trouble. It does its
// sums only at a failure, so other calls pay nothing for it. The zero Budget is ready.
type Budget struct {
	failedAt meter.Time // the latest failure
	calls    int64      // the count of calls at that time
	earned   float64
	floor    int8 // what is left of the floor
	used     bool
}

// Take takes one retry from the budget if it has one. calls counts all first attempts so far.
func (b *Budget) Take(now meter.Time, calls int64) bool {
	age := float64(now-b.failedAt) / float64(budgetMemory)
	if !b.used || age >= 1 {
		// The floor returns only after a quiet spell, or a long outage would draw
		// on it again and again. Half of it is an advance that the next calls repay.
		b.floor, b.earned, b.used = budgetFloor, -budgetFloor/2, true
	}
	if b.earned > 0 {
		b.earned *= math.Exp(-age)
	}
	b.earned += budgetShare * float64(calls-b.calls) / max(age, 1)
	b.failedAt, b.calls = now, calls
	switch {
	case b.earned >= 1:
		b.earned--
	case b.floor > 0:
		b.floor--
	default:
		return false
	}
	return true
}
