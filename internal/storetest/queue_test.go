package storetest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestBacklogsShareARateFullyAndFairly(t *testing.T) {
	for _, c := range sample(2, []struct {
		rate, processes, callers int
		rtt                      time.Duration
		requests                 float64 // for each call
	}{
		{200, 4, 8, 8 * ms, 1.02}, {2, 4, 8, ms, 1.03}, {200, 4, 1, ms, 2.1}, {5000, 4, 64, ms, 0.3},
		{200, 1, 8, ms, 1.02}, {200, 4, 8, ms, 1.02}, {200, 40, 4, ms, 1.2}, {2, 40, 2, ms, 1.3}, {5000, 1, 128, ms, 0.2},
	}) {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				calls := max(600, c.rate)
				span := time.Duration(calls) * sec / time.Duration(c.rate)
				r.setRTT(c.rtt)
				fleet := r.fleet(c.processes, queue.Config{Limit: throttle.Leaky(c.rate, sec)})
				r.work(span, c.callers, fleet...)
				r.sleepUntil(span)

				assert.InDelta(t, calls, r.between(0, span), float64(calls)/100)
				assert.LessOrEqual(t, r.peak(span/10), calls/10+1+int(c.rtt.Seconds()*float64(c.rate)))
				assert.LessOrEqual(t, float64(r.requests.Load())/float64(calls), c.requests)
				for _, p := range fleet {
					assert.GreaterOrEqual(t, int(p.calls.Load()), calls/c.processes*7/10)
				}
			})
		})
	}
}

func TestWindowHoldsTheLastOfABurstForItsPeriod(t *testing.T) {
	for _, processes := range []int{1, 3} {
		inBubble(t, func(t *testing.T, r *rig) {
			fleet := r.fleet(processes, queue.Config{Limit: throttle.Window(100, sec)})
			for i := range 101 {
				r.workers.Go(func() { assert.NoError(t, fleet[i%processes].call(t.Context())) })
			}
			r.workers.Wait()
			assert.Equal(t, []time.Duration{0, sec}, r.departures()[99:])
		})
	}
}

func TestRoundTripIsNoWaitAndCallsShareIt(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(10 * ms)
		fleet := r.fleet(2, queue.Config{Limit: throttle.Token(1, time.Minute, 150), MaxWait: queue.NoWait})
		for i := range 200 {
			r.workers.Go(func() {
				if err := fleet[i%2].call(t.Context()); err != nil {
					assert.InDelta(t, time.Minute, refusal(t, err, queue.ErrTooLate).RetryAfter, float64(100*ms))
				}
			})
		}
		r.workers.Wait()
		assert.Len(t, r.departures(), 150)
		assert.LessOrEqual(t, r.requests.Load(), int64(10))
	})
}

func TestOneProcessPausesAll(t *testing.T) {
	for _, limit := range []throttle.Limit{{}, throttle.Leaky(100, sec)} {
		inBubble(t, func(t *testing.T, r *rig) {
			fleet := r.fleet(2, queue.Config{Limit: limit})
			busy := errors.New("busy")
			require.ErrorIs(t, fleet[0].Do(t.Context(), func(context.Context) error { return queue.Throttled(busy, 7*sec) }), busy)

			hurried := queue.WithMaxWait(t.Context(), sec)
			refused := refusal(t, fleet[1].call(hurried), queue.ErrTooLate)
			assert.Equal(t, "pause", refused.HeldBy)
			assert.Equal(t, 7*sec, refused.RetryAfter)
			require.NoError(t, fleet[1].call(t.Context()))
			assert.Equal(t, []time.Duration{7 * sec}, r.departures())
		})
	}
}

