package benchmarks

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/sony/gobreaker/v2"

	play "github.com/sluice/sluice/internal/scenario"
)

func init() {
	register("outage-batch", "Nothing configured; a batch meets an outage of 30 s", batchInOutage)
	register("outage-charges", "Nothing configured; charges with deadlines meet an outage of two minutes", chargesInOutage)
	register("outage-endpoint", "Nothing configured; one endpoint is down, and another is well", endpointDown)
	register("outage-noise", "Nothing configured; a fifth of attempts fail at random", scatteredFailures)
}

// outageContenders are a client that retries, a circuit breaker that refuses, and Sluice.
var outageContenders = []contender{harmContenders[0], {"gobreaker", buildGobreaker}, sluiceAlone[0]}

var errServer = errors.New("the server failed")

// buildGobreaker is one breaker for the host, with its defaults. A 5xx counts as a failure.
//
//nolint:bodyclose // The responses are passed on.
func buildGobreaker(_ testing.TB, s setup) http.RoundTripper {
	breaker := gobreaker.NewCircuitBreaker[*http.Response](gobreaker.Settings{})
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := breaker.Execute(func() (*http.Response, error) {
			resp, err := s.base.RoundTrip(req)
			if err == nil && resp.StatusCode >= http.StatusInternalServerError {
				err = errServer
			}
			return resp, err
		})
		if resp != nil {
			return resp, nil
		}
		return nil, err
	})
}

// eachOutageClient runs one cell for each contender. Every cell has a seed of its own.
func eachOutageClient(t *testing.T, tab *table, seed *uint64, latency time.Duration, name string,
	measure func(who, cell string, client play.Client, c play.Conditions),
) {
	*seed++
	cell, conditions := fmt.Sprintf("%s, latency %v, seed %d", name, latency, *seed), play.Conditions{Latency: latency, Seed: *seed}
	tab.cell(t, outageContenders, func(t *testing.T, c contender) {
		measure(c.name, cell, func(base http.RoundTripper) http.RoundTripper { return c.build(t, setup{base: base}) }, conditions)
	})
}

func batchInOutage(t *testing.T, tab *table) {
	safe := tab.row("Safe calls that failed, with 4 workers or more", count, atMost(0))
	safeOfFew := tab.row("Safe calls that failed, with one worker", count, atMost(0))
	unsafe := tab.row("Unsafe calls that failed, less one for each worker", count, atMost(60))
	repeated := tab.row("Unsafe calls that were sent twice", count, atMost(0))
	recovery := tab.row("From the outage's end until safe calls pass", seconds, atMost(5))
	var seed uint64
	for _, fault := range []play.Fault{play.Unavailable, play.FailsFast, play.Resets} {
		o := play.Outage{Fault: fault, Length: 30 * time.Second}
		for _, workers := range []int{1, 4, 32, 300} {
			for _, latency := range []time.Duration{20 * ms, 200 * ms, time.Second} {
				for _, endpoints := range []int{1, 12} {
					name := fmt.Sprintf("%s, %d workers, %d endpoints", fault.Name, workers, endpoints)
					eachOutageClient(t, tab, &seed, latency, name, func(who, cell string, client play.Client, c play.Conditions) {
						f := o.Batch(client, c, http.MethodGet, workers, endpoints)
						if workers == 1 {
							safeOfFew.add(who, cell, float64(f.Failed))
						} else {
							safe.add(who, cell, float64(f.Failed))
						}
						if f.Recovery < time.Hour { // otherwise the whole batch had failed by then
							recovery.add(who, cell, f.Recovery.Seconds())
						}
						f = o.Batch(client, c, http.MethodPost, workers, endpoints)
						unsafe.add(who, cell, float64(f.Failed-workers))
						repeated.add(who, cell, float64(f.Repeated))
					})
				}
			}
		}
	}
}

func chargesInOutage(t *testing.T, tab *table) {
	unknown := tab.row("Attempts with an unknown outcome, when it fails", count, atMost(80))
	hung := tab.row("The same when it hangs, less those in flight", count, atMost(80))
	recovery := tab.row("From the outage's end until charges pass", seconds, atMost(5))
	var seed uint64
	for _, fault := range []play.Fault{play.Unavailable, play.FailsFast, play.Resets, play.Hangs} {
		o := play.Outage{Fault: fault, Length: 2 * time.Minute}
		for _, rate := range []int{2, 15, 50} {
			for _, latency := range []time.Duration{50 * ms, 300 * ms} {
				for _, deadline := range []time.Duration{time.Second, 3 * time.Second, 10 * time.Second} {
					name := fmt.Sprintf("%s, %d/s, deadline %v", fault.Name, rate, deadline)
					eachOutageClient(t, tab, &seed, latency, name, func(who, cell string, client play.Client, c play.Conditions) {
						f := o.Charges(client, c, rate, deadline)
						if fault.Name == play.Hangs.Name {
							hung.add(who, cell, float64(f.Reached)-float64(rate)*deadline.Seconds())
						} else {
							unknown.add(who, cell, float64(f.Reached))
						}
						recovery.add(who, cell, min(f.Recovery, 10*time.Second).Seconds())
					})
				}
			}
		}
	}
}

func endpointDown(t *testing.T, tab *table) {
	reached := tab.row("Attempts that reached the dead one, for each call to it", percent, atMost(0.01))
	succeeded := tab.row("Calls to the other that succeeded", percent, atLeast(0.995))
	prompt := tab.row("Calls to the other that waited under 300 ms", percent, atLeast(0.99))
	var seed uint64
	for _, fault := range []play.Fault{play.Unavailable, play.FailsFast, play.Resets} {
		for _, rates := range [][2]int{{200, 200}, {200, 2}, {400, 20}} {
			for _, latency := range []time.Duration{10 * ms, 50 * ms, 200 * ms} {
				name := fmt.Sprintf("%s, %d/s and %d/s", fault.Name, rates[0], rates[1])
				eachOutageClient(t, tab, &seed, latency, name, func(who, cell string, client play.Client, c play.Conditions) {
					f := fault.EndpointDown(client, c, rates[0], rates[1])
					reached.add(who, cell, float64(f.Reached)/float64(60*rates[0]))
					succeeded.add(who, cell, f.Succeeded)
					prompt.add(who, cell, f.Prompt)
				})
			}
		}
	}
}

const overPlainClient = "Calls that succeeded, over a plain client's"

func scatteredFailures(t *testing.T, tab *table) {
	succeeded := tab.row(overPlainClient, percent, atLeast(0.99))
	prompt := tab.row("Calls that waited under 300 ms", percent, higherIsBetter)
	var seed uint64
	for _, fault := range []play.Fault{play.Unavailable, play.FailsFast} {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			for _, rate := range []int{5, 100} {
				for _, latency := range []time.Duration{10 * ms, 200 * ms, 5 * time.Second} {
					name := fmt.Sprintf("%s, %d %ss a second", fault.Name, rate, method)
					eachOutageClient(t, tab, &seed, latency, name, func(who, cell string, client play.Client, c play.Conditions) {
						plain := fault.Scattered(func(base http.RoundTripper) http.RoundTripper { return base }, c, 0.2, method, rate)
						f := fault.Scattered(client, c, 0.2, method, rate)
						succeeded.add(who, cell, f.Succeeded/plain.Succeeded)
						prompt.add(who, cell, f.Prompt)
					})
				}
			}
		}
	}
}
