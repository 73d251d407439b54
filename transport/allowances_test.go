package transport_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// allowances returns each allowance in words.
func allowances(t *testing.T, tr *transport.Transport) (lines []string) {
	t.Helper()
	all, err := tr.Allowances(t.Context())
	require.NoError(t, err)
	for _, a := range all {
		line := fmt.Sprintf("%s|%s|%s|%s|%s|%s: %d of %d %s", a.Host, a.Key, a.Route, a.Setting, a.Kind, a.Rule, a.Remaining, a.Size, a.Unit)
		if !a.Reset.IsZero() {
			line += "for " + time.Until(a.Reset).Round(sec).String()
		}
		lines = append(lines, line)
	}
	return lines
}

func TestAllowances(t *testing.T) {
	bubble(t, "every rule is listed, before any call and after", func(t *testing.T) {
		r := newRig(t, transport.Config{
			Total: transport.Total{Limit: throttle.Window(50, time.Hour), MaxInFlight: 9},
			Hosts: hosts{"api.test": {
				Limit: throttle.All(throttle.Leaky(60, time.Minute), throttle.Token(1, sec, 500).Of("tokens")), MaxInFlight: 4,
				Overall: throttle.Window(20, time.Minute), Routes: routes{"/a": {Limit: throttle.InFlight(2)}, "/b": {Cost: 2}},
			}},
		})
		assert.Equal(t, []string{
			"|||Total.Limit|rate|window 50/h: 50 of 50 ",
			"|||Total.MaxInFlight|in flight|9 in flight: 9 of 9 ",
			"api.test|||Limit|rate|leaky 60/min: 60 of 60 ",
			"api.test|||Limit|rate|token 1/s burst 500 of tokens: 500 of 500 tokens",
			"api.test|||MaxInFlight|in flight|4 in flight: 4 of 4 ",
			"api.test|||Overall|rate|window 20/min: 20 of 20 ",
			"api.test||/a|Route.Limit|in flight|2 in flight: 2 of 2 ",
		}, allowances(t, r.Transport))

		require.NoError(t, r.fetch(t.Context(), api+"/b"))
		ctx, receipt := queue.Track(t.Context())
		require.NoError(t, r.fetch(ctx, api+"/a"))
		receipt.Settle("tokens", 600)
		assert.Equal(t, []string{
			"|||Total.Limit|rate|window 50/h: 47 of 50 for 1h0m0s",
			"|||Total.MaxInFlight|in flight|9 in flight: 9 of 9 ",
			"api.test|||Limit|rate|leaky 60/min: 57 of 60 for 1m0s",
			"api.test|||Limit|rate|token 1/s burst 500 of tokens: 0 of 500 tokensfor 10m0s",
			"api.test|||MaxInFlight|in flight|4 in flight: 4 of 4 ",
			"api.test|||Overall|rate|window 20/min: 17 of 20 for 1m0s",
			"api.test||/a|Route.Limit|in flight|2 in flight: 2 of 2 ",
		}, allowances(t, r.Transport))
	})
	bubble(t, "a leaky limit shows how near to it calls come", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(100, sec)})
		for gap, want := range map[time.Duration]float64{0: 1, 12500 * time.Microsecond: 0.8, 100 * ms: 0.1} {
			for end := r.now() + 2700*ms; r.now() < end; time.Sleep(gap) {
				require.NoError(t, r.fetch(t.Context(), api))
			}
			all, err := r.Allowances(t.Context())
			require.NoError(t, err)
			assert.InDelta(t, want, all[0].Spent(), 0.021)
		}
	})
	bubble(t, "a learned quota is listed until its news is old", func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{Limit: transporttest.FixedWindow(100, 5*time.Minute), Headers: transporttest.QuotaHeaders("")})
		tr := mustNew(t, transport.Config{Base: provider})
		for range 30 {
			req, err := http.NewRequest(http.MethodGet, api, nil)
			require.NoError(t, err)
			req.Header.Set("Authorization", "Bearer secret")
			resp, err := tr.RoundTrip(req)
			require.NoError(t, err)
			resp.Body.Close()
		}
		assert.Regexp(t, `^\[api.test\|[0-9a-f]{8}\|\|learned quota\|quota\|: 70 of 100 for 5m[01]s\]$`, fmt.Sprint(allowances(t, tr)))
		time.Sleep(6 * time.Minute)
		assert.Regexp(t, `: 100 of 100 \]$`, fmt.Sprint(allowances(t, tr)))
		time.Sleep(5 * time.Minute)
		assert.Empty(t, allowances(t, tr))
	})
	bubble(t, "of many keys, the most spent are listed, as hashes", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Window(10, time.Hour), Key: transport.KeyByHeader("Authorization")})
		require.NoError(t, r.fetch(queue.WithCost(transport.WithKey(t.Context(), "a"), 9), api))
		for i := range 500 {
			time.Sleep(ms)
			require.NoError(t, r.fetch(transport.WithKey(t.Context(), fmt.Sprint("secret", i)), api))
		}
		lines := allowances(t, r.Transport)
		assert.Len(t, lines, 200)
		assert.Contains(t, lines, "api.test|ca978112||Limit|rate|window 10/h: 1 of 10 for 1h0m0s")
		assert.NotContains(t, fmt.Sprint(lines), "secret")
	})
}
