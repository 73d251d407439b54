package scenario

import (
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"
)

// A server is a provider's workers.
type server struct {
	workers int
	// scatter returns a factor for one call's work, whose mean is 1. Nil leaves it as it is.
	scatter func(*rand.Rand) float64
	shares  bool    // It works on all calls at once, each more slowly, and not in order.
	skips   bool    // It does no work for a caller who has gone by the time that a worker is free.
	backlog int     // It answers 503 once so many wait. Zero means never, and -1 that none may wait.
	drag    float64 // Each waiting call slows the work by this share.
}

func exponential(rng *rand.Rand) float64 { return rng.ExpFloat64() }

func lognormal(sigma float64) func(*rand.Rand) float64 {
	return func(rng *rand.Rand) float64 { return math.Exp(sigma*rng.NormFloat64() - sigma*sigma/2) }
}

// serve returns the rule of a new server, whose callers wait for so long.
func (r *run) serve(s server, timeout time.Duration) rule {
	free := make([]time.Duration, s.workers) // when each worker is, in order
	var ends []time.Duration                 // of the calls that it has taken, in order
	return func(c *call, a *answer) {
		now := r.now()
		done, _ := slices.BinarySearch(ends, now+1)
		ends = ends[done:]
		waiting := len(ends) + 1 - s.workers
		if s.backlog != 0 && waiting > max(s.backlog, 0) {
			a.status, a.latency = http.StatusServiceUnavailable, r.Latency/20
			return
		}
		work := float64(a.latency) * (1 + s.drag*float64(max(waiting, 0)))
		if s.scatter != nil {
			work *= s.scatter(r.latencies)
		}
		start := max(now, free[0])
		switch {
		case s.shares:
			a.latency = time.Duration(work * max(1, float64(len(ends)+1)/float64(s.workers)))
		case s.skips && start >= c.start+timeout:
			a.latency = start - now + r.Latency
			return
		default:
			a.latency = start + time.Duration(work) - now
			free = insert(free[1:], now+a.latency)
		}
		ends = insert(ends, now+a.latency)
	}
}

func insert(sorted []time.Duration, t time.Duration) []time.Duration {
	i, _ := slices.BinarySearch(sorted, t)
	return slices.Insert(sorted, i, t)
}
