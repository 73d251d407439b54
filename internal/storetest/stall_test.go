package storetest_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// In each case some process waits for over 90 s while only the others' calls leave.
func TestABatchFinishesWhileAnyProcessKeepsTheLineMoving(t *testing.T) {
	slow := throttle.Leaky(6, time.Minute)
	for _, c := range []struct {
		name             string
		host             transport.Host
		latency          time.Duration
		processes, calls int
		lastLeaves       time.Duration
	}{
		{"a window", transport.Host{Limit: throttle.Window(10, time.Minute)}, 0, 3, 20, 5 * time.Minute},
		{"a turn that is far off", transport.Host{Limit: slow}, 0, 12, 2, 230 * sec},
		{"calls that are almost a stall apart", transport.Host{Limit: throttle.Leaky(1, 85*sec)}, 0, 3, 2, 5 * 85 * sec},
		{"slots", transport.Host{Limit: throttle.InFlight(1)}, time.Minute, 3, 1, 2 * time.Minute},
		{"a route", transport.Host{Routes: map[string]transport.Route{"GET /items": {Limit: slow}}}, 0, 12, 2, 230 * sec},
		{"all keys together", transport.Host{Overall: slow}, 0, 12, 2, 230 * sec},
	} {
		t.Run(c.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				provider := transporttest.New(transporttest.Config{Latency: func() time.Duration { return c.latency }})
				for _, p := range r.pods(c.processes, transport.Config{Base: provider, Hosts: map[string]transport.Host{"api.example.com": c.host}}) {
					for range c.calls {
						r.workers.Go(func() { assert.NoError(t, p.get(t.Context(), "/items")) })
					}
					time.Sleep(100 * ms)
				}
				r.workers.Wait()
				assert.InDelta(t, c.lastLeaves+c.latency, r.now(), float64(2*sec))
			})
		})
	}
}

func TestALowCallThatOtherProcessesStarveIsRefusedAfter90s(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(3, queue.Config{Limit: throttle.Leaky(1, sec)})
		r.workAs(queue.WithPriority(t.Context(), queue.High), 100*sec, 2, fleet[1:]...)
		r.sleepUntil(5 * sec)
		refused := refusal(t, fleet[0].call(queue.WithPriority(t.Context(), queue.Low)), queue.ErrTooLate)
		assert.Equal(t, queue.HeldByLimit, refused.HeldBy)
		assert.InDelta(t, 94*sec, r.now(), float64(sec))
	})
}

func TestALineThatStopsMovingIsRefused90sAfterItsLastMove(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(13, queue.Config{Limit: throttle.Leaky(6, time.Minute)})
		for _, p := range fleet[1:] {
			r.workers.Go(func() {
				err := p.call(t.Context())
				if r.now() > 35*sec {
					assert.ErrorIs(t, err, queue.ErrTooLate)
					assert.InDelta(t, 115*sec, r.now(), float64(6*sec), "By 110 s it is known that none can leave before 120 s.")
				}
			})
			time.Sleep(ms)
		}
		r.sleepUntil(35 * sec) // the last of those calls left at 30 s
		r.workAs(queue.WithPriority(t.Context(), queue.High), 200*sec, 2, fleet[0])
		r.workers.Wait()
		assert.Equal(t, 4, r.between(0, 35*sec))
	})
}

func TestSlotsThatNeverTurnOverAreBlamedAfter90s(t *testing.T) {
	for _, rtt := range []time.Duration{2 * ms, 400 * ms} {
		t.Run(fmt.Sprint(rtt), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(rtt)
				fleet := r.fleet(4, queue.Config{Limit: throttle.InFlight(1)})
				r.workers.Go(func() {
					assert.NoError(t, fleet[0].Do(t.Context(), func(context.Context) error { time.Sleep(100 * sec); return nil }))
				})
				for i := range 9 {
					r.sleepUntil(sec + time.Duration(i)*130*ms)
					r.workers.Go(func() {
						arrival := r.now()
						refused := refusal(t, fleet[1+i%3].call(t.Context()), queue.ErrTooLate)
						assert.Equal(t, queue.HeldByInFlight, refused.HeldBy)
						assert.Equal(t, 90*sec, r.now()-arrival)
					})
				}
			})
		})
	}
}

func TestAStallThatTheStoreForeseesIsRefusedAtOnceAndTakesNoTurn(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(2, queue.Config{Limit: throttle.Window(1, time.Hour)})
		require.NoError(t, fleet[0].call(t.Context()))
		before := r.requests.Load()
		refused := refusal(t, fleet[1].call(t.Context()), queue.ErrTooLate)
		assert.Equal(t, time.Hour, refused.RetryAfter)
		assert.Zero(t, r.now())
		time.Sleep(sec)
		assert.Equal(t, before+1, r.requests.Load(), "There is no turn to give up.")
	})
}
