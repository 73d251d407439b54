//go:build unix

package soak

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
)

var length = flag.Duration("soak", 4*time.Second, "how long TestSoak runs")

const (
	callers = 48
	ms      = time.Millisecond
	// patience is far beyond what any setting allows a call, and allows for a loaded machine.
	patience = 30 * time.Second
	// However slow the machine, the run goes on until it has met each fault many times.
	leastArrivals = 1000
)

func TestSoak(t *testing.T) {
	perCaller := int((*length + 4*patience) / think)
	w := newWorld(t, &origin{ledger: make([]entry, callers*perCaller), paid: newPaidHost()})
	before, running := measure(t), goleak.IgnoreCurrent()
	w.connect()

	var wg sync.WaitGroup
	all := make([]*caller, callers)
	for i := range all {
		all[i] = &caller{Rand: rand.New(rand.NewPCG(1, uint64(i))), origin: w.origin, targets: w.targets, outcomes: map[string]int{}}
		wg.Go(func() { all[i].run(i*perCaller, (i+1)*perCaller) })
	}
	samples := w.disturb()
	// Once the caps are spent they must stay so, even if the store forgets.
	w.origin.paid.awaitRefusals(t)
	w.emptyStore()
	w.origin.paid.awaitRefusals(t)
	w.origin.paid.spendExactly(t)
	w.shutDown(&wg)

	checkCallers(t, all, w.targets)
	checkFlat(t, samples)
	require.NoError(t, w.redisClient.Close())
	w.redis.Kill()
	// The origin and nginx are still up, so that a connection left open would show.
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, base := range w.bases {
			base.CloseIdleConnections()
		}
		assert.LessOrEqual(c, measure(c).descriptors, before.descriptors)
	}, patience, 50*ms)
	goleak.VerifyNone(t, running)
	checkLedger(t, w.origin)
	w.origin.paid.check(t)
}

// A world is an origin, reached directly and through nginx, by three Transports.
// Two of those share their allowance through Redis, as two processes would.
// Those two also reach it as a paid host, which has caps.
type world struct {
	t      *testing.T
	origin *origin
	direct *httptest.Server
	resets *resetter // direct's listener
	nginx  *testserver.Nginx
	redis  *testserver.Redis

	redisClient *redis.Client
	sluices     []*transport.Transport
	bases       []*http.Transport
	targets     []target
}

func newWorld(t *testing.T, o *origin) *world {
	t.Helper()
	paid, _ := o.listenTLS(t)
	o.paid.url = paid.URL
	direct, resets := o.listenTLS(t)
	return &world{t: t, origin: o, direct: direct, resets: resets, nginx: testserver.StartNginx(t, testserver.NginxConfig{
		TLS: true, Upstream: o.listen(t).Listener.Addr().String(),
		Rate: 400, Burst: 10, NoDelay: true, Status: http.StatusTooManyRequests,
	})}
}

func (w *world) connect() {
	w.redis = testserver.StartRedis(w.t)
	w.redisClient = redis.NewClient(&redis.Options{Addr: w.redis.Addr})
	for i := range 3 {
		cfg := w.settings(i, 0)
		if stored(i) {
			cfg.Store = redisstore.New(w.redisClient, redisstore.Options{Timeout: 100 * ms, Processes: 2})
			cfg.OnEvent = func(_ context.Context, e queue.Event) {
				if e.Kind == queue.EventStoreDown && strings.HasSuffix(w.origin.paid.url, e.Host) {
					w.origin.paid.outages.Add(1)
				}
			}
		}
		sluice, err := transport.New(cfg)
		require.NoError(w.t, err)
		w.sluices = append(w.sluices, sluice)
	}
	for _, http2 := range []bool{false, true} {
		base := w.nginx.Transport() // it has the same certificate as the origin
		base.Protocols = new(http.Protocols)
		base.Protocols.SetHTTP1(!http2)
		base.Protocols.SetHTTP2(http2)
		w.bases = append(w.bases, base)
		for i, sluice := range w.sluices {
			client := &http.Client{Transport: sluice.Wrap(base)}
			w.targets = append(w.targets, target{"direct", w.direct.URL, stored(i), client}, target{"nginx", w.nginx.URL, stored(i), client})
			if stored(i) && http2 {
				w.origin.paid.clients = append(w.origin.paid.clients, client)
			}
		}
	}
}

