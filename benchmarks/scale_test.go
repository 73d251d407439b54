//go:build unix

package benchmarks

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

func init() {
	register("scale-backlog", "Waiters that arrive, hang up and leave", backlogs)
	register("scale-tenfold", "Ten times the hosts, keys, tenants and waiters: 10,000 against 1,000", tenfold)
}

// A spread gives the request of a caller in the i-th group.
type spread struct {
	name    string
	request func(ctx context.Context, i int) *http.Request
}

var (
	overHosts = spread{"hosts", func(ctx context.Context, i int) *http.Request {
		return newRequest(ctx, http.MethodGet, hostURL(i), nil)
	}}
	overKeys = spread{"keys", func(ctx context.Context, i int) *http.Request {
		return newRequest(transport.WithKey(ctx, strconv.Itoa(i)), http.MethodGet, providerURL, nil)
	}}
	overTenants = spread{"tenants", func(ctx context.Context, i int) *http.Request {
		return newRequest(queue.WithTenant(ctx, strconv.Itoa(i)), http.MethodGet, providerURL, nil)
	}}
	inOneLine = spread{"waiters", func(ctx context.Context, _ int) *http.Request {
		return newRequest(ctx, http.MethodGet, providerURL, nil)
	}}
)

// crowded are the stacks that hold any number of calls to 100 a second. The
// first is a control: the least that makes goroutines wait in line. What it
// loses to a crowd is the runtime's doing and the processor caches'.
var crowded = []contender{
	{"One bare ticker", func(_ testing.TB, s setup) http.RoundTripper {
		ticks := time.Tick(10 * ms)
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			select {
			case <-ticks:
				return s.base.RoundTrip(req)
			case <-req.Context().Done():
				return nil, req.Context().Err()
			}
		})
	}},
	{sluice, func(tb testing.TB, s setup) http.RoundTripper {
		s.rate, s.tune = 100, func(h *transport.Host) { h.Capacity, h.MaxWait = 1_000_000, 24*time.Hour }
		return buildSluice(tb, s)
	}},
}

func backlogs(t *testing.T, tab *table) {
	for _, s := range []spread{overTenants, overHosts} {
		for _, c := range crowded {
			small, large := churnCost(t, c, s, 1000, 1000), churnCost(t, c, s, 100_000, 1000)
			tab.row("A call among 1,000, over 1,000 "+s.name, seconds, lowerIsBetter).add(c.name, "", small)
			tab.row("A call among 100,000, over 1,000 "+s.name, seconds, lowerIsBetter).add(c.name, "", large)
			tab.row("The second over the first, for "+s.name, times, atMost(2)).add(c.name, "", large/small)
		}
	}
}

func tenfold(t *testing.T, tab *table) {
	for _, s := range []spread{overHosts, overKeys, overTenants, inOneLine} {
		for _, c := range crowded {
			tab.row("Time, for ten times the calls over ten times the "+s.name, times, atMost(10)).
				add(c.name, "", 10*churnCost(t, c, s, 10_000, 10_000)/churnCost(t, c, s, 1000, 1000))
			tab.row("Heap, for ten times the "+s.name, times, atMost(10)).
				add(c.name, "", backlogHeap(t, c, s, 10_000)/backlogHeap(t, c, s, 1000))
		}
	}
}

// backlogHeap is the heap that a stack holds with two calls in each of n groups.
func backlogHeap(t *testing.T, c contender, s spread, n int) (heap float64) {
	synctest.Test(t, func(t *testing.T) {
		before := liveHeap()
		rt := c.build(t, setup{base: emptyOK})
		heap = liveHeap() - before
		heap += whileWaiting(t, rt, 2*n, func(i int) *http.Request { return s.request(t.Context(), i%n) })
	})
	return heap
}

