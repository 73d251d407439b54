package storetest_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestALightCallDoesNotWaitForTheTurnOfAHeavyOneThatHasGone(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		each := throttle.Token(1000, time.Minute, 1000)
		fleet := r.fleet(2, queue.Config{Limit: throttle.All(each.Of("in"), each.Of("out"))})
		units := func(in, out int) context.Context {
			return queue.WithUnits(queue.WithUnits(t.Context(), "in", in), "out", out)
		}
		require.NoError(t, fleet[0].call(units(1000, 1000)))
		for _, ctx := range []context.Context{units(100, 10), units(10, 900)} {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(2*sec, cancel)
			r.workers.Go(func() { assert.ErrorIs(t, fleet[1].call(ctx), context.Canceled) })
			time.Sleep(750 * ms)
		}
		require.NoError(t, fleet[1].call(units(20, 20)))
		assert.Less(t, r.now(), 7*sec, "the heavy call's turn was at 54 s")
	})
}
