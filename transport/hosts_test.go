package transport_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// hourly passes one call, and no other within a test.
var hourly = transport.Host{Limit: throttle.Leaky(1, time.Hour)}

func TestMostSpecificHostWins(t *testing.T) {
	cfg := transport.Config{Hosts: hosts{}}
	for _, key := range []string{
		"*", "*.example.test", "*.eu.example.test", "API.Example.Test.", "api.example.test:8443",
		"tls.test:443", "plain.test:80", "127.0.0.1", "[::1]:8080", "2001:DB8::1", "under_score.test",
	} {
		cfg.Hosts[key] = hourly
	}
	for url, want := range map[string]string{
		"https://api.example.test/":        "api.example.test",
		"https://API.EXAMPLE.TEST./":       "api.example.test",
		"https://api.example.test:443/":    "api.example.test",
		"http://api.example.test:9000/":    "api.example.test",
		"https://u:p@api.example.test/":    "api.example.test",
		"https://api.example.test:8443/":   "api.example.test:8443",
		"https://Api.example.test.:8443/":  "api.example.test:8443",
		"https://www.example.test/":        "*.example.test",
		"https://a.b.example.test:8443/":   "*.example.test",
		"https://eu.example.test/":         "*.example.test",
		"https://a.eu.example.test/":       "*.eu.example.test",
		"https://example.test/":            "*",
		"https://notexample.test/":         "*",
		"https://api.example.test.x.test/": "*",
		"https://tls.test/":                "tls.test:443",
		"http://tls.test/":                 "*",
		"http://plain.test/":               "plain.test:80",
		"http://plain.test:/":              "plain.test:80",
		"http://127.0.0.1:9000/":           "127.0.0.1",
		"http://[0:0::1]:8080/":            "[::1]:8080",
		"http://[::1]/":                    "*",
		"https://[2001:db8:0::1]/":         "2001:db8::1",
		"https://under_score.test/":        "under_score.test",
	} {
		bubble(t, url, func(t *testing.T) {
			r := newRig(t, cfg)
			require.True(t, r.passes("GET "+url))
			assert.False(t, r.passes("GET "+url))
			assert.Equal(t, want, r.events[0].Pattern)
		})
	}
}

func TestWhichURLsShareAnAllowance(t *testing.T) {
	for _, tc := range []struct {
		key, a, b string
		shared    bool
	}{
		{"*", "https://a.test/", "https://A.test.:443/x", true},
		{"*", "http://a.test:8080/", "http://A.test.:8080/", true},
		{"*", "http://[::1]/", "http://[0::1]:80/", true},
		{"*", "https://a.test/", "https://b.test/", false},
		{"*", "https://a.test/", "https://a.test:8443/", false},
		{"*.a.test", "https://x.a.test/", "https://y.a.test/", false},
		{"a.test", "https://a.test/", "http://a.test:8080/", true},
		{"bücher.test", "https://bücher.test/", "https://BÜCHER.test/", true},
	} {
		bubble(t, fmt.Sprint(tc), func(t *testing.T) {
			r := newRig(t, transport.Config{Hosts: hosts{tc.key: hourly}})
			require.True(t, r.passes("GET "+tc.a))
			assert.Equal(t, tc.shared, !r.passes("GET "+tc.b))
		})
	}
}

func TestRoutesMatchAsAServeMuxDoes(t *testing.T) {
	host := transport.Host{Routes: routes{
		"POST /v1/charges": {}, "POST /v1/charges/{id}": {}, "GET /v1/files/": {}, "/v1/any": {}, "GET /{$}": {},
	}}
	for line, want := range map[string]string{
		"POST /v1/charges":          "POST /v1/charges",
		"POST /v1/charges?expand=x": "POST /v1/charges",
		"POST //v1/./charges":       "POST /v1/charges",
		"POST /v1/charges/ch_1":     "POST /v1/charges/{id}",
		"POST /v1/charges/a%2Fb":    "POST /v1/charges/{id}",
		"POST /v1/charges/a/b":      "",
		"GET /v1/charges":           "",
		"GET /v1/files/a/b":         "GET /v1/files/",
		"HEAD /v1/files/a":          "GET /v1/files/",
		"DELETE /v1/any":            "/v1/any",
		"GET " + api:                "GET /{$}",
	} {
		bubble(t, line, func(t *testing.T) {
			r := hostRig(t, host)
			r.do(t.Context(), line).answered(t, 200, 0)
			assert.Equal(t, want, r.events[0].Route)
		})
	}
	bubble(t, "an empty method is GET", func(t *testing.T) {
		r, req := hostRig(t, host), request(t.Context(), "GET /v1/files/a")
		req.Method = ""
		r.send(req).answered(t, 200, 0)
		assert.Equal(t, "GET /v1/files/", r.events[0].Route)
	})
}

