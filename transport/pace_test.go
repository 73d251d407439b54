package transport_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// paceRig is a Transport over a provider that takes 50 ms to answer.
type paceRig struct {
	*transport.Transport
	provider *transporttest.Provider
	failed   atomic.Int64
}

func paceOver(t *testing.T, h transport.Host, cfg transporttest.Config) *paceRig {
	t.Helper()
	cfg.Latency = func() time.Duration { return 50 * ms }
	provider, config := transporttest.New(cfg), only(h)
	config.Base = provider
	return &paceRig{Transport: mustNew(t, config), provider: provider}
}

func paceGet(rt http.RoundTripper, url string) bool {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return false
	}
	resp, err := rt.RoundTrip(req)
	if err != nil {
		return false
	}
	resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}

// work shares n calls, each to a URL of its own, among workers, and returns how long they took.
func (r *paceRig) work(n, workers int) time.Duration {
	start := time.Now()
	var taken atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for i := taken.Add(1); i <= int64(n); i = taken.Add(1) {
				if !paceGet(r, fmt.Sprintf("%s/items/%d", api, i)) {
					r.failed.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return time.Since(start)
}

func (r *paceRig) refusals() (n int) {
	for _, a := range r.provider.Arrivals() {
		if a.Throttled {
			n++
		}
	}
	return n
}

func (r *paceRig) learned() float64 { return r.Stats()["api.test"].LearnedRate }

func TestPaceIsLearnedFrom429s(t *testing.T) {
	for name, c := range map[string]struct {
		host     transport.Host
		provider transporttest.Config
		within   time.Duration // 1,200 calls at 10 a second
		refusals int
	}{
		"bucket":         {provider: transporttest.Config{Limit: transporttest.Bucket(10, sec, 10)}, within: 122 * sec, refusals: 18},
		"no burst":       {provider: transporttest.Config{Limit: transporttest.Bucket(10, sec, 1)}, within: 128 * sec, refusals: 25},
		"window":         {provider: transporttest.Config{Limit: transporttest.FixedWindow(10, sec)}, within: 128 * sec, refusals: 30},
		"only hints":     {provider: transporttest.Config{Limit: transporttest.Bucket(10, sec, 10), RetryAfter: true}, within: 124 * sec, refusals: 24},
		"a minute, bare": {provider: transporttest.Config{Limit: transporttest.SlidingWindow(600, time.Minute)}, within: 124 * sec, refusals: 30},
		"told too much": {
			transport.Host{Limit: throttle.Leaky(11, sec)},
			transporttest.Config{Limit: transporttest.Bucket(10, sec, 2)}, 124 * sec, 10,
		},
	} {
		bubble(t, name, func(t *testing.T) {
			r := paceOver(t, c.host, c.provider)
			assert.Less(t, r.work(1200, 10), c.within)
			assert.LessOrEqual(t, r.refusals(), c.refusals)
			assert.Zero(t, r.failed.Load())
		})
	}
}

func TestPaceFollowsAChangingLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := paceOver(t, transport.Host{}, transporttest.Config{})
		for _, rate := range []int{20, 5, 15} {
			r.provider.SetLimit(transporttest.Bucket(rate, sec, rate))
			r.work(70*rate, 10)
			assert.InEpsilon(t, rate, r.learned(), 0.25)
		}
		assert.Zero(t, r.failed.Load())
	})
}

// Without a pace, the end of each pause would release the whole backlog, and use up its attempts.
func TestPaceCarriesABacklogThroughHintedWindows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := paceOver(t, transport.Host{MaxWait: time.Hour}, transporttest.Config{Limit: transporttest.FixedWindow(50, time.Minute), RetryAfter: true})
		assert.Less(t, r.work(400, 400), 9*time.Minute)
		assert.LessOrEqual(t, r.refusals(), 350+12)
		assert.Zero(t, r.failed.Load())
	})
}

func TestPaceLetsGoAfterAStray429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := paceOver(t, transport.Host{}, transporttest.Config{})
		r.provider.Ban(ms)
		assert.InDelta(t, 0.42, r.work(1, 1).Seconds(), 0.07, "two trips and a backoff")
		time.Sleep(5 * sec)
		assert.Equal(t, 50*ms, r.work(100, 100))
		assert.Zero(t, r.learned())
	})
}

func TestPaceLeavesABanToThePause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := paceOver(t, transport.Host{Limit: throttle.Leaky(10, sec)}, transporttest.Config{RetryAfter: true})
		r.provider.Ban(6 * sec)
		r.work(20, 20)
		arrivals := r.provider.Arrivals()
		refusals := r.refusals()
		require.LessOrEqual(t, refusals, 5, "the first call, and tests of how wide the ban is")
		require.Len(t, arrivals, 20+refusals)
		for i := refusals + 1; i < len(arrivals); i++ {
			assert.Equal(t, 100*ms, arrivals[i].Time.Sub(arrivals[i-1].Time))
		}
	})
}

func TestPaceSetsAsideURLsThatAlwaysGet429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := paceOver(t, transport.Host{}, transporttest.Config{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path == "/locked" {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})})
		var wg sync.WaitGroup
		for i := range 90 {
			wg.Go(func() {
				time.Sleep(time.Duration(i) * sec / 3)
				assert.False(t, paceGet(r, fmt.Sprint(api, "/locked?id=", i)))
			})
		}
		assert.Less(t, r.work(1200, 2), 33*sec, "30 s if left alone")
		assert.Zero(t, r.failed.Load())
		wg.Wait()
	})
}

func TestPaceDropsOnThrottled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, err := queue.New(queue.Config{})
		require.NoError(t, err)
		run := func(n int, result error) time.Duration {
			start := time.Now()
			for range n {
				err := q.Do(t.Context(), func(context.Context) error {
					time.Sleep(10 * ms)
					return result
				})
				assert.Equal(t, result == nil, err == nil)
			}
			return time.Since(start)
		}
		require.Equal(t, 2*sec, run(200, nil))
		run(1, queue.Throttled(errors.New("slow down"), 0))
		assert.Greater(t, run(10, nil), 125*ms)
		run(1000, nil)
		assert.Equal(t, 2*sec, run(200, nil))
	})
}

// Backoff alone would get five bursts' worth through, and fail the rest.
func TestPaceIsLearnedFromNginx(t *testing.T) {
	nginx := testserver.StartNginx(t, testserver.NginxConfig{Rate: 200, Burst: 20, NoDelay: true, Status: http.StatusTooManyRequests})
	rt := mustNew(t, transport.Config{Base: nginx.Transport()})
	var wg sync.WaitGroup
	for range 160 {
		wg.Go(func() { assert.True(t, paceGet(rt, nginx.URL)) })
	}
	wg.Wait()
}
