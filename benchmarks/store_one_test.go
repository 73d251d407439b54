//go:build unix

package benchmarks

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// These scenarios show a fleet acting as one process. No peer shares any of this.
func init() {
	register("store-priority", "100 a second through Redis; two instances send 40 High calls a second, and eight run a Low batch", sharedPriority)
	register("store-slots", "Five instances share InFlight through Redis", sharedSlots)
	register("store-far", "Instances share a leaky limit of 100 a second, with Redis 10 to 60 ms away", farStore)
	register("store-learn", "Nothing configured; twelve instances learn one limit for ten minutes", sharedLearning)
	register("store-keys", "Many allowances are asked for at once, on a healthy store", manyKeys)
	register("store-quiet", "Redis fails under a quiet fleet, and under a window", quietOutage)
}

// fleetOf returns instances of Sluice that share a host's settings through Redis.
func fleetOf(tb testing.TB, n int, addr string, base http.RoundTripper, host transport.Host) []*instance {
	build := func(tb testing.TB, client *redis.Client, base http.RoundTripper, _, _ int) http.RoundTripper {
		return newTransport(tb, transport.Config{Base: base, Store: redisstore.New(client, redisstore.Options{}), Hosts: everyHost(host)})
	}
	return sharer{sluice, build}.fleet(tb, n, addr, base, 0, 0)
}

func sharedPriority(t *testing.T, tab *table) {
	const span = 10 * time.Second
	provider := transporttest.New(transporttest.Config{})
	fleet := fleetOf(t, 10, testserver.StartRedis(t).Addr, provider, transport.Host{Limit: throttle.Leaky(100, time.Second)})
	var mu sync.Mutex
	var waits []time.Duration
	var calls, refused atomic.Int64
	var from time.Time
	busyAs(queue.WithPriority(t.Context(), queue.Low), fleet[2:], 8, func() {
		time.Sleep(time.Second)
		from = time.Now()
		offer(40, span, 1, func() {
			ctx, receipt := queue.Track(queue.WithMaxWait(queue.WithPriority(t.Context(), queue.High), 3*time.Second))
			if !get(ctx, fleet[calls.Add(1)%2], providerURL) {
				refused.Add(1)
			}
			mu.Lock()
			defer mu.Unlock()
			waits = append(waits, receipt.Wait())
		})
	})
	slices.Sort(waits)
	tab.row("High calls refused", count, atMost(0)).add(sluice, "", float64(refused.Load()))
	tab.row("Their p99 wait", seconds, under(0.2)).add(sluice, "", waits[len(waits)*99/100].Seconds())
	tab.row("Share of the rate", percent, atLeast(0.95)).add(sluice, "", arrivedIn(provider, from, span)/span.Seconds()/100)
}

func arrivedIn(provider *transporttest.Provider, from time.Time, span time.Duration) float64 {
	return tally(provider.Arrivals(), func(a transporttest.Arrival) bool { return !a.Time.Before(from) && a.Time.Sub(from) < span })
}

// An occupancy is a base whose calls take a while, and that watches how many are under way.
type occupancy struct {
	length func() time.Duration

	mu        sync.Mutex
	now, peak int
	busy      time.Duration
}

func (o *occupancy) RoundTrip(req *http.Request) (*http.Response, error) {
	start := time.Now()
	o.mu.Lock()
	o.now++
	o.peak = max(o.peak, o.now)
	length := o.length()
	o.mu.Unlock()
	select {
	case <-time.After(length):
	case <-req.Context().Done():
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.now--
	o.busy += time.Since(start)
	return plainOK, nil
}

func sharedSlots(t *testing.T, tab *table) {
	run := func(t *testing.T, slots int, length, span time.Duration, build func(http.RoundTripper, transport.Host) []*instance) {
		base := &occupancy{length: around(length, 0.2, 1)}
		busy(t, build(base, transport.Host{Limit: throttle.InFlight(slots), MaxWait: queue.Forever}), slots, func() { time.Sleep(span) })
		cell := fmt.Sprintf("%d slots, calls of %v", slots, length)
		tab.row("Most calls at once, against the limit", percent, atMost(1)).add(sluice, cell, float64(base.peak)/float64(slots))
		tab.row("Share of the slots used", percent, atLeast(0.9)).add(sluice, cell, base.busy.Seconds()/span.Seconds()/float64(slots))
	}
	for _, slots := range []int{3, 7, 50} {
		run(t, slots, 100*ms, 4*time.Second, func(base http.RoundTripper, host transport.Host) []*instance {
			return fleetOf(t, 5, testserver.StartRedis(t).Addr, base, host)
		})
		synctest.Test(t, func(t *testing.T) {
			run(t, slots, 3*time.Minute, 30*time.Minute, func(base http.RoundTripper, host transport.Host) []*instance {
				return inMemory(t, 5, base, host)
			})
		})
	}

	addr := testserver.StartRedis(t).Addr
	holder := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestHoldASlot$")
	holder.Env = append(os.Environ(), "HOLDER_REDIS="+addr)
	out, err := holder.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, holder.Start())
	_, err = bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	require.NoError(t, holder.Process.Kill())
	killed := time.Now()
	require.Error(t, holder.Wait())
	require.True(t, get(t.Context(), fleetOf(t, 1, addr, answersAtOnce, oneSlot)[0], providerURL))
	tab.row("Until the slot of a process that gets SIGKILL is back", seconds, atMost(30)).add(sluice, "", time.Since(killed).Seconds())
}

