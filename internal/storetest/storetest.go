// Package storetest checks that every throttle.Store gives the same answers.
package storetest

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle"
)

// Spend applies a request to a store whose clock reads now.
type Spend func(now time.Time, req throttle.Request) (throttle.Reply, error)

// Conform checks a store against worked timelines, and against a
// throttle.Ledger on the given number of seeds of random traffic. open returns an empty store.
func Conform(t *testing.T, seeds int, open func(*testing.T) Spend) {
	t.Helper()
	for _, tl := range timelines() {
		t.Run(tl.name, func(t *testing.T) { tl.play(t, open(t)) })
	}
	var parted []int
	for seed := range seeds {
		t.Run(fmt.Sprint("random traffic ", seed), func(t *testing.T) {
			if compare(t, uint64(seed), open(t)) {
				parted = append(parted, seed)
			}
		})
	}
	// A ledger counts whole nanoseconds and Redis counts in floats, so a time within a nanosecond
	// of where it is rounded can go either way. A wrong rule for rounding would part them far more often.
	const seedsPerParting = 500
	assert.LessOrEqual(t, len(parted), seeds/seedsPerParting, "seeds at which a grant was a tick apart: %v", parted)
}

// Between counts the instants, which are in order, from one time up to another.
func Between(instants []time.Duration, from, to time.Duration) int {
	i, _ := slices.BinarySearch(instants, from)
	j, _ := slices.BinarySearch(instants, to)
	return j - i
}

// Peak returns the most instants in any span of that length.
func Peak(instants []time.Duration, span time.Duration) (most int) {
	for _, at := range instants {
		most = max(most, Between(instants, at, at+span))
	}
	return most
}
