package benchmarks

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A sizedTask is something that programs call besides RoundTrip. It is timed at a usual size, and at ten times that.
type sizedTask struct {
	name  string // with %d for the size
	size  int
	most  float64 // how many times as long it may take at the larger size
	build func(tb testing.TB, size int) func() bool
}

// Ten times the work may take twice as long again, since it fits no cache.
const sameTime, linearTime = 2, 20

var sizedTasks = []sizedTask{
	{"Settle, %d routes", 50, sameTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, n, 0).settle }},
	{"Settle, %d routes with a call waiting on each", 50, sameTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, n, n).settle }},
	{"Update, %d hosts", 1000, linearTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, n, 1, 0).update }},
	{"Update, %d routes", 50, linearTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, n, 0).update }},
	{"Update, %d calls waiting", 900, linearTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, 5, n).update }},
	{"Stats, %d hosts", 1000, linearTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, n, 1, 0).stats }},
	{"Stats, %d routes", 50, linearTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, n, 0).stats }},
	{"Stats, %d calls waiting", 900, sameTime, func(tb testing.TB, n int) func() bool { return newEstate(tb, 1, 5, n).stats }},
	{"A POST of %d KB after Install", 10, sameTime, postInstalled},
}

func init() {
	register("speed-upkeep", "Settle, Update, Stats and Install, at a usual size and at ten times that", func(t *testing.T, tab *table) {
		for _, task := range sizedTasks {
			entries := task.entries()
			costs := timeEach(t, loads[0], entries)
			tab.row(entries[0].name, seconds, lowerIsBetter).add(sluice, "", costs[0].seconds)
			tab.row(entries[1].name+", over the row above", times, atMost(task.most)).add(sluice, "", costs[1].seconds/costs[0].seconds)
		}
	})
}

func BenchmarkUpkeep(b *testing.B) {
	for _, task := range sizedTasks {
		for _, e := range task.entries() {
			b.Run(e.name, func(b *testing.B) {
				b.ReportAllocs()
				loads[0].run(b, e.workload)
			})
		}
	}
}

func (task sizedTask) entries() (entries []entry) {
	for _, size := range []int{task.size, 10 * task.size} {
		entries = append(entries, entry{fmt.Sprintf(task.name, size), func(tb testing.TB) func(int) func() bool {
			return func(int) func() bool { return task.build(tb, size) }
		}})
	}
	return entries
}

// An estate is a Transport that has used every route of every host, each of which allows one call a day.
type estate struct {
	*transport.Transport
	config  transport.Config
	receipt *queue.Receipt // of its first call
	tokens  int
}

// newEstate leaves so many calls waiting, spread over the first host's routes.
func newEstate(tb testing.TB, hosts, routes, waiting int) *estate {
	host := transport.Host{Limit: ampleToken.Of("tokens"), MaxWait: queue.Forever, Routes: map[string]transport.Route{}}
	for i := range routes {
		host.Routes[fmt.Sprintf("GET /v1/kind%d/{id}", i)] = transport.Route{Limit: throttle.Leaky(1, 24*time.Hour)}
	}
	e := &estate{config: transport.Config{Base: newCanned(), Hosts: everyHost(host)}}
	e.Transport = newTransport(tb, e.config)
	call := func(ctx context.Context, host, route int) bool {
		return succeeded(e.RoundTrip(newRequest(ctx, http.MethodGet, fmt.Sprintf("%s/v1/kind%d/1", hostURL(host), route), nil)))
	}
	ctx, receipt := queue.Track(tb.Context())
	for i := range hosts * routes {
		require.True(tb, call(ctx, i/routes, i%routes))
		ctx = tb.Context()
	}
	e.receipt = receipt

	var waiters sync.WaitGroup
	tb.Cleanup(waiters.Wait)
	for i := range waiting {
		waiters.Go(func() { call(ctx, 0, i%routes) })
	}
	require.Eventually(tb, func() bool {
		var n int
		for _, s := range e.Stats() {
			n += s.Waiting
		}
		return n == waiting
	}, time.Minute, time.Millisecond)
	return e
}

func (e *estate) settle() bool {
	e.tokens = 1 - e.tokens // a debt and a refund in turn
	e.receipt.Settle("tokens", e.tokens)
	return true
}

func (e *estate) update() bool { return e.Update(e.config) == nil }

func (e *estate) stats() bool { return len(e.Stats()) > 0 }

func postInstalled(tb testing.TB, kilobytes int) func() bool {
	client := installed(tb, newCanned())
	req, err := retryablehttp.NewRequestWithContext(withDeadline(tb), http.MethodPost, providerURL, bytes.Repeat([]byte{'x'}, kilobytes<<10))
	require.NoError(tb, err)
	return func() bool { return succeeded(client.Do(req)) }
}
