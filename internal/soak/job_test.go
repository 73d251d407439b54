//go:build unix

package soak

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A job is steady work that every process of the fleet does against one provider. Its full
// speed is known, so that a process which stays slow after a fault shows.
type job struct {
	name     string
	speed    int // successes a second, over the whole fleet
	protocol protocol
	limiter  limiter // the provider's own, which Sluice has to learn
	latency  time.Duration

	paced bool // Sluice is given speed as a limit
	slots int  // Sluice is given this as an InFlight limit

	workers  int           // in each process
	every    time.Duration // the least time between the starts of a worker's calls
	deadline time.Duration
}

type protocol int

const (
	plainHTTP protocol = iota
	unaryRPC
	streamRPC
)

type limiter int

const (
	noLimiter limiter = iota
	bareBucket
	hintingBucket
	publishedWindow
)

var jobs = []*job{
	{name: "configured rate", speed: 30, latency: 20 * ms, paced: true, workers: 4, every: 100 * ms},
	{name: "bare 429s", speed: 40, latency: 20 * ms, limiter: bareBucket, workers: 6, every: 100 * ms},
	{name: "quota headers", speed: 30, latency: 20 * ms, limiter: publishedWindow, workers: 4, every: 100 * ms},
	{name: "leases", speed: 15, latency: 400 * ms, slots: 6, workers: 4, every: 100 * ms},
	// These workers give up before their next call is due, so they do not slow down for an overload.
	{name: "deadlines", speed: 60, latency: 50 * ms, workers: 24, every: 1200 * ms, deadline: time.Second},
	{name: "gRPC calls", speed: 30, latency: 20 * ms, protocol: unaryRPC, limiter: hintingBucket, workers: 4, every: 100 * ms},
	{name: "gRPC streams", speed: 15, latency: 400 * ms, protocol: streamRPC, slots: 6, workers: 4, every: 100 * ms},
}

// settings returns the nth settings of the job's host. They differ in nothing that bears on
// its speed, unless cut is set.
func (j *job) settings(n int, cut bool) transport.Host {
	h := transport.Host{AttemptTimeout: 2 * time.Second, Capacity: 100 + n%3, MaxInFlight: n % 2 * 50}
	switch {
	case cut:
		h.Limit = throttle.All(throttle.Leaky(3, time.Second), throttle.InFlight(1))
	case j.paced:
		h.Limit = throttle.Leaky(j.speed, time.Second)
	case j.slots > 0:
		h.Limit = throttle.InFlight(j.slots)
	}
	return h
}

// mostJobCalls bounds the calls that the jobs can make in d.
func mostJobCalls(d time.Duration) (n int) {
	for _, j := range jobs {
		n += processes * j.workers * int(d/j.every+1)
	}
	return n
}

// A pool is the workers of one job in one process.
type pool struct {
	*job
	process  int
	provider *provider
	http     *http.Client
	rpc      pb.TestServiceClient
	lastID   *atomic.Int64

	successes atomic.Int64
	history   []int64 // successes, at each second since the last fault ended
}

// workersToStart returns how many of the job's workers run. A quick run judges no speed, and needs few.
func (j *job) workersToStart() int {
	if timed() {
		return j.workers
	}
	return 1
}

// work makes calls until ctx ends. The workers of a pool start evenly spread.
func (p *pool) work(ctx context.Context, worker int) {
	sleep(ctx, p.every*time.Duration(worker)/time.Duration(p.workers))
	due := time.NewTicker(p.every)
	defer due.Stop()
	for ctx.Err() == nil {
		if p.call(ctx, int(p.lastID.Add(1))) {
			p.successes.Add(1)
		}
		select {
		case <-due.C:
		case <-ctx.Done():
		}
	}
}

// call makes one call, enters it in the ledger, and reports whether it succeeded.
func (p *pool) call(ctx context.Context, id int) bool {
	if p.deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, p.deadline)
		defer cancel()
	}
	ctx, receipt := queue.Track(ctx)
	e := &p.provider.ledger[id]
	e.unsafe = p.protocol != plainHTTP || id%2 == 0
	err := p.send(ctx, id, e.unsafe)
	e.received = err == nil
	e.notSent = !receipt.MaybeSent() || errors.Is(err, queue.ErrDown)
	return e.received
}

func (p *pool) send(ctx context.Context, id int, unsafe bool) error {
	switch p.protocol {
	case unaryRPC:
		_, err := p.rpc.UnaryCall(ctx, &pb.SimpleRequest{ResponseSize: int32(id)})
		return err
	case streamRPC:
		stream, err := p.rpc.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{ResponseParameters: []*pb.ResponseParameters{{Size: int32(id)}}})
		for err == nil {
			_, err = stream.Recv()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	default:
		k := kind{method: http.MethodGet, path: "/items/" + strconv.Itoa(id)}
		if unsafe {
			k = kind{method: http.MethodPost, path: "/items"}
		}
		resp, err := p.http.Do(k.request(ctx, "http://"+p.provider.addr, strconv.Itoa(id)))
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return errors.New(resp.Status)
		}
		_, err = io.Copy(io.Discard, resp.Body)
		return err
	}
}

// share returns the pool's speed between two seconds of its history, as a part of its full speed.
func (p *pool) share(from, to int) float64 {
	return float64(p.history[to]-p.history[from]) / float64(to-from) * processes / float64(p.speed)
}

// A speed is a job's successes as a part of all that its provider allows, and those of its
// slowest process as a part of an equal share.
type speed struct {
	fleet, slowest float64
	isFull         bool
}

// speedOf returns the speed of one job's pools between two seconds of their history.
func speedOf(pools []*pool, from, to int) speed {
	s := speed{slowest: pools[0].share(from, to)}
	for _, p := range pools {
		s.fleet += p.share(from, to) / processes
		s.slowest = min(s.slowest, p.share(from, to))
	}
	const full = 0.75 // round trips and late timers cost a part on a busy machine
	s.isFull = s.slowest >= full
	return s
}
