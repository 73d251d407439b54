package storetest_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

var quotaHeaders = transporttest.QuotaHeaders("")

var unavailable = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })

// job keeps so many callers busy in each process until the given time, and returns a count of the calls that fail.
func (r *rig) job(until time.Duration, callers int, pods ...pod) *atomic.Int64 {
	ctx, cancel := context.WithCancel(r.t.Context())
	time.AfterFunc(until-r.now(), cancel)
	failed, taken := new(atomic.Int64), new(atomic.Int64)
	for _, p := range pods {
		for range callers {
			r.workers.Go(func() {
				for ctx.Err() == nil {
					req, _ := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint("https://api.example.com/v1/accounts/17/items/", 1000+taken.Add(1)), nil)
					resp, err := p.RoundTrip(req)
					if err == nil {
						_ = resp.Body.Close()
					}
					if ctx.Err() == nil && (err != nil || resp.StatusCode != http.StatusOK) {
						failed.Add(1)
						time.Sleep(sec)
					}
				}
			})
		}
	}
	return failed
}

func served(provider *transporttest.Provider) (accepted, throttled int) {
	for _, a := range provider.Arrivals() {
		if a.Throttled {
			throttled++
		}
	}
	return len(provider.Arrivals()) - throttled, throttled
}

// A namedConfig is one case's provider.
type namedConfig struct {
	name string
	transporttest.Config
}

func slowly() time.Duration { return 50 * ms }

// Apart, twelve processes get ten or more 429s in 100 calls, however long they run.
func TestTwelveProcessesLearnOneLimitTogether(t *testing.T) {
	const rate = 20
	for _, c := range sample(1, []namedConfig{
		{"a window in headers", transporttest.Config{Limit: transporttest.FixedWindow(2*rate, 2*sec), Headers: quotaHeaders}},
		{"a strict bucket", transporttest.Config{Limit: transporttest.Bucket(rate, sec, 2)}},
		{"a window", transporttest.Config{Limit: transporttest.FixedWindow(rate, sec)}},
	}) {
		t.Run(c.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				c.Latency = slowly
				provider := transporttest.New(c.Config)
				failed := r.job(150*sec, 4, r.pods(12, transport.Config{Base: provider})...)
				r.sleepUntil(90 * sec)
				acceptedBefore, throttledBefore := served(provider)
				r.workers.Wait()
				accepted, throttled := served(provider)
				assert.Zero(t, failed.Load())
				assert.LessOrEqual(t, throttled-throttledBefore, 60*rate*3/100)
				assert.GreaterOrEqual(t, accepted-acceptedBefore, 60*rate*8/10)
			})
		})
	}
}

func TestAFleetSharesAQuotaOfTokensThatItsCallsDoNotDeclare(t *testing.T) {
	const runs, windows = 3, 30 // one run can be unlucky
	var accepted, throttled int
	for range runs {
		inBubble(t, func(_ *testing.T, r *rig) {
			provider := transporttest.New(transporttest.Config{Latency: slowly, Rules: []transporttest.Rule{{
				Limit: transporttest.FixedWindow(10_000, 10*sec), Cost: func(*http.Request) int { return 100 }, Headers: transporttest.QuotaHeaders("tokens"),
			}}})
			r.job(windows*10*sec, 4, r.pods(12, transport.Config{Base: provider})...)
			r.workers.Wait()
			passed, refused := served(provider)
			accepted, throttled = accepted+passed, throttled+refused
		})
	}
	assert.Less(t, throttled, accepted*4/100)
	assert.Greater(t, accepted, runs*windows*100*8/10)
}

// A reset that is an instant is rounded, and the Date beside it is written after the handler's work. Both make a period seem longer.
func TestAFleetIsNotHeldToAPeriodThatRoundingHasStretched(t *testing.T) {
	const rate, latency = 30, 150 * ms
	instants := func(h http.Header, q transporttest.Quota) {
		quotaHeaders(h, q)
		h.Set("X-RateLimit-Reset", fmt.Sprint(time.Now().Add(q.Reset+sec-1).Unix()))
		h.Set("Date", time.Now().Add(latency).UTC().Format(http.TimeFormat))
	}
	for name, limit := range map[string]transporttest.Limit{
		"a window": transporttest.FixedWindow(2*rate, 2*sec),
		"a bucket": transporttest.Bucket(rate, sec, 2*rate),
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				provider := transporttest.New(transporttest.Config{Limit: limit, Headers: instants, Latency: func() time.Duration { return latency }})
				r.sleepUntil(1900 * ms)
				failed := r.job(62*sec, 16, r.pods(3, transport.Config{Base: provider})...)
				r.workers.Wait()
				accepted, _ := served(provider)
				assert.Zero(t, failed.Load())
				assert.GreaterOrEqual(t, accepted, 60*rate*85/100)
			})
		})
	}
}

