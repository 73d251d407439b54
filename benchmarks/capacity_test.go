package benchmarks

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"
	"github.com/stretchr/testify/require"

	harm "github.com/sluice/sluice/internal/scenario"
	"github.com/sluice/sluice/queue"
)

func init() {
	register("overload-capacity", "Nothing configured; more calls arrive than a provider's workers can serve, with deadlines", overCapacity)
	register("overload-pool", "Nothing configured; a pool of hundreds overloads a provider until it answers 503", overloadedByAPool)
	register("overload-healthy", "Nothing configured; a provider loses some calls whatever its load", lossyButHealthy)
	register("overload-checkout", "A checkout shares 100 calls a second with a batch, and for two seconds answers take 6 s", checkoutAfterSlowdown)
}

// limitingContenders are a client that only retries, two adaptive concurrency limiters, and Sluice.
var limitingContenders = []contender{
	harmContenders[0],
	{"failsafe-go adaptive", buildFailsafeAdaptive},
	{"Vegas", buildVegas},
	sluiceAlone[0],
}

// buildFailsafeAdaptive is the adaptive limiter with its defaults, under the retry policy of buildFailsafe.
//
//nolint:bodyclose // The responses here are type arguments.
func buildFailsafeAdaptive(_ testing.TB, s setup) http.RoundTripper {
	return failsafehttp.NewRoundTripper(s.base, []failsafe.Policy[*http.Response]{
		failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(5).WithBackoff(time.Second, 30*time.Second).Build(),
		adaptivelimiter.NewBuilder[*http.Response]().Build(),
	}...)
}

var errOverLimit = errors.New("over the concurrency limit")

// buildVegas is go-concurrency-limits' default limiter, under go-retryablehttp.
func buildVegas(tb testing.TB, s setup) http.RoundTripper {
	const initial = 20 // the default Vegas limit's
	vegas, err := limiter.NewDefaultLimiterWithDefaults("vegas", strategy.NewSimpleStrategy(initial), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance)
	require.NoError(tb, err)
	return retrying(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		permit, ok := vegas.Acquire(req.Context())
		if !ok {
			return nil, errOverLimit
		}
		resp, err := s.base.RoundTrip(req)
		if err != nil || resp.StatusCode >= http.StatusInternalServerError {
			permit.OnDropped()
		} else {
			permit.OnSuccess()
		}
		return resp, err
	}))
}

// sweepKind calls cell for each scenario of a kind at each latency, with a seed of its own.
func sweepKind(kind harm.Kind, latencies []time.Duration, cell func(name string, s harm.Scenario, c harm.Conditions)) {
	var seed uint64
	for _, s := range kind.Scenarios {
		for _, latency := range latencies {
			seed++
			cell(fmt.Sprintf("%s, latency %v, seed %d", s.Name, latency, seed), s, harm.Conditions{Latency: latency, Seed: seed})
		}
	}
}

// playOverload is playKind for the adaptive limiters.
func playOverload(t *testing.T, tab *table, kind harm.Kind, note func(who, cell string, f harm.Figures)) {
	sweepKind(kind, []time.Duration{20 * ms, 100 * ms, time.Second}, func(name string, s harm.Scenario, conditions harm.Conditions) {
		tab.cell(t, limitingContenders, func(t *testing.T, c contender) {
			note(c.name, name, s.Run(clientOf(t, c, 0), conditions))
		})
	})
}

func clientOf(t *testing.T, c contender, rate int) harm.Client {
	return func(base http.RoundTripper) http.RoundTripper { return c.build(t, setup{base: base, rate: rate}) }
}

func overCapacity(t *testing.T, tab *table) {
	measure := func(kind harm.Kind, target float64) {
		used := tab.row("Capacity answered in time, when "+kind.Name, percent, atLeast(target))
		playOverload(t, tab, kind, func(who, cell string, f harm.Figures) { used.add(who, cell, f.Used) })
	}
	measure(harm.Overloaded, 0.9)
	measure(harm.OverloadedAnyhow, 0.8)
	measure(harm.Changing, 0.9)
	succeeded := tab.row("Healthy calls that succeeded, when "+harm.OverloadedNeighbour.Name, percent, atLeast(0.995))
	playOverload(t, tab, harm.OverloadedNeighbour, func(who, cell string, f harm.Figures) { succeeded.add(who, cell, f.Succeeded) })
}

func overloadedByAPool(t *testing.T, tab *table) {
	used := tab.row("Capacity used", percent, atLeast(0.85))
	failed := tab.row("Calls that failed", percent, atMost(0))
	playOverload(t, tab, harm.OverloadedByAPool, func(who, cell string, f harm.Figures) {
		used.add(who, cell, f.Used)
		failed.add(who, cell, float64(f.Failed)/float64(f.Calls))
	})
}

func lossyButHealthy(t *testing.T, tab *table) {
	for _, kind := range harm.Lossy {
		served := tab.row("Calls served over a plain client's, when "+kind.Name, percent, atLeast(kind.Least))
		sweepKind(kind.Kind, []time.Duration{200 * ms, time.Second, 5 * time.Second}, func(name string, s harm.Scenario, conditions harm.Conditions) {
			if tab.skipsNext() {
				return
			}
			var plain harm.Figures
			synctest.Test(t, func(*testing.T) {
				plain = s.Run(func(base http.RoundTripper) http.RoundTripper {
					if kind.Retried {
						return retrying(base)
					}
					return base
				}, conditions)
			})
			inVirtualTime(t, tab.contenders(limitingContenders), func(t *testing.T, c contender) {
				served.add(c.name, name, s.Run(clientOf(t, c, 0), conditions).Used/plain.Used)
			})
		})
	}
}

func checkoutAfterSlowdown(t *testing.T, tab *table) {
	recovery := tab.row("Seconds until the last checkout that failed", count, atMost(20))
	high := func(ctx context.Context) context.Context { return queue.WithPriority(ctx, queue.High) }
	var seed uint64
	for _, workers := range []int{50, 150} {
		for _, batch := range []string{"POST /v1/charges", "POST /v1/refunds"} {
			for _, mark := range []func(context.Context) context.Context{high, nil} {
				for _, perSecond := range []int{1, 10} {
					seed++
					s := harm.Slowdown{Workers: workers, PerSecond: perSecond, Batch: batch, Checkout: "POST /v1/charges", Mark: mark}
					tab.cell(t, everyone, func(t *testing.T, c contender) {
						took := s.Recovery(clientOf(t, c, 100), harm.Conditions{Latency: 300 * ms, Seed: seed})
						recovery.add(c.name, fmt.Sprintf("%v, seed %d", s, seed), took.Round(time.Second).Seconds())
					})
				}
			}
		}
	}
}
