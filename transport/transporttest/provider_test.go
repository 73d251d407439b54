package transporttest_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

const (
	ms  = time.Millisecond
	url = "https://pay.example.com/v1/charges"
)

func get(t *testing.T, p *transporttest.Provider) (int, http.Header) {
	t.Helper()
	resp, err := (&http.Client{Transport: p}).Get(url)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	return resp.StatusCode, resp.Header
}

// accepted sends n calls in turn and counts those that pass.
func accepted(t *testing.T, p *transporttest.Provider, n int) int {
	t.Helper()
	passed := 0
	for range n {
		if status, _ := get(t, p); status == http.StatusOK {
			passed++
		}
	}
	return passed
}

func fixed(d time.Duration) func() time.Duration { return func() time.Duration { return d } }

func TestLimits(t *testing.T) {
	type step struct {
		at         time.Duration
		change     *transporttest.Limit
		sent, pass int
	}
	for name, tc := range map[string]struct {
		limit transporttest.Limit
		steps []step
	}{
		"none": {steps: []step{{sent: 100, pass: 100}}},
		"a bucket refills up to its burst": {transporttest.Bucket(2, time.Second, 6), []step{
			{sent: 7, pass: 6}, {at: time.Second, sent: 3, pass: 2}, {at: time.Hour, sent: 7, pass: 6},
		}},
		"a bucket forgives rounding and no more": {transporttest.Bucket(3, time.Second, 1), []step{
			{sent: 2, pass: 1}, {at: 333_333_300, sent: 1}, {at: 333_333_333, sent: 2, pass: 1},
		}},
		"a fixed window resets on the clock": {transporttest.FixedWindow(5, time.Second), []step{
			{at: 900 * ms, sent: 6, pass: 5}, {at: time.Second - 1, sent: 1}, {at: time.Second, sent: 6, pass: 5},
		}},
		"a sliding window forgets call by call": {transporttest.SlidingWindow(5, time.Second), []step{
			{sent: 2, pass: 2}, {at: 900 * ms, sent: 6, pass: 3}, {at: time.Second, sent: 6, pass: 2}, {at: 1900 * ms, sent: 6, pass: 3},
		}},
		"a changed bucket keeps its level": {transporttest.Bucket(2, time.Second, 4), []step{
			{sent: 4, pass: 4},
			{at: time.Second, change: new(transporttest.Bucket(10, time.Second, 20)), sent: 9, pass: 2},
			{at: 2 * time.Second, sent: 19, pass: 10},
			{at: time.Hour, change: new(transporttest.Bucket(1, time.Second, 3)), sent: 9, pass: 3},
		}},
		"a changed window keeps its count": {transporttest.SlidingWindow(4, time.Second), []step{
			{sent: 3, pass: 3},
			{change: new(transporttest.SlidingWindow(2, time.Second)), sent: 1},
			{change: new(transporttest.SlidingWindow(5, time.Second)), sent: 5, pass: 2},
			{change: new(transporttest.Bucket(1, time.Second, 3)), sent: 5, pass: 3},
			{change: &transporttest.Limit{}, sent: 50, pass: 50},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start, p := time.Now(), transporttest.New(transporttest.Config{Limit: tc.limit})
				for i, s := range tc.steps {
					time.Sleep(time.Until(start.Add(s.at)))
					if s.change != nil {
						p.SetLimit(*s.change)
					}
					assert.Equal(t, s.pass, accepted(t, p, s.sent), "step %d", i)
				}
			})
		})
	}
}

func TestBadLimitNamesTheCause(t *testing.T) {
	assert.PanicsWithValue(t, "transporttest: a limit of 5 per 1s, 0 at once: all must be positive",
		func() { transporttest.Bucket(5, time.Second, 0) })
}

func TestQuotaAndRetryAfter(t *testing.T) {
	// Calls arrive at 1 s, 2 s and 2.5 s.
	for name, tc := range map[string]struct {
		limit transporttest.Limit
		want  []transporttest.Quota
		hint  string
	}{
		"bucket": {transporttest.Bucket(1, 10*time.Second, 2), []transporttest.Quota{
			{Limit: 2, Remaining: 1, Reset: 10000 * ms}, {Limit: 2, Reset: 19000 * ms}, {Limit: 2, Reset: 18500 * ms, RetryAfter: 8500 * ms},
		}, "9"},
		"fixed": {transporttest.FixedWindow(2, 10*time.Second), []transporttest.Quota{
			{Limit: 2, Remaining: 1, Reset: 9000 * ms}, {Limit: 2, Reset: 8000 * ms}, {Limit: 2, Reset: 7500 * ms, RetryAfter: 7500 * ms},
		}, "8"},
		"sliding": {transporttest.SlidingWindow(2, 10*time.Second), []transporttest.Quota{
			{Limit: 2, Remaining: 1, Reset: 10000 * ms}, {Limit: 2, Reset: 10000 * ms}, {Limit: 2, Reset: 9500 * ms, RetryAfter: 8500 * ms},
		}, "9"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var quotas []transporttest.Quota
				p := transporttest.New(transporttest.Config{Limit: tc.limit, RetryAfter: true, Headers: func(h http.Header, q transporttest.Quota) {
					quotas = append(quotas, q)
					h.Set("Seen", "yes")
				}})
				var hints []string
				for _, gap := range []time.Duration{time.Second, time.Second, 500 * ms} {
					time.Sleep(gap)
					_, header := get(t, p)
					assert.Equal(t, "yes", header.Get("Seen"))
					hints = append(hints, header.Get("Retry-After"))
				}
				assert.Equal(t, tc.want, quotas)
				assert.Equal(t, []string{"", "", tc.hint}, hints)
			})
		})
	}
}

