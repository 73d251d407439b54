package transport

import (
	"context"
	"net/http"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// Config describes a [Transport]. The zero Config is useful: it honours 429s,
// learns each host's limit, and retries what is safe to retry.
type Config struct {
	// Base sends each attempt. Nil means [http.DefaultTransport] as it is when
	// New is called. Sign requests inside it, so that each attempt is signed as
	// it leaves. A request that is not safe to repeat, or that counts against a
	// cap, comes to Base with no GetBody, so that net/http cannot replay it.
	Base http.RoundTripper
	// Hosts holds settings by "host:port", "host", "*.example.com" or "*". The
	// most specific key wins, and inherits nothing from others. Letter case, a trailing
	// dot and a default port make no difference. "host" is one allowance over all
	// its ports; a wildcard gives each host and port its own.
	Hosts map[string]Host
	// Total bounds all hosts together.
	Total Total
	// MaxQueues bounds the queues that are made for wildcards and keys. Idle queues
	// whose allowance has refilled are evicted to make room. If there are none, a call that
	// needs a new queue is refused with [queue.ErrFull]. Hosts with no limit do not
	// count. Zero means 100,000.
	MaxQueues int
	// Store shares limits, priority, pauses and what is learned among processes. Nil
	// keeps them in memory, so that N processes send N times the limit.
	Store throttle.Store
	// OnEvent is told what the queues do. See [queue.Event].
	OnEvent func(context.Context, queue.Event)
}

// Total bounds calls to all hosts together, in this process. Zero fields bound
// nothing. A Total that Update adds does not count the calls already in flight.
type Total struct {
	Limit                 throttle.Limit
	Capacity, MaxInFlight int
}

// Host holds the settings for a host. Its funcs may be called from many
// goroutines at once, and must leave the request as they found it. They can read its
// body through GetBody, and never through Body. Sluice supplies GetBody if the body's length
// is known and 1 MiB at most, while a Transport keeps no more than 64 MiB of such bodies.
type Host struct {
	// Limit is the allowance. Zero means that only learned limits apply.
	Limit throttle.Limit
	// Capacity bounds the calls that wait. Under a leaky limit, the last call that left
	// also counts, until the next one may leave. Zero means 10,000.
	Capacity int
	// MaxInFlight bounds the calls under way in this process. A call holds its slot until
	// its response body ends or is closed, or its context ends. Zero means no bound. To
	// bound those of a whole fleet, add [throttle.InFlight] to Limit.
	MaxInFlight int
	// MaxWait bounds the time from a call's arrival until any attempt of it
	// leaves. It never cancels an attempt that has left. With zero, a call waits until
	// its queue has not moved for 90 s; a request that is signed with a time, or comes
	// from a server's handler with no deadline, waits 90 s in all. See also
	// [queue.NoWait] and [queue.Forever].
	MaxWait time.Duration
	// MaxPause bounds how long the host can pause its queue. After that, one new call
	// goes as a probe. It also bounds how long an outage makes calls wait. Zero means ten minutes.
	MaxPause time.Duration
	// NoLearning turns off every guess: learned quotas, rates and concurrency, the ramp
	// and the wait in an outage. A 429 with a hint then pauses the whole host or key.
	NoLearning bool
	// Routes holds settings for some calls, by [http.ServeMux] pattern, such as
	// "POST /v1/charges/{id}".
	Routes map[string]Route

	// Key splits the host into one allowance per key, each with its own limits,
	// pauses and learning. See [KeyByHeader] and [WithKey].
	Key func(*http.Request) string
	// KeyLimit returns the limit for a key, or the zero Limit to use Limit. The key keeps
	// Limit's Daily and Monthly caps, unless its own limit has a cap on the same unit.
	// KeyLimit is asked when the key's queue is made, and at each Update.
	KeyLimit func(key string) throttle.Limit
	// Overall limits all of the host's keys together, as well as each key's own limit.
	// Zero means no such limit.
	Overall throttle.Limit
	// Estimate returns a request's units, for limits made with
	// [throttle.Limit.Of]. Units set by [queue.WithUnits] take precedence.
	Estimate func(*http.Request) map[string]int

	// Billed says that each attempt costs money, so an attempt that may have been
	// acted on is never repeated, whatever its method or idempotency key.
	Billed bool
	// IdempotencyHeader names the header whose presence makes a call safe to
	// repeat. Empty means Idempotency-Key or X-Idempotency-Key, and "-" that the
	// host reads no such header. Sluice never adds one.
	IdempotencyHeader string
	// Idempotent reports whether a request is safe to repeat although neither
	// its method nor a header shows it, as when its key is in the body.
	Idempotent func(*http.Request) bool
	// MaxAttempts bounds a call's attempts, the first included. Zero means 5, and up
	// to 10 for a call that keeps losing the race for an allowance that others want too. Unless
	// it is 1, attempts that test an outage do not count, nor do those that test a pause or
	// a spent quota long before the host said that it would end.
	MaxAttempts int
	// AttemptTimeout bounds each attempt until its response headers arrive. Zero
	// means no bound.
	AttemptTimeout time.Duration
	// Backoff makes the schedule of one call's retries. The wait is the larger of
	// that and the server's hint. Nil means 250 ms, doubling up to 30 s, plus up
	// to half as much again as jitter.
	Backoff func() backoff.BackOff
	// Classify may replace the verdict on any answer. It is given Sluice's own verdict,
	// and returns that to leave it unchanged.
	Classify func(*Answer, Verdict) Verdict

	// mayObject reports whether Classify has to see a request's success. New and Update set it in their copy.
	mayObject func(*http.Request) bool
}

// Route holds the settings for some of a host's calls.
type Route struct {
	// Limit applies as well as the host's. If it is set, a 429 slows this route alone.
	Limit throttle.Limit
	// Cost is how many calls each counts as, unless [queue.WithCost] says
	// otherwise. Zero means 1.
	Cost int
	// Billed is as for [Host].
	Billed bool
}
