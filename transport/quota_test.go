package transport_test

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// quotaBase is a provider that a test writes by hand. It returns a status, or 0
// for 200, and header lines.
type quotaBase func(*http.Request) (int, []string)

func (f quotaBase) RoundTrip(req *http.Request) (*http.Response, error) {
	status, lines := f(req)
	resp := &http.Response{StatusCode: cmp.Or(status, http.StatusOK), Header: http.Header{}, Body: http.NoBody, Request: req}
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		resp.Header.Add(name, value)
	}
	return resp, nil
}

func quotaLines(limit, remaining, reset any, more ...string) []string {
	return append(more, fmt.Sprint("X-RateLimit-Limit: ", limit), fmt.Sprint("X-RateLimit-Remaining: ", remaining), fmt.Sprint("X-RateLimit-Reset: ", reset))
}

func quotaTransport(t *testing.T, base http.RoundTripper, host transport.Host) *transport.Transport {
	t.Helper()
	tr, err := transport.New(transport.Config{Base: base, Hosts: map[string]transport.Host{"*": host}})
	require.NoError(t, err)
	return tr
}

// quotaGet returns how long a call took, and its error or any status but 200.
func quotaGet(t *testing.T, rt http.RoundTripper, path string, edits ...func(*http.Request)) (time.Duration, error) {
	t.Helper()
	req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://api.example.com"+path, nil)
	for _, edit := range edits {
		edit(req)
	}
	start := time.Now()
	resp, err := rt.RoundTrip(req)
	if err == nil {
		if resp.Body.Close(); resp.StatusCode != http.StatusOK {
			err = fmt.Errorf("status %d", resp.StatusCode)
		}
	}
	return time.Since(start), err
}

func quotaWait(t *testing.T, rt http.RoundTripper, path string, edits ...func(*http.Request)) time.Duration {
	t.Helper()
	took, err := quotaGet(t, rt, path, edits...)
	assert.NoError(t, err)
	return took
}

// quotaBatch shares n calls among workers, and returns how long they took.
func quotaBatch(t *testing.T, rt http.RoundTripper, n, workers int, edits ...func(*http.Request)) time.Duration {
	t.Helper()
	return shareOut(n, workers, func(int) { quotaWait(t, rt, "/", edits...) })
}

// shareOut has workers do the tasks numbered 1 to n, and returns how long they took.
func shareOut(n, workers int, do func(i int)) time.Duration {
	start := time.Now()
	var taken atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for i := int(taken.Add(1)); i <= n; i = int(taken.Add(1)) {
				do(i)
			}
		})
	}
	wg.Wait()
	return time.Since(start)
}

// quotaRun sends a batch to a fresh server in a bubble of its own.
func quotaRun(t *testing.T, cfg quotatest.Config, n, workers int) (took time.Duration, result quotatest.Result) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server := quotatest.New(cfg)
		var rt http.RoundTripper = server
		if !cfg.Ideal {
			rt = quotaTransport(t, server, transport.Host{})
		}
		took, result = quotaBatch(t, rt, n, workers), server.Result()
	})
	return took, result
}

func TestPublishedQuotaIsSpentWithNo429(t *testing.T) {
	for _, shape := range quotatest.Shapes {
		cfg := quotatest.Config{Shape: shape, Size: 32, Period: 20 * time.Second, Latency: 40 * time.Millisecond, Skew: -200300 * time.Millisecond}
		for _, cfg.Spelling = range quotatest.Spellings {
			if timeless := cfg.Spelling.Name == "Shopify" || cfg.Spelling.Name == "Azure"; !timeless || shape.IsBucket() {
				_, result := quotaRun(t, cfg, 150, 10) // five windows, with 80 s between the first and the last
				assert.Zero(t, result.Throttled+result.Early, "%s, %s", shape, cfg.Spelling.Name)
			}
		}
	}
}