func TestSpentCapRefusesAtOnceAndSaysWhenItReopens(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		cfg := queue.Config{Limit: throttle.All(throttle.Daily(2, time.UTC), throttle.Window(2, time.Minute))}
		p := r.process(cfg)
		r.sleepUntil(time.Hour)
		require.NoError(t, p.call(t.Context()))
		require.NoError(t, p.call(t.Context()))
		for _, p := range []*process{p, r.process(cfg)} {
			refused := refusal(t, p.call(t.Context()), queue.ErrTooLate)
			assert.Equal(t, "spent cap", refused.HeldBy)
			assert.Equal(t, 23*time.Hour, refused.RetryAfter)
		}
		r.sleepUntil(24 * time.Hour)
		assert.NoError(t, p.call(t.Context()))
	})
}

func TestCapCountsEachCallOnceBehindARate(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		fleet := r.fleet(2, queue.Config{Limit: throttle.All(throttle.Daily(20, time.UTC), throttle.Leaky(2, sec))})
		for i := range 30 {
			r.workers.Go(func() { _ = fleet[i%2].call(t.Context()) })
		}
		r.workers.Wait()
		assert.Len(t, r.departures(), 20)
		assert.Less(t, r.now(), 11*sec)
		assert.LessOrEqual(t, r.requests.Load(), int64(30))
	})
}

func TestCallerWhoHangsUpDuringTheRoundTripCostsNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(10 * ms)
		fleet := r.fleet(2, queue.Config{Limit: throttle.Daily(1, time.UTC)})
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(ms, cancel)
		require.ErrorIs(t, fleet[0].call(ctx), context.Canceled)
		require.NoError(t, fleet[0].Shutdown(t.Context()))
		assert.NoError(t, fleet[1].call(t.Context()))
	})
}

// heavyHead spends a bucket, and leaves a call waiting nine seconds for 900 tokens.
func heavyHead(t *testing.T, r *rig) (waits, other *process, spent *queue.Receipt, hangUp func()) {
	t.Helper()
	fleet := r.fleet(3, queue.Config{Limit: throttle.Token(100, sec, 1000).Of("tokens")})
	waits = fleet[0]
	ctx, spent := queue.Track(t.Context())
	require.NoError(t, waits.call(tokens(ctx, 100)))
	require.NoError(t, fleet[2].call(tokens(t.Context(), 900)))
	ctx, hangUp = context.WithCancel(t.Context())
	r.workers.Go(func() { _ = waits.call(tokens(ctx, 900)) })
	r.sleepUntil(sec)
	return waits, fleet[1], spent, hangUp
}

func TestTurnFollowsWhatWaits(t *testing.T) {
	for name, c := range map[string]struct {
		then func(t *testing.T, waits, other *process, spent *queue.Receipt, hangUp func())
		want []time.Duration
	}{
		"a light call of another process waits behind": {want: []time.Duration{9 * sec, 10 * sec},
			then: func(t *testing.T, _, other *process, _ *queue.Receipt, _ func()) {
				assert.NoError(t, other.call(tokens(t.Context(), 100)))
			}},
		"a hang-up frees the line": {want: []time.Duration{sec},
			then: func(t *testing.T, _, other *process, _ *queue.Receipt, hangUp func()) {
				hangUp()
				other.sleepUntil(sec)
				assert.NoError(t, other.call(tokens(t.Context(), 100)))
			}},
		"a light call of a higher priority goes first": {want: []time.Duration{sec, 10 * sec},
			then: func(t *testing.T, waits, _ *process, _ *queue.Receipt, _ func()) {
				assert.NoError(t, waits.call(queue.WithPriority(tokens(t.Context(), 100), queue.High)))
			}},
		"a refund brings it forward": {want: []time.Duration{8 * sec},
			then: func(_ *testing.T, _, _ *process, spent *queue.Receipt, _ func()) { spent.Settle("tokens", 0) }},
		"so does a higher rate": {want: []time.Duration{3 * sec},
			then: func(t *testing.T, waits, _ *process, _ *queue.Receipt, _ func()) {
				assert.NoError(t, waits.Update(queue.Config{Limit: throttle.Token(400, sec, 1000).Of("tokens")}))
			}},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				waits, other, spent, hangUp := heavyHead(t, r)
				c.then(t, waits, other, spent, hangUp)
				r.workers.Wait()
				assert.Equal(t, c.want, r.departures()[2:])
			})
		})
	}
}

