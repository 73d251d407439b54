//go:build unix

package soak

import (
	"context"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/sluicegrpc"
)

var (
	length = flag.Duration("soak", 4*time.Second, "how long TestSoak runs; from 40s up it also checks speeds")
	only   = flag.String("faults", "", "a regular expression that picks TestSoak's faults by name")
)

// timed reports whether the run is long enough to check speeds. A quick run checks only what
// holds however slow the machine is.
func timed() bool { return *length >= (recoverySeconds+judgedSeconds)*time.Second }

const (
	processes = 3 // in the fleet
	callers   = 48
	ms        = time.Millisecond
	// patience is far beyond what any setting allows a call, and allows for a loaded machine.
	patience = 30 * time.Second
	// However slow the machine, the run goes on until it has met each fault many times.
	leastArrivals = 1000
)

func TestSoak(t *testing.T) {
	longest := *length + 8*patience
	perCaller := int(longest / think())
	w := newWorld(t, &origin{ledger: make([]entry, callers*perCaller+mostJobCalls(longest)), paid: newPaidHost()})
	w.lastID.Store(int64(callers*perCaller - 1))
	before, running := measure(t), goleak.IgnoreCurrent()
	w.connect()

	var wg sync.WaitGroup
	all := make([]*caller, callers)
	for i := range all {
		all[i] = &caller{Rand: rand.New(rand.NewPCG(1, uint64(i))), origin: w.origin, targets: w.targets, outcomes: map[string]int{}}
		wg.Go(func() { all[i].run(i*perCaller, (i+1)*perCaller) })
	}
	stopJobs := w.startJobs()
	defer stopJobs()
	w.disturb()
	stopJobs()
	if timed() {
		w.checkLeasesEnd() // a reply that was lost can leave a lease to lapse, which is slow
	}
	// Once the caps are spent they must stay so, even if the store forgets.
	w.origin.paid.awaitRefusals(t)
	w.emptyStore()
	w.origin.paid.awaitRefusals(t)
	w.origin.paid.spendExactly(t)
	w.shutDown(&wg)

	checkCallers(t, all, w.targets)
	if timed() {
		checkFlat(t, w.samples)
	}
	w.checkKeysExpire()
	t.Logf("%d calls of jobs; %d updates; %d keys in Redis at most", w.lastID.Load()+1-int64(callers*perCaller), w.updates, w.mostKeys)
	for _, client := range w.clients {
		require.NoError(t, client.Close())
	}
	w.redis.Kill()
	// The servers are still up, so that a connection left open would show.
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, base := range w.bases {
			base.CloseIdleConnections()
		}
		assert.LessOrEqual(c, measure(c).descriptors, before.descriptors, "descriptors are left open")
	}, patience, 50*ms)
	goleak.VerifyNone(t, running)
	checkLedger(t, w.origin)
	w.origin.paid.check(t)
}

// A world is four Transports and the servers that they call. All but the first are a fleet: each
// stands for a process, and has its own client of one Redis.
//
// Callers reach the origin through all four, directly and by way of nginx. Through the fleet they also
// reach it as a paid host, which has caps. Meanwhile the fleet does a job against each provider.
type world struct {
	t      *testing.T
	origin *origin
	direct *httptest.Server
	resets *resetter // direct's listener
	nginx  *testserver.Nginx
	redis  *testserver.Redis

	providers []*provider
	spell     atomic.Pointer[spell] // the providers'

	admin   *redis.Client
	clients []io.Closer // of Redis and gRPC
	sluices []*transport.Transport
	bases   []*http.Transport
	targets []target
	pools   []*pool // by job, and then by process

	lastID       atomic.Int64 // of the jobs' calls
	storeOutages atomic.Int64

	// These belong to the test's goroutine.
	start             time.Time
	cut               bool // whether the settings are far tighter than usual
	updates, mostKeys int
	samples           []usage
}