func TestBacklogOfMinutesSpendsAPublishedQuotaWithOne429(t *testing.T) {
	const calls, workers = 330, 10
	for _, shape := range quotatest.Shapes {
		cfg := quotatest.Config{Shape: shape, Size: 32, Period: 20 * time.Second, Latency: 40 * time.Millisecond, Skew: -200300 * time.Millisecond, Ideal: true}
		shortest, _ := quotaRun(t, cfg, calls, workers)
		cfg.Ideal = false
		for _, cfg.Spelling = range quotatest.Spellings {
			name := string(shape) + ", " + cfg.Spelling.Name
			took, result := quotaRun(t, cfg, calls, workers)
			assert.LessOrEqual(t, result.Throttled+result.Early, 1, name)
			if timeless := cfg.Spelling.Name == "Shopify" || cfg.Spelling.Name == "Azure"; timeless && !shape.IsBucket() {
				// Nothing tells the window's length, so it has to be found by trial.
				assert.Less(t, took, shortest+cfg.Period*5/4, name)
				continue
			}
			assert.LessOrEqual(t, took.Seconds(), 1.05*shortest.Seconds(), name)
			if shape.IsBucket() {
				assert.Less(t, result.Silence, 3*time.Second, name)
			}
		}
	}
}

func TestLargeWindowIsSpentWithNo429WhenAnswersOvertakeEachOther(t *testing.T) {
	cfg := quotatest.Config{Shape: quotatest.Fixed, Spelling: quotatest.Named("OpenAI"), Size: 1000, Period: time.Second, Latency: 20 * time.Millisecond, Jitter: 0.2}
	took, result := quotaRun(t, cfg, 4500, 200)
	assert.Zero(t, result.Throttled)
	assert.Less(t, took, 4500*time.Millisecond)
}

func TestBucketThatFillsWithinASecondIsFound(t *testing.T) {
	for _, spelling := range []string{"draft 6", "GitHub", "Shopify"} {
		cfg := quotatest.Config{Shape: quotatest.BucketFull, Spelling: quotatest.Named(spelling), Size: 10, Period: 250 * time.Millisecond, Latency: 150 * time.Millisecond}
		took, result := quotaRun(t, cfg, 1200, 10)
		assert.Zero(t, result.Throttled, spelling)
		assert.Less(t, took, 34*time.Second, "%s: 30 s at the bucket's rate, and 120 s at one quota a second", spelling)
	}
}

func TestAnotherSpenderCostsFew429s(t *testing.T) {
	for _, shape := range []quotatest.Shape{quotatest.Fixed, quotatest.BucketFull} {
		cfg := quotatest.Config{Shape: shape, Spelling: quotatest.Named("draft 6"), Size: 50, Period: 5 * time.Second, Latency: 100 * time.Millisecond, Other: 1.0 / 3}
		took, result := quotaRun(t, cfg, 1000, 20)
		assert.LessOrEqual(t, result.Throttled, 10, shape)
		assert.Less(t, took, 160*time.Second, "%s: two thirds of the quota take 150 s", shape)
	}
}

func TestResetsRoundedDownCostOne429(t *testing.T) {
	down := quotatest.Spelling{Write: func(h http.Header, s quotatest.State) {
		h.Set("RateLimit", fmt.Sprintf("limit=%d, remaining=%d, reset=%d", s.Size, s.Remaining, s.Reset/time.Second))
	}}
	cfg := quotatest.Config{Shape: quotatest.Fixed, Spelling: down, Size: 20, Period: 10 * time.Second, Latency: 50 * time.Millisecond}
	took, result := quotaRun(t, cfg, 190, 10)
	assert.Equal(t, 1, result.Throttled)
	assert.Less(t, took, 92*time.Second)
}

