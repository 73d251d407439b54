package queue

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
)

var stressSeeds = flag.Int("stress.seeds", 8, "how many seeded runs TestEveryCallEndsWhateverIsGuessed makes")

// The model test predicts each departure, and so leaves guesses out. This test sends crowds
// of calls to a downstream whose mood keeps changing, and checks what must hold whatever
// has been learned.
func TestEveryCallEndsWhateverIsGuessed(t *testing.T) {
	for seed := range uint64(*stressSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { newStress(t, seed).run() })
		})
	}
}

// A mood is how the downstream answers for a while.
type mood int32

const (
	serving mood = iota
	banning
	throttling
	counting
	failing
	overloaded
	erratic
	moods
)

type stress struct {
	t      *testing.T
	rand   *rand.Rand // for the test's own goroutine
	engine *Engine
	store  throttle.Store
	calls  sync.WaitGroup

	mood                       atomic.Int32
	open, sending, sent, spent atomic.Int64
}

type stressRequest struct {
	id    Identity
	route int
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newStress(t *testing.T, seed uint64) *stress {
	s := &stress{t: t, rand: rand.New(rand.NewPCG(seed, 0))}
	if seed%4 == 3 {
		s.store = memstore.New()
	}
	s.engine = NewEngine(s.config())
	return s
}

func (s *stress) config() EngineConfig {
	r := s.rand
	limit := func() throttle.Limit {
		return oneOf(r, throttle.Limit{}, throttle.Limit{}, throttle.Limit{}, throttle.Leaky(oneOf(r, 1, 50), time.Second))
	}
	p := &Policy{
		Pattern: "*", Wildcard: true, Limit: limit(), Capacity: oneOf(r, 0, 0, 20), MaxInFlight: oneOf(r, 0, 0, 0, 8),
		MaxWait: oneOf(r, 0, 0, 5*time.Second, Forever), MaxPause: oneOf(r, 20*time.Second, 2*time.Minute), NoLearning: r.IntN(10) == 0,
		Routes: []*Route{{Pattern: "/a", Cost: 1, Limit: limit()}, {Pattern: "/b", Cost: 1, Limit: limit()}},
	}
	p.Match = func(request any) *Route {
		return [...]*Route{p.Routes[0], p.Routes[1], nil, nil}[request.(*stressRequest).route]
	}
	require.NoError(s.t, p.Prepare(s.store != nil))
	total := oneOf(r, &Policy{}, &Policy{}, &Policy{Capacity: 50}, &Policy{MaxInFlight: 12, Limit: limit()})
	require.NoError(s.t, total.Prepare(false))
	return EngineConfig{
		Resolve:  func(to Destination) (string, *Policy) { return to.Host, p },
		Identify: func(request any, _ string, _ bool) Identity { return request.(*stressRequest).id },
		Total:    total, Ramps: true, Store: s.store, MaxQueues: oneOf(r, 0, 2),
	}
}

func (s *stress) run() {
	r := s.rand
	for range 40 {
		switch r.IntN(8) {
		case 0:
			require.NoError(s.t, s.engine.Update(s.config()))
		case 1, 2:
			s.mood.Store(r.Int32N(int32(moods)))
		default:
			for range oneOf(r, 1, 5, 50) {
				s.call(rand.New(rand.NewPCG(r.Uint64(), 0)))
			}
		}
		time.Sleep(oneOf(r, 0, 7*time.Millisecond, 130*time.Millisecond, 1100*time.Millisecond, 7*time.Second))
		s.check()
	}

	// Some calls have no bound on their wait, and they too must end.
	for began := time.Now(); s.open.Load() > 0; s.check() {
		require.Less(s.t, time.Since(began), 24*time.Hour, "%d calls never end", s.open.Load())
		time.Sleep(time.Second + time.Since(began)/4)
	}
	s.calls.Wait()
	require.NoError(s.t, s.engine.Shutdown(s.t.Context()))
	s.checkIdle()
}

// call starts a call, which takes all of its choices from r.
func (s *stress) call(r *rand.Rand) {
	ctx := WithTenant(WithPriority(s.t.Context(), oneOf(r, Low, Normal, Normal, High)), oneOf(r, "", "", "t"))
	ctx = WithMaxWait(ctx, oneOf(r, 0, 0, 0, 0, 0, NoWait, time.Second))
	ctx, cancel := context.WithCancel(ctx)
	patience := oneOf(r, 7*time.Millisecond, 300*time.Millisecond, 3*time.Second, 30*time.Second)
	stop := func() {}
	switch r.IntN(4) {
	case 0:
		ctx, stop = context.WithTimeout(ctx, patience)
	case 1:
		time.AfterFunc(patience, cancel)
	}
	request := &stressRequest{route: r.IntN(4)}
	endpoint := uint64(request.route + 1)
	request.id = Identity{Credential: r.Uint64N(6), Endpoint: endpoint, Resource: endpoint<<8 | r.Uint64N(3), Safe: r.IntN(3) > 0}

	s.open.Add(1)
	s.calls.Go(func() {
		defer s.open.Add(-1)
		defer cancel()
		defer stop()
		c := Call{To: Destination{Host: oneOf(r, "a", "a", "a", "a", "a", "a", "b", "c")}, Request: request}
		defer c.Finish()
		acted := false
		err := s.engine.Run(ctx, &c, func() error {
			if r.IntN(50) == 0 {
				return errors.New("cannot begin")
			}
			o, quotas := s.send(ctx, r, request.id)
			acted = acted || o.acted()
			o.Retry = o.Result != ResultDone && (request.id.Safe || !o.acted())
			c.Report(ctx, o, quotas)
			return nil
		}, nil)
		assert.False(s.t, acted && errors.Is(err, ErrDown), "a call that may have been acted on got ErrDown")
	})
}

// send plays the downstream.
func (s *stress) send(ctx context.Context, r *rand.Rand, id Identity) (Outcome, []throttle.Quota) {
	s.sent.Add(1)
	load := s.sending.Add(1)
	defer s.sending.Add(-1)
	m, latency := mood(s.mood.Load()), oneOf(r, 0, 7*time.Millisecond, 50*time.Millisecond, 400*time.Millisecond)
	if m == erratic {
		m = mood(r.Int32N(int32(erratic)))
	}
	if m == overloaded {
		latency = time.Duration(load) * 50 * time.Millisecond
	}
	select {
	case <-time.After(latency):
	case <-ctx.Done():
		return Outcome{Result: ResultFailed, Err: ctx.Err()}, nil
	}

	throttled := Outcome{Result: ResultThrottled, Slow: true, OnRoute: r.IntN(20) == 0}
	switch {
	case m == banning && id.Credential > 0:
		throttled.After = oneOf(r, time.Second, 5*time.Second, time.Hour)
		return throttled, nil
	case m == throttling && r.IntN(4) > 0:
		return throttled, nil
	case m == counting:
		const size, window = 20, 5 * time.Second
		used := s.spent.Add(1) % (size + 3)
		quotas := []throttle.Quota{{Name: 1, Limit: size, Remaining: max(size-used, 0), Reset: window, Grain: time.Second}}
		if used > size {
			return throttled, quotas
		}
		return Outcome{}, quotas
	case m == failing && r.IntN(4) == 0:
		return Outcome{Result: ResultNotSent, Err: errors.New("connection refused")}, nil
	case m == failing, m == overloaded && load > 6:
		return Outcome{Result: ResultFailed, Busy: r.IntN(2) == 0}, nil
	}
	return Outcome{}, nil
}

// check compares the counters with what they count, and looks for a lost wake-up.
func (s *stress) check() {
	synctest.Wait()
	var inFlight, ramped int64
	s.engine.eachQueue(func(q *hostQueue, _ *group, now time.Duration) {
		assert.EqualValues(s.t, cmp.Or(q.guessGates[rampKey], &gate{}).waiting(), q.gate.ramped.Load(), "ramped")
		inFlight += q.gate.inFlight()
		if q.total != nil {
			ramped += int64(q.gate.ramped.Load())
		}
		for key, g := range q.guessGates {
			assert.Positive(s.t, g.waiting(), "an empty gate is kept: %+v", key)
			w := g.front()
			if w == nil {
				continue
			}
			at, by := g.readyFor(now, w)
			opens, _ := g.readyAt(now, &query{own: w.Charge()}) // later, if at is when to ask the store
			switch other := g.waits.candidate; {
			case other != nil:
				route := other.path()[routeLevel]
				isParked := route != nil && route.waits.candidate == nil && route.waits.InLine(&other.Entry)
				assert.False(s.t, isParked && route != key.route, "one route holds up others: %+v", key)
			case key.quota == nil: // a quota can open early, when another call has asked for a test of it
				assert.Greater(s.t, max(at, opens), now, "a call sleeps at an open gate until %v: %v %+v", g.waits.opens.at, by, key)
			}
		}
	})
	assert.EqualValues(s.t, ramped, s.engine.shared.root.ramped.Load(), "ramped under the total")
	if s.store == nil { // with a store, an attempt lasts until its report has been delivered
		assert.Equal(s.t, s.sending.Load(), inFlight, "in flight")
	}
	if s.t.Failed() {
		s.t.FailNow()
	}
}

// checkIdle checks that nothing is left over once every call has ended.
func (s *stress) checkIdle() {
	var sent int64
	for _, stats := range s.engine.Stats() { // those of evicted queues too
		sent += stats.Sent
	}
	s.engine.eachQueue(func(q *hostQueue, gr *group, now time.Duration) {
		assert.Zero(s.t, q.gate.inFlight(), "in flight")
		assert.Zero(s.t, q.tracked, "tracked by quotas")
		assert.Nil(s.t, q.gate.waits)
		assert.Empty(s.t, q.guessGates)
		assert.True(s.t, gr.waiters.Empty(), "waiters")
		assert.Empty(s.t, gr.alarms)
		assert.Less(s.t, q.quotaSpentUntil, now+24*time.Hour, "the queue can never be evicted")
		if q.throttles != nil {
			assert.Empty(s.t, q.throttles.spread)
		}
	})
	assert.Equal(s.t, s.sent.Load(), sent, "sent")
	assert.Zero(s.t, s.engine.shared.root.inFlight(), "in flight under the total")
	assert.Zero(s.t, s.engine.busy.Load(), "busy")
}
