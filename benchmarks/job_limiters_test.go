package benchmarks

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/didip/tollbooth/v8"
	"github.com/go-chi/httprate"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/require"
	gcra "github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	ulule "github.com/ulule/limiter/v3"
	ululehttp "github.com/ulule/limiter/v3/drivers/middleware/stdlib"
	ululememory "github.com/ulule/limiter/v3/drivers/store/memory"
)

// A realLimiter is server middleware that others wrote, set to allow size calls in a period.
type realLimiter struct {
	name  string
	build func(tb testing.TB, size int, period time.Duration) http.Handler
}

var realLimiters = []realLimiter{
	{"httprate", buildHTTPRate},
	{"ulule", buildUlule},
	{"throttled", buildThrottled},
	{"echo", buildEcho},
	{"tollbooth", buildTollbooth},
}

var acceptAll = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

// buildHTTPRate makes a sliding-window counter. Its reset is the end of the
// window, though quota returns gradually, and its Retry-After is a whole window.
func buildHTTPRate(_ testing.TB, size int, period time.Duration) http.Handler {
	return httprate.NewRateLimiter(size, period).Handler(acceptAll)
}

// buildUlule makes a window that opens with a call. Its reset is rounded down,
// and it sends no Retry-After. With no CleanUpInterval, it starts no goroutine.
func buildUlule(_ testing.TB, size int, period time.Duration) http.Handler {
	store := ululememory.NewStoreWithOptions(ulule.StoreOptions{})
	return ululehttp.NewMiddleware(ulule.New(store, ulule.Rate{Limit: int64(size), Period: period})).Handler(acceptAll)
}

// buildThrottled makes a bucket, by GCRA. Its reset is the time until the bucket is full.
func buildThrottled(tb testing.TB, size int, period time.Duration) http.Handler {
	store, err := memstore.NewCtx(0)
	require.NoError(tb, err)
	limiter, err := gcra.NewGCRARateLimiterCtx(store, gcra.RateQuota{MaxRate: gcra.PerDuration(size, period), MaxBurst: size - 1})
	require.NoError(tb, err)
	return (&gcra.HTTPRateLimiterCtx{RateLimiter: limiter}).RateLimit(acceptAll)
}

// buildEcho makes a bucket. Its headers give the burst and what is left, with no reset.
func buildEcho(_ testing.TB, size int, period time.Duration) http.Handler {
	store := middleware.NewRateLimiterMemoryStoreWithConfig(middleware.RateLimiterMemoryStoreConfig{Rate: float64(size) / period.Seconds(), Burst: size})
	server := echo.New()
	server.GET("/*", echo.WrapHandler(acceptAll), middleware.RateLimiter(store))
	return server
}

// buildTollbooth makes a bucket. Its headers give the limit for a second and a
// reset of 1, whatever the burst, and it sends no Retry-After.
func buildTollbooth(_ testing.TB, size int, period time.Duration) http.Handler {
	limiter := tollbooth.NewLimiter(float64(size)/period.Seconds(), nil).SetBurst(size).SetIgnoreURL(true)
	return tollbooth.HTTPMiddleware(limiter)(acceptAll)
}

// stripped hides every header that a handler sets.
func stripped(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		answer := httptest.NewRecorder()
		h.ServeHTTP(answer, req)
		w.WriteHeader(answer.Code)
	})
}

// holding makes each call wait until h accepts it, asking once in every step. A
// pool that calls it takes the shortest time, provided that h charges nothing for a refusal.
func holding(h http.Handler, step time.Duration) http.Handler {
	first := make(chan struct{}, 1) // A wait for a mutex would stop the virtual clock.
	return http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		first <- struct{}{}
		defer func() { <-first }()
		for {
			answer := httptest.NewRecorder()
			h.ServeHTTP(answer, req)
			if answer.Code == http.StatusOK {
				return
			}
			time.Sleep(step)
		}
	})
}

// A remote is a handler at the far end of a network in virtual time. Half of
// each latency passes on the way there, and half on the way back.
type remote struct {
	handler  http.Handler
	refusals atomic.Int64

	mu  sync.Mutex
	leg func() time.Duration
}

func newRemote(h http.Handler, latency time.Duration, seed uint64) *remote {
	return &remote{handler: h, leg: around(latency/2, 0.2, seed)}
}

func (r *remote) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	r.mu.Lock()
	there, back := r.leg(), r.leg()
	r.mu.Unlock()

	time.Sleep(there)
	arrived, answer := *req, httptest.NewRecorder()
	arrived.RemoteAddr = "192.0.2.1:50000" // Most limiters count by the client's address.
	answer.Header().Set("Date", time.Now().UTC().Format(http.TimeFormat))
	r.handler.ServeHTTP(answer, &arrived)
	if answer.Code != http.StatusOK {
		r.refusals.Add(1)
	}
	time.Sleep(back)
	resp := answer.Result()
	resp.Request = req
	return resp, nil
}