func TestRouteLimitAddsToItsHosts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(10, sec), Routes: routes{"/slow": {Limit: throttle.Leaky(1, sec)}}})
		slow, other := r.crowd(t.Context(), 3, "GET /slow"), r.crowd(t.Context(), 2, "GET /other")
		for i, res := range other() {
			res.answered(t, 200, time.Duration(i+1)*100*ms)
		}
		for i, res := range slow() {
			res.answered(t, 200, time.Duration(i)*sec)
		}
	})
}

func TestContextsCostWinsOverTheRoutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec), Routes: routes{"/dear": {Cost: 5}}})
		r.do(t.Context(), "GET /dear")
		r.do(queue.WithCost(t.Context(), 2), "GET /dear")
		r.get()
		assert.Equal(t, times{0, 5 * sec, 7 * sec}, r.sent())
	})
}

func TestKeysSplitAHost(t *testing.T) {
	bubble(t, "not unless asked", func(t *testing.T) {
		r := hostRig(t, hourly)
		assert.True(t, r.passes("GET /", "Authorization", "a"))
		assert.False(t, r.passes("GET /", "Authorization", "b"))
	})
	bubble(t, "by header, or by context, which wins", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: hourly.Limit, Key: transport.KeyByHeader("x-account")})
		for _, first := range []bool{true, false} {
			assert.Equal(t, first, r.passes("GET /", "X-Account", "a"))
			assert.Equal(t, first, r.passes("GET /", "X-Account", "b"))
			assert.Equal(t, first, r.passes("GET /"))
		}
		r.do(transport.WithKey(t.Context(), "c"), "GET /", "X-Account", "a").answered(t, 200, 0)
		r.do(transport.WithKey(t.Context(), "a"), "GET /", "X-Account", "d").refused(t, queue.ErrTooLate, 0)
		r.do(transport.WithKey(t.Context(), ""), "GET /", "X-Account", "d").refused(t, queue.ErrTooLate, 0)
	})
	bubble(t, "by a header that an SDK wrote straight into the map", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: hourly.Limit, Key: transport.KeyByHeader("x-api-key")})
		for _, account := range []string{"a", "b"} {
			req := request(t.Context(), "GET /")
			req.Header = http.Header{"x-api-key": {account}}
			r.send(req).answered(t, 200, 0)
		}
	})
}

func TestKeyLimit(t *testing.T) {
	host := transport.Host{Limit: throttle.Leaky(1, sec), KeyLimit: func(key string) throttle.Limit {
		return map[string]throttle.Limit{"gold": throttle.Leaky(10, sec), "SECRET": throttle.Leaky(0, sec)}[key]
	}}
	for key, gap := range map[string]time.Duration{"gold": 100 * ms, "unknown": sec} {
		bubble(t, key, func(t *testing.T) {
			hostRig(t, host).crowd(transport.WithKey(t.Context(), key), 2, "GET /")()[1].answered(t, 200, gap)
		})
	}
	bubble(t, "a bad one is an error, and never no limit", func(t *testing.T) {
		r := hostRig(t, host)
		err := r.do(transport.WithKey(t.Context(), "SECRET"), "POST /").err
		require.ErrorContains(t, err, `host "api.test": KeyLimit`)
		assert.NotContains(t, err.Error(), "SECRET")
		assert.Empty(t, r.sent())
	})
}

func TestQueueIsEvictedOnlyWhenIdleRefilledAndNotPaused(t *testing.T) {
	for _, tc := range []struct {
		name   string
		limit  throttle.Limit
		answer reply
	}{
		{"leaky", throttle.Leaky(1, 10*sec), ok200},
		{"token", throttle.Token(1, 10*sec, 3), ok200},
		{"window", throttle.Window(3, 10*sec), ok200},
		{"paused", throttle.Leaky(1, ms), retryAfter("10")},
		{"in flight", throttle.Leaky(1, ms), ok200.after(10 * sec)},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := newRig(t, transport.Config{MaxQueues: 1, Hosts: hosts{"*": once(transport.Host{Limit: tc.limit})}}, tc.answer, ok200)
			r.begin(t.Context(), "GET https://a.test/")
			r.until(9 * sec)
			refusal := r.do(t.Context(), "POST https://b.test/").refused(t, queue.ErrFull, 9*sec)
			assert.Equal(t, "MaxQueues", refusal.Setting)
			assert.Equal(t, "b.test", refusal.Host)
			assert.Positive(t, refusal.RetryAfter)
			r.until(10*sec + 10*ms)
			r.do(t.Context(), "GET https://b.test/").answered(t, 200, r.now())
			assert.NotContains(t, r.Stats(), "a.test")
		})
	}
}

