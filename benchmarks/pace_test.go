package benchmarks

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
)

func init() {
	register("pace-nginx-burst", "Real nginx, limit_req with burst=2 nodelay; five seconds' worth of calls at its rate", func(t *testing.T, tab *table) {
		againstNginx(t, tab, testserver.NginxConfig{Burst: 2, NoDelay: true}, 0, 5.05)
	})
	register("pace-nginx-strict", "Real nginx, limit_req with no burst; five seconds' worth of calls at its rate", func(t *testing.T, tab *table) {
		againstNginx(t, tab, testserver.NginxConfig{}, 4, 5.6)
	})
	register("pace-rate", "A backlog paced at a high rate", highRates)
}

func againstNginx(t *testing.T, tab *table, cfg testserver.NginxConfig, most429s, limitSeconds float64) {
	cfg.Status = http.StatusTooManyRequests
	for _, cfg.Rate = range []int{20, 40, 60} {
		n := 5 * cfg.Rate
		cell := fmt.Sprintf("%d/s, %d calls", cfg.Rate, n)
		for _, c := range everyone {
			nginx := testserver.StartNginx(t, cfg)
			var refusals atomic.Int64
			wire := nginx.Transport()
			rt := c.build(t, setup{rate: cfg.Rate, base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
				resp, err := wire.RoundTrip(req)
				if err == nil && resp.StatusCode == cfg.Status {
					refusals.Add(1)
				}
				return resp, err
			})})

			start := time.Now()
			failed := batch(t.Context(), rt, nginx.URL, n, n)
			tab.row("Time", seconds, under(limitSeconds)).add(c.name, cell, time.Since(start).Seconds())
			tab.row("429s", count, atMost(most429s)).add(c.name, cell, float64(refusals.Load()))
			tab.row("Calls that failed", count, atMost(0)).add(c.name, cell, float64(failed))
		}
	}
}

func highRates(t *testing.T, tab *table) {
	for _, rate := range []int{500, 5000, 50000} {
		used := tab.row(fmt.Sprintf("%d/s: share of the rate", rate), percent, atLeast(0.97))
		ahead := tab.row(fmt.Sprintf("%d/s: furthest ahead of the rate, in any span", rate), seconds, atMost(0.002))
		for _, backlog := range []time.Duration{20 * ms, 100 * ms} {
			workers := int(backlog.Seconds() * float64(rate))
			for _, c := range everyone {
				left := departures(t, c, rate, workers)
				interval := time.Second / time.Duration(rate)
				cell := fmt.Sprintf("%d workers", workers)
				used.add(c.name, cell, float64(len(left)-1)*float64(interval)/float64(left[len(left)-1]-left[0]))
				ahead.add(c.name, cell, lead(left, interval).Seconds())
			}
		}
	}
}

// departures sends two seconds' worth of calls, and returns when each reached the base.
func departures(t *testing.T, c contender, rate, workers int) []time.Duration {
	left, start := make([]time.Duration, 2*rate), time.Now()
	var sent atomic.Int64
	rt := c.build(t, setup{rate: rate, base: roundTripFunc(func(*http.Request) (*http.Response, error) {
		left[sent.Add(1)-1] = time.Since(start)
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})})
	require.Zero(t, batch(t.Context(), rt, providerURL, len(left), workers), c.name)
	slices.Sort(left)
	return left
}

// lead is the least d for which every span T holds at most 1 + (T + d) / interval of the instants.
func lead(instants []time.Duration, interval time.Duration) time.Duration {
	var most, current time.Duration
	for i := 1; i < len(instants); i++ {
		current = max(0, current+interval-(instants[i]-instants[i-1]))
		most = max(most, current)
	}
	return most
}
