package benchmarks

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/queue"
)

func init() {
	register("grpc-job", "3,000 unary calls on 50 workers; the server allows 100 a second, and says when to retry", grpcJob)
	register("grpc-streams", "500 streams; the server allows 15 at once", grpcStreams)
	register("grpc-charge", "The handler does its work, and then the call fails", grpcCharge)
	register("grpc-speed", "A unary call inside its limit", grpcSpeed)
}

// A hint is a way for a server to turn a call away for a time.
type hint struct {
	name   string
	refuse func(grpc.ServerStream, time.Duration) error
}

var grpcHints = []hint{
	{"RetryInfo", func(_ grpc.ServerStream, wait time.Duration) error {
		s, err := status.New(codes.ResourceExhausted, "slow down").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
		if err != nil {
			return err
		}
		return s.Err()
	}},
	{"pushback", func(s grpc.ServerStream, wait time.Duration) error {
		s.SetTrailer(metadata.Pairs("grpc-retry-pushback-ms", strconv.FormatInt((wait+ms-1).Milliseconds(), 10)))
		return status.Error(codes.ResourceExhausted, "slow down")
	}},
}

// A grpcLimit is a server's way to allow 100 calls a second. Its func returns zero for a
// call that it admits, and otherwise the time until it has room.
type grpcLimit struct {
	name string
	new  func() func() time.Duration
	// allows returns how many calls could have been admitted in d.
	allows func(d time.Duration) float64
}

func grpcBucket(burst int) grpcLimit {
	return grpcLimit{fmt.Sprintf("bucket of %d", burst), func() func() time.Duration {
		bucket := rate.NewLimiter(100, burst)
		return func() time.Duration {
			if bucket.Allow() {
				return 0
			}
			return max(time.Duration((1-bucket.Tokens())*float64(10*ms)), 1)
		}
	}, func(d time.Duration) float64 { return float64(burst) + 100*d.Seconds() }}
}

var grpcWindow = grpcLimit{"window", func() func() time.Duration {
	var ends time.Time
	var used int
	return func() time.Duration {
		if now := time.Now(); !now.Before(ends) {
			ends, used = now.Truncate(time.Second).Add(time.Second), 0
		}
		if used == 100 {
			return time.Until(ends)
		}
		used++
		return 0
	}
}, func(d time.Duration) float64 { return 100 * float64(d/time.Second+1) }}