func TestWhatCountsAgainstMaxQueues(t *testing.T) {
	bubble(t, "keys do", func(t *testing.T) {
		r := newRig(t, transport.Config{MaxQueues: 2, Hosts: hosts{"api.test": hourly}})
		r.do(transport.WithKey(t.Context(), "a"), "GET /").answered(t, 200, 0)
		r.do(transport.WithKey(t.Context(), "b"), "GET /").answered(t, 200, 0)
		r.do(transport.WithKey(t.Context(), "c"), "GET /").refused(t, queue.ErrFull, 0)
	})
	bubble(t, "hosts with no limit do not", func(t *testing.T) {
		r := newRig(t, transport.Config{MaxQueues: 1, Hosts: hosts{"*.limited.test": hourly}}, ok200.after(sec))
		limited := r.begin(t.Context(), "GET https://a.limited.test/")
		for i := range 20 {
			defer r.begin(t.Context(), fmt.Sprintf("GET https://h%d.test/", i))()
		}
		limited().answered(t, 200, sec)
		assert.Len(t, r.sent(), 21)
	})
	bubble(t, "nor do they lose a pause to make room", func(t *testing.T) {
		r := newRig(t, transport.Config{MaxQueues: 1, Hosts: hosts{"*.limited.test": hourly}}, retryAfter("300"), ok200)
		r.get().answered(t, 429, 0)
		r.until(sec)
		assert.True(t, r.passes("GET https://a.limited.test/"))
		assert.True(t, r.passes("GET https://other.test/"))
		assert.False(t, r.passes("GET /"))
	})
	bubble(t, "a debt settled after eviction is still owed", func(t *testing.T) {
		r := newRig(t, transport.Config{MaxQueues: 1, Hosts: hosts{"*": {Limit: throttle.Token(10, sec, 10).Of("tokens")}}})
		ctx, receipt := queue.Track(queue.WithUnits(t.Context(), "tokens", 10))
		r.do(ctx, "GET /")
		r.until(2 * sec)
		r.do(t.Context(), "GET https://other.test/").answered(t, 200, 2*sec)
		receipt.Settle("tokens", 50)
		r.do(ctx, "GET /").answered(t, 200, 6*sec)
	})
}

func TestTotalBindsAllHosts(t *testing.T) {
	each := func(r *rig, n int) (calls []func() result) {
		for i := range n {
			calls = append(calls, r.begin(r.t.Context(), fmt.Sprintf("POST https://h%d.test/", i)))
		}
		return calls
	}
	bubble(t, "Limit and Capacity", func(t *testing.T) {
		calls := each(newRig(t, transport.Config{Total: transport.Total{Limit: throttle.Leaky(1, sec), Capacity: 3}}), 4)
		assert.Equal(t, "Total.Capacity", calls[3]().refused(t, queue.ErrFull, 0).Setting)
		for i, call := range calls[:3] {
			call().answered(t, 200, time.Duration(i)*sec)
		}
	})
	bubble(t, "MaxInFlight", func(t *testing.T) {
		r := newRig(t, transport.Config{Total: transport.Total{MaxInFlight: 2}}, ok200.after(sec))
		for i, call := range each(r, 5) {
			call().answered(t, 200, time.Duration(i/2+1)*sec)
		}
	})
	bubble(t, "a call that waits for its host takes none of it", func(t *testing.T) {
		r := newRig(t, transport.Config{
			Total: transport.Total{Limit: throttle.Token(1, time.Minute, 3), MaxInFlight: 1},
			Hosts: hosts{"api.test": {Limit: throttle.Leaky(1, 10*sec)}},
		})
		slow := r.crowd(t.Context(), 2, "GET /")
		r.do(t.Context(), "GET https://other.test/").answered(t, 200, 0)
		slow()[1].answered(t, 200, 10*sec)
	})
	bubble(t, "one host's pause holds no other", func(t *testing.T) {
		r := newRig(t, transport.Config{Total: transport.Total{Limit: throttle.Leaky(10, sec)}}, retryAfter("30"), ok200)
		paused := r.begin(t.Context(), "GET /")
		r.do(t.Context(), "GET https://other.test/").answered(t, 200, 100*ms)
		paused().answered(t, 200, 30*sec)
	})
}

func TestSchemeDecidesTheDefaultPortOnEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{Hosts: hosts{"api.test:443": {Limit: throttle.Leaky(1, time.Hour)}}})
		assert.True(t, r.passes("GET https://api.test/"))
		assert.True(t, r.passes("GET http://api.test/"))
		assert.False(t, r.passes("GET https://api.test/"))
	})
}