func TestSettleIsStoredBeforeItReturns(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(10 * ms)
		fleet := r.fleet(2, queue.Config{Limit: throttle.Monthly(100, time.UTC).Of("tokens")})
		ctx, receipt := queue.Track(t.Context())
		require.NoError(t, fleet[0].call(tokens(ctx, 10)))
		receipt.Settle("tokens", 70)
		fail(errRefused, fleet[0])

		assert.ErrorIs(t, fleet[1].call(tokens(t.Context(), 31)), queue.ErrTooLate)
		assert.NoError(t, fleet[1].call(tokens(t.Context(), 30)))
	})
}

func TestGrantsWaitForSlots(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		p := r.process(queue.Config{Limit: throttle.Daily(10, time.UTC), MaxInFlight: 2})
		for range 10 {
			r.workers.Go(func() {
				assert.NoError(t, p.Do(t.Context(), func(context.Context) error { time.Sleep(sec); return nil }))
			})
		}
		r.workers.Wait()
		assert.InDelta(t, 5*sec, r.now(), float64(20*ms))
		assert.LessOrEqual(t, r.requests.Load(), int64(10))
	})
}

func TestCallsThatCannotLastUntilTheTurnAreRefusedAtOnce(t *testing.T) {
	for _, wait := range []time.Duration{queue.NoWait, 5 * sec} {
		for left := range 2 {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(2 * ms)
				fleet := r.fleet(2, queue.Config{Limit: throttle.Window(10, time.Minute)})
				require.NoError(t, fleet[0].call(queue.WithCost(t.Context(), 10-left)))
				for range 2 {
					r.workers.Go(func() { assert.NoError(t, fleet[1].call(t.Context())) })
				}
				r.sleepUntil(r.now())

				refused := refusal(t, fleet[1].call(queue.WithMaxWait(t.Context(), wait)), queue.ErrTooLate)
				assert.InDelta(t, time.Minute, refused.RetryAfter, float64(20*ms))
				assert.Less(t, r.now(), 10*ms)
			})
		}
	}
}

func TestNoWaitIsRefusedAtOnceBehindADearCall(t *testing.T) {
	for _, arrives := range []time.Duration{0, 100 * ms} { // during a round trip, and with none under way
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(2 * ms)
			p := r.process(queue.Config{Limit: throttle.Token(1, sec, 10)})
			require.NoError(t, r.process(queue.Config{Limit: throttle.Token(1, sec, 10)}).call(queue.WithCost(t.Context(), 5)))
			r.workers.Go(func() { assert.NoError(t, p.call(queue.WithCost(queue.WithTenant(t.Context(), "dear"), 10))) })
			r.sleepUntil(r.now() + arrives)

			assert.ErrorIs(t, p.call(queue.WithMaxWait(t.Context(), queue.NoWait)), queue.ErrTooLate)
			assert.Less(t, r.now(), arrives+10*ms)
		})
	}
}

// Every call has a charge of its own, so a grant for any but the next would lapse.
func TestGrantsGoToTheNextOfManyTenants(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		const tenants = 500
		r.setRTT(ms)
		p := r.process(queue.Config{Limit: throttle.All(throttle.Leaky(2000, sec), throttle.Daily(tenants, time.UTC))})
		for i := range tenants {
			ctx := queue.WithPriority(queue.WithTenant(tokens(t.Context(), i), fmt.Sprint(i)), queue.Priority(i%3-1))
			r.workers.Go(func() { assert.NoError(t, p.call(ctx)) })
		}
		r.workers.Wait()
		assert.InDelta(t, 250*ms, r.now(), float64(15*ms))
		assert.Less(t, r.requests.Load(), int64(tenants/6))
	})
}
