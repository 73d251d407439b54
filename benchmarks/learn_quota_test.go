package benchmarks

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/transport"
)

func init() {
	register("learn-quota-published", "Nothing is configured, and the quota is published in headers", publishedQuota)
	register("learn-quota-vague", "The same, where the headers do not tell when quota returns", vagueQuota)
	register("learn-quota-shared", "Another client spends a third of the published quota", sharedQuota)
	register("learn-quota-ample", "The published quota is ample", ampleQuota)
}

// These rows are named, since guards refer to them.
const (
	late429s      = "429s for calls sent after the first answer"
	backlog429s   = "429s for calls sent after it, where the backlog is over 90 s"
	overShortest  = "Time over the shortest possible"
	overUnlimited = "Time over that with no limiter"
)

// A quotaLoad is a quota, and the traffic that meets it.
type quotaLoad struct {
	size    int
	period  time.Duration
	workers int
	latency time.Duration
	jitter  float64
}

// From 2 to 1,000 calls a second. The last two are smaller than the pool.
var quotaLoads = []quotaLoad{
	{40, 20 * time.Second, 10, 50 * ms, 0},
	{120, time.Minute, 50, 200 * ms, 0.3},
	{100, 10 * time.Second, 100, 20 * ms, 0.5},
	{100, 2 * time.Second, 50, 100 * ms, 0.3},
	{200, time.Second, 200, 40 * ms, 0.2},
	{1000, time.Second, 200, 20 * ms, 0.2},
	{20, 2 * time.Second, 200, 100 * ms, 0.2},
	{10, time.Second, 50, 5 * ms, 0},
}

// A quotaCell is one run.
type quotaCell struct {
	quotatest.Config
	calls, workers int
}

func (c quotaCell) String() string {
	return fmt.Sprintf("%s, %s, %d in %v, %d workers, latency %v", c.Shape, c.Spelling.Name, c.Size, c.Period, c.workers, c.Latency)
}

// quotaCells crosses every load with the shapes and spellings that keep accepts.
// A run is 20 periods or 30 s, whichever is longer, and half a period more.
func quotaCells(keep func(quotaCell) bool) (cells []quotaCell) {
	for _, shape := range quotatest.Shapes {
		for i, l := range quotaLoads {
			for _, spelling := range quotatest.Spellings {
				c := quotaCell{
					Config: quotatest.Config{
						Shape: shape, Spelling: spelling, Size: l.size, Period: l.period, Latency: l.latency, Jitter: l.jitter,
						Skew: time.Duration(i-3) * 97370 * ms, Seed: uint64(i),
					},
					calls: l.size*max(20, int(30*time.Second/l.period)) + l.size/2, workers: l.workers,
				}
				if keep(c) {
					cells = append(cells, c)
				}
			}
		}
	}
	return cells
}

// vague reports whether the headers leave out the length of a window: they give
// no time at all, or only a whole-second instant for a window that is not on the clock.
func (c quotaCell) vague() bool {
	switch c.Spelling.Name {
	case "Shopify", "Azure":
		return !c.Shape.IsBucket()
	case "GitHub", "Anthropic":
		return !c.Shape.IsBucket() && c.Shape != quotatest.Fixed
	}
	return false
}

// run returns what the server saw, how long the calls took, and how many failed.
// With no contender, it finds the shortest possible time.
func (c quotaCell) run(t *testing.T, who *contender) (seen quotatest.Result, took time.Duration, failed int) {
	synctest.Test(t, func(t *testing.T) {
		c.Ideal = who == nil
		server, start := quotatest.New(c.Config), time.Now()
		var rt http.RoundTripper = server
		if who != nil {
			rt = who.build(t, setup{base: server})
		}
		failed = batch(t.Context(), rt, providerURL, c.calls, c.workers)
		seen, took = server.Result(), time.Since(start)
	})
	return seen, took, failed
}

// With no rate to go by, the stacks over x/time/rate and uber's limiter are the same.
var quotaPeers = []contender{peers[0], peers[2], awsAdaptive}

// mostQuickCalls keeps the two fastest loads out of a quick sweep. They take longer than all the rest.
const mostQuickCalls = 2500

// quotaRuns runs Sluice in every cell. No peer reads quota headers, so each runs
// once for all spellings.
func quotaRuns(t *testing.T, tab *table, cells []quotaCell, note func(who string, c quotaCell, seen quotatest.Result, took time.Duration, failed int)) {
	cells = slices.DeleteFunc(cells, func(c quotaCell) bool {
		return leavesOut(t, c.String()) || tab.quick() && c.calls > mostQuickCalls || tab.skipsNext()
	})
	for len(cells) > 0 {
		first := cells[0]
		n := slices.IndexFunc(cells, func(c quotaCell) bool { return c.Shape != first.Shape || c.Seed != first.Seed })
		if n < 0 {
			n = len(cells)
		}
		for _, peer := range tab.contenders(quotaPeers) {
			seen, took, failed := first.run(t, &peer)
			for _, c := range cells[:n] {
				note(peer.name, c, seen, took, failed)
			}
		}
		for _, c := range cells[:n] {
			seen, took, failed := c.run(t, &sluiceAlone[0])
			note(sluice, c, seen, took, failed)
			printCell(sluice, c.String(), "%4d 429s, %d failed, %v for %d calls", seen.Throttled, failed, took.Round(10*ms), c.calls)
		}
		cells = cells[n:]
	}
}

