package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// forecast returns the wait of a call that must not be refused.
func (r *rig) forecast(ctx context.Context, line string) time.Duration {
	r.t.Helper()
	wait, err := r.Forecast(request(ctx, line))
	require.NoError(r.t, err)
	return wait
}

func (r *rig) foreseenRefusal(ctx context.Context, line string, reason error) queue.Error {
	r.t.Helper()
	_, err := r.Forecast(request(ctx, line))
	require.ErrorIs(r.t, err, reason)
	refusal, _ := errors.AsType[*queue.Error](err)
	return *refusal
}

func TestForecastIsTheWaitThatTheCallThenHas(t *testing.T) {
	type mark = func(context.Context) context.Context
	each := throttle.Leaky(10, sec)
	keyed := func(key string) mark {
		return func(ctx context.Context) context.Context { return transport.WithKey(ctx, key) }
	}
	spend := func(ctx context.Context) context.Context { return tokens(ctx, 60) }
	for name, tc := range map[string]struct {
		cfg         transport.Config
		answers     []reply
		before      int // calls, each marked with theirs
		theirs, own mark
		want        time.Duration
	}{
		"a new host":      {cfg: only(transport.Host{Limit: each})},
		"a backlog":       {cfg: only(transport.Host{Limit: each}), before: 5, want: 500 * ms},
		"a route":         {cfg: only(transport.Host{Routes: routes{"GET /": {Limit: each}}}), before: 5, want: 500 * ms},
		"units":           {cfg: only(transport.Host{Limit: throttle.Token(10, sec, 100).Of("tokens")}), before: 2, theirs: spend, own: spend, want: 8 * sec},
		"another key":     {cfg: only(transport.Host{Limit: each}), before: 5, theirs: keyed("a"), own: keyed("b")},
		"Overall":         {cfg: only(transport.Host{Overall: each}), before: 5, theirs: keyed("a"), own: keyed("b"), want: 500 * ms},
		"Total":           {cfg: transport.Config{Total: transport.Total{Limit: each}}, before: 5, theirs: keyed("a"), own: keyed("b"), want: 500 * ms},
		"a pause":         {cfg: only(transport.Host{MaxAttempts: 1}), answers: []reply{retryAfter("7"), ok200}, before: 1, want: 7 * sec},
		"a learned quota": {answers: []reply{spentQuota(20), ok200}, before: 1, want: 20 * sec},
		"a high priority": {cfg: only(transport.Host{Limit: each}), before: 5, want: 100 * ms, own: func(ctx context.Context) context.Context {
			return queue.WithPriority(ctx, queue.High)
		}},
	} {
		bubble(t, name, func(t *testing.T) {
			marked := func(m mark) context.Context {
				if m == nil {
					return t.Context()
				}
				return m(t.Context())
			}
			r := newRig(t, tc.cfg, tc.answers...)
			defer r.crowd(marked(tc.theirs), tc.before, "GET /")()
			wait := r.forecast(marked(tc.own), "GET /")
			assert.InDelta(t, tc.want, wait, float64(tc.want/20))
			assert.InDelta(t, wait, r.do(marked(tc.own), "GET /").at, float64(wait/20))
		})
	}
}

func spentQuota(seconds int) reply {
	return status(200, "X-RateLimit-Limit", "100", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", strconv.Itoa(seconds))
}

func TestForecastIsTheRefusalThatTheCallThenGets(t *testing.T) {
	each := throttle.Leaky(1, sec)
	for name, tc := range map[string]struct {
		cfg    transport.Config
		key    string
		cost   int
		reason error
	}{
		"MaxWait":   {only(transport.Host{Limit: each, MaxWait: 1500 * ms}), "", 1, queue.ErrTooLate},
		"Capacity":  {only(transport.Host{Limit: each, Capacity: 2}), "", 1, queue.ErrFull},
		"cost":      {only(transport.Host{Limit: throttle.Token(1, sec, 5)}), "", 6, queue.ErrCost},
		"MaxQueues": {transport.Config{Hosts: hosts{"*": {Limit: each}}, MaxQueues: 1}, "new", 1, queue.ErrFull},
		"a cap":     {transport.Config{Hosts: hosts{"*": {Limit: throttle.Daily(2, time.UTC)}}, Store: memstore.New()}, "", 1, queue.ErrCapSpent},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, tc.cfg)
			defer func() { assert.NoError(t, r.Shutdown(t.Context())) }()
			defer r.crowd(t.Context(), 2, "GET /")()
			ctx := queue.WithCost(transport.WithKey(t.Context(), tc.key), tc.cost)
			foreseen := r.foreseenRefusal(ctx, "GET /", tc.reason)
			assert.Equal(t, r.do(ctx, "GET /").refused(t, tc.reason, 0), foreseen)
		})
	}
}

func TestForecastLeavesNoTrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{MaxQueues: 1, Store: memstore.New(), Hosts: hosts{"*": {
			Limit: throttle.All(throttle.Window(1, time.Hour), throttle.Daily(1, time.UTC)), Overall: throttle.Window(1, time.Hour),
		}}})
		for i := range 20 {
			assert.Zero(t, r.forecast(t.Context(), fmt.Sprintf("GET https://%d.test/", i%10)))
		}
		assert.Empty(t, r.Stats())
		assert.Empty(t, r.events)
		r.do(t.Context(), "GET https://0.test/").answered(t, 200, 0)

		before := r.Stats()
		r.foreseenRefusal(t.Context(), "GET https://0.test/", queue.ErrCapSpent)
		assert.Equal(t, before, r.Stats())
		require.NoError(t, r.Shutdown(t.Context()))
		r.foreseenRefusal(t.Context(), "GET https://0.test/", queue.ErrClosed)
	})
}

func TestForecastStartsNoTestOfAQuota(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{}, spentQuota(30), ok200)
		r.get()
		assert.InDelta(t, 30*sec, r.forecast(queue.WithMaxWait(t.Context(), sec), "GET /"), float64(sec))
		assert.InDelta(t, 30*sec, r.get().at, float64(sec), "a patient call should still wait for the reset")
	})
}

func TestForecastRefusesForAQuotaThatHasProvedItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttled := spentQuota(30).with(func(resp *http.Response) { resp.StatusCode = 429 })
		r := hostRig(t, transport.Host{MaxAttempts: 1}, spentQuota(30), throttled)
		hurried := queue.WithMaxWait(t.Context(), 5*sec)
		r.get()
		r.do(hurried, "GET /").answered(t, 429, 0)
		assert.InDelta(t, 30*sec, r.forecast(t.Context(), "GET /"), float64(sec))
		r.until(2 * sec)
		foreseen := r.foreseenRefusal(hurried, "GET /", queue.ErrTooLate)
		assert.Equal(t, foreseen.HeldBy, r.do(hurried, "GET /").refused(t, queue.ErrTooLate, 2*sec).HeldBy)
	})
}

func TestForecastEstimatesTheWaitForASlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxInFlight: 2}, ok200.after(sec))
		r.get()
		defer r.crowd(t.Context(), 6, "GET /")()
		r.foreseenRefusal(queue.WithMaxWait(t.Context(), queue.NoWait), "GET /", queue.ErrTooLate)
		assert.Equal(t, 3*sec, r.forecast(t.Context(), "GET /"))
		r.get().answered(t, 200, 5*sec)
	})
}

func TestForecastSaysThatAHostIsDownUntilItsNextTestIsDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 1}, ok200, status(503))
		for range 30 {
			r.get()
		}
		hurried := queue.WithMaxWait(t.Context(), queue.NoWait)
		r.foreseenRefusal(hurried, "GET /", queue.ErrDown)
		wait := r.forecast(t.Context(), "GET /")
		require.Positive(t, wait)
		time.Sleep(wait)
		assert.Zero(t, r.forecast(hurried, "GET /"), "or a caller who always asks first would never test the host")
	})
}

func TestForecastKnowsWhatOtherProcessesHaveSpent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := transport.Config{Store: memstore.New(), Hosts: hosts{
			"capped.test": {Routes: routes{"GET /costly": {Limit: throttle.Daily(100, time.UTC).Of("tokens")}}},
			"window.test": {Limit: throttle.Window(1, time.Minute)},
			"bucket.test": {Limit: throttle.Token(10, sec, 100).Of("tokens")},
			"paused.test": {NoLearning: true, MaxAttempts: 1},
		}}
		other, fresh := newRig(t, cfg, ok200, ok200, ok200, retryAfter("30")), newRig(t, cfg)
		other.do(tokens(t.Context(), 70), "GET https://capped.test/costly")
		other.do(t.Context(), "GET https://window.test/")
		other.do(tokens(t.Context(), 90), "GET https://bucket.test/")
		other.do(t.Context(), "GET https://paused.test/")
		require.NoError(t, other.Shutdown(t.Context()))

		assert.Zero(t, fresh.forecast(tokens(t.Context(), 30), "GET https://capped.test/costly"))
		refusal := fresh.foreseenRefusal(tokens(t.Context(), 31), "GET https://capped.test/costly", queue.ErrCapSpent)
		assert.Equal(t, 24*time.Hour, refusal.RetryAfter)
		assert.InDelta(t, time.Minute, fresh.forecast(t.Context(), "GET https://window.test/"), float64(sec))
		assert.InDelta(t, 4*sec, fresh.forecast(tokens(t.Context(), 50), "GET https://bucket.test/"), float64(ms))
		assert.Equal(t, 30*sec, fresh.forecast(t.Context(), "GET https://paused.test/"))
		fresh.foreseenRefusal(within(t, sec), "GET https://paused.test/", queue.ErrTooLate)
	})
}

