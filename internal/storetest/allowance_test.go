package storetest_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestAProcessThatHasMadeNoCallSeesTheFleetsAllowances(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		hosts := map[string]transport.Host{
			"pay.test": {
				Limit:  throttle.All(throttle.Monthly(100, time.UTC), throttle.Leaky(60, time.Minute)),
				Routes: map[string]transport.Route{"/v1/charges": {Limit: throttle.Token(1, time.Hour, 5)}},
			},
			"llm.test": {
				Overall:  throttle.Window(50, time.Hour),
				KeyLimit: func(key string) throttle.Limit { return throttle.Daily(10*len(key), time.UTC) },
			},
			"*.shop.test": {Limit: throttle.Window(7, time.Minute)},
		}
		r.setRTT(4 * ms)
		for _, key := range []string{"a", "a", "bb"} {
			s := r.server(hosts)
			require.NoError(t, s.get(t.Context(), "", payURL))
			require.NoError(t, s.get(t.Context(), key, "https://llm.test"))
			require.NoError(t, s.get(t.Context(), "", "https://one.shop.test"))
			fail(errRefused, s.line) // the process exits, with no Shutdown
		}
		want := map[string]int{
			"pay.test|||monthly 100 UTC":              97,
			"pay.test|||leaky 60/min":                 57,
			"pay.test||/v1/charges|token 1/h burst 5": 2,
			"llm.test|||window 50/h":                  47,
			"llm.test|ca978112||daily 10 UTC":         8,
			"llm.test|3b64db95||daily 20 UTC":         19,
			"one.shop.test|||window 7/min":            4,
		}
		onlooker := r.server(hosts)
		assert.Equal(t, want, onlooker.left(t.Context()))
		want["llm.test|64daa44a||daily 30 UTC"] = 30
		assert.Equal(t, want, onlooker.left(transport.WithKey(t.Context(), "ccc")), "reading spent nothing")
		assert.Empty(t, onlooker.Stats())
	})
}

func TestTheContextsKeyIsListedHoweverManyOthersThereAre(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		limit := throttle.Window(7, time.Hour)
		hosts := map[string]transport.Host{"pay.test": {Limit: limit}, "*.shop.test": {Limit: limit}}
		s := r.server(hosts)
		require.NoError(t, s.get(t.Context(), "a", payURL))
		require.NoError(t, s.get(t.Context(), "a", "https://one.shop.test"))
		for i := range 2 * 200 {
			require.NoError(t, s.get(t.Context(), fmt.Sprint(i/2), payURL))
		}
		ctx := transport.WithKey(t.Context(), "a")
		assert.Equal(t, 6, s.left(ctx)["one.shop.test|ca978112||window 7/h"])
		assert.Equal(t, 6, r.server(hosts).left(ctx)["pay.test|ca978112||window 7/h"], "a host needs no Key for WithKey to split it")
	})
}

func TestACapIsShownWithWhatItsHostsOtherSpellingsCounted(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		limit := throttle.Daily(10, time.UTC)
		_, err := r.store.Load().Spend(t.Context(), throttle.Request{
			Key: "pay.test:443", Member: "the first release", Scopes: []throttle.Scope{{Limit: limit}}, Calls: []throttle.Call{{Cost: 4}},
		})
		require.NoError(t, err)
		s := r.server(payHost(transport.Host{Limit: limit}))
		assert.Equal(t, map[string]int{"pay.test|||daily 10 UTC": 6}, s.left(t.Context()))
		require.NoError(t, s.get(t.Context(), "", payURL))
		assert.Equal(t, map[string]int{"pay.test|||daily 10 UTC": 5}, s.left(t.Context()))
	})
}

func TestASpentCapSaysSoAndWhenItReopens(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.process(queue.Config{Limit: throttle.Monthly(1, time.UTC)})
		require.NoError(t, p.call(t.Context()))
		time.Sleep(time.Hour)
		err := p.call(t.Context())
		refused := refusal(t, err, queue.ErrCapSpent)
		assert.ErrorIs(t, err, queue.ErrTooLate)
		assert.Equal(t, queue.SettingLimit, refused.Setting)

		all, err := p.Allowances(t.Context())
		require.NoError(t, err)
		require.Len(t, all, 1)
		assert.WithinDuration(t, time.Now().Add(refused.RetryAfter), all[0].Reset, 0)
		all[0].Reset = time.Time{}
		assert.Equal(t, queue.Allowance{
			Host: "queue", Pattern: "queue", Kind: queue.AllowanceCap, Setting: queue.HeldByLimit, Rule: "monthly 1 UTC", Size: 1, Shared: true,
		}, all[0])

		slow := r.process(queue.Config{Name: "slow", Limit: throttle.Leaky(1, time.Hour)})
		require.NoError(t, slow.call(t.Context()))
		assert.NotErrorIs(t, refusal(t, slow.call(t.Context()), queue.ErrTooLate), queue.ErrCapSpent)
	})
}

