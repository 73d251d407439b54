package transport_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

func centsAMonth(n int) throttle.Limit { return throttle.Monthly(n, time.UTC).Of("cents") }

func forEveryKey(l throttle.Limit) func(string) throttle.Limit {
	return func(string) throttle.Limit { return l }
}

// storeRig is hostRig with a store.
func storeRig(t *testing.T, h transport.Host) *rig {
	t.Helper()
	cfg := only(h)
	cfg.Store = memstore.New()
	r := newRig(t, cfg)
	t.Cleanup(func() { assert.NoError(t, r.Shutdown(context.Background())) })
	return r
}

func TestAKeyKeepsTheHostsCapUnlessItHasItsOwnOnThatUnit(t *testing.T) {
	for name, tc := range map[string]struct {
		own    throttle.Limit
		passes int
	}{
		"no limit":                {throttle.Limit{}, 3},
		"a rate":                  {throttle.Leaky(10, sec), 3},
		"a rate of the unit":      {throttle.Window(1000, sec).Of("cents"), 3},
		"a cap on calls":          {throttle.Monthly(100, time.UTC), 3},
		"a higher cap":            {centsAMonth(50), 5},
		"a cap of another length": {throttle.Daily(50, time.UTC).Of("cents"), 5},
	} {
		bubble(t, name, func(t *testing.T) {
			r := storeRig(t, transport.Host{Limit: centsAMonth(30), KeyLimit: forEveryKey(tc.own)})
			ctx := queue.WithUnits(transport.WithKey(t.Context(), "model"), "cents", 10)
			for range tc.passes {
				require.NoError(t, r.do(ctx, "POST /").err)
			}
			require.ErrorIs(t, r.do(ctx, "POST /").err, queue.ErrCapSpent)
			assert.Len(t, r.sent(), tc.passes)
		})
	}
}

func TestErrCostSaysWhatDidNotFitWhere(t *testing.T) {
	host := transport.Host{
		Limit:    centsAMonth(30),
		KeyLimit: forEveryKey(throttle.All(throttle.Token(1, sec, 5), throttle.Window(300, time.Minute).Of("tokens"))),
	}
	for want, amount := range map[string]struct {
		unit string
		n    int
	}{
		"(KeyLimit window 300/min of tokens); the call counts as 400 tokens, and the most is 300": {"tokens", 400},
		"(KeyLimit token 1/s burst 5); the call counts as 6 calls, and the most is 5":             {"", 6},
		"(Limit monthly 30 UTC of cents); the call counts as 31 cents, and the most is 30":        {"cents", 31},
		"(WithUnits -1); the call counts as -1 cents, and the least is 0":                         {"cents", -1},
	} {
		bubble(t, want, func(t *testing.T) {
			refusal := storeRig(t, host).do(queue.WithUnits(t.Context(), amount.unit, amount.n), "POST /").refused(t, queue.ErrCost, 0)
			assert.EqualError(t, &refusal, "sluice: api.test: not sent: cost can never fit "+want)
		})
	}
}
