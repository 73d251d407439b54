package transporttest_test

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// A call has a credential, and a body of so many bytes.
type call struct {
	path, who string
	size      int
}

type answer struct {
	status int
	header http.Header
	body   string
	err    error
}

func (c call) send(ctx context.Context, p *transporttest.Provider) answer {
	req := httptest.NewRequestWithContext(ctx, http.MethodPost, "https://api.test"+cmp.Or(c.path, "/"), strings.NewReader(strings.Repeat("x", c.size)))
	req.Header.Set("Authorization", c.who)
	resp, err := p.RoundTrip(req)
	if err != nil {
		return answer{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, resp.Header, string(body), err}
}

func bodySize(r *http.Request) int {
	body, _ := io.ReadAll(r.Body)
	return len(body)
}

var byCredential = transport.KeyByHeader("Authorization")

func perMinute(n int) transporttest.Limit { return transporttest.SlidingWindow(n, time.Minute) }

func TestRulesRefuseOnlyTheCallsThatExceedThem(t *testing.T) {
	type rules = []transporttest.Rule
	type step struct {
		at time.Duration
		call
		retryAfter string // empty if the call passes
	}
	for name, tc := range map[string]struct {
		limit transporttest.Limit
		rules rules
		steps []step
	}{
		"each credential has its own": {rules: rules{{Limit: perMinute(1), Key: byCredential}}, steps: []step{
			{call: call{who: "a"}}, {call: call{who: "b"}}, {call: call{who: "a"}, retryAfter: "60"},
		}},
		"credentials may be unequal": {
			rules: rules{{Limit: perMinute(1), Key: byCredential, KeyLimit: func(key string) transporttest.Limit {
				return map[string]transporttest.Limit{"big": perMinute(2)}[key]
			}}},
			steps: []step{
				{call: call{who: "big"}}, {call: call{who: "big"}}, {call: call{who: "big"}, retryAfter: "60"},
				{call: call{who: "other"}}, {call: call{who: "other"}, retryAfter: "60"},
			},
		},
		"a route covers its paths alone": {rules: rules{{Limit: perMinute(1), Route: "POST /search/"}}, steps: []step{
			{call: call{path: "/search/code"}}, {call: call{path: "/search/users"}, retryAfter: "60"},
			{call: call{path: "/search"}}, {call: call{path: "/orders"}},
		}},
		"a refused call spends under no limit": {limit: perMinute(2), rules: rules{{Limit: perMinute(1), Key: byCredential}}, steps: []step{
			{call: call{who: "a"}}, {call: call{who: "a"}, retryAfter: "60"},
			{at: 30 * time.Second, call: call{who: "b"}}, {at: 30 * time.Second, call: call{who: "c"}, retryAfter: "30"},
			{at: time.Minute, call: call{who: "c"}},
		}},
		"a window waits until it has forgotten enough tokens": {rules: rules{{Limit: perMinute(100), Cost: bodySize}}, steps: []step{
			{call: call{size: 30}}, {at: 10 * time.Second, call: call{size: 60}},
			{at: 20 * time.Second, call: call{size: 40}, retryAfter: "40"}, {at: 20 * time.Second, call: call{size: 41}, retryAfter: "50"},
			{at: 20 * time.Second, call: call{size: 10}}, {at: 20 * time.Second}, {at: time.Minute, call: call{size: 30}},
		}},
		"a bucket waits until it has enough tokens": {rules: rules{{Limit: transporttest.Bucket(10, time.Second, 100), Cost: bodySize}}, steps: []step{
			{call: call{size: 90}}, {call: call{size: 50}, retryAfter: "4"}, {at: 4 * time.Second, call: call{size: 50}},
		}},
		"a call larger than the limit never passes": {rules: rules{{Limit: perMinute(100), Cost: bodySize}}, steps: []step{
			{call: call{size: 101}, retryAfter: "60"}, {at: time.Hour, call: call{size: 101}, retryAfter: "60"},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, start := transporttest.New(transporttest.Config{Limit: tc.limit, Rules: tc.rules, RetryAfter: true}), time.Now()
				for i, s := range tc.steps {
					time.Sleep(s.at - time.Since(start))
					got := s.send(t.Context(), p)
					assert.Equal(t, s.retryAfter, got.header.Get("Retry-After"), "step %d", i)
					assert.Equal(t, s.retryAfter == "", got.status == http.StatusOK, "step %d", i)
				}
			})
		})
	}
}

func TestEachFuncAndTheHandlerGetTheWholeBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := transporttest.New(transporttest.Config{
			Limit: transporttest.Bucket(10, time.Minute, 10), Headers: transporttest.QuotaHeaders(""),
			Rules: []transporttest.Rule{{
				Limit: transporttest.Bucket(100, time.Minute, 100), Cost: bodySize, Headers: transporttest.QuotaHeaders("tokens"),
				Key: func(r *http.Request) string { assert.Equal(t, 4, bodySize(r)); return "" },
			}},
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }),
		})
		got := call{size: 4}.send(t.Context(), p)
		assert.Equal(t, "xxxx", got.body)
		assert.Subset(t, got.header, http.Header{
			"X-Ratelimit-Limit": {"10"}, "X-Ratelimit-Remaining": {"9"}, "X-Ratelimit-Reset": {"6"},
			"X-Ratelimit-Limit-Tokens": {"100"}, "X-Ratelimit-Remaining-Tokens": {"96"}, "X-Ratelimit-Reset-Tokens": {"2.4s"},
		})
	})
}