// churnCost is the processor time that one call takes in a crowd, with the
// waiting itself skipped. It is the best of three runs.
func churnCost(t *testing.T, c contender, s spread, waiters, groups int) float64 {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // Or an idle core's spinning would be counted.
	best := math.Inf(1)
	synctest.Test(t, func(t *testing.T) {
		crowd := newCrowd(t, c, s, waiters, groups)
		defer crowd.disperse()
		for range 3 {
			start := processorTime(t)
			calls := crowd.churn(max(3*waiters, 100_000))
			best = min(best, (processorTime(t)-start).Seconds()/float64(calls))
		}
	})
	return best
}

func processorTime(t *testing.T) time.Duration {
	var usage syscall.Rusage
	require.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkBacklog holds its calls behind one slot, since a rate would only time the waiting.
func BenchmarkBacklog(b *testing.B) {
	oneSlot := contender{sluice, func(tb testing.TB, s setup) http.RoundTripper {
		return newTransport(tb, transport.Config{
			Base:  s.base,
			Total: transport.Total{MaxInFlight: 1, Capacity: 1_000_000},
			Hosts: everyHost(transport.Host{Limit: ampleToken, Capacity: 1_000_000, MaxWait: time.Hour}),
		})
	}}
	for _, s := range []spread{inOneLine, overTenants, overHosts, overKeys} {
		for _, waiters := range []int{10, 1000, 100_000} {
			b.Run(fmt.Sprintf("%s/%d", s.name, waiters), func(b *testing.B) {
				c := newCrowd(b, oneSlot, s, waiters, min(waiters, 1000))
				defer c.disperse()
				b.ReportAllocs()
				b.ResetTimer()
				c.churn(b.N)
				b.StopTimer()
			})
		}
	}
}

// A crowd is a standing backlog. Whenever a call leaves, another hangs up, and
// both callers call again.
type crowd struct {
	callers []atomic.Pointer[context.CancelFunc]
	wg      sync.WaitGroup

	left, ended, refused atomic.Int64
	until                atomic.Int64 // the value of ended at which reached is signalled
	reached              chan struct{}
	dispersed            atomic.Bool
}

// newCrowd returns once the crowd has turned over, so that every stack has grown.
func newCrowd(tb testing.TB, stack contender, s spread, waiters, groups int) *crowd {
	c := &crowd{callers: make([]atomic.Pointer[context.CancelFunc], waiters), reached: make(chan struct{}, 1)}
	var gathered sync.WaitGroup
	gathered.Add(waiters)
	base := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		gathered.Wait()
		c.hangUp(int(c.left.Add(1) * 7919 % int64(waiters))) // A prime stride visits the whole line, out of order.
		return emptyOK(req)
	})
	rt := stack.build(tb, setup{base: base})
	tb.Cleanup(func() { require.Zero(tb, c.refused.Load(), "calls were refused, so they never waited") })

	for i := range waiters {
		req := s.request(context.Background(), i%groups) // A shared parent's lock would be timed too.
		c.wg.Go(func() {
			gathered.Done()
			for c.call(rt, req, i) {
			}
		})
	}
	gathered.Wait()
	c.churn(2 * waiters)
	return c
}

// call makes caller i's next call, unless the crowd has dispersed.
func (c *crowd) call(rt http.RoundTripper, req *http.Request, i int) bool {
	ctx, cancel := context.WithCancel(req.Context())
	defer cancel()
	c.callers[i].Store(&cancel)
	if c.dispersed.Load() {
		return false
	}
	if !succeeded(rt.RoundTrip(req.WithContext(ctx))) && ctx.Err() == nil {
		c.refused.Add(1)
	}
	if until := c.until.Load(); c.ended.Add(1) >= until && until > 0 && c.until.CompareAndSwap(until, 0) {
		c.reached <- struct{}{}
	}
	return true
}

func (c *crowd) hangUp(i int) {
	if cancel := c.callers[i].Load(); cancel != nil {
		(*cancel)()
	}
}

// churn returns when at least n more calls have ended, and says how many did.
func (c *crowd) churn(n int) int64 {
	from := c.ended.Load()
	c.until.Store(from + int64(n))
	<-c.reached
	return c.ended.Load() - from
}

func (c *crowd) disperse() {
	c.dispersed.Store(true)
	for i := range c.callers {
		c.hangUp(i)
	}
	c.wg.Wait()
}