func TestResetThatRunsDownTooFastIsIgnored(t *testing.T) {
	millis := quotatest.Spelling{Write: func(h http.Header, s quotatest.State) {
		h.Set("RateLimit", fmt.Sprintf("limit=%d, remaining=%d, reset=%d", s.Size, s.Remaining, s.Reset.Milliseconds()))
	}}
	cfg := quotatest.Config{Shape: quotatest.Fixed, Spelling: millis, Size: 20, Period: 10 * time.Second, Latency: 50 * time.Millisecond}
	took, result := quotaRun(t, cfg, 60, 5)
	assert.Zero(t, result.Throttled)
	assert.Less(t, took, 31*time.Second, "the window's length is found by trial, which costs one window")
}

// quotaProcesses runs a pool in each of several processes for a span, and returns the calls that each got through.
func quotaProcesses(t *testing.T, base http.RoundTripper, processes, workers int, span time.Duration) []int64 {
	t.Helper()
	served, end := make([]int64, processes), time.Now().Add(span)
	var wg sync.WaitGroup
	for i := range served {
		tr := quotaTransport(t, base, transport.Host{})
		for range workers {
			wg.Go(func() {
				for time.Now().Before(end) {
					if _, err := quotaGet(t, tr, "/"); !assert.NoError(t, err) {
						return
					}
					atomic.AddInt64(&served[i], 1)
				}
			})
		}
	}
	wg.Wait()
	return served
}

// A quotaCounter answers after 20 ms, by a rule that it runs under a lock, and counts its 429s.
type quotaCounter struct {
	mu        sync.Mutex
	rule      func(now time.Time) (accepted bool, lines []string)
	throttled int
}

func (c *quotaCounter) RoundTrip(req *http.Request) (*http.Response, error) {
	time.Sleep(20 * time.Millisecond)
	c.mu.Lock()
	defer c.mu.Unlock()
	accepted, lines := c.rule(time.Now())
	status := http.StatusOK
	if !accepted {
		c.throttled++
		status = http.StatusTooManyRequests
	}
	return quotaBase(func(*http.Request) (int, []string) { return status, lines }).RoundTrip(req)
}

// slidingCounter counts this window's calls and a fading share of the last window's, as httprate does.
// Its windows begin a third of a second after the clock's, and its resets are rounded down.
func slidingCounter(size int, period time.Duration) *quotaCounter {
	return slidingCounterFrom(time.Second/3, size, period)
}

// slidingCounterFrom is a slidingCounter whose windows start so long after those of the clock.
func slidingCounterFrom(offset time.Duration, size int, period time.Duration) *quotaCounter {
	counts := map[time.Time]float64{}
	return &quotaCounter{rule: func(now time.Time) (bool, []string) {
		start := now.Add(-offset).Truncate(period).Add(offset)
		used := int(math.Round(counts[start] + counts[start.Add(-period)]*(1-now.Sub(start).Seconds()/period.Seconds())))
		if used >= size {
			return false, quotaLines(size, 0, start.Add(period).Unix())
		}
		counts[start]++
		return true, quotaLines(size, size-used-1, start.Add(period).Unix())
	}}
}

// roundedWindow allows so many calls in a period that begins with a call. Its resets are rounded down.
func roundedWindow(size int, period time.Duration) *quotaCounter {
	var end time.Time
	var left int
	return &quotaCounter{rule: func(now time.Time) (bool, []string) {
		if !now.Before(end) {
			end, left = now.Add(period), size
		}
		left--
		return left >= 0, quotaLines(size, max(left, 0), end.Unix())
	}}
}

func TestSlidingWindowCounterIsPacedEvenly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, period = 100, 10 * time.Second
		server := slidingCounter(size, period)
		took := quotaBatch(t, quotaTransport(t, server, transport.Host{}), 30*size, 10)
		assert.LessOrEqual(t, server.throttled, 3)
		assert.Less(t, took, 32*period)
	})
}