var oneSlot = transport.Host{Limit: throttle.InFlight(1)}

func TestHoldASlot(t *testing.T) {
	addr := os.Getenv("HOLDER_REDIS")
	if addr == "" {
		t.Skip("a part of the scenario store-slots")
	}
	get(t.Context(), fleetOf(t, 1, addr, roundTripFunc(func(*http.Request) (*http.Response, error) {
		fmt.Println("holding")
		time.Sleep(time.Minute)
		return plainOK, nil
	}), oneSlot)[0], providerURL)
}

// A distantStore takes so long to answer, half of it each way.
type distantStore struct {
	throttle.Store
	mu        *sync.Mutex
	roundTrip func() time.Duration
}

func (s distantStore) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	s.mu.Lock()
	there, back := s.roundTrip()/2, s.roundTrip()/2
	s.mu.Unlock()
	time.Sleep(there)
	defer time.Sleep(back)
	return s.Store.Spend(ctx, req)
}

// inMemory returns instances for virtual time, whose store is a millisecond away.
func inMemory(tb testing.TB, n int, base http.RoundTripper, host transport.Host) []*instance {
	store := distantStore{memstore.New(), new(sync.Mutex), around(ms, 0.3, 1)}
	fleet := make([]*instance, n)
	for i := range fleet {
		fleet[i] = &instance{RoundTripper: newTransport(tb, transport.Config{Base: base, Store: store, Hosts: everyHost(host)})}
	}
	return fleet
}

func farStore(t *testing.T, tab *table) {
	for _, distance := range []time.Duration{10 * ms, 30 * ms, 60 * ms} {
		for _, instances := range []int{1, 4} {
			provider := transporttest.New(transporttest.Config{})
			fleet := sharer{sluice, func(tb testing.TB, client *redis.Client, base http.RoundTripper, rate, _ int) http.RoundTripper {
				store := distantStore{redisstore.New(client, redisstore.Options{}), new(sync.Mutex), around(distance, 0.2, 1)}
				return newTransport(tb, transport.Config{Base: base, Store: store, Hosts: everyHost(transport.Host{Limit: throttle.Leaky(rate, time.Second)})})
			}}.fleet(t, instances, testserver.StartRedis(t).Addr, provider, 100, 1)
			cell := fmt.Sprintf("%d instances, %v", instances, distance)
			busy(t, fleet, 32, func() {
				got := measure(fleet, 4*time.Second)
				tab.row("Share of the rate", percent, atLeast(0.95)).add(sluice, cell, got.calls/got.seconds/100)
			})
			tab.row("Busiest second, against the limit", percent, atMost(1.06)).add(sluice, cell, float64(peak(provider.Arrivals(), time.Second))/100)
		}
	}
}

