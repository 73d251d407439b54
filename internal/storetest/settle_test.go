package storetest_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const shopURL = "https://api.example.com/orders"

func budget(n int) throttle.Limit { return throttle.Monthly(n, time.UTC).Of("tokens") }

func onShop(h transport.Host) hosts { return hosts{"api.example.com": h} }

// buy makes a call with an estimate, and returns its receipt.
func (p pod) buy(estimate int) *queue.Receipt {
	ctx, receipt := queue.Track(tokens(p.line.t.Context(), estimate))
	require.Equal(p.line.t, 1, p.post(ctx, 1, shopURL))
	return receipt
}

// spendAll returns how many tokens were left.
func (p pod) spendAll() int { return p.post(tokens(p.line.t.Context(), 1), 101, shopURL) }

func TestADebtThatTheStoreMissedIsDelivered(t *testing.T) {
	for name, after := range map[string]func(pod){
		"after a long outage": func(p pod) {
			time.Sleep(6 * time.Minute)
			fail(nil, p.line)
			time.Sleep(5 * sec)
		},
		"at Shutdown": func(p pod) {
			fail(nil, p.line)
			assert.NoError(p.line.t, p.Shutdown(context.Background()))
		},
	} {
		for _, h := range []transport.Host{{Limit: budget(100)}, {Overall: budget(100)}} {
			inBubble(t, func(t *testing.T, r *rig) {
				p := r.open(new(shop), onShop(h))
				receipt := p.buy(10)
				fail(errRefused, p.line)
				receipt.Settle("tokens", 90)
				after(p)
				assert.Equal(t, 10, r.open(new(shop), onShop(h)).spendAll(), name)
			})
		}
	}
}

func TestShutdownDeliversADebtThoughTheRoundTripUnderWayFails(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		capped := onShop(transport.Host{Limit: budget(100)})
		p := r.open(new(shop), capped)
		receipt := p.buy(10)
		fail(errSilent, p.line)
		go receipt.Settle("tokens", 90)
		time.Sleep(time.Millisecond)
		fail(nil, p.line)
		require.NoError(t, p.Shutdown(context.Background()))
		assert.Equal(t, 10, r.open(new(shop), capped).spendAll())
	})
}

func TestACapThatIsAddedDuringARoundTripGetsNoRefundFromItsCall(t *testing.T) {
	for _, earlierCalls := range []int{0, 1} {
		inBubble(t, func(t *testing.T, r *rig) {
			s := new(shop)
			p := r.open(s, onShop(transport.Host{Limit: budget(10_000)}))
			for range earlierCalls {
				p.buy(1)
			}
			time.Sleep(sec)
			r.setRTT(20 * time.Millisecond)
			bought := make(chan *queue.Receipt)
			go func() { bought <- p.buy(50) }()
			time.Sleep(time.Millisecond)
			daily := transport.Host{Limit: throttle.All(budget(10_000), throttle.Daily(100, time.UTC).Of("tokens"))}
			require.NoError(t, p.Update(transport.Config{Base: s, Store: p.line, Hosts: onShop(daily)}))
			early := <-bought
			p.buy(70).Settle("tokens", 60)
			early.Settle("tokens", 5)
			assert.Equal(t, 40, p.spendAll(), "after %d calls", earlierCalls)
		})
	}
}

func TestACapThatIsAddedToOneRouteCostsOtherCallsNoRefund(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		withRoute := func(limit throttle.Limit) hosts {
			return onShop(transport.Host{Limit: budget(100), Routes: map[string]transport.Route{"/other": {Limit: limit}}})
		}
		s, rate := new(shop), throttle.Leaky(100, sec)
		p := r.open(s, withRoute(rate))
		p.post(t.Context(), 1, "https://api.example.com/other")
		first := p.buy(40)
		r.setRTT(20 * time.Millisecond)
		bought := make(chan *queue.Receipt)
		go func() { bought <- p.buy(10) }()
		time.Sleep(time.Millisecond)
		require.NoError(t, p.Update(transport.Config{Base: s, Store: p.line, Hosts: withRoute(throttle.All(rate, monthly(5)))}))
		second := <-bought
		first.Settle("tokens", 1)
		second.Settle("tokens", 1)
		assert.Equal(t, 98, p.spendAll())
	})
}

func TestARefundLongAfterOneFailedRequestIsMade(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.open(new(shop), onShop(transport.Host{Limit: budget(100)}))
		receipt := p.buy(90)
		fail(errRefused, p.line)
		require.Zero(t, p.post(tokens(t.Context(), 1), 1, shopURL))
		fail(nil, p.line)
		time.Sleep(5 * time.Minute)
		receipt.Settle("tokens", 10)
		time.Sleep(time.Minute)
		assert.Equal(t, 90, p.spendAll())
	})
}

func TestASettlementAcrossAnUpdateOverspendsNoCap(t *testing.T) {
	daily := throttle.All(budget(10_000), throttle.Daily(100, time.UTC).Of("tokens"))
	for name, c := range map[string]struct {
		before, after transport.Host
		price, left   int
	}{
		"a refund, and a new cap":         {transport.Host{Limit: budget(10_000)}, transport.Host{Limit: daily}, 5, 80},
		"a refund, and a new Overall cap": {transport.Host{Overall: budget(10_000)}, transport.Host{Overall: daily}, 5, 80},
		"a refund, and a higher cap":      {transport.Host{Limit: budget(50)}, transport.Host{Limit: budget(100)}, 5, 75},
		"a debt, and a move to Overall":   {transport.Host{Limit: budget(100)}, transport.Host{Overall: budget(100)}, 70, 10},
		"a debt, and a move back":         {transport.Host{Overall: budget(100)}, transport.Host{Limit: budget(100)}, 70, 10},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			s := new(shop)
			p := r.open(s, onShop(c.before))
			receipt := p.buy(30)
			time.Sleep(sec)
			require.NoError(t, p.Update(transport.Config{Base: s, Store: p.line, Hosts: onShop(c.after)}))
			p.buy(20)
			receipt.Settle("tokens", c.price)
			assert.Equal(t, c.left, p.spendAll(), name)
		})
	}
}

func TestAnOverallCapDoesNotRefuseACallForItsOwnGrant(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(13 * time.Millisecond)
		p := r.open(new(shop), onShop(transport.Host{Overall: budget(60), Key: transport.KeyByHeader("Account")}))
		var calls sync.WaitGroup
		for _, c := range []struct {
			key       string
			ms, price int
		}{{"a", 14, 20}, {"a", 20, 10}, {"b", 37, 30}} {
			calls.Go(func() {
				time.Sleep(time.Duration(c.ms) * time.Millisecond)
				assert.Equal(t, 1, p.post(transport.WithKey(tokens(t.Context(), c.price), c.key), 1, shopURL), "%+v", c)
			})
		}
		calls.Wait()
	})
}
