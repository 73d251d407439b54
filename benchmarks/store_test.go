//go:build unix

package benchmarks

import (
	"fmt"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

func init() {
	register("store-speed", "Four instances share a high limit through Redis, 32 callers each", sharedSpeed)
	register("store-backlog", "Instances with a backlog share a leaky limit through Redis", sharedBacklog)
	register("store-pause", "One of four instances meets a Retry-After of 2 s", sharedPause)
	register("store-outage", "Four instances share a leaky limit, and Redis fails for 5 s", sharedOutage)
	register("store-file", "Calls inside a cap, each on disk before it leaves", fileSpeed)
}

// answersAtOnce allocates nothing, like the base of the other speed scenarios.
// Nobody here changes a response, so one serves all.
var answersAtOnce = roundTripFunc(func(*http.Request) (*http.Response, error) { return plainOK, nil })

var plainOK = &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}

func sharedSpeed(t *testing.T, tab *table) {
	addr := testserver.StartRedis(t).Addr
	for round := range 3 {
		for _, s := range sharers {
			fleet := s.fleet(t, 4, addr, answersAtOnce, 5_000_000, 5_000_000)
			busy(t, fleet, 32, func() {
				got, cell := measure(fleet, 2*time.Second), fmt.Sprint("round ", round+1)
				tab.row("Calls a second", count, atLeast(6).timesBestPeer()).add(s.name, cell, got.calls/got.seconds)
				tab.row("Script runs a call", count, lowerIsBetter).add(s.name, cell, got.runs/got.calls)
			})
		}
	}
}

func sharedBacklog(t *testing.T, tab *table) {
	for _, c := range []struct{ instances, callers, rate int }{{4, 32, 200}, {4, 32, 50}, {4, 32, 1000}, {40, 4, 200}} {
		for _, s := range sharers {
			fleet := s.fleet(t, c.instances, testserver.StartRedis(t).Addr, answersAtOnce, c.rate, 1)
			busy(t, fleet, c.callers, func() {
				got, cell := measure(fleet, 4*time.Second), fmt.Sprintf("%d instances, %d/s", c.instances, c.rate)
				tab.row("Share of the rate", percent, atLeast(0.97)).add(s.name, cell, got.calls/got.seconds/float64(c.rate))
				tab.row("Script runs a call", count, atMost(1.1)).add(s.name, cell, got.runs/got.calls)
				tab.row("The least served instance, against an equal share", percent, atLeast(0.8)).
					add(s.name, cell, got.least*float64(c.instances)/got.calls)
			})
		}
	}
}

// Only one instance is told, so the others can learn of the pause only through Redis.
func sharedPause(t *testing.T, tab *table) {
	for _, rate := range []int{50, 200} {
		for _, s := range sharers {
			provider := transporttest.New(transporttest.Config{RetryAfter: true})
			told := make(chan struct{}, 1)
			told <- struct{}{}
			base := roundTripFunc(func(req *http.Request) (*http.Response, error) {
				resp, err := provider.RoundTrip(req)
				if err == nil && resp.StatusCode == http.StatusTooManyRequests {
					select {
					case <-told:
					default:
						return answersAtOnce(req)
					}
				}
				return resp, err
			})
			fleet := s.fleet(t, 4, testserver.StartRedis(t).Addr, base, rate, 1)
			busy(t, fleet, 8, func() {
				time.Sleep(500 * ms)
				provider.Ban(2 * time.Second)
				time.Sleep(2500 * ms)
			})
			// A grant is for 30 ms ahead at most.
			granted := 1 + 0.03*float64(rate)
			tab.row(fmt.Sprintf("%d/s: calls sent into the pause", rate), count, atMost(granted)).
				add(s.name, "", tally(provider.Arrivals(), throttled)-1)
		}
	}
}

func sharedOutage(t *testing.T, tab *table) {
	const span = 5 * time.Second
	cut := func(fleet []*instance) {
		for _, on := range []bool{true, false} {
			for _, in := range fleet {
				in.cut.Store(on)
			}
			if on {
				time.Sleep(span)
			}
		}
	}
	for _, fault := range []struct {
		name string
		rate int
		run  func(*testserver.Redis, []*instance)
	}{
		{"frozen", 100, func(r *testserver.Redis, _ []*instance) { r.Freeze(); time.Sleep(span); r.Thaw() }},
		{"killed", 200, func(r *testserver.Redis, _ []*instance) { r.Kill(); time.Sleep(span); r.Restart() }},
		{"restarted empty", 50, func(r *testserver.Redis, _ []*instance) { r.Restart(); time.Sleep(span) }},
		{"cut off", 100, func(_ *testserver.Redis, fleet []*instance) { cut(fleet) }},
		{"one instance cut off", 100, func(_ *testserver.Redis, fleet []*instance) { cut(fleet[:1]) }},
	} {
		for _, s := range sharers {
			server, provider := testserver.StartRedis(t), transporttest.New(transporttest.Config{})
			fleet := s.fleet(t, 4, server.Addr, provider, fault.rate, 1)
			var from time.Time
			busy(t, fleet, 8, func() {
				time.Sleep(time.Second)
				from = time.Now()
				fault.run(server, fleet)
				time.Sleep(4 * time.Second)
			})
			arrivals, rate, cell := provider.Arrivals(), float64(fault.rate), fmt.Sprintf("%s, %d/s", fault.name, fault.rate)
			during := tally(arrivals, func(a transporttest.Arrival) bool { return a.Time.After(from) && a.Time.Sub(from) < span })
			tab.row("Share of the rate in the outage", percent, atLeast(0.7)).add(s.name, cell, during/span.Seconds()/rate)
			busiest := tab.row("Busiest second, against the limit", percent, atMost(1.1))
			if fault.name == "one instance cut off" { // the rest cannot know, so its share comes on top
				busiest = tab.row("The same with "+fault.name, percent, lowerIsBetter)
			}
			busiest.add(s.name, cell, float64(peak(arrivals, time.Second))/rate)
		}
	}
}

func fileSpeed(t *testing.T, tab *table) {
	for _, callers := range []int{1, 32} {
		store, err := filestore.Open(filepath.Join(t.TempDir(), "allowance"))
		require.NoError(t, err)
		fleet := []*instance{{RoundTripper: newTransport(t, transport.Config{
			Base: answersAtOnce, Store: store, Hosts: everyHost(transport.Host{Limit: throttle.Daily(ample, time.UTC)}),
		})}}
		busy(t, fleet, callers, func() {
			got := measure(fleet, time.Second)
			tab.row(fmt.Sprintf("Calls a second, %d at a time", callers), count, higherIsBetter).add(sluice, "", got.calls/got.seconds)
		})
	}
}
