package benchmarks

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	register("share-keys", "Four minutes' worth of prompts, over keys of 1,000,000, 450,000 and 100,000 tokens a minute", unequalKeys)
}

// A chooser picks one of the nth prompt's requests, which differ in their keys.
type chooser func(t *testing.T, sluice *transport.Transport, n int, choices []*http.Request) *http.Request

func inTurn(_ *testing.T, _ *transport.Transport, n int, choices []*http.Request) *http.Request {
	return choices[n%len(choices)]
}

func byForecast(t *testing.T, sluice *transport.Transport, _ int, choices []*http.Request) *http.Request {
	waits := make([]time.Duration, len(choices))
	for i, req := range choices {
		var err error
		waits[i], err = sluice.Forecast(req)
		assert.NoError(t, err)
	}
	return choices[slices.Index(waits, slices.Min(waits))]
}

func unequalKeys(t *testing.T, tab *table) {
	const prompts, allKeys, latency = 3100, 1_550_000, 200 * ms
	sizes := []int{1_000_000, 450_000, 100_000} // each key is its own size, as text
	number := func(s string) int { n, _ := strconv.Atoi(s); return n }
	tokensOf := func(r *http.Request) int { return number(r.Header.Get("Tokens")) }
	choosers := map[string]chooser{"The keys in turn": inTurn, sluice: byForecast}

	for _, configured := range []bool{true, false} {
		how := map[bool]string{true: "Limits set", false: "Limits learned from headers"}[configured]
		took := tab.row(how+": time over the shortest", count, atMost(1.1))
		excess := tab.row(how+": 429s in 100 calls", count, lowerIsBetter)
		for _, workers := range []int{16, 64, 256} {
			cell := fmt.Sprintf("%d workers", workers)
			tab.cell(t, []contender{{name: "The keys in turn"}, {name: sluice}}, func(t *testing.T, c contender) {
				host := transport.Host{Key: transport.KeyByHeader("X-Api-Key")}
				rule := transporttest.Rule{Key: host.Key, Cost: tokensOf, KeyLimit: func(key string) transporttest.Limit {
					return transporttest.Bucket(number(key), time.Minute, number(key))
				}}
				if configured {
					host.KeyLimit = func(key string) throttle.Limit {
						return throttle.Token(number(key), time.Minute, number(key)).Of("tokens")
					}
				} else {
					rule.Headers = transporttest.QuotaHeaders("tokens")
				}
				provider := transporttest.New(transporttest.Config{Rules: []transporttest.Rule{rule}, Latency: around(latency, 0.2, 1)})
				rt := newTransport(t, transport.Config{Base: provider, Hosts: everyHost(host)})

				start := time.Now()
				var next, total atomic.Int64
				var wg sync.WaitGroup
				for range workers {
					wg.Go(func() {
						for n := int(next.Add(1)); n <= prompts; n = int(next.Add(1)) {
							tokens := 500 + n%7*500
							total.Add(int64(tokens))
							ctx := queue.WithUnits(queue.WithMaxWait(t.Context(), queue.Forever), "tokens", tokens)
							var choices []*http.Request
							for _, size := range sizes {
								req := newRequest(ctx, http.MethodPost, providerURL, nil)
								req.Header = http.Header{"X-Api-Key": {strconv.Itoa(size)}, "Tokens": {strconv.Itoa(tokens)}}
								choices = append(choices, req)
							}
							assert.Equal(t, http.StatusOK, send(rt, choosers[c.name](t, rt, n, choices)))
						}
					})
				}
				wg.Wait()
				shortest := float64(total.Load()-allKeys)/allKeys + latency.Minutes() // each key starts full
				took.add(c.name, cell, time.Since(start).Minutes()/shortest)
				excess.add(c.name, cell, 100*tally(provider.Arrivals(), throttled)/prompts)
			})
		}
	}
}
