package benchmarks

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const mib = 1 << 20

func init() {
	register("memory-upload", "A 256 MiB streamed upload", upload)
	register("memory-hosts", "A million hosts at 1/s each", millionHosts)
	register("memory-waiter", "Heap for each waiting call", waiterMemory)
}

// emptyOK answers at once and remembers nothing.
var emptyOK = roundTripFunc(func(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
})

// endless is a stream that cannot be rewound.
type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func upload(t *testing.T, tab *table) {
	allocated := tab.row("Allocated", size, under(2*mib))
	for _, method := range []string{http.MethodPost, http.MethodPut} {
		for _, c := range everyone {
			rt := c.build(t, setup{base: transporttest.New(transporttest.Config{}), rate: 10})
			body := &io.LimitedReader{R: endless{}, N: 256 * mib}
			req := newRequest(t.Context(), method, providerURL, body)
			if method == http.MethodPut {
				req.ContentLength = body.N // a known length must not tempt Sluice to keep it
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			require.Equal(t, http.StatusOK, send(rt, req), c.name)
			runtime.ReadMemStats(&after)
			require.Zero(t, body.N, "%s left some of the body unsent", c.name)
			allocated.add(c.name, method, float64(after.TotalAlloc-before.TotalAlloc))
		}
	}
}

func hostURL(i int) string { return "https://h" + strconv.Itoa(i) + ".example.com" }

func millionHosts(t *testing.T, tab *table) {
	for _, tc := range []struct {
		name      string
		limit     throttle.Limit
		perSecond time.Duration
	}{
		{"Leaky", throttle.Leaky(1, time.Second), 2000},
		{"Leaky", throttle.Leaky(1, time.Second), 4000},
		{"Token", throttle.Token(1, time.Second, 3), 2000},
		{"Window", throttle.Window(1, time.Second), 2000},
	} {
		cell := fmt.Sprintf("%s, %d new hosts a second", tc.name, tc.perSecond)
		synctest.Test(t, func(t *testing.T) {
			before := liveHeap()
			rt := newTransport(t, transport.Config{Base: emptyOK, Hosts: everyHost(transport.Host{Limit: tc.limit})})
			refused := 0.0
			peak, growth := heapOverAMillion(rt, before, tc.perSecond, func(i int) {
				if !get(t.Context(), rt, hostURL(i)) {
					refused++
				}
			})
			tab.row("Calls refused", count, atMost(0)).add(sluice, cell, refused)
			tab.row("Peak heap", size, under(32*mib)).add(sluice, cell, peak)
			tab.row(peakGrowth, size, under(mib)).add(sluice, cell, growth)
		})
	}
}

const peakGrowth = "Growth of the peak, from the first half to the second"

// heapOverAMillion makes a million calls through rt, one after another, inside a
// bubble. It returns the peak of the live heap above before, and how much higher
// that was in the second half than in the first.
func heapOverAMillion(rt http.RoundTripper, before float64, perSecond time.Duration, call func(i int)) (peak, growth float64) {
	const calls, samples = 1_000_000, 20
	var heaps []float64
	for i := 1; i <= calls; i++ {
		time.Sleep(time.Second / perSecond)
		call(i)
		if i%(calls/samples-1) == 0 { // An odd step, so as not to fall in with a periodic sweep.
			heaps = append(heaps, max(0, liveHeap()-before))
		}
	}
	runtime.KeepAlive(rt)
	return slices.Max(heaps), max(0, slices.Max(heaps[samples/2:])-slices.Max(heaps[:samples/2]))
}

func waiterMemory(t *testing.T, tab *table) {
	each := tab.row("Heap", size, under(500))
	for _, n := range []int{2000, 8000} {
		for _, deadline := range []bool{false, true} {
			cell := fmt.Sprintf("%d calls, deadline: %v", n, deadline)
			inVirtualTime(t, everyone, func(t *testing.T, c contender) {
				rt := c.build(t, setup{base: emptyOK, rate: 200})
				require.True(t, get(t.Context(), rt, providerURL))
				heap := whileWaiting(t, rt, n, func(int) *http.Request {
					ctx, cancel := context.WithCancel(t.Context())
					t.Cleanup(cancel)
					if deadline {
						ctx, cancel = context.WithTimeout(ctx, time.Minute)
						t.Cleanup(cancel)
					}
					return newRequest(ctx, http.MethodGet, providerURL, nil)
				})
				each.add(c.name, cell, heap/float64(n))
			})
		}
	}
}

// whileWaiting makes n calls at once, inside a bubble, and returns the heap
// that they hold while they wait. The callers' own goroutines, requests and
// contexts exist beforehand, so they are not counted.
func whileWaiting(t *testing.T, rt http.RoundTripper, n int, request func(i int) *http.Request) float64 {
	var wg sync.WaitGroup
	begin, statuses := make(chan struct{}), make([]int, n)
	for i := range n {
		req := request(i)
		wg.Go(func() {
			<-begin
			statuses[i] = send(rt, req)
			runtime.KeepAlive(req)
		})
	}
	synctest.Wait()
	before := liveHeap()
	close(begin)
	synctest.Wait()
	during := liveHeap()
	wg.Wait()
	require.Equal(t, []int{http.StatusOK}, slices.Compact(statuses), "some calls did not wait their turn")
	return during - before
}