func TestSmallSlidingWindowCounterLosesNoCallToRounding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := slidingCounter(10, time.Second)
		took := quotaBatch(t, quotaTransport(t, server, transport.Host{}), 800, 1)
		assert.LessOrEqual(t, server.throttled, 3)
		assert.Less(t, took, 83*time.Second, "At nine calls in a window it takes 89 s.")
	})
}

func TestSlidingWindowCounterIsFoundUnderEvenTraffic(t *testing.T) {
	var held time.Duration
	for offset := range 6 {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Duration(offset) * 9 * time.Second)
			tr := quotaTransport(t, slidingCounterFrom(0, 10, time.Minute), transport.Host{})
			for range 200 {
				held += quotaWait(t, tr, "/")
				time.Sleep(6770 * time.Millisecond)
			}
		})
	}
	assert.Less(t, held/6, 5*time.Minute, "in a job of 22 minutes")
}

func TestWindowWhoseEndIsRoundedDownIsNotWaitedOutTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := roundedWindow(10, time.Second)
		took := quotaBatch(t, quotaTransport(t, server, transport.Host{}), 1000, 5)
		assert.LessOrEqual(t, server.throttled, 2)
		assert.Less(t, took, 108*time.Second)
	})
}

func TestProcessesThatRaceForAShortWindowAllGetAShare(t *testing.T) {
	for name, server := range map[string]*quotaCounter{"a window": roundedWindow(10, time.Second), "a sliding-window counter": slidingCounter(10, time.Second)} {
		synctest.Test(t, func(t *testing.T) {
			var total int64
			for _, served := range quotaProcesses(t, server, 4, 3, 100*time.Second) {
				assert.Greater(t, served, int64(80), "%s: shares are uneven over so short a run, but nobody starves", name)
				total += served
			}
			assert.Greater(t, total, int64(700), name)
			assert.Less(t, server.throttled, 120, name)
		})
	}
}

func TestAProcessThatJoinsABacklogLateComesToAnEvenShare(t *testing.T) {
	const size = 60
	shaped := func(shape quotatest.Shape) func(time.Duration) http.RoundTripper {
		return func(period time.Duration) http.RoundTripper {
			return quotatest.New(quotatest.Config{Shape: shape, Spelling: quotatest.Named("draft 6"), Size: size, Period: period, Latency: 20 * time.Millisecond, Jitter: 0.2})
		}
	}
	for name, serve := range map[string]func(time.Duration) http.RoundTripper{
		"a window on the clock":    shaped(quotatest.Fixed),
		"a bucket":                 shaped(quotatest.BucketFull),
		"a window from a call":     func(period time.Duration) http.RoundTripper { return roundedWindow(size, period) },
		"a sliding-window counter": func(period time.Duration) http.RoundTripper { return slidingCounter(size, period) },
	} {
		for _, period := range []time.Duration{2 * time.Second, time.Minute} {
			// Calls that leave at one instant arrive in any order, and a rare order hides the rivals for good.
			// So the median of three runs is judged.
			var served [3]int64
			for i := range served {
				synctest.Test(t, func(t *testing.T) {
					server := serve(period)
					var wg sync.WaitGroup
					wg.Go(func() { quotaProcesses(t, server, 2, 4, 16*period) })
					time.Sleep(4 * period)
					served[i] = quotaProcesses(t, server, 1, 4, 12*period)[0]
					wg.Wait()
				})
			}
			slices.Sort(served[:])
			assert.Greater(t, served[1], int64(12*size/3/2), "%s of %v: half of an equal share", name, period)
			assert.Less(t, served[1], int64(12*size*2/3), "%s of %v: that much is left for each of the others", name, period)
		}
	}
}