// share has a pool of workers make n calls, and returns how many failed.
func share(n, workers int, call func() error) float64 {
	var taken, failed atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for taken.Add(1) <= int64(n) {
				if call() != nil {
					failed.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return float64(failed.Load())
}

func grpcJob(t *testing.T, tab *table) {
	const calls, workers = 3000, 50
	measure := func(prefix string, s grpcSetup, rejections goal) {
		failed := tab.row(prefix+": calls that failed", count, atMost(0))
		used := tab.row(prefix+": allowance used", percent, atLeast(0.95))
		rejected := tab.row(prefix+": calls turned away", count, rejections)
		for _, limit := range []grpcLimit{grpcBucket(10), grpcBucket(100), grpcWindow} {
			for _, h := range grpcHints {
				for _, latency := range []time.Duration{5 * ms, 50 * ms} {
					cell := fmt.Sprintf("%s, %s, latency %v", limit.name, h.name, latency)
					grpcCell(t, tab, func(t *testing.T, c grpcContender) {
						var mu sync.Mutex
						var refusals float64
						admit, start := limit.new(), time.Now()
						conn := serveGRPC(t, c.options(t, s), func(s grpc.ServerStream) error {
							mu.Lock()
							wait := admit()
							if wait > 0 {
								refusals++
							}
							mu.Unlock()
							time.Sleep(latency)
							if wait > 0 {
								return h.refuse(s, wait)
							}
							return answerOnce(s)
						})
						lost := share(calls, workers, func() error {
							return conn.Invoke(t.Context(), grpcMethod, new(emptypb.Empty), new(emptypb.Empty))
						})
						failed.add(c.name, cell, lost)
						used.add(c.name, cell, (calls-lost)/limit.allows(time.Since(start)-latency))
						rejected.add(c.name, cell, refusals)
					})
				}
			}
		}
	}
	measure("Nothing configured", grpcSetup{}, atMost(0.1).timesBestPeer())
	measure("Told the rate", grpcSetup{rate: 100}, atMost(0))
}

func grpcStreams(t *testing.T, tab *table) {
	const streams, allowed, latency = 500, 15, 10 * ms
	measure := func(prefix string, s grpcSetup, rejections goal) {
		failed := tab.row(prefix+": streams that failed", count, atMost(0))
		rejected := tab.row(prefix+": streams turned away", count, rejections)
		used := tab.row(prefix+": places used", percent, higherIsBetter)
		var seed uint64
		for kind, desc := range []*grpc.StreamDesc{{StreamName: "server", ServerStreams: true}, {StreamName: "two-way", ServerStreams: true, ClientStreams: true}} {
			for _, length := range []time.Duration{200 * ms, 2 * time.Second} {
				for _, wait := range []time.Duration{100 * ms, time.Second} {
					for _, workers := range []int{50, streams} {
						seed++
						h := grpcHints[(kind+int(seed))%2]
						cell := fmt.Sprintf("%s streams of %v, %s of %v, %d workers", desc.StreamName, length, h.name, wait, workers)
						grpcCell(t, tab, func(t *testing.T, c grpcContender) {
							server := &streamServer{places: allowed, length: length, random: rand.New(rand.NewPCG(seed, 0))}
							conn := serveGRPC(t, c.options(t, s), func(s grpc.ServerStream) error {
								lasts, ok := server.enter()
								time.Sleep(latency)
								if !ok {
									return h.refuse(s, wait)
								}
								defer server.leave()
								defer time.Sleep(lasts)
								return answerOnce(s)
							})
							start := time.Now()
							lost := share(streams, workers, func() error { return readStream(t.Context(), conn, desc) })
							failed.add(c.name, cell, lost)
							rejected.add(c.name, cell, server.refusals)
							used.add(c.name, cell, server.busy.Seconds()/max(allowed*time.Since(start), 1).Seconds())
						})
					}
				}
			}
		}
	}
	measure("Nothing configured", grpcSetup{}, lowerIsBetter)
	measure("With InFlight(15)", grpcSetup{inFlight: allowed}, atMost(0))
}

// A streamServer has so many places, for streams that last from half to one and a half times length.
type streamServer struct {
	length time.Duration

	mu       sync.Mutex
	random   *rand.Rand
	places   int
	refusals float64
	busy     time.Duration
}

func (s *streamServer) enter() (lasts time.Duration, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.places == 0 {
		s.refusals++
		return 0, false
	}
	lasts = s.length/2 + time.Duration(s.random.Int64N(int64(s.length)))
	s.places--
	s.busy += lasts
	return lasts, true
}

func (s *streamServer) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.places++
}

func grpcCharge(t *testing.T, tab *table) {
	for _, ending := range []struct {
		name string
		end  func(grpc.ServerStream) error
	}{
		{"The reply is too large", func(s grpc.ServerStream) error { return s.SendMsg(wrapperspb.String(strings.Repeat("x", 5<<20))) }},
		{"It ends in Unavailable", func(grpc.ServerStream) error { return status.Error(codes.Unavailable, "the ledger is down") }},
	} {
		grpcCell(t, tab, func(t *testing.T, c grpcContender) {
			var runs atomic.Int64
			conn := serveGRPC(t, c.options(t, grpcSetup{}), func(s grpc.ServerStream) error {
				runs.Add(1)
				return ending.end(s)
			})
			ctx, receipt := queue.Track(t.Context())
			require.Error(t, conn.Invoke(ctx, grpcMethod, new(emptypb.Empty), new(emptypb.Empty)))
			tab.row(ending.name+": runs of the handler", count, atMost(1)).add(c.name, "", float64(runs.Load()))
			if c.name == sluice {
				var told float64
				if receipt.MaybeSent() {
					told = 1
				}
				tab.row(ending.name+": calls with MaybeSent", percent, atLeast(1)).add(c.name, "", told)
			}
		})
	}
}

// unaryCalls makes calls through a connection with the given options. If stubbed is set, a
// last interceptor answers each at once. Otherwise a real server does.
func unaryCalls(options func(testing.TB, grpcSetup) []grpc.DialOption, stubbed bool) workload {
	return func(tb testing.TB) func(int) func() bool {
		all := options(tb, grpcSetup{rate: ample, burst: ample})
		if stubbed {
			all = append(all, grpc.WithChainUnaryInterceptor(func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
				return nil
			}))
		}
		conn := serveGRPC(tb, all, answerOnce)
		return func(int) func() bool {
			ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
			tb.Cleanup(cancel)
			ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer 0123456789abcdef0123456789abcdef")
			req, reply, opts := new(emptypb.Empty), new(emptypb.Empty), []grpc.CallOption{grpc.StaticMethod()} // as generated code passes
			return func() bool { return conn.Invoke(ctx, grpcMethod, req, reply, opts...) == nil }
		}
	}
}

// passThrough is an interceptor that does nothing. With the stub after it, it costs what chaining the stub adds.
func passThrough(testing.TB, grpcSetup) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return next(ctx, method, req, reply, cc, opts...)
		})}
}

func unaryEntries(stubbed bool) []entry {
	return []entry{
		{"nothing", unaryCalls(passThrough, stubbed)},
		{grpcMiddleware.name, unaryCalls(grpcMiddleware.options, stubbed)},
		{sluice, unaryCalls(grpcSluice.options, stubbed)},
	}
}

func BenchmarkGRPC(b *testing.B) {
	entries := unaryEntries(true)
	race{rivals: entries[:2], entries: entries[2:]}.benchmark(b)
}

func grpcSpeed(t *testing.T, tab *table) {
	for _, l := range loads {
		entries := unaryEntries(true)
		costs := timeEach(t, l, entries)
		for i := 1; i < len(entries); i++ {
			tab.row("Overhead, "+l.name, seconds, atMost(0.5).timesBestPeer()).add(entries[i].name, "", costs[i].seconds-costs[0].seconds)
		}
	}
	entries := unaryEntries(false)
	costs := timeEach(t, loads[0], entries)
	for i := 1; i < len(entries); i++ {
		tab.row("A whole call, server included", seconds, versusBest).add(entries[i].name, "", costs[i].seconds)
		tab.row("Allocations added to a whole call", count, lowerIsBetter).add(entries[i].name, "", costs[i].allocs-costs[0].allocs)
	}
}