func TestForecastKnowsOfAPauseThatAnotherProcessOrdered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := transport.Config{Store: memstore.New(), Hosts: hosts{"api.test": {}}}
		other, fresh := newRig(t, cfg), newRig(t, cfg)
		require.NoError(t, other.Pause(t.Context(), "api.test", time.Hour))
		assert.InDelta(t, time.Hour, fresh.forecast(queue.WithMaxWait(t.Context(), queue.Forever), "GET /"), float64(sec))
		assert.Equal(t, queue.HeldByManualPause, fresh.foreseenRefusal(t.Context(), "GET /", queue.ErrTooLate).HeldBy)
		require.NoError(t, errors.Join(other.Shutdown(t.Context()), fresh.Shutdown(t.Context())))
	})
}

// A silentStore answers only when its context ends.
type silentStore struct{}

func (silentStore) Policy() throttle.Policy { return throttle.Policy{Timeout: sec} }

func (silentStore) Spend(ctx context.Context, _ throttle.Request) (throttle.Reply, error) {
	<-ctx.Done()
	return throttle.Reply{}, ctx.Err()
}

func TestForecastNeedsItsStoreOnlyForACap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{Store: silentStore{}, Hosts: hosts{"capped.test": {Limit: throttle.Daily(1, time.UTC)}}})
		_, err := r.Forecast(request(cancelledAfter(t, 10*ms), "GET /"))
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, 10*ms, r.now())
		assert.Zero(t, r.forecast(t.Context(), "GET /"))
		r.foreseenRefusal(t.Context(), "GET https://capped.test/", queue.ErrStore)
	})
}

func TestForecastEstimatesFromTheBodyAndLeavesItToBeSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const body = `{"model":"m","max_tokens":600}`
		host := preset.OpenAI()
		host.Limit = throttle.Token(100, sec, 5000).Of("tokens")
		r := hostRig(t, host)
		post := func(body io.Reader) *http.Request {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, api+"/v1/responses", body)
			require.NoError(t, err)
			return req
		}
		for range 8 {
			r.send(post(strings.NewReader(body)))
		}
		// A proxy's request has a length and no GetBody. A stream has neither, and so spends another allowance.
		inMemory, proxied, stream := post(strings.NewReader(body)), post(io.MultiReader(strings.NewReader(body))), post(io.MultiReader(strings.NewReader(body)))
		proxied.ContentLength = int64(len(body))
		for range 2 {
			for req, want := range map[*http.Request]time.Duration{inMemory: 4 * sec, proxied: 4 * sec, stream: 0} {
				wait, err := r.Forecast(req)
				require.NoError(t, err)
				assert.Equal(t, want, wait)
			}
		}
		r.send(proxied).answered(t, 200, 4*sec)
		r.send(inMemory)
		r.send(stream)
		require.Len(t, r.attempts, 11)
		for _, a := range r.attempts {
			assert.JSONEq(t, body, a.body)
		}
	})
}

func TestForecastLosesNothingOfABodyThatStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, preset.OpenAI())
		body, w := io.Pipe()
		go func() {
			fmt.Fprint(w, "first ")
			time.Sleep(time.Minute)
			fmt.Fprint(w, "second")
			assert.NoError(t, w.Close())
		}()
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, api, body)
		require.NoError(t, err)
		req.ContentLength = int64(len("first second"))
		_, err = r.Forecast(req)
		require.NoError(t, err)
		assert.Equal(t, sec, r.now())
		r.send(req).answered(t, 200, time.Minute)
		assert.Equal(t, "first second", r.attempts[0].body)
	})
}

func TestForecastsMayRunBesideCallsAndUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := func(n int) transport.Config {
			return only(transport.Host{Limit: throttle.Leaky(n, sec), Overall: throttle.Leaky(2*n, sec), Routes: routes{"GET /": {}}})
		}
		first := cfg(100)
		first.Store = memstore.New()
		r := newRig(t, first)
		var wg sync.WaitGroup
		for i := range 60 {
			ctx := transport.WithKey(t.Context(), strconv.Itoa(i%7))
			wg.Go(func() { assert.NoError(t, r.do(ctx, "GET /").err) })
			wg.Go(func() { assert.NoError(t, r.Update(cfg(100+i))) })
			wg.Go(func() {
				wait, err := r.Forecast(request(ctx, "GET /"))
				assert.NoError(t, err)
				assert.Less(t, wait, sec)
			})
		}
		wg.Wait()
	})
}

func TestForecastOfNoURLIsAnError(t *testing.T) {
	_, err := mustNew(t, transport.Config{}).Forecast(new(http.Request))
	assert.ErrorContains(t, err, "no URL")
}
