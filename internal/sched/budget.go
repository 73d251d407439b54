package sched

import (
	"math"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// budget keeps retries of failures to a tenth of recent calls, plus a floor. It
// does its sums only at a failure, so that other calls pay nothing for it.
type budget struct {
	at      meter.Time // of the latest failure
	calls   int64      // the queue's count of calls then
	earned  float64
	reserve int8
	used    bool
}

const (
	retryShare   = 0.1
	retryFloor   = 10
	budgetMemory = time.Minute
)

// allow takes one retry from the budget if it has one. calls counts all first attempts so far.
func (b *budget) allow(now meter.Time, calls int64) bool {
	age := float64(now-b.at) / float64(budgetMemory)
	if !b.used || age >= 1 {
		// The floor returns only after a quiet spell, or a long outage would draw
		// on it again and again. Half of it is an advance that the next calls repay.
		b.reserve, b.earned, b.used = retryFloor, -retryFloor/2, true
	}
	if b.earned > 0 {
		b.earned *= math.Exp(-age)
	}
	b.earned += retryShare * float64(calls-b.calls) / max(age, 1)
	b.at, b.calls = now, calls
	switch {
	case b.earned >= 1:
		b.earned--
	case b.reserve > 0:
		b.reserve--
	default:
		return false
	}
	return true
}