func TestAProcessThatRestartsOnASpentQuotaTakesItsOldUseForNoRival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, period = 60, time.Minute
		server := quotatest.New(quotatest.Config{Shape: quotatest.SlidingOldest, Spelling: quotatest.Named("draft 6"), Size: size, Period: period, Latency: 20 * time.Millisecond})
		for end := time.Now().Add(2 * period); time.Now().Before(end); time.Sleep(period / size / 3) {
			_, _ = quotaGet(t, server, "/") // the earlier process called three times as fast as it might
		}
		served := quotaProcesses(t, server, 1, 8, 8*period)[0]
		assert.Greater(t, served, int64(8*size*9/10))
	})
}

func TestProcessesThatKnowAShortWindowsResetExactlyDoNotAllRushAtIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := quotatest.New(quotatest.Config{Shape: quotatest.Fixed, Spelling: quotatest.Named("OpenAI"), Size: 10, Period: time.Second, Latency: 50 * time.Millisecond, Jitter: 0.2})
		quotaProcesses(t, server, 4, 3, 100*time.Second)
		assert.Less(t, server.Result().Throttled, 90)
	})
}

func TestRacesLostToOtherClientsUseNoAttemptUnlessMaxAttemptsIsSet(t *testing.T) {
	for name, c := range map[string]struct {
		counts            []int
		maxAttempts, want int
	}{
		"others spend it":    {[]int{9, 3}, 0, 15},
		"nobody else does":   {[]int{1, 0}, 0, 5},
		"MaxAttempts is set": {[]int{9, 3}, 5, 5},
	} {
		synctest.Test(t, func(t *testing.T) {
			counts, throttled := c.counts, 0
			tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
				if len(counts) == 0 {
					throttled++
					return http.StatusTooManyRequests, quotaLines(10, 0, 1, "Retry-After: 1")
				}
				left := counts[0]
				counts = counts[1:]
				return 0, quotaLines(10, left, 1)
			}), transport.Host{MaxAttempts: c.maxAttempts})
			quotaBatch(t, tr, 2, 1)
			_, err := quotaGet(t, tr, "/")
			require.EqualError(t, err, "status 429", name)
			assert.Equal(t, c.want, throttled, name)
		})
	}
}

func TestProcessThatLosesAWindowComesBackAtTheNextReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// Others take all of the first two minutes, and of any other unless we come in its first two seconds.
		start, left := time.Now(), 60
		server := &quotaCounter{rule: func(now time.Time) (bool, []string) {
			age := now.Sub(start)
			reset := 60 - int(age.Seconds())%60
			if age < 2*time.Minute || left == 60 && age%time.Minute > 2*time.Second {
				return false, quotaLines(60, 0, reset)
			}
			left--
			return true, quotaLines(60, left, reset)
		}}
		took := quotaBatch(t, quotaTransport(t, server, transport.Host{}), 10, 10)
		assert.Less(t, took, 3*time.Minute)
		assert.LessOrEqual(t, server.throttled, 12, "the first ten calls, and two in the second minute")
	})
}

func TestProcessesShareABucketEvenlyByItsCountAlone(t *testing.T) {
	for name, more := range map[string][]string{
		"only the count":             nil,
		"a limit that is not a size": {"RateLimit-Limit: 1", "RateLimit-Reset: 1"},
	} {
		synctest.Test(t, func(t *testing.T) {
			bucket := rate.NewLimiter(1.25, 4500)
			if more == nil {
				bucket.AllowN(time.Now(), 4500)
			} else {
				bucket.AllowN(time.Now(), 4470)
			}
			server := &quotaCounter{rule: func(time.Time) (bool, []string) {
				return bucket.Allow(), append(more, fmt.Sprint("RateLimit-Remaining: ", int(bucket.Tokens())))
			}}
			served := quotaProcesses(t, server, 2, 1, 20*time.Minute)
			assert.Less(t, server.throttled, 30, name)
			assert.InDelta(t, 750, served[0], 150, name)
			assert.InDelta(t, 750, served[1], 150, name)
		})
	}
}

