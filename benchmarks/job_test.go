package benchmarks

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var pickedCells = flag.String("cells", "", "in the job and learn scenarios, run the cells whose names match this regular expression, and print the figures of each")

func init() {
	register("job-headers", "Nothing configured; a batch job against five real limiters",
		jobSweep{processes: 1, leastUsed: 0.92, most429s: 2.5}.run)
	register("job-bare", "The same, with the limiters' headers stripped",
		jobSweep{bare: true, processes: 1, leastUsed: 0.85, most429s: 8}.run)
	register("job-four-headers", "Nothing configured; four processes with no store share a job against five real limiters",
		jobSweep{processes: 4, leastUsed: 0.80, most429s: 15}.run)
	register("job-four-bare", "The same, with the limiters' headers stripped",
		jobSweep{bare: true, processes: 4, leastUsed: 0.80, most429s: 15}.run)
}

const failedCalls = "Calls that failed"

// leavesOut reports whether -cells leaves a cell out.
func leavesOut(t *testing.T, cell string) bool {
	matched, err := regexp.MatchString(*pickedCells, cell)
	require.NoError(t, err, "-cells")
	return !matched
}

// printCell prints one run's figures, if -cells asks for them.
func printCell(who, cell, format string, figures ...any) {
	if *pickedCells != "" {
		fmt.Printf("%-14s %-62s %s\n", who, cell, fmt.Sprintf(format, figures...))
	}
}

// A job is a list of calls to distinct URLs, and the pool that works through it.
type job struct {
	url            string
	calls, workers int
}

// A jobResult is what became of a job. Its times are counted from the job's start.
type jobResult struct {
	took   time.Duration
	served []time.Duration // when each 200 came back, in order
	failed int
}

// run deals the workers out among the processes, and returns when the list is done.
// The workers set no deadline, and give up if the job outlasts patience.
func (j job) run(ctx context.Context, patience time.Duration, processes ...http.RoundTripper) jobResult {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	defer time.AfterFunc(patience, giveUp).Stop()

	var (
		result jobResult
		mu     sync.Mutex
		taken  atomic.Int64
		wg     sync.WaitGroup
	)
	start := time.Now()
	for worker := range j.workers {
		wg.Go(func() {
			for i := taken.Add(1); i <= int64(j.calls); i = taken.Add(1) {
				if get(ctx, processes[worker%len(processes)], fmt.Sprintf("%s/v1/items/%d", j.url, 1000+i)) {
					mu.Lock()
					result.served = append(result.served, time.Since(start))
					mu.Unlock()
				}
			}
		})
	}
	wg.Wait()
	result.took, result.failed = time.Since(start), j.calls-len(result.served)
	return result
}

// used is the shortest time for as many calls as succeeded, over the time taken.
// So a client gains nothing by failing calls.
func (r jobResult) used(best jobResult) float64 {
	if len(r.served) == 0 {
		return 0
	}
	return best.served[len(r.served)-1].Seconds() / r.took.Seconds()
}

// A jobCell is a limiter, its allowance, and the job that meets it.
type jobCell struct {
	job
	limiter realLimiter
	size    int
	period  time.Duration
	latency time.Duration
	seed    uint64
}

func (c jobCell) String() string {
	return fmt.Sprintf("%s, %d in %v, %d workers, latency %v", c.limiter.name, c.size, c.period, c.workers, c.latency)
}

// jobCells crosses the limiters with allowances and pools. Every process has a worker at least.
func jobCells(processes int) (cells []jobCell) {
	allowances := []jobCell{
		{size: 10, period: time.Second}, {size: 100, period: 10 * time.Second},
		{size: 120, period: 30 * time.Second}, {size: 60, period: time.Minute},
	}
	pools := []struct {
		workers int
		latency time.Duration
	}{{1, 10 * ms}, {1, 80 * ms}, {10, 50 * ms}, {10, 200 * ms}, {50, 10 * ms}, {50, 100 * ms}, {200, 50 * ms}, {200, 200 * ms}}

	for _, limiter := range realLimiters {
		for _, c := range allowances {
			for _, pool := range pools {
				// The job ends in the middle of a window, where one call more or less does not add a whole window.
				c.job = job{providerURL, 3000 + c.size/2, max(pool.workers, processes)}
				c.limiter, c.latency, c.seed = limiter, pool.latency, uint64(len(cells))
				cells = append(cells, c)
			}
		}
	}
	return cells
}