// Apart, each process would test a spent window by itself, and draw nine 429s from it.
func TestTwelveProcessesFindALongWindowTogether(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{Limit: transporttest.FixedWindow(100, 10*sec), Latency: slowly})
		failed := r.job(180*sec, 4, r.pods(12, transport.Config{Base: provider})...)
		r.sleepUntil(20 * sec)
		_, throttledBefore := served(provider)
		r.workers.Wait()
		accepted, throttled := served(provider)
		assert.Zero(t, failed.Load())
		assert.Less(t, throttled-throttledBefore, 80)
		assert.Greater(t, accepted, 1800*8/10)
	})
}

// Only the first process has enough callers to see that the 503s are a limit. Apart, the rest would keep failing.
func TestAFleetSharesAPaceThat503sStarted(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(20, sec, 20), Latency: slowly, Refusal: unavailable})
		pods := r.pods(12, transport.Config{Base: provider})
		r.job(90*sec, 48, pods[0])
		r.sleepUntil(sec)
		failed := r.job(90*sec, 4, pods[1:]...)
		r.sleepUntil(30 * sec)
		_, throttledBefore := served(provider)
		r.workers.Wait()
		accepted, throttled := served(provider)
		assert.Zero(t, failed.Load())
		assert.Less(t, throttled-throttledBefore, 60)
		assert.Greater(t, accepted, 1800*7/10)
	})
}

func TestAJobThatRestartsDoesNotMeetItsLimitAfresh(t *testing.T) {
	// Each provider allows 100 calls or more in a run, except for the one whose quota lasts an hour.
	for _, c := range sample(2, []namedConfig{
		{"a quota in headers", transporttest.Config{Limit: transporttest.FixedWindow(100, time.Minute), Headers: quotaHeaders}},
		{"a quota of tokens", transporttest.Config{Rules: []transporttest.Rule{{
			Limit: transporttest.FixedWindow(1000, time.Minute), Cost: func(*http.Request) int { return 10 }, Headers: transporttest.QuotaHeaders("tokens"),
		}}}},
		{"bare 429s", transporttest.Config{Limit: transporttest.Bucket(20, sec, 5)}},
		{"a quota that is long", transporttest.Config{Limit: transporttest.FixedWindow(100, time.Hour), Headers: quotaHeaders}},
		{"a sliding quota", transporttest.Config{Limit: transporttest.SlidingWindow(20, 10*sec), Headers: quotaHeaders, RetryAfter: true}},
	}) {
		t.Run(c.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				c.Latency = slowly
				provider := transporttest.New(c.Config)
				before := 0
				for run := range 3 {
					r.sleepUntil(time.Duration(run)*time.Minute + 7*sec)
					r.job(r.now()+55*sec, 200, r.pods(1, transport.Config{Base: provider})...)
					r.workers.Wait()
					_, throttled := served(provider)
					if run > 0 {
						assert.LessOrEqual(t, throttled-before, 10, "run %d", run)
					}
					before = throttled
				}
				if accepted, _ := served(provider); c.name != "a quota that is long" {
					assert.GreaterOrEqual(t, accepted, 275)
				}
			})
		})
	}
}

func TestASharedQuotaLetsThroughACallThatCostsMoreThanAllOfIt(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		provider := transporttest.New(transporttest.Config{Limit: transporttest.FixedWindow(20, 10*sec), Headers: quotaHeaders, Latency: slowly})
		pods := r.pods(2, transport.Config{Base: provider})
		r.job(25*sec, 40, pods...)
		r.workers.Wait()
		assert.NoError(t, pods[0].get(queue.WithCost(t.Context(), 50), "/v1/items/1"))
	})
}