func TestTokenQuotaBindsWithOrWithoutAnEstimate(t *testing.T) {
	const perCall = 500
	tokens := quotatest.Spelling{Write: func(h http.Header, s quotatest.State) {
		h.Set("X-Ratelimit-Limit-Tokens", strconv.Itoa(s.Size*perCall))
		h.Set("X-Ratelimit-Remaining-Tokens", strconv.Itoa(s.Remaining*perCall))
		h.Set("X-Ratelimit-Reset-Tokens", s.Reset.Round(time.Millisecond).String())
	}}
	for _, estimate := range []int{0, perCall} {
		synctest.Test(t, func(t *testing.T) {
			server := quotatest.New(quotatest.Config{Shape: quotatest.BucketFull, Spelling: tokens, Size: 60, Period: time.Minute, Latency: 2 * time.Second})
			took := quotaBatch(t, quotaTransport(t, server, transport.Host{}), 300, 20, func(req *http.Request) {
				*req = *req.WithContext(queue.WithUnits(req.Context(), "tokens", estimate))
			})
			assert.LessOrEqual(t, server.Result().Throttled, 1, "estimate %d: a backlog of minutes may test the quota", estimate)
			assert.Less(t, took, 252*time.Second, "estimate %d: the bucket allows 242 s", estimate)
		})
	}
}

func TestSpentQuotaHoldsUntilItsReset(t *testing.T) {
	const date = "Date: Fri, 31 Dec 1999 23:58:30 GMT" // 90 s behind the bubble's clock
	for name, c := range map[string]struct {
		status int
		lines  []string
		want   time.Duration
	}{
		"a list":             {429, quotaLines(10, 0, "7, 7"), 7 * time.Second},
		"a skewed clock":     {429, quotaLines(10, 0, 946684740, date), 30 * time.Second},
		"this very second":   {429, quotaLines(10, 0, 946684710, date), time.Second},
		"Retry-After sooner": {429, quotaLines(10, 0, 3600, "Retry-After: 5"), 5 * time.Second},
		"Retry-After later":  {429, quotaLines(10, 0, 5, "Retry-After: 8"), 8 * time.Second},
		"quota to spare":     {429, quotaLines(5000, 4000, 3600, "Retry-After: 2"), 2 * time.Second},
		"on a success":       {200, quotaLines(10, 0, 60), time.Minute},
		"on a redirect":      {301, []string{`RateLimit: "problemPolicy";r=0;t=10`}, 10 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			var arrivals []time.Duration
			tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
				if arrivals = append(arrivals, time.Since(start)); len(arrivals) == 1 {
					return c.status, c.lines
				}
				return 0, nil
			}), transport.Host{})
			if _, _ = quotaGet(t, tr, "/"); c.status != http.StatusTooManyRequests {
				quotaWait(t, tr, "/")
			}
			require.Len(t, arrivals, 2, name)
			assert.GreaterOrEqual(t, arrivals[1], c.want, name)
			assert.LessOrEqual(t, arrivals[1], c.want*5/4, "%s: jitter adds a little", name)
		})
	}
}

func TestFarResetIsTestedOnceAndAgainAfterTenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
			n := calls.Add(1)
			time.Sleep(100 * time.Millisecond)
			if n <= 5 {
				return 0, quotaLines(5, 5-n, 86400)
			}
			return http.StatusTooManyRequests, quotaLines(5, 0, 86400)
		}), transport.Host{})
		quotaBatch(t, tr, 5, 1)
		_, err := quotaGet(t, tr, "/")
		require.EqualError(t, err, "status 429")

		took, err := quotaGet(t, tr, "/")
		require.ErrorIs(t, err, queue.ErrTooLate)
		assert.Zero(t, took)

		time.Sleep(599 * time.Second)
		var wg sync.WaitGroup
		for range 5 {
			wg.Go(func() {
				took, _ := quotaGet(t, tr, "/")
				assert.Equal(t, 1100*time.Millisecond, took)
			})
		}
		wg.Wait()
		assert.EqualValues(t, 7, calls.Load())
	})
}

