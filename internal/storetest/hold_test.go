package storetest_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// banned returns a provider that answers every call with a 429 and a hint, for five minutes.
func banned() *transporttest.Provider {
	p := transporttest.New(transporttest.Config{RetryAfter: true})
	p.Ban(5 * time.Minute)
	return p
}

// bannedFleet returns two processes, of which the first has confirmed a ban on everything.
func bannedFleet(t *testing.T, r *rig) (b *transporttest.Provider, first, second pod) {
	t.Helper()
	b = banned()
	pods := r.pods(2, transport.Config{Base: b, Hosts: map[string]transport.Host{"*": {MaxAttempts: 1, MaxWait: queue.Forever}}})
	require.NoError(t, pods[0].get(t.Context(), "/orders"))
	require.NoError(t, pods[0].get(t.Context(), "/refunds"))
	return b, pods[0], pods[1]
}

func TestAConfirmedHoldReachesOtherProcesses(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		b, _, second := bannedFleet(t, r)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for i := range 20 {
			r.workers.Go(func() { _ = second.get(ctx, fmt.Sprint("/customers/", i)) })
		}
		r.sleepUntil(200 * ms)
		assert.Len(t, b.Arrivals(), 2, "The second process should send nothing before its first test.")
		r.sleepUntil(sec)
		assert.Len(t, b.Arrivals(), 3)
	})
}

func TestAHoldThatOneProcessClearsStopsHoldingTheOthers(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		b, first, second := bannedFleet(t, r)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var done atomic.Int64
		for _, path := range []string{"/a", "/b", "/c", "/d", "/e", "/f"} {
			r.workers.Go(func() {
				if second.get(ctx, path) == nil {
					done.Add(1)
				}
			})
		}
		r.sleepUntil(20 * sec)
		require.EqualValues(t, 5, done.Load(), "Five tests should have failed, and the next is due at 35 s.")

		b.Ban(0)
		require.NoError(t, first.get(t.Context(), "/customers"))
		r.sleepUntil(21*sec + 10*ms)
		assert.EqualValues(t, 6, done.Load())
	})
}

func TestAHintThatMeetsAnOutageIsSharedOnceTheStoreIsBack(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		b := banned()
		var pods []pod
		base := roundTripFunc(func(req *http.Request) (*http.Response, error) {
			fail(errRefused, pods[0].line)
			return b.RoundTrip(req)
		})
		pods = r.pods(2, transport.Config{Base: base, Hosts: map[string]transport.Host{"*": {MaxAttempts: 1}}})
		require.NoError(t, pods[0].get(t.Context(), "/orders"))
		r.sleepUntil(sec)
		fail(nil, pods[0].line)
		r.sleepUntil(2 * sec)

		refused := refusal(t, pods[1].get(t.Context(), "/orders"), queue.ErrTooLate)
		assert.Equal(t, "credential and resource", refused.Scope)
		assert.Equal(t, 298*time.Second, refused.RetryAfter)
	})
}
