package transport_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestCallInsideItsLimitAllocatesLittleOrNothing(t *testing.T) {
	bucket := throttle.Token(1000, sec, 1000)
	limit := func(l throttle.Limit) transport.Config { return only(transport.Host{Limit: l}) }
	for _, tc := range []struct {
		name   string
		cfg    transport.Config
		url    string
		answer []string
		most   float64
	}{
		{name: "zero Config"},
		{name: "Leaky", cfg: limit(throttle.Leaky(1000, sec))},
		{name: "Token", cfg: limit(bucket)},
		{name: "Window", cfg: limit(throttle.Window(200, sec))},
		{name: "large Window", cfg: limit(throttle.Window(1e6, sec))},
		{name: "All, with units", cfg: limit(throttle.All(bucket, throttle.Window(1e6, sec).Of("tokens")))},
		{name: "wildcard and port", cfg: transport.Config{Hosts: hosts{"*.test": {Limit: bucket}}}, url: ":8443"},
		{name: "default port", cfg: limit(bucket), url: ":443"},
		{name: "Total", cfg: transport.Config{Total: transport.Total{Limit: bucket}}},
		{name: "OnEvent", cfg: transport.Config{OnEvent: func(context.Context, queue.Event) {}}},
		{name: "an ample quota", answer: []string{"X-RateLimit-Limit", "1000000", "X-RateLimit-Remaining", "999999", "X-RateLimit-Reset", "60"}},
		{name: "a key", cfg: only(transport.Host{Limit: bucket, Key: transport.KeyByHeader("Authorization")}), most: 2},
		{name: "a route", cfg: only(transport.Host{Limit: bucket, Routes: routes{"GET /v1/{kind}/{id}": {Limit: bucket}}}), most: 2},
		{name: "a route missed", cfg: only(transport.Host{Limit: bucket, Routes: routes{"POST /v1/charges": {}}}), most: 2},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			resp := &http.Response{StatusCode: http.StatusOK, Header: headers(append(tc.answer, "Date", newYear, "Content-Type", "text/plain")...), Body: http.NoBody}
			tc.cfg.Base = reply(func(*http.Request) (*http.Response, error) { return resp, nil })
			tr := mustNew(t, tc.cfg)
			ctx := queue.WithPriority(tokens(within(t, time.Hour), 5), queue.High)
			req := request(ctx, "GET "+api+tc.url+"/v1/charges/ch_1?expand=x", "Authorization", "Bearer x", "Accept", "*/*")
			// AllocsPerRun rounds down, so it is given many calls at a time.
			const calls = 300
			batch := func() {
				for range calls {
					time.Sleep(10 * ms)
					if _, err := tr.RoundTrip(req); err != nil { //nolint:bodyclose // it is NoBody
						t.Fatal(err)
					}
				}
			}
			for range 4 {
				batch() // a quota's history grows until it reaches its bound
			}
			// It also counts what other goroutines allocate meanwhile, so the least of two runs is judged.
			least := min(testing.AllocsPerRun(3, batch), testing.AllocsPerRun(3, batch))
			assert.LessOrEqual(t, least/calls, tc.most)
		})
	}
}

func TestKeepingAWriteFromBeingReplayedAllocatesLittle(t *testing.T) {
	resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	answer := reply(func(*http.Request) (*http.Response, error) { return resp, nil })
	direct := new(http.Transport)
	direct.RegisterProtocol("test", answer)
	for name, tc := range map[string]struct {
		base   http.RoundTripper
		header []string
		billed bool
		most   float64
	}{
		"keyed":                {answer, keyed, false, 0},
		"straight to net/http": {direct, nil, false, 3},
		"billed":               {direct, nil, true, 3},
		"through another base": {answer, nil, false, 9},
	} {
		req := request(t.Context(), "POST test://api.test/", tc.header...)
		allocs := func(rt http.RoundTripper) float64 {
			return testing.AllocsPerRun(100, func() { _, _ = rt.RoundTrip(req) }) //nolint:bodyclose // it is NoBody
		}
		added := allocs(mustNew(t, transport.Config{Base: tc.base, Hosts: hosts{"*": {Billed: tc.billed}}})) - allocs(tc.base)
		assert.LessOrEqual(t, added, tc.most, name)
	}
}
