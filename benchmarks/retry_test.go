package benchmarks

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	register("retry-ban", "The provider bans for 6 s, with Retry-After, while 300 calls wait", ban)
	register("retry-charge", "A POST without a key: the provider charges, then answers 5xx", chargeThenFail)
	register("retry-outage", "The provider answers 500 to all of a batch", outage)
}

func ban(t *testing.T, tab *table) {
	sent := tab.row("Calls sent into the ban", count, lowerIsBetter)
	knowing := tab.row("Of those, sent after the first 429 came back", count, atMost(0))
	failed := tab.row("Calls that failed", count, atMost(0))
	for _, rate := range []int{10, 20, 40} {
		for _, latency := range []time.Duration{3 * ms, 40 * ms, 220 * ms} {
			for _, from := range []time.Duration{510 * ms, 1337 * ms} {
				cell := fmt.Sprintf("%d/s, latency %v, ban at %v", rate, latency, from)
				tab.cell(t, everyone, func(t *testing.T, c contender) {
					provider := transporttest.New(transporttest.Config{RetryAfter: true, Latency: around(latency, 0, 0)})
					time.AfterFunc(from, func() { provider.Ban(6 * time.Second) })
					n := 300 + int(from.Seconds()*float64(rate))
					failed.add(c.name, cell, float64(batch(t.Context(), c.build(t, setup{base: provider, rate: rate}), providerURL, n, n)))

					arrivals := provider.Arrivals()
					first := slices.IndexFunc(arrivals, throttled)
					require.NotEqual(t, -1, first, "%s never met the ban", c.name)
					known := arrivals[first].Time.Add(latency)
					sent.add(c.name, cell, tally(arrivals, throttled))
					knowing.add(c.name, cell, tally(arrivals, func(a transporttest.Arrival) bool { return a.Throttled && a.Time.After(known) }))
				})
			}
		}
	}
}

func answering(status int) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, http.StatusText(status), status) })
}

func chargeThenFail(t *testing.T, tab *table) {
	charges := tab.row("Charges for one POST", count, atMost(1))
	seen := tab.row("Answers that reached the caller", count, atLeast(1))
	for _, status := range []int{500, 502, 503, 504} {
		for _, latency := range []time.Duration{0, 200 * ms, 5 * time.Second} {
			cell := fmt.Sprintf("status %d, latency %v", status, latency)
			tab.cell(t, everyone, func(t *testing.T, c contender) {
				provider := transporttest.New(transporttest.Config{Latency: around(latency, 0, 0), Handler: answering(status)})
				req := newRequest(t.Context(), http.MethodPost, providerURL+"/v1/charges", strings.NewReader("amount=500"))
				answers := 0.0
				if send(c.build(t, setup{base: provider, rate: 20}), req) == status {
					answers++
				}
				charges.add(c.name, cell, float64(len(provider.Arrivals())))
				seen.add(c.name, cell, answers)
			})
		}
	}
}

func outage(t *testing.T, tab *table) {
	all := tab.row("Attempts for each call", count, lowerIsBetter)
	attempts := tab.row("The same, less one test for each 4 s of the outage", count, atMost(1.2))
	var seed uint64
	for _, rate := range []int{20, 100} {
		for _, n := range []int{100, 300, 1000} {
			for _, workers := range []int{10, n} {
				for _, latency := range []time.Duration{5 * ms, 200 * ms} {
					seed++
					cell := fmt.Sprintf("%d/s, %d calls, %d workers, latency %v, seed %d", rate, n, workers, latency, seed)
					tab.cell(t, everyone, func(t *testing.T, c contender) {
						provider := transporttest.New(transporttest.Config{Latency: around(latency, 0.5, seed), Handler: answering(500)})
						start := time.Now()
						batch(t.Context(), c.build(t, setup{base: provider, rate: rate}), providerURL, n, workers)
						require.NotEmpty(t, provider.Arrivals(), "%s sent nothing at %s", c.name, cell)
						arrivals, tests := float64(len(provider.Arrivals())), time.Since(start).Seconds()/4
						all.add(c.name, cell, arrivals/float64(n))
						attempts.add(c.name, cell, (arrivals-tests)/float64(n))
					})
				}
			}
		}
	}
}