func newWorld(t *testing.T, o *origin) *world {
	t.Helper()
	paid, _ := o.listenTLS(t)
	o.paid.url = paid.URL
	direct, resets := o.listenTLS(t)
	w := &world{t: t, origin: o, direct: direct, resets: resets, nginx: testserver.StartNginx(t, testserver.NginxConfig{
		TLS: true, Upstream: o.listen(t).Listener.Addr().String(),
		Rate: 400, Burst: 10, NoDelay: true, Status: http.StatusTooManyRequests,
	})}
	w.spell.Store(&spell{healthy, t.Context()})
	for _, j := range jobs {
		p := &provider{job: j, ledger: o.ledger, spell: &w.spell}
		p.listen(t)
		w.providers = append(w.providers, p)
	}
	return w
}

func (w *world) connect() {
	w.redis = testserver.StartRedis(w.t)
	w.admin = w.dialRedis()
	options := redisstore.Options{Processes: processes}
	if !timed() {
		options.Timeout = 100 * ms // a quick run's faults are over before the default
	}
	for i := range 1 + processes {
		cfg := w.settings(i, 0)
		if stored(i) {
			cfg.Store = redisstore.New(w.dialRedis(), options)
			cfg.OnEvent = w.countOutages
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

func (w *world) dialRedis() *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: w.redis.Addr})
	w.clients = append(w.clients, client)
	return client
}

func (w *world) countOutages(_ context.Context, e queue.Event) {
	if e.Kind != queue.EventStoreDown {
		return
	}
	w.storeOutages.Add(1)
	if e.Host == w.origin.paid.host() {
		w.origin.paid.outages.Add(1)
	}
}

// startJobs starts a pool for each job in each process. The func that it returns stops them, and waits.
func (w *world) startJobs() (stop func()) {
	base := &http.Transport{MaxIdleConnsPerHost: 16}
	w.bases = append(w.bases, base)
	ctx, cancel := context.WithCancel(w.t.Context())
	var workers sync.WaitGroup
	for _, provider := range w.providers {
		for i := 1; i <= processes; i++ {
			p := &pool{job: provider.job, process: i, provider: provider, lastID: &w.lastID}
			if p.protocol == plainHTTP {
				p.http = &http.Client{Transport: w.sluices[i].Wrap(base)}
			} else {
				conn, err := grpc.NewClient(provider.addr, append(sluicegrpc.DialOptions(w.sluices[i]), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
				require.NoError(w.t, err)
				w.clients = append(w.clients, conn)
				p.rpc = pb.NewTestServiceClient(conn)
			}
			w.pools = append(w.pools, p)
			for worker := range p.workersToStart() {
				workers.Go(func() { p.work(ctx, worker) })
			}
		}
	}
	w.start = time.Now()
	return func() {
		cancel()
		workers.Wait()
	}
}

// stored reports whether Transport i has a store.
func stored(i int) bool { return i > 0 }

// settings returns the nth Config of Transport i. Its parts change on cycles of different lengths, so that all mixes come up.
func (w *world) settings(i, n int) transport.Config {
	rates := []throttle.Limit{throttle.Token(500, time.Second, 50), throttle.Leaky(200, time.Second), throttle.Window(40, 100*ms)}
	totals := []transport.Total{{}, {Limit: throttle.Leaky(1000, time.Second), Capacity: 20, MaxInFlight: 12}}
	if stored(i) && !w.cut {
		totals[1].Capacity, totals[1].MaxInFlight = 200, 100 // the jobs need room
	}
	cfg := transport.Config{MaxQueues: 32, Total: totals[n%2], Hosts: map[string]transport.Host{"*": {
		Limit:    throttle.All(rates[n%3], throttle.Token(10_000, time.Second, 1000).Of("tokens")),
		Capacity: 8 + n%7*8, MaxInFlight: n % 5 * 4, NoLearning: n%11 == 0,
		MaxWait: 500 * ms, AttemptTimeout: 300 * ms,
		Backoff: func() backoff.BackOff { return backoff.NewConstantBackOff(5 * ms) },
		Routes:  map[string]transport.Route{"/billed": {Billed: true}, "/slow": {Limit: throttle.Leaky(50, time.Second)}},
	}}}
	if paid := w.origin.paid; stored(i) {
		cfg.Hosts[paid.host()] = paid.settings(cfg.Hosts["*"])
		for _, p := range w.providers {
			cfg.Hosts[p.addr] = p.job.settings(n, w.cut)
		}
	}
	return cfg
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
