package queue_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
)

// A request says how a call through an Engine goes.
type request struct {
	name    string // under which its attempts are written down, if it has one
	route   *queue.Route
	id      queue.Identity
	latency time.Duration
	first   queue.Outcome // of its first attempt; any other succeeds

	isAwaited bool
	fails     func() bool // if set, says whether an attempt fails, for good, instead
}

// playEngine is play for an Engine with a ramp. start is like timeline.call.
func playEngine(t *testing.T, p *queue.Policy, script func(t *testing.T, l *timeline, start func(context.Context, request))) {
	t.Helper()
	p.Match = func(r any) *queue.Route { return r.(request).route }
	require.NoError(t, p.Prepare(false))
	play(t, queue.Config{}, func(t *testing.T, l *timeline) {
		e := queue.NewEngine(queue.EngineConfig{
			Resolve:  func(queue.Destination) (string, *queue.Policy) { return "host", p },
			Identify: func(r any, _ string, _ bool) queue.Identity { return r.(request).id },
			Patience: func(_ context.Context, r any) (isAwaited, goesStale bool) { return r.(request).isAwaited, false },
			Ramps:    true,
		})
		script(t, l, func(ctx context.Context, r request) {
			l.calls.Go(func() {
				c, outcome := queue.Call{Request: r}, r.first
				defer c.Finish()
				err := e.Run(ctx, &c, func() error {
					if r.name != "" {
						l.note(r.name, "")
					}
					time.Sleep(r.latency)
					if r.fails != nil && r.fails() {
						outcome = queue.Outcome{Result: queue.ResultFailed}
					}
					c.Report(ctx, outcome, nil)
					outcome = queue.Outcome{}
					return nil
				}, nil)
				if refusal, ok := errors.AsType[*queue.Error](err); ok {
					l.note(r.name, " "+refusal.Reason.Error())
				}
			})
			synctest.Wait()
		})
	})
}

func TestCallThatWaitsForItsRouteAfterAPauseHoldsUpNoOther(t *testing.T) {
	slow := &queue.Route{Pattern: "/slow", Cost: 1, Limit: throttle.Leaky(1, time.Minute)}
	playEngine(t, &queue.Policy{Routes: []*queue.Route{slow}}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		start(l.ctx, request{first: queue.Outcome{Result: queue.ResultThrottled, Slow: true, After: sec}})
		start(l.ctx, request{name: "test", route: slow, id: queue.Identity{Safe: true}, latency: 100 * ms})
		start(l.ctx, request{name: "slow", route: slow})
		start(l.ctx, request{name: "other"})
		assert.Equal(t, []string{"test 1s", "other 1.1s", "slow 1m1s"}, l.at(time.Hour))
	})
}

func TestRetryWithLittleTimeLeftSkipsTheRamp(t *testing.T) {
	playEngine(t, &queue.Policy{}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		failure := queue.Outcome{Result: queue.ResultFailed, Retry: true, Backoff: backoff.NewConstantBackOff(2810 * ms)}
		start(within(l.priority(queue.Low), t, 3*sec), request{name: "a", first: failure})
		l.at(2800 * ms)
		for range 500 {
			start(l.ctx, request{latency: 10 * sec})
		}
		assert.Equal(t, []string{"a 2.81s"}, l.at(time.Hour))
	})
}

func TestFullQueueMakesNoRoomByRefusingACallThatTheRampHolds(t *testing.T) {
	slow := &queue.Route{Pattern: "/slow", Cost: 1, Limit: throttle.Leaky(1, sec)}
	playEngine(t, &queue.Policy{Capacity: 2, Routes: []*queue.Route{slow}}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		for range 40 {
			start(l.priority(queue.Low), request{latency: 10 * sec})
		}
		for i := range 3 {
			start(l.ctx, request{name: fmt.Sprint(i), route: slow})
		}
		start(l.priority(queue.High), request{name: "high", route: slow})
		assert.Equal(t, []string{"0 0s", "2 0s queue full", "1 0s queue full", "high 1s"}, l.at(time.Hour))
	})
}