func TestAnswerThatShowsRoomWakesEveryCallThatTheQuotaHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The calls of each route wait apart, and an ordinary answer does not look at so many lines.
		const routeCount = 20
		path := func(i int) string { return fmt.Sprintf("/%c", 'a'+i) }
		host := transport.Host{Routes: map[string]transport.Route{}}
		for i := range routeCount + 1 {
			host.Routes["GET "+path(i)] = transport.Route{Limit: throttle.Token(100, time.Second, 100)}
		}
		var left atomic.Int64
		tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
			return 0, []string{fmt.Sprint("X-Ratelimit-Remaining-Tokens: ", left.Add(-10)), "X-Ratelimit-Limit-Tokens: 100000", "X-Ratelimit-Reset-Tokens: 60s"}
		}), host)
		taking := func(n int) func(*http.Request) {
			return func(req *http.Request) { *req = *req.WithContext(queue.WithUnits(req.Context(), "tokens", n)) }
		}
		left.Store(50_000) // A reset that stays put while the count falls shows a window.
		quotaWait(t, tr, path(0), taking(10))
		left.Store(1350)
		for i := range 5 * (routeCount + 1) {
			quotaWait(t, tr, path(i%(routeCount+1)), taking(10))
		}

		var wg sync.WaitGroup
		for i := range routeCount {
			wg.Go(func() { assert.Equal(t, 5*time.Second, quotaWait(t, tr, path(i), taking(400)), i) })
		}
		time.Sleep(5 * time.Second)
		left.Store(8500) // Some of the quota comes back early, and a small call finds that out.
		quotaWait(t, tr, path(routeCount), taking(10))
		wg.Wait()
	})
}

func TestQuotaBindsOnlyTheCredentialAndEndpointThatReportedIt(t *testing.T) {
	as := func(token string) func(*http.Request) {
		return func(req *http.Request) { req.Header.Set("Authorization", "Bearer "+token) }
	}
	spent := quotaLines(30, 0, 60, "X-RateLimit-Resource: search")
	for name, c := range map[string]struct {
		repos   []string
		earlier int // calls to /repos before the search
		token   string
	}{
		"another name":       {quotaLines(30, 29, 3600, "X-RateLimit-Resource: core"), 1, "a"},
		"another size":       {quotaLines(5000, 4999, 3600, "X-RateLimit-Resource: search"), 1, "a"},
		"another credential": {spent, 0, "b"},
		"another endpoint":   {spent, 0, "a"},
	} {
		synctest.Test(t, func(t *testing.T) {
			tr := quotaTransport(t, quotaBase(func(req *http.Request) (int, []string) {
				if strings.HasPrefix(req.URL.Path, "/search") {
					return 0, spent
				}
				return 0, c.repos
			}), transport.Host{})
			for range c.earlier {
				quotaWait(t, tr, "/repos/1", as("a"))
			}
			quotaWait(t, tr, "/search/code", as("a"))

			var wg sync.WaitGroup
			wg.Go(func() { assert.Equal(t, time.Minute, quotaWait(t, tr, "/search/code", as("a")), name) })
			synctest.Wait()
			assert.Zero(t, quotaWait(t, tr, "/repos/2", as(c.token)), name)
			wg.Wait()
		})
	}
}

func TestCallsThatNeverReportAQuotaAreNotBoundByIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := quotaTransport(t, quotaBase(func(req *http.Request) (int, []string) {
			if req.URL.Path == "/search" {
				return 0, quotaLines(10, 9, 60)
			}
			return 0, nil
		}), transport.Host{})
		quotaWait(t, tr, "/search")
		assert.Zero(t, quotaBatch(t, tr, 100, 1))
	})
}

