package benchmarks

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/time/rate"
)

func init() {
	register("job-heroku", "Nothing configured; Heroku's benchmark, where its best client retries 3.07% with a deviation of 78", heroku)
}

// These figures, and the two measures, are those of github.com/zombocom/rate_throttle_client.
const (
	herokuBucket    = 4500
	herokuRate      = 1.25
	herokuProcesses = 2
	herokuCallers   = 5 // in each process
	herokuSpan      = 30 * time.Minute
)

// herokuAPI is a bucket that starts empty, and tells only what is left.
func herokuAPI() http.Handler {
	bucket := rate.NewLimiter(herokuRate, herokuBucket)
	bucket.AllowN(time.Now(), herokuBucket)
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		allowed := bucket.Allow()
		w.Header().Set("RateLimit-Remaining", strconv.Itoa(int(bucket.Tokens())))
		if !allowed {
			w.WriteHeader(http.StatusTooManyRequests)
		}
	})
}

// A herokuCaller makes one call after another, and counts what became of them.
type herokuCaller struct{ attempts, refused, failed float64 }

type herokuCallerKey struct{}

func (c *herokuCaller) callUntilDone(ctx context.Context, rt http.RoundTripper) {
	ctx = context.WithValue(ctx, herokuCallerKey{}, c)
	for ctx.Err() == nil {
		served := get(ctx, rt, providerURL)
		if !served && ctx.Err() == nil {
			c.failed++
			time.Sleep(100 * ms) // A call can fail in no time, and the clock must move.
		}
	}
}

// countedByCaller charges each attempt to the caller that made it.
func countedByCaller(base http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := base.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		caller := req.Context().Value(herokuCallerKey{}).(*herokuCaller)
		caller.attempts++
		if resp.StatusCode != http.StatusOK {
			caller.refused++
		}
		return resp, nil
	})
}

func runHeroku(t *testing.T, who contender, latency time.Duration, seed uint64) []herokuCaller {
	ctx, stop := context.WithCancel(t.Context())
	base := countedByCaller(newRemote(herokuAPI(), latency, seed))
	callers := make([]herokuCaller, herokuProcesses*herokuCallers)
	var wg sync.WaitGroup
	for process := range herokuProcesses {
		rt := who.build(t, setup{base: base})
		for i := range herokuCallers {
			wg.Go(func() { callers[process*herokuCallers+i].callUntilDone(ctx, rt) })
		}
	}
	time.Sleep(herokuSpan)
	stop()
	wg.Wait()
	return callers
}

func heroku(t *testing.T, tab *table) {
	for _, latency := range []time.Duration{2 * ms, 50 * ms, 200 * ms} {
		for seed := range uint64(4) {
			cell := fmt.Sprintf("latency %v, seed %d", latency, seed)
			if leavesOut(t, cell) {
				continue
			}
			tab.cell(t, harmContenders, func(t *testing.T, who contender) {
				var attempts, retried []float64
				var served, failed float64
				for _, c := range runHeroku(t, who, latency, seed) {
					attempts = append(attempts, c.attempts)
					retried = append(retried, c.refused/c.attempts)
					served += c.attempts - c.refused
					failed += c.failed
				}
				used := served / (herokuRate * herokuSpan.Seconds())
				tab.row("Attempts that got a 429, mean over callers", percent, under(0.02)).add(who.name, cell, mean(retried))
				tab.row("Standard deviation of the callers' attempts", count, atMost(39)).add(who.name, cell, deviation(attempts))
				tab.row("Allowance used", percent, higherIsBetter).add(who.name, cell, used)
				tab.row(failedCalls, count, atMost(0)).add(who.name, cell, failed)
				printCell(who.name, cell, "%6s used, %5s retried, %v failed, deviation %.0f of %v",
					percent(used), percent(mean(retried)), failed, deviation(attempts), attempts)
			})
		}
	}
}

func mean(values []float64) float64 {
	sum := 0.0
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

// deviation is the standard deviation of a sample.
func deviation(values []float64) float64 {
	centre, squares := mean(values), 0.0
	for _, v := range values {
		squares += (v - centre) * (v - centre)
	}
	return math.Sqrt(squares / float64(len(values)-1))
}

// Heroku prints these counts beside the deviation of its best client.
func TestDeviationIsHerokus(t *testing.T) {
	assert.InDelta(t, 78.44, deviation([]float64{196, 269, 386, 302, 239, 197, 265, 150, 187, 118}), 0.005)
}
