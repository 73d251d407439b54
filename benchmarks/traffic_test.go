package benchmarks

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

const (
	ms = time.Millisecond

	// providerURL is where calls to an in-memory provider claim to go.
	providerURL = "https://api.example.com"
)

// roundTripFunc makes a func an http.RoundTripper.
type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// newRequest builds a request with the headers that an API client usually sends.
func newRequest(ctx context.Context, method, url string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	req.Header = http.Header{
		"Accept":        {"application/json"},
		"Authorization": {"Bearer 0123456789abcdef0123456789abcdef"},
		"User-Agent":    {"benchmarks/1.0"},
	}
	return req
}

// send makes one call and reads its answer. It returns the status, or 0 for an error.
func send(rt http.RoundTripper, req *http.Request) int {
	resp, err := rt.RoundTrip(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return 0
	}
	return resp.StatusCode
}

// get reports whether a GET ends in a 200.
func get(ctx context.Context, rt http.RoundTripper, url string) bool {
	return send(rt, newRequest(ctx, http.MethodGet, url, nil)) == http.StatusOK
}

// batch shares n GETs among a pool of workers, and returns how many failed.
func batch(ctx context.Context, rt http.RoundTripper, url string, n, workers int) int {
	var taken, failed atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			req := newRequest(ctx, http.MethodGet, url, nil) // Reused, so that garbage of ours disturbs no pace.
			for taken.Add(1) <= int64(n) {
				if send(rt, req) != http.StatusOK {
					failed.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return int(failed.Load())
}

// offer starts call perSecond times a second for span, and waits for all to
// end. Each starts at a random moment of its own interval, answered or not.
func offer(perSecond int, span time.Duration, seed uint64, call func()) {
	random, start, interval := seeded(seed), time.Now(), time.Second/time.Duration(perSecond)
	var wg sync.WaitGroup
	for at := time.Duration(0); at+interval <= span; at += interval {
		time.Sleep(time.Until(start.Add(at + time.Duration(random.Int64N(int64(interval))))))
		wg.Go(call)
	}
	wg.Wait()
}

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

// around returns a source of latencies, even over mean ± spread × mean.
func around(mean time.Duration, spread float64, seed uint64) func() time.Duration {
	random := seeded(^seed) // Not the sequence that offer draws from the same seed.
	return func() time.Duration { return time.Duration(float64(mean) * (1 + spread*(2*random.Float64()-1))) }
}

// policed is a provider's limit that evenly spaced calls never meet. It keeps a
// contender from scoring by sending too fast.
func policed(rate int) transporttest.Limit { return transporttest.Bucket(rate, time.Second, 2) }

// tally counts the arrivals that match.
func tally(arrivals []transporttest.Arrival, match func(transporttest.Arrival) bool) float64 {
	n := 0.0
	for _, a := range arrivals {
		if match(a) {
			n++
		}
	}
	return n
}

func throttled(a transporttest.Arrival) bool { return a.Throttled }

// peak is the most arrivals in any half-open span of that length.
func peak(arrivals []transporttest.Arrival, span time.Duration) int {
	most, first := 0, 0
	for i, a := range arrivals {
		for a.Time.Sub(arrivals[first].Time) >= span {
			first++
		}
		most = max(most, i-first+1)
	}
	return most
}

// inVirtualTime runs one cell for each contender, each in a bubble of its own.
func inVirtualTime(t *testing.T, cs []contender, cell func(*testing.T, contender)) {
	t.Helper()
	for _, c := range cs {
		synctest.Test(t, func(t *testing.T) { cell(t, c) })
	}
}

// liveHeap returns the bytes of reachable heap.
func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // A sync.Pool lets go only at the second.
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}
