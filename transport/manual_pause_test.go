package transport_test

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// fetch makes a GET, and returns its error.
func (r *rig) fetch(ctx context.Context, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	require.NoError(r.t, err)
	resp, err := r.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// isStopped reports whether a manual pause refuses a call that cannot wait.
func (r *rig) isStopped(url string) bool {
	refusal, refused := errors.AsType[*queue.Error](r.fetch(queue.WithMaxWait(r.t.Context(), queue.NoWait), url))
	return refused && refusal.HeldBy == queue.HeldByManualPause
}

func (r *rig) departures() (at times) {
	r.locked(func() {
		for _, a := range r.attempts {
			at = append(at, a.at)
		}
	})
	return at
}

func TestManualPause(t *testing.T) {
	bubble(t, "MaxPause does not shorten it, and nothing tests it", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxPause: sec, MaxWait: queue.Forever, Limit: throttle.Leaky(1, sec)})
		require.NoError(t, r.Pause(t.Context(), "API.test.", time.Hour))
		assert.Equal(t, queue.Stats{Pattern: "api.test", HeldBy: queue.HeldByManualPause, Paused: time.Hour, ExpectedWait: time.Hour}, r.Stats()["api.test"])
		var calls sync.WaitGroup
		for _, key := range []string{"a", "a", "b"} {
			calls.Go(func() { assert.NoError(t, r.fetch(transport.WithKey(t.Context(), key), api)) })
		}
		calls.Wait()
		assert.Equal(t, times{time.Hour, time.Hour, time.Hour + sec}, r.departures())
	})
	bubble(t, "waiting calls that have no time for it are refused at once, and the rest leave on Resume", func(t *testing.T) {
		r := hostRig(t, transport.Host{Routes: routes{"/": {Limit: throttle.Leaky(1, 10*sec)}}})
		require.NoError(t, r.fetch(t.Context(), api))
		var calls sync.WaitGroup
		calls.Go(func() { assert.NoError(t, r.fetch(queue.WithMaxWait(t.Context(), queue.Forever), api)) })
		synctest.Wait()
		calls.Go(func() {
			refusal, refused := errors.AsType[*queue.Error](r.fetch(t.Context(), api))
			assert.True(t, refused && refusal.HeldBy == queue.HeldByManualPause && refusal.RetryAfter >= time.Hour, "%v", refusal)
			assert.Equal(t, sec, r.now())
		})
		time.Sleep(sec)
		require.NoError(t, r.Pause(t.Context(), "api.test", time.Hour))
		time.Sleep(time.Minute)
		require.NoError(t, r.Resume(t.Context(), "api.test"))
		calls.Wait()
		assert.Equal(t, times{0, 61 * sec}, r.departures())
	})
	bubble(t, "it is blamed for a wait that a Resume ends, though a limit then holds the call a little longer", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec), MaxWait: queue.Forever})
		require.NoError(t, r.Pause(t.Context(), "api.test", time.Hour))
		var calls sync.WaitGroup
		for range 3 {
			calls.Go(func() {
				ctx, receipt := queue.Track(t.Context())
				assert.NoError(t, r.fetch(ctx, api))
				assert.Equal(t, queue.HeldByManualPause, receipt.HeldBy())
			})
		}
		time.Sleep(time.Minute)
		require.NoError(t, r.Resume(t.Context(), "api.test"))
		calls.Wait()
	})
	bubble(t, "it stops the tests of an outage, and is named in its place", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 1}, status(200), status(502))
		for r.Stats()["api.test"].Down == 0 {
			require.NoError(t, r.fetch(t.Context(), api))
			time.Sleep(100 * ms)
		}
		sent := r.departures()
		require.NoError(t, r.Pause(t.Context(), "api.test", time.Hour))
		for range 30 {
			assert.True(t, r.isStopped(api))
			time.Sleep(sec)
		}
		assert.Equal(t, sent, r.departures())
	})
	bubble(t, "it holds a retry", func(t *testing.T) {
		r := hostRig(t, transport.Host{}, status(503), status(200))
		time.AfterFunc(ms, func() { assert.NoError(t, r.Pause(t.Context(), "api.test", 30*sec)) })
		require.NoError(t, r.fetch(t.Context(), api))
		assert.Equal(t, times{0, 30*sec + ms}, r.departures())
	})
	bubble(t, "it outlasts an Update, and a later Pause replaces it", func(t *testing.T) {
		r := hostRig(t, transport.Host{})
		require.NoError(t, r.fetch(t.Context(), api))
		require.NoError(t, r.Pause(t.Context(), "api.test", queue.Forever))
		require.NoError(t, r.Update(transport.Config{Total: transport.Total{MaxInFlight: 5}}))
		assert.True(t, r.isStopped(api))
		require.NoError(t, r.Pause(t.Context(), "api.test", sec))
		time.Sleep(sec)
		assert.False(t, r.isStopped(api))
	})
	bubble(t, "a name covers all its ports, and a port only itself", func(t *testing.T) {
		r := newRig(t, transport.Config{Hosts: hosts{"*.test": {}, "api.test:443": {}, "::1": {}}})
		stopped := func() []bool {
			return []bool{r.isStopped(api), r.isStopped(api + ":8443"), r.isStopped("https://other.test"), r.isStopped("http://[::1]:81")}
		}
		require.NoError(t, r.Pause(t.Context(), "api.test:8443", time.Hour))
		assert.Equal(t, []bool{false, true, false, false}, stopped())
		require.NoError(t, r.Pause(t.Context(), "api.test", time.Hour))
		require.NoError(t, r.Pause(t.Context(), "::1", time.Hour))
		assert.Equal(t, []bool{true, true, false, true}, stopped())
		require.ErrorContains(t, r.Resume(t.Context(), "api.test:8443"), "resume it without a port")
		require.NoError(t, r.Resume(t.Context(), "api.test"))
		assert.Equal(t, []bool{false, false, false, true}, stopped())
	})
	bubble(t, "Stats shows it for a host whose queues have all been evicted", func(t *testing.T) {
		limited := transport.Host{Limit: throttle.Leaky(1, sec)}
		r := newRig(t, transport.Config{MaxQueues: 1, Hosts: hosts{"api.test": limited, "other.test": limited}})
		ctx := transport.WithKey(t.Context(), "a")
		require.NoError(t, r.fetch(ctx, api))
		time.Sleep(time.Minute)
		require.NoError(t, r.fetch(ctx, "https://other.test"))
		require.NoError(t, r.Pause(t.Context(), "api.test", time.Hour))
		assert.Equal(t, queue.Stats{Pattern: "api.test", HeldBy: queue.HeldByManualPause, Paused: time.Hour, ExpectedWait: time.Hour, Sent: 1}, r.Stats()["api.test"])
	})
	bubble(t, "a slip is an error", func(t *testing.T) {
		r := hostRig(t, transport.Host{})
		assert.ErrorContains(t, r.Pause(t.Context(), "apo.test", sec), "no key of Hosts matches apo.test")
		assert.ErrorContains(t, r.Resume(t.Context(), "apo.test"), "no key of Hosts matches apo.test")
		assert.ErrorContains(t, r.Pause(t.Context(), "api.test", 0), "make it positive")
		for _, host := range []string{"", "*", "*.test", api + "/secret", "api.test:0"} {
			assert.EqualError(t, r.Pause(t.Context(), host, sec), `sluice: name one host, such as "api.example.com" or "api.example.com:8443", with no scheme, path or wildcard`)
		}
		require.NoError(t, r.fetch(t.Context(), "https://apo.test:8443"))
		assert.NoError(t, r.Pause(t.Context(), "apo.test", sec), "a call has gone there")
		assert.NoError(t, r.Resume(t.Context(), "api.test"), "it was not paused")
	})
}