func publishedQuota(t *testing.T, tab *table) {
	spendQuotas(t, tab, quotaCells(func(c quotaCell) bool { return !c.vague() }))
}

func vagueQuota(t *testing.T, tab *table) { spendQuotas(t, tab, quotaCells(quotaCell.vague)) }

func spendQuotas(t *testing.T, tab *table, cells []quotaCell) {
	brief, long := tab.row(late429s, count, atMost(0)), tab.row(backlog429s, count, atMost(1))
	shortest := map[string]time.Duration{}
	quotaRuns(t, tab, cells, func(who string, c quotaCell, seen quotatest.Result, took time.Duration, failed int) {
		key := fmt.Sprint(c.Shape, c.Seed)
		if shortest[key] == 0 {
			_, shortest[key], _ = c.run(t, nil)
		}
		cell := c.String()
		if shortest[key] > 90*time.Second {
			long.add(who, cell, float64(seen.Throttled))
		} else {
			brief.add(who, cell, float64(seen.Throttled))
		}
		tab.row("429s for calls sent before it", count, lowerIsBetter).add(who, cell, float64(seen.Early))
		tab.row(overShortest, percent, atMost(0.05)).add(who, cell, took.Seconds()/shortest[key].Seconds()-1)
		tab.row("Calls that failed", count, atMost(0)).add(who, cell, float64(failed))
		if c.Shape.IsBucket() {
			tab.row("A bucket's longest silence, once emptied", seconds, lowerIsBetter).add(who, cell, seen.Silence.Seconds())
		}
	})
}

func sharedQuota(t *testing.T, tab *table) {
	cells := quotaCells(func(c quotaCell) bool {
		return slices.Contains([]string{"draft 6", "GitHub", "OpenAI", "Shopify"}, c.Spelling.Name) && !c.vague()
	})
	for i := range cells {
		cells[i].Other = 1.0 / 3
	}
	quotaRuns(t, tab, cells, func(who string, c quotaCell, seen quotatest.Result, took time.Duration, failed int) {
		shape := "Windows"
		if c.Shape.IsBucket() {
			shape = "Buckets"
		}
		cell, allowed := c.String(), float64(c.Size)*(took.Seconds()/c.Period.Seconds()+1)
		tab.row(shape+": 429s in 100 calls, after the first answer", count, atMost(0.1).timesBestPeer()).add(who, cell, 100*float64(seen.Throttled)/float64(c.calls))
		tab.row(shape+": share of the quota won", percent, higherIsBetter).add(who, cell, float64(c.calls-failed)/allowed)
		tab.row(shape+": calls that failed", count, atMost(0)).add(who, cell, float64(failed))
	})
}

func ampleQuota(t *testing.T, tab *table) {
	slower := tab.row(overUnlimited, percent, atMost(0))
	for _, c := range quotaCells(func(c quotaCell) bool { return c.Size <= 120 }) {
		if tab.skipsNext() {
			continue
		}
		c.Size, c.calls, c.Jitter = 2000, 1000, 0
		_, shortest, _ := c.run(t, nil)
		_, took, _ := c.run(t, &sluiceAlone[0])
		slower.add(sluice, c.String(), took.Seconds()/shortest.Seconds()-1)
	}

	allocations := tab.row("Allocations in a call", count, atMost(0))
	for _, spelling := range quotatest.Spellings {
		// A count that never moved would be ignored, so the answers are made ahead.
		const size, calls = 1_000_000, 1000
		var answers []*http.Response
		for used := 1; used <= calls+1; used++ {
			now := time.Now()
			h := http.Header{"Date": {now.UTC().Format(http.TimeFormat)}}
			spelling.Write(h, quotatest.State{Now: now, Size: size, Remaining: size - used, Period: time.Hour, Reset: time.Hour})
			answers = append(answers, &http.Response{StatusCode: http.StatusOK, Header: h, Body: http.NoBody}) //nolint:bodyclose // It has no body.
		}
		rt := newTransport(t, transport.Config{Base: roundTripFunc(func(*http.Request) (resp *http.Response, _ error) {
			resp, answers = answers[0], answers[1:]
			return resp, nil
		})})
		req := newRequest(t.Context(), http.MethodGet, providerURL, nil)
		allocations.add(sluice, spelling.Name, testing.AllocsPerRun(calls, func() { send(rt, req) }))
	}
}