func TestInFlightFreesASlotWhenItsCallIsAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := transporttest.New(transporttest.Config{Limit: transporttest.InFlight(2), Latency: fixed(100 * ms)})
		var wg sync.WaitGroup
		for _, at := range []time.Duration{0, 50 * ms, 60 * ms, 110 * ms, 120 * ms, 155 * ms} {
			wg.Go(func() { time.Sleep(at); get(t, p) })
		}
		wg.Wait()
		var throttled []bool
		for _, a := range p.Arrivals() {
			throttled = append(throttled, a.Throttled)
		}
		assert.Equal(t, []bool{false, false, true, false, true, false}, throttled)
	})
}

func TestOutageFailsCallsAndSpendsNothing(t *testing.T) {
	for name, tc := range map[string]struct {
		fault    transporttest.Fault
		status   int
		err      error
		took     time.Duration
		arrivals int
	}{
		"unavailable": {transporttest.Unavailable, 503, nil, 20 * ms, 1},
		"unreachable": {transporttest.Unreachable, 0, syscall.ECONNREFUSED, 0, 0},
		"hanging":     {transporttest.Hanging, 0, io.ErrUnexpectedEOF, time.Second, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, start := transporttest.New(transporttest.Config{Limit: perMinute(1), Latency: fixed(20 * ms)}), time.Now()
				p.Outage(time.Second, tc.fault)
				got := call{}.send(t.Context(), p)
				require.ErrorIs(t, got.err, tc.err)
				assert.Equal(t, tc.status, got.status)
				assert.Equal(t, tc.took, time.Since(start))

				time.Sleep(time.Second - tc.took)
				assert.Equal(t, 1, accepted(t, p, 1))
				calls := p.Calls()
				require.Len(t, calls, tc.arrivals+1)
				assert.Equal(t, tc.arrivals > 0, calls[0].Failed)
				assert.False(t, calls[tc.arrivals].Failed)
			})
		})
	}
}

func TestAHangingCallEndsWithItsContextOrTheOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := transporttest.New(transporttest.Config{}), time.Now()
		p.Outage(time.Hour, transporttest.Hanging)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, call{}.send(ctx, p).err, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { p.Outage(0, transporttest.Hanging) })
		require.ErrorIs(t, call{}.send(t.Context(), p).err, io.ErrUnexpectedEOF)
		assert.Equal(t, 2*time.Second, time.Since(start))
	})
}

func TestUnreachableDropsTheConnectionOnLoopback(t *testing.T) {
	p := transporttest.New(transporttest.Config{})
	server := httptest.NewServer(p)
	defer server.Close()
	p.Outage(time.Hour, transporttest.Unreachable)
	_, err := server.Client().Get(server.URL) //nolint:bodyclose // There is no response.
	require.Error(t, err)
	assert.Empty(t, p.Arrivals())
}

func TestCallsKeepHeadersAsTheyArrived(t *testing.T) {
	p := transporttest.New(transporttest.Config{
		Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { r.Header.Set("Authorization", "the handler's") }),
	})
	call{path: "/orders?page=2", who: "a"}.send(t.Context(), p)
	p.Calls()[0].Header.Set("Authorization", "the test's")
	assert.Equal(t, []transporttest.Call{{Arrival: p.Arrivals()[0], RawQuery: "page=2", Header: http.Header{"Authorization": {"a"}}}}, p.Calls())
}

func TestRefusalAnswersInPlaceOfThe429(t *testing.T) {
	p := transporttest.New(transporttest.Config{
		Refusal: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "ThrottlingException", http.StatusBadRequest)
		}),
	})
	p.Ban(time.Hour)
	got := call{}.send(t.Context(), p)
	assert.Equal(t, http.StatusBadRequest, got.status)
	assert.Equal(t, "ThrottlingException\n", got.body)
}

func TestBadSettingsPanic(t *testing.T) {
	with := func(r transporttest.Rule) *transporttest.Provider {
		return transporttest.New(transporttest.Config{Rules: []transporttest.Rule{r}})
	}
	assert.Panics(t, func() { transporttest.InFlight(0) })
	assert.Panics(t, func() { with(transporttest.Rule{Route: "search"}) })
	assert.Panics(t, func() { with(transporttest.Rule{}).Outage(time.Second, 503) })
	assert.Panics(t, func() {
		call{}.send(t.Context(), with(transporttest.Rule{Cost: func(*http.Request) int { return -1 }}))
	})
}
