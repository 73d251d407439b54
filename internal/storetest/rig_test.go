package storetest_test

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
)

const ms, sec = time.Millisecond, time.Second

var playAll = flag.Bool("all", false, "play every case of each table, and not only a sample")

// sample returns the first n cases, or all of them under -all, as make soak has it.
func sample[T any](n int, cases []T) []T {
	if *playAll {
		return cases
	}
	return cases[:n]
}

// A rig is a store in virtual time, and a record of when calls left.
type rig struct {
	store    atomic.Pointer[memstore.Store]
	Outage   throttle.Policy
	t        *testing.T
	start    time.Time
	requests atomic.Int64
	reads    atomic.Int64 // the requests that only read tallies
	workers  sync.WaitGroup

	mu     sync.Mutex
	rtt    time.Duration // each round trip takes from half of this to all of it
	random *rand.Rand
	left   []time.Duration
}

// inBubble runs a test on a new rig, and waits for its workers.
func inBubble(t *testing.T, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, start: time.Now(), random: rand.New(rand.NewPCG(1, 2))}
		r.Wipe()
		test(t, r)
		r.workers.Wait()
		time.Sleep(time.Minute) // for round trips that were given up on
	})
}

// Wipe empties the store, as a restart of its server would.
func (r *rig) Wipe() { r.store.Store(memstore.New()) }

func (r *rig) Policy() throttle.Policy { return r.Outage }

// A process is a queue with its own line to the store.
type process struct {
	*queue.Queue
	*rig
	fault atomic.Pointer[error]
	calls atomic.Int64
}

var (
	errRefused = errors.New("connection refused")
	errSilent  = errors.New("no answer for half a minute, whatever the context says")
	errLost    = errors.New("the request was applied, and its reply lost")
)

func (r *rig) process(cfg queue.Config) *process {
	p := &process{rig: r}
	cfg.Store = p
	var err error
	p.Queue, err = queue.New(cfg)
	require.NoError(r.t, err)
	return p
}

func (r *rig) fleet(n int, cfg queue.Config) (fleet []*process) {
	for range n {
		fleet = append(fleet, r.process(cfg))
	}
	return fleet
}

// fail makes the processes' requests fail that way. A nil fault mends them.
func fail(fault error, fleet ...*process) {
	for _, p := range fleet {
		p.fault.Store(&fault)
	}
}

func (p *process) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	p.requests.Add(1)
	if req.Member == "" {
		p.reads.Add(1)
	}
	var fault error
	if f := p.fault.Load(); f != nil {
		fault = *f
	}
	if errors.Is(fault, errSilent) {
		time.Sleep(30 * sec)
	}
	if fault != nil && !errors.Is(fault, errLost) {
		return throttle.Reply{}, fault
	}
	p.travel()
	defer p.travel()
	reply, err := p.store.Load().Spend(ctx, req)
	return reply, errors.Join(err, fault)
}

func (r *rig) travel() {
	r.mu.Lock()
	d := time.Duration(float64(r.rtt) * (1 + r.random.Float64()) / 4)
	r.mu.Unlock()
	time.Sleep(d)
}

func (r *rig) now() time.Duration { return time.Since(r.start) }

func (r *rig) sleepUntil(at time.Duration) {
	time.Sleep(at - r.now())
	synctest.Wait()
}

// call makes one call that succeeds at once.
func (p *process) call(ctx context.Context) error {
	return p.Do(ctx, func(context.Context) error {
		p.calls.Add(1)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.left = append(p.left, p.now())
		return nil
	})
}

// work keeps so many callers busy in each process until the given time.
func (r *rig) work(until time.Duration, callers int, fleet ...*process) {
	r.workAs(r.t.Context(), until, callers, fleet...)
}

// workAs is work for calls with the options in ctx.
func (r *rig) workAs(ctx context.Context, until time.Duration, callers int, fleet ...*process) {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(until-r.now(), cancel)
	for _, p := range fleet {
		for range callers {
			r.workers.Go(func() {
				for ctx.Err() == nil {
					if err := p.call(ctx); err != nil && ctx.Err() == nil {
						r.t.Errorf("at %v: %v", r.now(), err)
						return
					}
				}
			})
		}
	}
}

func (r *rig) departures() []time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.left)
}

func (r *rig) between(from, to time.Duration) int { return storetest.Between(r.departures(), from, to) }

func (r *rig) peak(span time.Duration) int { return storetest.Peak(r.departures(), span) }

func refusal(t *testing.T, err, reason error) *queue.Error {
	t.Helper()
	require.ErrorIs(t, err, reason)
	refused, ok := errors.AsType[*queue.Error](err)
	require.True(t, ok)
	return refused
}

func tokens(ctx context.Context, n int) context.Context { return queue.WithUnits(ctx, "tokens", n) }

func (r *rig) setRTT(rtt time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rtt = rtt
}
