package transport_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// afterAStream makes a tracked call as Ann to /chat, and runs script a minute later. Its
// func makes another call, and returns how long that took.
func afterAStream(t *testing.T, h transport.Host, script func(t *testing.T, receipt *queue.Receipt, took func(user, path string) time.Duration)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		tr, err := transport.New(transport.Config{Base: transporttest.New(transporttest.Config{}), Hosts: map[string]transport.Host{"*": h}})
		require.NoError(t, err)
		post := func(ctx context.Context, user, path string) time.Duration {
			req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://api.example.com"+path, nil)
			require.NoError(t, err)
			req.Header.Set("Authorization", "Bearer "+user)
			began := time.Now()
			resp, err := tr.RoundTrip(req)
			require.NoError(t, err)
			resp.Body.Close()
			return time.Since(began)
		}
		ctx, receipt := queue.Track(t.Context())
		post(ctx, "ann", "/chat")
		time.Sleep(time.Minute)
		script(t, receipt, func(user, path string) time.Duration { return post(t.Context(), user, path) })
	})
}

func TestAThrottleInsideAStreamHoldsCallsLikeIt(t *testing.T) {
	afterAStream(t, transport.Host{}, func(t *testing.T, receipt *queue.Receipt, took func(user, path string) time.Duration) {
		receipt.Throttled(8 * time.Second)
		assert.Zero(t, took("bob", "/chat"))
		assert.Equal(t, 8*time.Second, took("ann", "/chat"))
	})
}

func TestAThrottleInsideAStreamHoldsARouteThatHasALimit(t *testing.T) {
	h := transport.Host{Routes: map[string]transport.Route{"/chat": {Limit: throttle.Leaky(100, time.Second)}}}
	afterAStream(t, h, func(t *testing.T, receipt *queue.Receipt, took func(user, path string) time.Duration) {
		receipt.Throttled(8 * time.Second)
		assert.Zero(t, took("ann", "/files"))
		assert.Equal(t, 8*time.Second, took("bob", "/chat"))
	})
}

func TestAThrottleInsideAStreamWithNoHintSlowsTheHost(t *testing.T) {
	h := transport.Host{Limit: throttle.Leaky(100, time.Second)}
	afterAStream(t, h, func(t *testing.T, receipt *queue.Receipt, took func(user, path string) time.Duration) {
		receipt.Throttled(0)
		var all time.Duration
		for range 11 {
			all += took("ann", "/chat")
		}
		assert.Greater(t, all, 100*time.Millisecond, "which is what the limit alone takes")
	})
}
