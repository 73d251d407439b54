package benchmarks

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/testserver"
)

func init() {
	register("job-nginx", "Nothing configured; a batch job against real nginx, with its default 503", func(t *testing.T, tab *table) {
		retryOrSluice := []contender{harmContenders[0], sluiceAlone[0]}
		againstServers(t, tab, retryOrSluice, nginxLimit(10, 5), nginxLimit(50, 0), nginxLimit(50, 20), nginxLimit(200, 200))
	})
	register("job-haproxy", "Nothing configured; a batch job against real HAProxy, which counts denied calls too", func(t *testing.T, tab *table) {
		againstServers(t, tab, harmContenders, haproxyLimit(10, time.Second), haproxyLimit(50, time.Second), haproxyLimit(100, 5*time.Second))
	})
}

// A serverLimit is a real server's limit, and the way to start that server.
type serverLimit struct {
	name  string
	rate  int // calls a second
	ahead int // the most calls by which a client can be ahead of the rate at the end of a job
	start func(testing.TB) (url string, wire http.RoundTripper)
}

func nginxLimit(rate, burst int) serverLimit {
	return serverLimit{fmt.Sprintf("nginx, %d in 1s, burst %d", rate, burst), rate, 1 + burst, func(tb testing.TB) (string, http.RoundTripper) {
		nginx := testserver.StartNginx(tb, testserver.NginxConfig{Rate: rate, Burst: burst, NoDelay: burst > 0})
		return nginx.URL, nginx.Transport()
	}}
}

// haproxyLimit lets nobody get ahead: after an opening burst, HAProxy accepts nothing for a whole period.
func haproxyLimit(calls int, period time.Duration) serverLimit {
	return serverLimit{fmt.Sprintf("HAProxy, %d in %v", calls, period), calls / int(period.Seconds()), 0, func(tb testing.TB) (string, http.RoundTripper) {
		haproxy := testserver.StartHAProxy(tb, testserver.HAProxyConfig{Calls: calls, Period: period})
		return haproxy.URL, haproxy.Transport()
	}}
}

// A serverJob is a job against a server of its own, and what became of it.
type serverJob struct {
	job
	jobResult
	limit    serverLimit
	refusals atomic.Int64
}

func (j *serverJob) String() string { return fmt.Sprintf("%s, %d workers", j.limit.name, j.workers) }

// realPatience is many times the longest job against a real server.
const realPatience = 5 * time.Minute

// runSideBySide runs jobs at the same time, since each mostly waits.
func runSideBySide(t *testing.T, who contender, jobs []*serverJob) {
	clients := make([]http.RoundTripper, len(jobs))
	for i, j := range jobs {
		url, wire := j.limit.start(t)
		j.url = url
		clients[i] = who.build(t, setup{base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := wire.RoundTrip(req)
			if err == nil && resp.StatusCode != http.StatusOK {
				j.refusals.Add(1)
			}
			return resp, err
		})})
	}
	var wg sync.WaitGroup
	for i, j := range jobs {
		wg.Go(func() { j.jobResult = j.run(t.Context(), realPatience, clients[i]) })
	}
	wg.Wait()
}

func againstServers(t *testing.T, tab *table, cs []contender, limits ...serverLimit) {
	const jobSeconds = 40
	for _, who := range tab.contenders(cs) {
		var jobs []*serverJob
		for _, limit := range limits {
			for _, workers := range []int{8, 64, 200} {
				jobs = append(jobs, &serverJob{job: job{calls: jobSeconds * limit.rate, workers: workers}, limit: limit})
			}
		}
		jobs = slices.DeleteFunc(jobs, func(j *serverJob) bool { return leavesOut(t, j.String()) })
		runSideBySide(t, who, jobs)

		for _, j := range jobs {
			shortest := float64(max(len(j.served)-j.limit.ahead, 0)) / float64(j.limit.rate)
			cell, used, refused := j.String(), shortest/j.took.Seconds(), 100*float64(j.refusals.Load())/float64(j.calls)
			tab.row("Used", percent, atLeast(0.85)).add(who.name, cell, used)
			tab.row("Refusals in 100 calls", count, lowerIsBetter).add(who.name, cell, refused)
			tab.row(failedCalls, count, atMost(0)).add(who.name, cell, float64(j.failed))
			printCell(who.name, cell, "%6s used, %6.2f refusals in 100, %4d failed, %v", percent(used), refused, j.failed, j.took.Round(time.Second))
		}
	}
}

// The clock is real, so this test leaves speed to the scenarios.
func TestAJobFinishesAgainstRealServers(t *testing.T) {
	t.Parallel()
	jobs := []*serverJob{
		{job: job{calls: 80, workers: 16}, limit: nginxLimit(20, 5)},
		{job: job{calls: 200, workers: 64}, limit: nginxLimit(50, 20)},
		{job: job{calls: 80, workers: 4}, limit: haproxyLimit(20, time.Second)},
		{job: job{calls: 200, workers: 64}, limit: haproxyLimit(50, time.Second)},
	}
	runSideBySide(t, sluiceAlone[0], jobs)
	for _, j := range jobs {
		assert.Zero(t, j.failed, "%v: calls that failed, of %d, after %d refusals in %v", j, j.calls, j.refusals.Load(), j.took)
	}
}