// serve starts the limiter behind wrap. It and the job each begin at some odd moment of the clock.
func (c jobCell) serve(tb testing.TB, wrap func(http.Handler) http.Handler) *remote {
	moments := seeded(c.seed)
	time.Sleep(time.Duration(moments.Int64N(int64(c.period))))
	handler := c.limiter.build(tb, c.size, c.period)
	time.Sleep(time.Duration(moments.Int64N(int64(c.period))))
	return newRemote(wrap(handler), c.latency, c.seed)
}

// virtualPatience is many times the longest job.
const virtualPatience = 24 * time.Hour

// best runs the job in the shortest time that its pool could take.
func (c jobCell) best(t *testing.T) (result jobResult) {
	synctest.Test(t, func(t *testing.T) {
		server := c.serve(t, func(h http.Handler) http.Handler { return holding(h, c.period/200) })
		result = c.run(t.Context(), virtualPatience, server)
		require.Zero(t, result.failed)
	})
	return result
}

// A jobSweep runs every cell one way, and has targets for that way.
type jobSweep struct {
	bare                bool
	processes           int
	leastUsed, most429s float64
}

func (s jobSweep) wrap(h http.Handler) http.Handler {
	if s.bare {
		return stripped(h)
	}
	return h
}

func (s jobSweep) run(t *testing.T, tab *table) {
	for _, c := range jobCells(s.processes) {
		s.measure(t, tab, c, c.limiter.name)
	}
}

// measure runs one cell, and adds its figures to the rows of a group.
func (s jobSweep) measure(t *testing.T, tab *table, c jobCell, group string) {
	cell := c.String()
	if s.bare {
		cell += ", bare"
	}
	if leavesOut(t, cell) || tab.skipsNext() {
		return
	}
	best := c.best(t)
	inVirtualTime(t, tab.contenders(harmContenders), func(t *testing.T, who contender) {
		server := c.serve(t, s.wrap)
		processes := make([]http.RoundTripper, s.processes)
		for i := range processes {
			processes[i] = who.build(t, setup{base: server})
		}
		result := c.run(t.Context(), virtualPatience, processes...)

		used, refused := result.used(best), 100*float64(server.refusals.Load())/float64(c.calls)
		tab.row(group+": used", percent, atLeast(s.leastUsed)).add(who.name, cell, used)
		tab.row(group+": 429s in 100 calls", count, atMost(s.most429s)).add(who.name, cell, refused)
		tab.row(group+": calls that failed", count, atMost(0)).add(who.name, cell, float64(result.failed))
		printCell(who.name, cell, "%6s used, %6.2f 429s in 100, %4d failed, %v for %v",
			percent(used), refused, result.failed, result.took.Round(time.Second), best.took.Round(time.Second))
	})
}

// A limiter that is wired wrongly, or a shortest time that is too long, would flatter Sluice.
func TestEveryRealLimiterAllowsItsRateAndNoMore(t *testing.T) {
	for _, limiter := range realLimiters {
		c := jobCell{job: job{providerURL, 1050, 20}, limiter: limiter, size: 100, period: 10 * time.Second, latency: 10 * ms}
		// The first 100 go at once. The rest take 95 s from a bucket, and 100 s from windows.
		assert.InDelta(t, 100, c.best(t).took.Seconds(), 5.5, limiter.name)

		for _, sweep := range []jobSweep{{bare: false}, {bare: true}} {
			synctest.Test(t, func(t *testing.T) {
				server := c.serve(t, sweep.wrap)
				assert.Equal(t, 1, batch(t.Context(), server, providerURL+"/", 101, 101), limiter.name)
				resp, err := server.RoundTrip(newRequest(t.Context(), http.MethodGet, providerURL+"/", nil))
				require.NoError(t, err)
				defer resp.Body.Close()
				assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode, limiter.name)
				assert.Equal(t, sweep.bare, len(resp.Header) == 1, "%s sent %v", limiter.name, resp.Header)
			})
		}
	}
}