// stored reports whether Transport i has a store.
func stored(i int) bool { return i > 0 }

// settings returns the nth Config of Transport i. Its parts change on cycles of different lengths, so that all mixes come up.
func (w *world) settings(i, n int) transport.Config {
	rates := []throttle.Limit{throttle.Token(500, time.Second, 50), throttle.Leaky(200, time.Second), throttle.Window(40, 100*ms)}
	totals := []transport.Total{{}, {Limit: throttle.Leaky(1000, time.Second), Capacity: 20, MaxInFlight: 12}}
	cfg := transport.Config{MaxQueues: 32, Total: totals[n%2], Hosts: map[string]transport.Host{"*": {
		Limit:    throttle.All(rates[n%3], throttle.Token(10_000, time.Second, 1000).Of("tokens")),
		Capacity: 8 + n%7*8, MaxInFlight: n % 5 * 4, NoLearning: n%11 == 0,
		MaxWait: 500 * ms, AttemptTimeout: 300 * ms,
		Backoff: func() backoff.BackOff { return backoff.NewConstantBackOff(5 * ms) },
		Routes:  map[string]transport.Route{"/billed": {Billed: true}, "/slow": {Limit: throttle.Leaky(50, time.Second)}},
	}}}
	if paid := w.origin.paid; stored(i) {
		cfg.Hosts[strings.TrimPrefix(paid.url, "https://")] = paid.settings(cfg.Hosts["*"])
	}
	return cfg
}

// emptyStore makes a running Redis lose its data.
func (w *world) emptyStore() {
	w.origin.paid.open.Lock()
	require.Eventually(w.t, func() bool { return w.redisClient.FlushAll(w.t.Context()).Err() == nil }, patience, 10*ms)
	w.origin.paid.reopen(w.t)
}

// disturb changes settings and breaks things until the time is up, and returns
// what the process used meanwhile.
func (w *world) disturb() (samples []usage) {
	const step = 150 * ms
	mishaps := map[int]func(){
		2: w.emptyStore, 3: w.redis.Freeze, 6: w.redis.Thaw, 9: w.direct.CloseClientConnections, 12: w.redis.Kill,
		14: func() {
			w.origin.paid.open.Lock()
			w.redis.Restart()
			w.origin.paid.reopen(w.t)
		},
	}
	// A long run leaves calm between the mishaps, in which state could pile up.
	cycle := max(20, int(*length/step/20))
	for n, start := 1, time.Now(); ; n++ {
		time.Sleep(step)
		if mishap := mishaps[n%cycle]; mishap != nil {
			mishap()
		}
		i := n % len(w.sluices)
		require.NoError(w.t, w.sluices[i].Update(w.settings(i, n/len(w.sluices))))
		elapsed := time.Since(start)
		if elapsed > time.Duration(len(samples))**length/20 {
			samples = append(samples, measure(w.t))
		}
		enough := w.origin.arrivals.Load() >= leastArrivals && w.resets.sentEveryCode()
		if n%cycle > 14 && elapsed > *length && (enough || elapsed > *length+patience) {
			assert.True(w.t, enough, "traffic came to a halt")
			return samples
		}
	}
}