func TestBanRefusesWithoutSpending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(1, time.Hour, 2)})
		p.Ban(6 * time.Second)
		time.Sleep(6*time.Second - 1)
		status, header := get(t, p)
		assert.Equal(t, http.StatusTooManyRequests, status)
		assert.NotContains(t, header, "Retry-After")
		time.Sleep(time.Nanosecond)
		assert.Equal(t, 2, accepted(t, p, 3))
	})
}

type countedBody struct {
	io.Reader
	closes int
}

func (b *countedBody) Close() error { b.closes++; return nil }

func TestCallerWhoHangsUp(t *testing.T) {
	for name, tc := range map[string]struct {
		patience, took time.Duration
		arrivals       int
		err            error
	}{
		"in transit":     {5 * ms, 5 * ms, 0, context.DeadlineExceeded},
		"after arriving": {50 * ms, 50 * ms, 1, context.DeadlineExceeded},
		"never":          {time.Hour, 110 * ms, 1, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				handled := 0
				p := transporttest.New(transporttest.Config{
					Transit: fixed(10 * ms), Latency: fixed(100 * ms),
					Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { handled++; r.Body.Close() }),
				})
				ctx, cancel := context.WithTimeout(t.Context(), tc.patience)
				defer cancel()
				start, body := time.Now(), &countedBody{Reader: strings.NewReader("amount=5")}
				req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, body)
				require.NoError(t, err)

				resp, err := p.RoundTrip(req)
				if err == nil {
					resp.Body.Close()
				}
				require.ErrorIs(t, err, tc.err)
				assert.Equal(t, tc.took, time.Since(start))
				assert.Equal(t, 1, body.closes)
				assert.Equal(t, tc.arrivals, handled)
				require.Len(t, p.Arrivals(), tc.arrivals)
				for _, a := range p.Arrivals() {
					assert.Equal(t, transporttest.Arrival{Time: start.Add(10 * ms), Method: "POST", Host: "pay.example.com", Path: "/v1/charges"}, a)
				}
			})
		})
	}
}

func TestBodyThatFailsIsAnError(t *testing.T) {
	broken := errors.New("disk gone")
	client := &http.Client{Transport: transporttest.New(transporttest.Config{})}
	_, err := client.Post(url, "text/plain", iotest.ErrReader(broken)) //nolint:bodyclose // There is no response.
	require.ErrorIs(t, err, broken)
}

func TestSameInMemoryAndOnLoopback(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /echo/{id}", func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusCreated)
		_, err := io.Copy(w, r.Body)
		assert.NoError(t, err)
	})
	mux.HandleFunc("POST /drop", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })

	for _, loopback := range []bool{false, true} {
		p := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(1, time.Hour, 6), Handler: mux})
		client, base := &http.Client{Transport: p}, "http://pay.example.com"
		if loopback {
			server := httptest.NewServer(p)
			t.Cleanup(server.Close)
			client, base = server.Client(), server.URL
		}

		_, err := client.Post(base+"/drop", "text/plain", http.NoBody) //nolint:bodyclose // There is no response.
		require.Error(t, err)

		var wg sync.WaitGroup
		answers := make([]string, 7)
		for i := range answers {
			wg.Go(func() {
				resp, err := client.Post(base+"/echo/1", "text/plain", strings.NewReader("hello"))
				if !assert.NoError(t, err) {
					return
				}
				defer resp.Body.Close()
				body, err := io.ReadAll(resp.Body)
				assert.NoError(t, err)
				answers[i] = resp.Status[:4] + strings.TrimSpace(string(body))
			})
		}
		wg.Wait()
		const ok, refused = "201 hello", "429 Too Many Requests"
		assert.ElementsMatch(t, []string{ok, ok, ok, ok, ok, refused, refused}, answers, "loopback: %v", loopback)
		assert.Len(t, p.Arrivals(), 8)
	}
}