func TestRetryThatFindsItsPlaceGivenAwayStillLeaves(t *testing.T) {
	playEngine(t, &queue.Policy{Limit: throttle.Leaky(1, sec)}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		start(l.ctx, request{})
		start(l.ctx, request{name: "old"})
		start(l.ctx, request{name: "new", first: queue.Outcome{Result: queue.ResultFailed, Retry: true}})
		hasty, hangUp := context.WithCancel(l.ctx)
		for range 9 {
			start(hasty, request{})
		}
		hangUp()
		assert.ElementsMatch(t, []string{"new", "old", "new"}, names(l.at(time.Hour)))
	})
}

func TestOutageWithAStoreIsTestedThoughOnlyOneWaiterHasAGrant(t *testing.T) {
	cfg := queue.Config{Limit: throttle.Leaky(40, sec), Store: memstore.New()}
	play(t, cfg, func(t *testing.T, l *timeline) {
		for range 14 {
			require.Error(t, l.Do(l.ctx, func(context.Context) error { return queue.Failed(errors.New("down")) }))
		}
		require.Positive(t, l.Stats().Down)
		l.call(queue.WithCost(within(l.ctx, t, time.Minute), 2), "old")
		l.call(within(l.ctx, t, time.Hour), "new")
		assert.ElementsMatch(t, []string{"old", "new"}, names(l.at(30*sec)))
	})
}

func TestHandlerWaitsTwoSecondsForAnOutageThatComesBack(t *testing.T) {
	playEngine(t, &queue.Policy{}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		var passes atomic.Int32
		batch := request{latency: 10 * ms, fails: func() bool { return passes.Add(-1) < 0 }}
		ctx := queue.WithTenant(l.ctx, "all") // or the handler would go before the batch, while the outage seems over
		for range 20 {
			start(ctx, batch)
		}
		l.at(sec)
		for range 300 {
			start(ctx, batch)
		}
		l.at(2 * sec)
		passes.Store(1)
		for passes.Load() > 0 {
			time.Sleep(ms)
		}
		synctest.Wait()
		came := time.Since(l.start)
		start(ctx, request{name: "handler", isAwaited: true})
		assert.Equal(t, []string{"handler cannot leave in time"}, names(l.at(came+2*sec)))
	})
}

func TestRampAfterAPauseCostsNoCallThatHadWaitedForIt(t *testing.T) {
	playEngine(t, &queue.Policy{}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		start(l.ctx, request{first: queue.Outcome{Result: queue.ResultThrottled, Slow: true, After: 5 * sec}})
		for range 30 {
			start(within(l.ctx, t, 5350*ms), request{latency: 100 * ms})
		}
		assert.Empty(t, l.at(time.Minute))
	})
}

func TestBilledCallIsNotTheTestOfAPauseIfASafeOneWaits(t *testing.T) {
	billed := &queue.Route{Pattern: "/search", Cost: 1, Billed: true}
	playEngine(t, &queue.Policy{Routes: []*queue.Route{billed}}, func(t *testing.T, l *timeline, start func(context.Context, request)) {
		read := func(resource uint64) queue.Identity { return queue.Identity{Resource: resource, Safe: true} }
		ban := queue.Outcome{Result: queue.ResultThrottled, Slow: true, After: time.Minute}
		start(l.ctx, request{id: read(1), first: ban})
		start(l.ctx, request{id: read(2), first: ban})
		start(l.ctx, request{name: "billed", id: read(3), route: billed})
		start(l.ctx, request{name: "free", id: read(4), latency: 10 * ms})
		assert.Equal(t, []string{"free", "billed"}, names(l.at(time.Hour)))
	})
}

// names returns a timeline's lines without their times.
func names(lines []string) (all []string) {
	for _, line := range lines {
		words := strings.Fields(line)
		all = append(all, strings.Join(slices.Delete(words, 1, 2), " "))
	}
	return all
}
