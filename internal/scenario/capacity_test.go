package scenario

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestCallsBehindANarrowHoldLeaveRoomForOthers(t *testing.T) {
	const capacity = 40
	banned := refuse(http.StatusTooManyRequests, time.Minute)
	report := func(i int) request { return request{role: doomed, target: withID("GET /v1/reports", i)} }
	for name, c := range map[string]struct {
		rule   rule
		next   func(int) request
		routes map[string]transport.Route
	}{
		"a dead endpoint":     {rule: Unavailable.rule, next: report},
		"a banned credential": {rule: banned, next: same(request{role: doomed, target: "GET /v1/orders", user: 1})},
		"many banned credentials": {rule: banned, next: func(i int) request {
			return request{role: doomed, target: "GET /v1/reports", user: 1 + i%30}
		}},
		"a slow route": {rule: func(*call, *answer) {}, next: report, routes: map[string]transport.Route{
			"GET /v1/reports/": {Limit: throttle.Leaky(1, time.Second)},
		}},
	} {
		inBubble(t, name, func(t *testing.T) {
			mostWaiting := 0
			var rt *transport.Transport
			client := func(base http.RoundTripper) http.RoundTripper {
				rt = sluice(t, transport.Host{Capacity: capacity, Limit: throttle.Leaky(100, time.Second), Routes: c.routes})(base).(*transport.Transport)
				return rt
			}
			r := newRun(client, Conditions{})
			r.provide(only(isDoomed, c.rule))
			r.steady(5, 20*time.Second, same(request{target: "GET /v1/orders"}))
			r.steady(20, 20*time.Second, c.next)
			for second := range 10 {
				r.sleepUntil(time.Duration(10+second) * time.Second)
				for range 10 { // All but one have to wait for the host's limit.
					r.start(request{target: "GET /v1/orders"})
				}
				time.Sleep(time.Millisecond)
				mostWaiting = max(mostWaiting, rt.Stats()["api.example.com"].Waiting)
			}
			f := r.figures()
			t.Log(f)
			atLeast(t, "share of the other calls that succeeded", f.Succeeded, 1)
			assert.InDelta(t, capacity, mostWaiting, 1, "the queue is full, and no more than that")
		})
	}
}