func TestCountThatIsNotLiveSlowsNothing(t *testing.T) {
	const latency = 100 * time.Millisecond
	for name, lines := range map[string][]string{
		"minus one":        quotaLines(-1, -1, 0),
		"zeros":            quotaLines(0, 0, 60),
		"cached":           quotaLines(100, 0, 60, "Age: 30"),
		"a reset long ago": quotaLines(100, 0, 900000000),
		"a constant":       quotaLines(100, 2, 60),
		"always full":      quotaLines(5, 5, 60),
	} {
		synctest.Test(t, func(t *testing.T) {
			tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
				time.Sleep(latency)
				return 0, lines
			}), transport.Host{})
			assert.Equal(t, 5*latency, quotaBatch(t, tr, 100, 20), name)
			for _, stats := range tr.Stats() {
				assert.Zero(t, stats.LearnedRate, name)
			}
		})
	}
}

func TestQuotaThatIsNoLongerReportedIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		tr := quotaTransport(t, quotaBase(func(*http.Request) (int, []string) {
			time.Sleep(time.Second)
			if calls.Add(1) == 1 {
				return 0, quotaLines(10, 0, 5)
			}
			return 0, nil
		}), transport.Host{})
		quotaWait(t, tr, "/")
		assert.Equal(t, 9*time.Second, quotaBatch(t, tr, 50, 50), "5 s, three probes in turn, then all the rest")
	})
}

func TestAmpleQuotaSlowsNothing(t *testing.T) {
	for _, shape := range []quotatest.Shape{quotatest.Fixed, quotatest.BucketFull} {
		for _, spelling := range quotatest.Spellings {
			cfg := quotatest.Config{Shape: shape, Spelling: spelling, Size: 250, Period: time.Minute, Latency: time.Second}
			took, _ := quotaRun(t, cfg, 150, 50)
			// The workers past the first 32 wait one step of the ramp, before any answer has come.
			assert.Equal(t, 3*time.Second+100*time.Millisecond, took, "%s, %s", shape, spelling.Name)
		}
	}
}

func TestLastCallsOfAQuotaWithAResetAreNotHeld(t *testing.T) {
	for _, spelling := range []string{"draft 6", "GitHub"} {
		took, _ := quotaRun(t, quotatest.Config{Shape: quotatest.Anchored, Spelling: quotatest.Named(spelling), Size: 5, Period: time.Second}, 5, 1)
		assert.Zero(t, took, spelling)
	}
}

func TestLearnedQuotaShowsInStatsAndCanBeTurnedOff(t *testing.T) {
	for off, want := range map[bool]struct {
		rate      float64
		throttled int
	}{false: {2, 0}, true: {0, 1}} {
		synctest.Test(t, func(t *testing.T) {
			server := quotatest.New(quotatest.Config{Shape: quotatest.Fixed, Spelling: quotatest.Named("draft 6"), Size: 20, Period: 10 * time.Second})
			tr := quotaTransport(t, server, transport.Host{NoLearning: off})
			quotaBatch(t, tr, 30, 1)
			for _, stats := range tr.Stats() {
				assert.InDelta(t, want.rate, stats.LearnedRate, 1e-9)
			}
			assert.Len(t, tr.Stats(), 1)
			assert.Equal(t, want.throttled, server.Result().Throttled)
		})
	}
}

func TestAQuotaIsHeardHoweverFastCallsGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const beforeItIsSpent = 1000
		var calls int
		tr := mustNew(t, transport.Config{Base: reply(func(*http.Request) (*http.Response, error) {
			resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
			calls++
			if calls == beforeItIsSpent {
				resp.Header = headers("X-RateLimit-Limit", "1000", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "5")
			}
			return resp, nil
		})})
		began := time.Now()
		for range beforeItIsSpent + 1 {
			_, err := tr.RoundTrip(request(t.Context(), "GET "+api)) //nolint:bodyclose // it is NoBody
			require.NoError(t, err)
		}
		assert.GreaterOrEqual(t, time.Since(began), 4*sec)
	})
}