func TestANoteThatMakesNoSenseFailsNoCall(t *testing.T) {
	const most = "9223372036854775807"
	for _, note := range sample(2, []throttle.Note{
		{Name: "pace/5/0/0", Value: `{"rate":1e-300,"unit":1,"everyone":true}`},
		{Name: "pace/5/0/0", Value: `{"rate":1e308,"unit":1e300,"doubt":-5,"period":-1,"fastest":-5,"window":-9,"everyone":true}`},
		{Name: "pace/5/0/0", Value: `{"rate":10,"unit":1,"period":` + most + `,"fastest":` + most + `,"window":` + most + `,"everyone":true}`},
		{Name: "throttle/5/0/0/x", Value: `{"guess":1e308}`},
		{Name: "throttle/5/0/0/x", Value: `{"total":-` + most + `,"place":` + most + `,"trip":` + most + `}`},
		{Name: "pass/5/0/0", Value: `{"place":` + most + `,"trip":` + most + `}`},
		{Name: "quota/5/0/0", Value: `{"size":` + most + `,"period":1,"enforced":true}`},
		{Name: "hold/9/0/0", Value: "held"},
	}) {
		inBubble(t, func(t *testing.T, r *rig) {
			provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(10, sec, 2), Latency: slowly})
			failed := r.job(20*sec, 8, r.pods(2, transport.Config{Base: provider})...)
			r.sleepUntil(10 * sec)
			before, _ := served(provider)
			note.Life = time.Hour
			_, err := r.store.Load().Spend(t.Context(), throttle.Request{Key: "api.example.com", Member: "x", Scopes: []throttle.Scope{{}}, Notes: []throttle.Note{note}})
			assert.NoError(t, err)
			r.workers.Wait()
			accepted, _ := served(provider)
			assert.Zero(t, failed.Load(), note)
			assert.Greater(t, accepted-before, 30, note)
		})
	}
}

func TestALearnedLimitSlowsNoOtherCallsInAnyProcess(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		limited := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(10, sec, 2), Latency: slowly})
		open := transporttest.New(transporttest.Config{Latency: slowly})
		pods := r.pods(5, transport.Config{Base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.Path == "/v1/health" {
				return open.RoundTrip(req)
			}
			return limited.RoundTrip(req)
		})})
		r.job(time.Minute, 8, pods[1:]...)
		for i := 0; r.now() < time.Minute; i++ {
			ctx, receipt := queue.Track(t.Context())
			assert.NoError(t, pods[i%len(pods)].get(ctx, "/v1/health"))
			assert.Less(t, receipt.Wait(), 300*ms)
		}
	})
}

// throttledWhen returns a process whose provider throttles a call if refuses says so. It counts the rest in passed.
func (r *rig) throttledWhen(passed *atomic.Int64, refuses func() bool) pod {
	return r.pods(1, transport.Config{Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
		time.Sleep(slowly())
		r.mu.Lock()
		defer r.mu.Unlock()
		if refuses() {
			return &http.Response{StatusCode: http.StatusTooManyRequests, Body: http.NoBody}, nil
		}
		passed.Add(1)
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})})[0]
}

func TestScatteredThrottlesDoNotSlowAFleet(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		var passed atomic.Int64
		for seed := range uint64(6) {
			random := rand.New(rand.NewPCG(seed, 1))
			r.job(20*sec, 2, r.throttledWhen(&passed, func() bool { return random.IntN(20) == 0 }))
		}
		r.workers.Wait()
		assert.Greater(t, passed.Load(), int64(3000), "With only their backoffs, twelve callers make about 3,400 calls.")
	})
}

// Noise can look regular to one process by chance. Its rate is a sixth of the fleet's.
func TestAPaceThatOneProcessStartsBeginsAtTheWholeFleetsRate(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		var passed atomic.Int64
		calls := 0
		first := r.throttledWhen(&passed, func() bool { calls++; return calls%20 == 0 })
		r.job(10*sec, 2, first)
		for range 5 {
			r.job(10*sec, 2, r.throttledWhen(&passed, func() bool { return false }))
		}
		learnedRate := func() float64 { return first.Stats()["api.example.com"].LearnedRate }
		for learnedRate() == 0 && r.now() < 9*sec {
			time.Sleep(10 * ms)
		}
		time.Sleep(200 * ms)
		assert.InDelta(t, 220, learnedRate(), 50)
	})
}

func TestAFleetKeepsToALearnedPaceThroughAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(40, sec, 40), Latency: slowly})
		pods := r.pods(6, transport.Config{Base: provider})
		failed := r.job(90*sec, 4, pods...)
		r.sleepUntil(60 * sec)
		acceptedBefore, throttledBefore := served(provider)
		for _, p := range pods {
			fail(errSilent, p.line)
		}
		r.workers.Wait()
		for _, p := range pods {
			fail(nil, p.line)
		}
		accepted, throttled := served(provider)
		assert.Zero(t, failed.Load())
		assert.Greater(t, accepted-acceptedBefore, 1000)
		assert.Less(t, throttled-throttledBefore, 36)
	})
}