// shutDown ends the Transports under load, with too little time to drain, and waits for the callers.
func (w *world) shutDown(callers *sync.WaitGroup) {
	ctx, cancel := context.WithTimeout(w.t.Context(), 10*ms)
	defer cancel()
	for _, sluice := range w.sluices {
		callers.Go(func() {
			if err := sluice.Shutdown(ctx); err != nil {
				assert.ErrorIs(w.t, err, context.DeadlineExceeded)
			}
		})
	}
	done := make(chan struct{})
	go func() { callers.Wait(); close(done) }()
	select {
	case <-done:
	case <-time.After(patience):
		w.t.Fatal("a caller has had no answer: ", goleak.Find())
	}

	// The slot of a body left unread is freed a moment after its context ends.
	assert.EventuallyWithT(w.t, func(c *assert.CollectT) {
		for _, sluice := range w.sluices {
			for host, stats := range sluice.Stats() {
				assert.Zero(c, stats.Waiting, "waiting for %s", host)
				assert.Zero(c, stats.InFlight, "in flight to %s", host)
			}
		}
	}, patience, 10*ms)
}

func checkCallers(t *testing.T, all []*caller, targets []target) {
	t.Helper()
	outcomes, longest := map[string]int{}, time.Duration(0)
	for _, c := range all {
		assert.Empty(t, c.wrong)
		longest = max(longest, c.longest)
		for outcome, n := range c.outcomes {
			outcomes[outcome] += n
		}
	}
	for _, outcome := range slices.Sorted(maps.Keys(outcomes)) {
		t.Logf("%7d %s", outcomes[outcome], outcome)
	}
	t.Logf("the longest call took %v", longest.Round(ms))
	assert.Less(t, longest, patience)
	assert.Equal(t, callers, outcomes[closed], "each caller goes on until Shutdown")

	wanted := []string{refused, capSpent, hungUp, failed, broken, abandoned, badStatus}
	for _, to := range targets {
		wanted = append(wanted, to.name+" HTTP/1.1", to.name+" HTTP/2.0")
	}
	assert.Subset(t, slices.Collect(maps.Keys(outcomes)), wanted, "the run must meet every outcome")
}

func checkLedger(t *testing.T, o *origin) {
	t.Helper()
	var repeated, notSent int
	var breaches []string
	for id := range o.ledger {
		e := &o.ledger[id]
		switch acted := e.acted.Load(); {
		case e.unsafe && acted > 1:
			breaches = append(breaches, fmt.Sprintf("unsafe call %d was acted on %d times", id, acted))
		case e.notSent && acted > 0:
			breaches = append(breaches, fmt.Sprintf("call %d was acted on, and its receipt said not sent", id))
		case e.received && acted == 0:
			breaches = append(breaches, fmt.Sprintf("call %d got a 200, and was not acted on", id))
		case e.notSent:
			notSent++
		case acted > 1:
			repeated++
		}
	}
	t.Logf("%d arrivals; %d safe calls repeated; %d receipts rightly said not sent", o.arrivals.Load(), repeated, notSent)
	assert.Empty(t, breaches[:min(len(breaches), 10)], "of %d", len(breaches))
	assert.Zero(t, o.garbled.Load(), "request bodies arrived garbled")
	assert.Positive(t, repeated)
	assert.Positive(t, notSent)
}

type usage struct{ heap, goroutines, descriptors int }

func measure(t require.TestingT) usage {
	runtime.GC()
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	open, err := os.ReadDir("/dev/fd")
	require.NoError(t, err)
	return usage{int(mem.HeapAlloc), runtime.NumGoroutine(), len(open)}
}

// checkFlat compares the second quarter of the run with the last. A leak raises
// the floor; the slack is for the connections that the pools happen to hold.
func checkFlat(t *testing.T, samples []usage) {
	t.Helper()
	floor := func(samples []usage) usage {
		least := samples[0]
		for _, s := range samples {
			least = usage{min(least.heap, s.heap), min(least.goroutines, s.goroutines), min(least.descriptors, s.descriptors)}
		}
		return least
	}
	n := len(samples)
	early, late := floor(samples[n/4:n/2]), floor(samples[n*3/4:])
	t.Logf("early: %+v; late: %+v", early, late)
	assert.LessOrEqual(t, late.heap, early.heap+4<<20)
	assert.LessOrEqual(t, late.goroutines, early.goroutines+4*callers)
	assert.LessOrEqual(t, late.descriptors, early.descriptors+3*callers)
}
