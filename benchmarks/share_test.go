package benchmarks

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	register("share-priority", "One call arrives behind 400", jumpTheBacklog)
	register("share-tenants", "50 tenants with unequal backlogs and costs", fairShares)
	register("share-routes", "A slow route is backed up", slowRoute)
}

func jumpTheBacklog(t *testing.T, tab *table) {
	for _, late := range []struct {
		name string
		mark func(context.Context) context.Context
	}{
		{"a High call", func(ctx context.Context) context.Context { return queue.WithPriority(ctx, queue.High) }},
		{"another tenant's call", func(ctx context.Context) context.Context { return queue.WithTenant(ctx, "checkout") }},
	} {
		waited := tab.row("Intervals that "+late.name+" waits", count, atMost(2))
		for _, rate := range []int{5, 20, 200} {
			for _, after := range []float64{0.01, 20, 20.5} {
				cell := fmt.Sprintf("%d/s, %v intervals in", rate, after)
				tab.cell(t, everyone, func(t *testing.T, c contender) {
					provider := transporttest.New(transporttest.Config{Limit: policed(rate)})
					rt := c.build(t, setup{base: provider, rate: rate})
					ctx := queue.WithTenant(t.Context(), "batch")
					var wg sync.WaitGroup
					defer wg.Wait()
					wg.Go(func() { batch(ctx, rt, providerURL, 400, 400) })
					time.Sleep(time.Duration(after * float64(time.Second) / float64(rate)))

					start := time.Now()
					require.True(t, get(late.mark(ctx), rt, providerURL), c.name)
					waited.add(c.name, cell, time.Since(start).Seconds()*float64(rate))
					require.Zero(t, tally(provider.Arrivals(), throttled), c.name)
				})
			}
		}
	}
}

const (
	busyTenants, lightTenants = 40, 10

	// equalShare is the cost that each busy tenant is due in the span measured.
	// Each has more than that waiting.
	equalShare = 200
)

func fairShares(t *testing.T, tab *table) {
	gap := tab.row("Largest gap between a busy tenant's share and an equal one", percent, atMost(0.05))
	var seed uint64
	for _, rate := range []int{400, 2000} {
		for _, mixed := range []bool{false, true} {
			for range 2 {
				seed++
				cell := fmt.Sprintf("%d/s, costs mixed within a tenant: %v, seed %d", rate, mixed, seed)
				tab.cell(t, everyone, func(t *testing.T, c contender) {
					gap.add(c.name, cell, largestGap(t, c, rate, tenantBacklogs(seed, mixed)))
				})
			}
		}
	}
}

// tenantBacklogs returns the costs of each tenant's calls, the busy tenants first.
func tenantBacklogs(seed uint64, mixed bool) [][]int {
	random, backlogs := seeded(seed), make([][]int, busyTenants+lightTenants)
	for i := range backlogs {
		total, cost := equalShare*5/4+random.IntN(2*equalShare), 1+random.IntN(5)
		if i >= busyTenants {
			total = 1 + random.IntN(equalShare/4)
		}
		for ; total > 0; total -= cost {
			if mixed {
				cost = 1 + random.IntN(5)
			}
			backlogs[i] = append(backlogs[i], cost)
		}
	}
	return backlogs
}

func largestGap(t *testing.T, c contender, rate int, backlogs [][]int) float64 {
	provider := transporttest.New(transporttest.Config{})
	rt := c.build(t, setup{base: provider, rate: rate, tune: func(h *transport.Host) { h.Capacity = 50_000 }})
	var wg sync.WaitGroup
	for tenant, costs := range backlogs {
		ctx := queue.WithTenant(t.Context(), strconv.Itoa(tenant))
		for _, cost := range costs {
			wg.Go(func() { get(queue.WithCost(ctx, cost), rt, fmt.Sprintf("%s/%d/%d", providerURL, tenant, cost)) })
		}
		synctest.Wait()
	}
	wg.Wait()

	served, due := make([]float64, busyTenants), busyTenants*equalShare
	for _, a := range provider.Arrivals() {
		var tenant, cost int
		_, err := fmt.Sscanf(a.Path, "/%d/%d", &tenant, &cost)
		require.NoError(t, err)
		if tenant < busyTenants && due > 0 {
			served[tenant] += float64(cost)
			due -= cost
		}
	}
	return math.Max(slices.Max(served)-equalShare, equalShare-slices.Min(served)) / equalShare
}

func slowRoute(t *testing.T, tab *table) {
	waited := tab.row("Longest wait on another route, inside the host's limit", seconds, atMost(0))
	unused := tab.row("Calls' worth of the host's allowance unused, with a backlog on another route", count, atMost(0))
	const span = 20 * time.Second
	var seed uint64
	for _, rate := range []int{20, 100, 500} {
		for _, slowRate := range []int{1, 3, 5} {
			seed++
			if tab.skipsNext() {
				continue
			}
			cell := fmt.Sprintf("host %d/s, route %d/s, seed %d", rate, slowRate, seed)
			beside := func(burst int, others func(*testing.T, http.RoundTripper, *transporttest.Provider)) {
				synctest.Test(t, func(t *testing.T) {
					provider := transporttest.New(transporttest.Config{})
					rt := buildSluice(t, setup{base: provider, rate: rate, burst: burst, tune: func(h *transport.Host) {
						h.Routes = map[string]transport.Route{"GET /slow": {Limit: throttle.Leaky(slowRate, time.Second)}}
					}})
					var wg sync.WaitGroup
					defer wg.Wait()
					wg.Go(func() { batch(t.Context(), rt, providerURL+"/slow", 60*slowRate, 60*slowRate) })
					synctest.Wait()
					others(t, rt, provider)
				})
			}

			beside(5, func(t *testing.T, rt http.RoundTripper, _ *transporttest.Provider) {
				waits := make(chan time.Duration, rate*int(span.Seconds()))
				offer(rate/2, span, seed, func() {
					start := time.Now()
					if get(t.Context(), rt, providerURL+"/other") {
						waits <- time.Since(start)
					}
				})
				require.Len(t, waits, cap(waits)/2)
				close(waits)
				var longest time.Duration
				for wait := range waits {
					longest = max(longest, wait)
				}
				waited.add(sluice, cell, longest.Seconds())
			})

			beside(0, func(t *testing.T, rt http.RoundTripper, provider *transporttest.Provider) {
				allowance, end := rate*int(span.Seconds()), time.Now().Add(span)
				require.Zero(t, batch(t.Context(), rt, providerURL+"/other", allowance, 50))
				unused.add(sluice, cell, float64(allowance)-tally(provider.Arrivals(), func(a transporttest.Arrival) bool { return a.Time.Before(end) }))
			})
		}
	}
}
