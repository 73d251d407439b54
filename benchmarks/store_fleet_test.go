//go:build unix

package benchmarks

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
)

// A sharer is a stack that shares a limit through Redis. A burst of 1 is evenly spaced.
type sharer struct {
	name  string
	build func(tb testing.TB, client *redis.Client, base http.RoundTripper, rate, burst int) http.RoundTripper
}

var sharers = []sharer{{"redis_rate", buildRedisRate}, {sluice, buildShared}}

func buildShared(tb testing.TB, client *redis.Client, base http.RoundTripper, rate, burst int) http.RoundTripper {
	limit := throttle.Leaky(rate, time.Second)
	if burst > 1 {
		limit = throttle.Token(rate, time.Second, burst)
	}
	store := redisstore.New(client, redisstore.Options{})
	return newTransport(tb, transport.Config{Base: base, Store: store, Hosts: everyHost(transport.Host{Limit: limit})})
}

// buildRedisRate asks for each call, and sleeps for as long as it is told.
func buildRedisRate(_ testing.TB, client *redis.Client, base http.RoundTripper, rate, burst int) http.RoundTripper {
	limiter, limit := redis_rate.NewLimiter(client), redis_rate.Limit{Rate: rate, Burst: burst, Period: time.Second}
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		for {
			result, err := limiter.Allow(req.Context(), req.URL.Host, limit)
			if err != nil {
				return nil, err
			}
			if result.Allowed > 0 {
				return base.RoundTrip(req)
			}
			select {
			case <-time.After(result.RetryAfter):
			case <-req.Context().Done():
				return nil, req.Context().Err()
			}
		}
	})
}

// An instance stands for a process: a stack with its own connections to Redis.
type instance struct {
	http.RoundTripper
	calls atomic.Int64 // that succeeded
	runs  atomic.Int64 // of a script
	cut   atomic.Bool  // what it sends to Redis is dropped
}

func (s sharer) fleet(tb testing.TB, n int, addr string, base http.RoundTripper, rate, burst int) []*instance {
	redis.SetLogger(quiet{})
	fleet := make([]*instance, n)
	for i := range fleet {
		in := new(instance)
		client := redis.NewClient(&redis.Options{Addr: addr})
		client.AddHook(in)
		tb.Cleanup(func() { _ = client.Close() })
		in.RoundTripper, fleet[i] = s.build(tb, client, base, rate, burst), in
	}
	return fleet
}

type quiet struct{}

func (quiet) Printf(context.Context, string, ...any) {}

func (in *instance) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (in *instance) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if strings.HasPrefix(cmd.Name(), "eval") {
			in.runs.Add(1)
		}
		return next(ctx, cmd)
	}
}

func (in *instance) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := next(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return lossy{conn.(*net.TCPConn), &in.cut}, nil
	}
}

type lossy struct {
	*net.TCPConn
	cut *atomic.Bool
}

func (c lossy) Write(p []byte) (int, error) {
	if c.cut.Load() {
		return len(p), nil
	}
	return c.TCPConn.Write(p)
}

// busy keeps so many callers busy in each instance while meanwhile runs.
func busy(t *testing.T, fleet []*instance, callers int, meanwhile func()) {
	busyAs(t.Context(), fleet, callers, meanwhile)
}

// busyAs is busy for calls with the options in ctx.
func busyAs(ctx context.Context, fleet []*instance, callers int, meanwhile func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	for _, in := range fleet {
		for range callers {
			wg.Go(func() {
				for req := newRequest(ctx, http.MethodGet, providerURL, nil); ctx.Err() == nil; {
					if send(in, req) == http.StatusOK {
						in.calls.Add(1)
					} else {
						time.Sleep(10 * ms) // a caller that fails must not take the cores
					}
				}
			})
		}
	}
	meanwhile()
}

// A stretch is what a fleet did in a while.
type stretch struct{ seconds, calls, runs, least float64 }

// measure lets a busy fleet settle, and watches it for so long.
func measure(fleet []*instance, span time.Duration) (s stretch) {
	time.Sleep(span / 8)
	for _, in := range fleet {
		in.calls.Store(0)
		in.runs.Store(0)
	}
	start := time.Now()
	time.Sleep(span)
	s.seconds, s.least = time.Since(start).Seconds(), float64(fleet[0].calls.Load())
	for _, in := range fleet {
		calls := float64(in.calls.Load())
		s.calls, s.runs, s.least = s.calls+calls, s.runs+float64(in.runs.Load()), min(s.least, calls)
	}
	return s
}
