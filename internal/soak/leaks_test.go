//go:build unix

package soak

import (
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkKeysExpire checks that no key in Redis lasts longer than what it holds can matter.
// A count of the keys would show nothing, since the faults keep emptying Redis.
func (w *world) checkKeysExpire() {
	ctx := w.t.Context()
	var keys []string
	var lives []redis.Cmder
	require.EventuallyWithT(w.t, func(c *assert.CollectT) {
		var err error
		keys, err = w.admin.Keys(ctx, "*").Result()
		require.NoError(c, err)
		lives, err = w.admin.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, key := range keys {
				pipe.PTTL(ctx, key)
			}
			return nil
		})
		require.NoError(c, err)
	}, patience, 10*ms)

	w.mostKeys = max(w.mostKeys, len(keys))
	for i, key := range keys {
		longest := 6 * time.Minute
		switch {
		case strings.Contains(key, w.origin.paid.host()), strings.Contains(key, ":#"):
			longest = 48 * time.Hour // caps, the lists of queues, and pauses
		case strings.HasSuffix(key, ":notes"), strings.Contains(key, "(learned)"):
			longest = 2*time.Hour + time.Minute
		}
		const forever = -1
		life := lives[i].(*redis.DurationCmd).Val()
		require.True(w.t, life != forever && life <= longest, "the key %s expires in %v", key, life)
	}
}

// checkLeasesEnd checks that a running fleet whose jobs have stopped holds no slot. A process
// would go on renewing one that it had leaked.
func (w *world) checkLeasesEnd() {
	assert.EventuallyWithT(w.t, func(c *assert.CollectT) {
		leases, err := w.admin.Keys(w.t.Context(), "*}:slots:*").Result()
		require.NoError(c, err)
		assert.Empty(c, leases, "slots are still leased")
	}, patience+5*time.Second, 10*ms)
}

type usage struct{ heap, goroutines, descriptors int }

func measure(t require.TestingT) usage {
	runtime.GC()
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	open, err := os.ReadDir("/dev/fd")
	require.NoError(t, err)
	return usage{int(mem.HeapAlloc), runtime.NumGoroutine(), len(open)}
}

// checkFlat compares the second quarter of the run with the last. A leak raises
// the floor; the slack is for the connections that the pools happen to hold.
func checkFlat(t *testing.T, samples []usage) {
	t.Helper()
	floor := func(samples []usage) usage {
		least := samples[0]
		for _, s := range samples {
			least = usage{min(least.heap, s.heap), min(least.goroutines, s.goroutines), min(least.descriptors, s.descriptors)}
		}
		return least
	}
	n := len(samples)
	early, late := floor(samples[n/4:n/2]), floor(samples[n*3/4:])
	t.Logf("early: %+v; late: %+v", early, late)
	assert.LessOrEqual(t, late.heap, early.heap+4<<20)
	assert.LessOrEqual(t, late.goroutines, early.goroutines+4*callers)
	assert.LessOrEqual(t, late.descriptors, early.descriptors+3*callers)
}
