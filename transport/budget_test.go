package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"strings"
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

// unknownUnits returns what the rig's EventUnknownUnit events said.
func (r *rig) unknownUnits() (texts []string) {
	r.locked(func() {
		for _, e := range r.events {
			if e.Kind == queue.EventUnknownUnit {
				texts = append(texts, e.Err.Error())
			}
		}
	})
	return texts
}

func TestAMisspeltUnitDoesNotSlipPastACap(t *testing.T) {
	for where, host := range map[string]transport.Host{
		"Limit":    {Limit: centsAMonth(30)},
		"KeyLimit": {KeyLimit: forEveryKey(centsAMonth(30))},
		"Overall":  {Overall: centsAMonth(30)},
		"a route":  {Routes: map[string]transport.Route{"POST /": {Limit: centsAMonth(30)}}},
	} {
		for _, unit := range []string{"cent", "Cents", "cents "} {
			want := `no limit counts the unit "` + unit + `", and the cap counts "cents"`
			bubble(t, where+"/an estimate of "+unit, func(t *testing.T) {
				r := storeRig(t, host)
				refusal := r.do(queue.WithUnits(t.Context(), unit, 10), "POST /").refused(t, queue.ErrCost, 0)
				require.ErrorContains(t, &refusal, want)
				assert.Empty(t, r.sent())
			})
			bubble(t, where+"/a settlement of "+unit, func(t *testing.T) {
				r := storeRig(t, host)
				ctx, receipt := queue.Track(queue.WithUnits(t.Context(), "cents", 1))
				for range 3 {
					require.NoError(t, r.do(ctx, "POST /").err)
					receipt.Settle(unit, 10)
				}
				require.ErrorIs(t, r.do(ctx, "POST /").err, queue.ErrCapSpent)
				assert.Equal(t, []string{want}, r.unknownUnits())
			})
		}
	}
}

func TestAUnitThatMayBeAnotherHostsIsReportedOnceAndRefusesNothing(t *testing.T) {
	capped := transport.Host{Limit: throttle.All(centsAMonth(30), throttle.Window(99, sec).Of("pages"))}
	for name, tc := range map[string]struct {
		host    transport.Host
		units   []string
		reports int
	}{
		"alone":                  {capped, []string{"usd"}, 1},
		"beside the cap's":       {capped, []string{"usd", "cents"}, 0},
		"a respelling beside it": {capped, []string{"cent", "cents"}, 1},
		"a rate counts it":       {capped, []string{"pages"}, 0},
		"quotas may count it":    {capped, []string{"tokens"}, 0},
		"a preset's, respelt":    {transport.Host{Limit: throttle.Daily(9, time.UTC).Of("Tokens")}, []string{"tokens"}, 1},
		"with no cap on units":   {transport.Host{Limit: throttle.Daily(9, time.UTC)}, []string{"cent"}, 0},
	} {
		bubble(t, name, func(t *testing.T) {
			r, ctx := storeRig(t, tc.host), t.Context()
			for _, unit := range tc.units {
				ctx = queue.WithUnits(ctx, unit, 1)
			}
			for range 3 {
				require.NoError(t, r.do(ctx, "POST /").err)
			}
			lacksEstimate := func(text string) bool { return strings.Contains(text, "no estimate") }
			assert.Len(t, slices.DeleteFunc(r.unknownUnits(), lacksEstimate), tc.reports)
		})
	}
}

func TestAnUnknownUnitIsLoggedIfThereIsNoHook(t *testing.T) {
	var logged bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged) // slog's default logger writes through package log
	q, err := queue.New(queue.Config{Name: "sms", Limit: centsAMonth(30), Store: memstore.New()})
	require.NoError(t, err)
	ctx, receipt := queue.Track(t.Context())
	for range 2 {
		require.NoError(t, q.Do(ctx, func(context.Context) error { return nil }))
		receipt.Settle("usd", 1)
	}
	require.NoError(t, q.Shutdown(ctx))
	assert.Equal(t, 1, strings.Count(logged.String(), "WARN sluice: a call names a unit that its cap does not count host=sms"), logged.String())
}

func TestErrCapSpentNamesTheSettingThatHasTheCap(t *testing.T) {
	for i, tc := range []struct {
		host transport.Host
		want string
	}{
		{transport.Host{KeyLimit: forEveryKey(centsAMonth(10))}, queue.SettingKeyLimit},
		{transport.Host{Limit: throttle.Daily(9, time.UTC), KeyLimit: forEveryKey(centsAMonth(10))}, queue.SettingKeyLimit},
		{transport.Host{Limit: centsAMonth(10), KeyLimit: forEveryKey(throttle.Daily(9, time.UTC))}, queue.SettingLimit},
	} {
		bubble(t, fmt.Sprint(i), func(t *testing.T) {
			r, ctx := storeRig(t, tc.host), queue.WithUnits(transport.WithKey(t.Context(), "model"), "cents", 10)
			require.NoError(t, r.do(ctx, "POST /").err)
			refusal, _ := errors.AsType[*queue.Error](r.do(ctx, "POST /").err)
			require.ErrorIs(t, refusal, queue.ErrCapSpent)
			assert.Equal(t, tc.want, refusal.Setting)
		})
	}
}

func TestCallsThatAreOnlySettledStopAtACapThatIsExactlySpent(t *testing.T) {
	for where, host := range map[string]transport.Host{
		"Limit":   {Limit: centsAMonth(30)},
		"Overall": {Overall: centsAMonth(30)},
		"a route": {Routes: map[string]transport.Route{"POST /": {Limit: centsAMonth(30)}}},
	} {
		bubble(t, where, func(t *testing.T) {
			r := storeRig(t, host)
			ctx, receipt := queue.Track(t.Context())
			for range 3 {
				require.NoError(t, r.do(ctx, "POST /").err)
				receipt.Settle("cents", 10)
			}
			refusal, _ := errors.AsType[*queue.Error](r.do(ctx, "POST /").err)
			require.ErrorIs(t, refusal, queue.ErrCapSpent)
			assert.Equal(t, 31*24*time.Hour, refusal.RetryAfter)
			require.NoError(t, r.do(queue.WithUnits(ctx, "cents", 0), "POST /").err, "a call that is known to be free")
			assert.Empty(t, r.unknownUnits())

			time.Sleep(refusal.RetryAfter)
			require.NoError(t, r.do(ctx, "POST /").err)
		})
	}
}

func TestACallThatACapCanNeverCountIsReportedOnce(t *testing.T) {
	bubble(t, "", func(t *testing.T) {
		r := storeRig(t, transport.Host{Limit: centsAMonth(30)})
		require.NoError(t, r.do(queue.WithUnits(t.Context(), "cents", 0), "POST /").err)
		require.Empty(t, r.unknownUnits())
		for range 2 {
			require.NoError(t, r.do(t.Context(), "POST /").err)
		}
		require.Len(t, r.unknownUnits(), 1)
		assert.Contains(t, r.unknownUnits()[0], `so the cap on "cents" misses it`)
	})
}