func sharedLearning(t *testing.T, tab *table) {
	const span = 10 * time.Minute
	unavailable := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	tokens := func(rate int) []transporttest.Rule {
		cost := func(*http.Request) int { return 100 }
		return []transporttest.Rule{{Limit: transporttest.FixedWindow(1000*rate, 10*time.Second), Cost: cost, Headers: transporttest.QuotaHeaders("tokens")}}
	}
	for _, rate := range []int{10, 40} {
		for _, c := range []struct {
			name, rows string
			transporttest.Config
		}{
			{"strict bucket", "", transporttest.Config{Limit: policed(rate)}},
			{"bucket", "", transporttest.Config{Limit: transporttest.Bucket(rate, time.Second, rate)}},
			{"window of 1 s", "", transporttest.Config{Limit: transporttest.FixedWindow(rate, time.Second)}},
			{"window of 1 s, hints", "", transporttest.Config{Limit: transporttest.FixedWindow(rate, time.Second), RetryAfter: true}},
			{"window of 10 s, headers", "", transporttest.Config{Limit: transporttest.FixedWindow(10*rate, 10*time.Second), Headers: transporttest.QuotaHeaders("")}},
			{"window of 10 s, tokens in headers", "", transporttest.Config{Rules: tokens(rate)}},
			{"window of 10 s", "", transporttest.Config{Limit: transporttest.FixedWindow(10*rate, 10*time.Second)}},
			{"window of 1 min", "A window of a minute and no headers: ", transporttest.Config{Limit: transporttest.FixedWindow(60*rate, time.Minute)}},
			{"bucket", "503 in place of 429: ", transporttest.Config{Limit: transporttest.Bucket(rate, time.Second, rate), Refusal: unavailable}},
		} {
			synctest.Test(t, func(t *testing.T) {
				c.Latency = around(50*ms, 0.2, 1)
				provider := transporttest.New(c.Config)
				var failed atomic.Int64
				var wg sync.WaitGroup
				for _, in := range inMemory(t, 12, provider, transport.Host{}) {
					wg.Go(func() {
						_, bad := pacePool{4, 50 * ms}.run(t.Context(), in, span)
						failed.Add(int64(bad))
					})
				}
				wg.Wait()
				time.Sleep(time.Minute) // for the last round trips
				cell, refused := fmt.Sprintf("%d/s, %s", rate, c.name), tally(provider.Arrivals(), throttled)
				accepted := float64(len(provider.Arrivals())) - refused
				tab.row(c.rows+"429s in 100 calls", count, atMost(3)).add(sluice, cell, 100*refused/accepted)
				tab.row(c.rows+"Share of the limit", percent, atLeast(0.9)).add(sluice, cell, accepted/span.Seconds()/float64(rate))
				tab.row(c.rows+"Calls that failed", count, atMost(0)).add(sluice, cell, float64(failed.Load()))
			})
		}
	}
}

func manyKeys(t *testing.T, tab *table) {
	host := transport.Host{Limit: throttle.Leaky(1, time.Second)}
	file, err := filestore.Open(filepath.Join(t.TempDir(), "allowance"))
	require.NoError(t, err)
	for _, c := range []struct {
		name string
		n    int
		rt   http.RoundTripper
	}{
		{"10,000 on Redis", 10_000, fleetOf(t, 1, testserver.StartRedis(t).Addr, answersAtOnce, host)[0]},
		{"1,000 in a file", 1000, newTransport(t, transport.Config{Base: answersAtOnce, Store: file, Hosts: everyHost(host)})},
	} {
		var refused atomic.Int64
		var wg sync.WaitGroup
		start := time.Now()
		for i := range c.n {
			wg.Go(func() {
				if !get(transport.WithKey(t.Context(), strconv.Itoa(i)), c.rt, providerURL) {
					refused.Add(1)
				}
			})
		}
		wg.Wait()
		tab.row(c.name+": calls refused", count, atMost(0)).add(sluice, "", float64(refused.Load()))
		tab.row(c.name+": time for all", seconds, lowerIsBetter).add(sluice, "", time.Since(start).Seconds())
	}
}

func quietOutage(t *testing.T, tab *table) {
	for _, quiet := range []time.Duration{time.Second, 11 * time.Second} {
		server, provider := testserver.StartRedis(t), transporttest.New(transporttest.Config{})
		fleet := fleetOf(t, 8, server.Addr, provider, transport.Host{Limit: throttle.Leaky(100, time.Second)})
		for _, in := range fleet {
			require.True(t, get(t.Context(), in, providerURL))
		}
		time.Sleep(quiet)
		server.Kill()
		busy(t, fleet, 4, func() { time.Sleep(3 * time.Second) })
		tab.row("A quiet fleet's busiest second, against the limit", percent, atMost(1.25)).
			add(sluice, fmt.Sprint("quiet for ", quiet), float64(peak(provider.Arrivals(), time.Second))/100)
	}

	const period = 6 * time.Second
	server, provider := testserver.StartRedis(t), transporttest.New(transporttest.Config{})
	busy(t, fleetOf(t, 4, server.Addr, provider, transport.Host{Limit: throttle.Window(600, period)}), 4, func() {
		time.Sleep(period / 2)
		server.Freeze()
		time.Sleep(3 * period / 2)
		server.Thaw()
		time.Sleep(3 * period / 2)
	})
	tab.row("A window's busiest period, against the limit", percent, atMost(1.1)).add(sluice, "", float64(peak(provider.Arrivals(), period))/600)
}
