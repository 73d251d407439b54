package transport_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// The call gets a 429, a 503 and a 200, which takes it through every callback.
// The rig then checks its bodies, and the next call its slots and locks.
func TestPanicInUsersCodeLeaksNothing(t *testing.T) {
	for _, culprit := range []string{
		"Key", "KeyLimit", "Estimate", "Idempotent", "Backoff", "NextBackOff", "Classify", "GetBody", "Base",
		"CheckRetry", "PrepareRetry", queue.EventSent, queue.EventThrottled, queue.EventRetry,
	} {
		bubble(t, culprit, func(t *testing.T) {
			armed := true
			trip := func(name string) {
				if armed && name == culprit {
					armed = false
					panic(name)
				}
			}
			cfg := only(transport.Host{
				MaxInFlight: 1, AttemptTimeout: sec,
				Key:        func(*http.Request) string { trip("Key"); return "k" },
				KeyLimit:   func(string) throttle.Limit { trip("KeyLimit"); return throttle.Leaky(10, sec) },
				Estimate:   func(*http.Request) map[string]int { trip("Estimate"); return nil },
				Idempotent: func(*http.Request) bool { trip("Idempotent"); return true },
				Backoff:    func() backoff.BackOff { trip("Backoff"); return trippingBackOff{trip: trip} },
				Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
					a.Peek()
					trip("Classify")
					return v
				},
			})
			cfg.Total.MaxInFlight = 1
			cfg.OnEvent = func(_ context.Context, e queue.Event) { trip(e.Kind) }
			r := newRig(t, cfg, retryAfter("1"), status(503), ok200)

			client := &retryablehttp.Client{
				RetryMax: 4,
				HTTPClient: &http.Client{Transport: reply(func(req *http.Request) (*http.Response, error) {
					trip("Base")
					return r.serve(req)
				})},
				CheckRetry:   func(context.Context, *http.Response, error) (bool, error) { trip("CheckRetry"); return true, nil },
				PrepareRetry: func(*http.Request) error { trip("PrepareRetry"); return nil },
			}
			r.Install(client)
			r.client = client.HTTPClient

			req := request(t.Context(), "POST /")
			get := req.GetBody
			req.GetBody = func() (io.ReadCloser, error) { trip("GetBody"); return get() }
			require.PanicsWithValue(t, culprit, func() { r.send(req) })

			assert.Equal(t, 200, r.get().status)
			require.NoError(t, r.Update(cfg))
			assert.NoError(t, r.Shutdown(within(t, sec)))
		})
	}
}

type trippingBackOff struct {
	*backoff.ZeroBackOff
	trip func(string)
}

func (b trippingBackOff) NextBackOff() time.Duration {
	b.trip("NextBackOff")
	return sec
}

func TestPanicAtARefusalLeaksNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := only(transport.Host{Limit: throttle.Leaky(1, sec), Capacity: 1})
		cfg.OnEvent = func(_ context.Context, e queue.Event) {
			if e.Kind == queue.EventRefused {
				panic(e.Kind)
			}
		}
		r := newRig(t, cfg)
		r.get()
		require.Panics(t, func() { r.do(t.Context(), "POST /") })
		r.until(sec)
		r.get().answered(t, 200, sec)
	})
}

func TestPanicInKeyLimitLeavesUpdateUndone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec)})
		all := r.crowd(t.Context(), 2, "GET /")
		require.Panics(t, func() {
			_ = r.Update(only(transport.Host{KeyLimit: func(string) throttle.Limit { panic("KeyLimit") }}))
		})
		all()[1].answered(t, 200, sec)
		r.update(transport.Config{})
	})
}

func TestCallbacksMayUseTheTransport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r *rig
		cfg := only(transport.Host{
			Limit:    throttle.Leaky(1, sec),
			KeyLimit: func(string) throttle.Limit { r.Stats(); return throttle.Limit{} },
		})
		cfg.OnEvent = func(context.Context, queue.Event) { assert.NoError(t, r.Update(cfg)) }
		r = newRig(t, cfg, retryAfter("2"), ok200)
		r.get().answered(t, 200, 2*sec)
	})
}