func TestAllowancesGivesNoFigureThatAFailedStoreKeeps(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		hosts := map[string]transport.Host{"pay.test": {MaxInFlight: 3}}
		for i := range 100 {
			hosts[fmt.Sprint("host", i)] = transport.Host{Limit: throttle.Daily(5, time.UTC)}
		}
		s := r.server(hosts)
		fail(errSilent, s.line)
		all, err := s.Allowances(t.Context())
		require.ErrorIs(t, err, queue.ErrStore)
		require.Len(t, all, 1)
		assert.Equal(t, queue.HeldByMaxInFlight, all[0].Setting)
		assert.Equal(t, 500*ms, r.now(), "one timeout")
	})
}

func TestAWaitIsBlamedOnTheStoreOnlyForItsRoundTrips(t *testing.T) {
	heldBy := func(t *testing.T, call func(context.Context) error) string {
		t.Helper()
		ctx, receipt := queue.Track(t.Context())
		assert.NoError(t, call(ctx))
		return receipt.HeldBy()
	}
	slow := throttle.Window(5, 2*sec)
	for want, host := range map[string]transport.Host{
		queue.HeldByLimit:      {Limit: slow, Routes: map[string]transport.Route{"/": {Limit: throttle.Window(99, sec)}}},
		queue.HeldByRouteLimit: {Limit: throttle.Window(99, sec), Routes: map[string]transport.Route{"/": {Limit: slow}}},
		queue.HeldByOverall:    {Overall: slow},
	} {
		for _, rtt := range []time.Duration{ms, 60 * ms} {
			t.Run(fmt.Sprint(want, " ", rtt), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(rtt)
					get := func(s *server) func(context.Context) error {
						return func(ctx context.Context) error { return s.get(ctx, "", payURL) }
					}
					other, ours := r.server(payHost(host)), r.server(payHost(host))
					for range 5 {
						assert.Equal(t, queue.HeldByStore, heldBy(t, get(other)))
					}
					for range 12 {
						r.workers.Go(func() { assert.Equal(t, want, heldBy(t, get(ours))) })
					}
				})
			})
		}
	}
	t.Run("a slow store after a short wait", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.process(queue.Config{Limit: throttle.Leaky(50, sec)})
			require.NoError(t, p.call(t.Context()))
			r.setRTT(450 * ms)
			assert.Equal(t, queue.HeldByStore, heldBy(t, p.call))
		})
	})
}

func TestACapKeepsItsCountWhenItsSettingMoves(t *testing.T) {
	type hosts = map[string]transport.Host
	const url = "https://pay.test:8443"
	limit := throttle.Daily(10, time.UTC)
	for name, steps := range map[string][]hosts{
		"to Overall and back":  {{"pay.test": {Limit: limit}}, {"pay.test": {Overall: limit}}, {"pay.test": {Limit: limit}}},
		"to Limit and back":    {{"pay.test": {Overall: limit}}, {"pay.test": {Limit: limit}}, {"pay.test": {Overall: limit}}},
		"from a port":          {{"pay.test:8443": {Limit: limit}}, {"pay.test": {Limit: limit}}},
		"Overall, from a port": {{"pay.test:8443": {Overall: limit}}, {"pay.test": {Overall: limit}}},
		"to a port of its own": {{"pay.test": {Limit: limit}}, {"pay.test:8443": {Limit: limit}}},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			for i, step := range steps {
				s := r.server(step)
				all, err := s.Allowances(t.Context())
				require.NoError(t, err)
				require.Len(t, all, 1)
				assert.Equal(t, 10-3*i, all[0].Remaining, name)
				for range 3 {
					require.NoError(t, s.get(t.Context(), "", url))
				}
				all, err = s.Allowances(t.Context())
				require.NoError(t, err)
				assert.Equal(t, 7-3*i, all[0].Remaining, name)
				require.NoError(t, s.Shutdown(t.Context()))
			}
		})
	}
}

// A banningProvider answers every call with a 429, and says to wait for five minutes.
type banningProvider struct{}

func (banningProvider) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"300"}}, Body: http.NoBody}, nil
}

func TestAQuietProcessSeesThePauseThatAnotherWasGiven(t *testing.T) {
	for _, host := range []transport.Host{{}, {Limit: throttle.Leaky(100, sec)}, {Limit: throttle.Leaky(100, sec), NoLearning: true}} {
		inBubble(t, func(t *testing.T, r *rig) {
			host.MaxAttempts = 1
			pods := r.pods(2, transport.Config{Base: banningProvider{}, Hosts: map[string]transport.Host{"api.example.com": host}})
			require.NoError(t, pods[0].get(t.Context(), "/"))
			r.sleepUntil(time.Minute)

			_, err := pods[1].Allowances(t.Context())
			require.NoError(t, err)
			stats := pods[1].Stats()["api.example.com"]
			assert.Equal(t, queue.HeldByPause, stats.HeldBy)
			assert.InDelta(t, 4*time.Minute, stats.Paused, float64(sec))
		})
	}
}
