package benchmarks

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/statuspage"
)

func init() {
	register("scale-status", "The status page and Allowances, over 100,000 queues", statusAtScale)
}

func statusAtScale(t *testing.T, tab *table) {
	const queues, rounds = 100_000, 3
	allowances := tab.row("Time for Allowances", seconds, under(1))
	page := tab.row("Time for the page", seconds, under(1))
	stall := tab.row("Slowest call meanwhile", seconds, atMost(0.010))
	control := tab.row("Slowest call beside a loop that only keeps a core busy", seconds, lowerIsBetter)

	window := transport.Host{Limit: throttle.Window(1000, time.Hour)}
	for _, cell := range []struct {
		name   string
		byHost bool
		cfg    transport.Config
	}{
		{"hosts", true, transport.Config{Hosts: everyHost(window)}},
		{"keys", false, transport.Config{Hosts: everyHost(window)}},
		{"hosts under a Total", true, transport.Config{Hosts: everyHost(window), Total: transport.Total{MaxInFlight: 1000}}},
		{"hosts with quotas", true, transport.Config{Hosts: everyHost(window), Base: firstOfQuota("GitHub", time.Hour)}},
		{"capped keys in a store", false, transport.Config{Store: memstore.New(), Hosts: everyHost(transport.Host{
			Limit: throttle.Monthly(1000, time.UTC), Key: transport.KeyByHeader("Account"),
		})}},
	} {
		cell.cfg.MaxQueues = 2 * queues
		if cell.cfg.Base == nil {
			cell.cfg.Base = emptyOK
		}
		tr, err := transport.New(cell.cfg)
		require.NoError(t, err)
		call := func(i int) bool {
			if cell.byHost {
				return get(context.Background(), tr, fmt.Sprintf("https://h%d.test/", i))
			}
			return get(transport.WithKey(context.Background(), fmt.Sprint(i)), tr, providerURL)
		}
		for i := range queues {
			require.True(t, call(i))
		}
		runtime.GC()

		// Every other call makes a new queue, which takes the one lock that all queues share.
		next := queues
		probe := func() bool {
			next++
			return call(next - next%2*queues)
		}
		for range rounds {
			var listed, drawn time.Duration
			stall.add(sluice, cell.name, slowestDuring(t, probe, func() {
				began := time.Now()
				all, err := tr.Allowances(t.Context())
				listed = time.Since(began)
				require.NoError(t, err)
				require.GreaterOrEqual(t, len(all), 200)

				w := httptest.NewRecorder()
				statuspage.Handler(tr).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
				drawn = time.Since(began) - listed
				require.Equal(t, http.StatusOK, w.Code)
			}))
			allowances.add(sluice, cell.name, listed.Seconds())
			page.add(sluice, cell.name, drawn.Seconds())
			control.add(sluice, cell.name, slowestDuring(t, probe, func() { keepBusy(listed + drawn) }))
		}
		open := 0
		for _, s := range tr.Stats() {
			open += s.Queues
		}
		require.GreaterOrEqual(t, open, queues, "queues were evicted")
		require.NoError(t, tr.Shutdown(t.Context()))
	}
}

// keepBusy uses a core for d. It takes no lock, and allocates nothing.
func keepBusy(d time.Duration) {
	for began := time.Now(); time.Since(began) < d; {
		runtime.Gosched()
	}
}

// slowestDuring makes a call about every 100 µs while work runs, and returns the seconds that the slowest took.
func slowestDuring(t *testing.T, call func() bool, work func()) float64 {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan time.Duration, 1)
	go func() {
		var slowest time.Duration
		for ctx.Err() == nil {
			began := time.Now()
			assert.True(t, call())
			slowest = max(slowest, time.Since(began))
			time.Sleep(100 * time.Microsecond)
		}
		result <- slowest
	}()
	work()
	stop()
	return (<-result).Seconds()
}
