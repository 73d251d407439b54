package sdks_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/examples/sdks"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// attempts is what the SDKs that retry would multiply Sluice's by.
const attempts = 3

// brisk keeps a call that never succeeds to a couple of seconds.
func brisk(h *transport.Host) {
	h.NoLearning, h.MaxAttempts = true, attempts
}

func TestHostsAreValid(t *testing.T) {
	_, err := transport.New(transport.Config{Hosts: sdks.Hosts()})
	assert.NoError(t, err)
}

// assertRepeats checks that the server saw one call n times, unchanged.
func (s *site) assertRepeats(v *vendor, n int) {
	seen := s.seen()
	require.Len(s.t, seen, n)
	key := seen[0].header.Get("Idempotency-Key")
	for _, r := range seen {
		assert.Equal(s.t, key, r.header.Get("Idempotency-Key"))
		assert.Equal(s.t, seen[0].body, r.body)
	}
	assert.NotEmpty(s.t, seen[0].body)
	assert.Equal(s.t, v == stripeGo, key != "", "only stripe-go adds a key")
}

func TestThrottledWriteIsRetriedByOneLayer(t *testing.T) {
	t.Parallel()
	eachVendor(t, func(t *testing.T, v *vendor) {
		s := onLoopback(t, v, v.refusing(), brisk)
		ctx, receipt := queue.Track(t.Context())
		err := s.write(ctx)
		assert.True(t, v.throttled.is(err), "the SDK's own error: %#v", err)
		s.assertRepeats(v, attempts)
		assert.Equal(t, attempts, receipt.Attempts())
		assert.False(t, receipt.MaybeSent())
	})
}

func TestFailedWriteIsRetriedOnlyIfSafe(t *testing.T) {
	t.Parallel()
	want := map[*vendor]int{stripeGo: attempts} // only Stripe's has a key
	eachVendor(t, func(t *testing.T, v *vendor) {
		s := onLoopback(t, v, v.failed, brisk)
		ctx, receipt := queue.Track(t.Context())
		err := s.write(ctx)
		assert.True(t, v.failed.is(err), "the SDK's own error: %#v", err)
		s.assertRepeats(v, max(1, want[v]))
		assert.True(t, receipt.MaybeSent())
	})
}

func TestFailedReadIsRetriedByOneLayer(t *testing.T) {
	t.Parallel()
	eachVendor(t, func(t *testing.T, v *vendor) {
		if s := onLoopback(t, v, v.failed, brisk); s.read != nil {
			err := s.read(t.Context())
			assert.True(t, v.failed.is(err), "the SDK's own error: %#v", err)
			assert.Len(t, s.seen(), attempts)
		}
	})
}

func hourly(h *transport.Host) { h.Limit = throttle.Leaky(1, time.Hour) }

func TestRefusalReachesTheCaller(t *testing.T) {
	eachVendor(t, func(t *testing.T, v *vendor) {
		s := onLoopback(t, v, v.accepting(), hourly)
		require.NoError(t, s.write(t.Context()))

		ctx, receipt := queue.Track(t.Context())
		var refusal *queue.Error
		require.ErrorAs(t, s.write(ctx), &refusal)
		assert.ErrorIs(t, refusal, queue.ErrTooLate)
		assert.Greater(t, refusal.RetryAfter, 50*time.Minute)
		assert.False(t, receipt.MaybeSent())
		assert.Len(t, s.seen(), 1)
		assert.EqualValues(t, 1, s.stats().RefusedTooLate, "the SDK must not try again")
	})
}

func TestLostConnectionMayHaveBeenSent(t *testing.T) {
	eachVendor(t, func(t *testing.T, v *vendor) {
		s := onLoopback(t, v, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }), hourly)
		ctx, receipt := queue.Track(t.Context())
		err := s.write(ctx)
		require.Error(t, err)
		assert.True(t, receipt.MaybeSent())
		assert.Len(t, s.seen(), 1)
	})
}

// An acknowledger tells the server of each piece that the caller has got.
type acknowledger struct {
	got  strings.Builder
	each chan struct{}
}

func (a *acknowledger) Write(p []byte) (int, error) {
	a.each <- struct{}{}
	return a.got.Write(p)
}

func TestStreamArrivesAsItIsWritten(t *testing.T) {
	eachVendor(t, func(t *testing.T, v *vendor) {
		if v.event == "" {
			return // SQS streams nothing
		}
		const pieces = "abc"
		caller := &acknowledger{each: make(chan struct{}, len(pieces))}
		s := onLoopback(t, v, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for _, piece := range pieces {
				fmt.Fprintf(w, v.event, string(piece))
				w.(http.Flusher).Flush()
				select {
				case <-caller.each:
				case <-r.Context().Done():
				}
			}
		}))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // a buffered stream would never end
		defer cancel()
		require.NoError(t, s.stream(ctx, caller))
		assert.Equal(t, pieces, caller.got.String())
		assert.Zero(t, s.stats().InFlight)
	})
}

func TestDefaultTimeoutIsKept(t *testing.T) {
	const never = 24 * time.Hour
	for v, want := range map[*vendor]time.Duration{
		stripeGo: 80 * time.Second, openAIGo: 10 * time.Minute, anthropicGo: 10 * time.Minute,
		goGitHub: never, slackGo: never, awsSQS: never,
	} {
		bubble(t, v.name, func(t *testing.T) {
			s := inMemory(t, v, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
			ctx, cancel := context.WithTimeout(t.Context(), never)
			defer cancel()
			began := time.Now()
			assert.ErrorIs(t, s.write(ctx), context.DeadlineExceeded)
			assert.Equal(t, want, time.Since(began))
			assert.Len(t, s.seen(), 1)
		})
	}
}

func TestAWSKeepsItsHandshakeTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own := awshttp.NewBuildableClient().WithTransportOptions(func(tr *http.Transport) {
			tr.DialContext = func(context.Context, string, string) (net.Conn, error) {
				silent, _ := net.Pipe()
				return silent, nil
			}
		})
		s := inMemory(t, awsSQS, awsSQS.accepting(), func(h *transport.Host) { h.MaxAttempts = 1 })
		const url = "https://" + loopback
		ctx, receipt := queue.Track(t.Context())
		began := time.Now()
		assert.ErrorContains(t, sendMessage(ctx, sdks.SQS(s.sluice, awsConfig(url, own)), url), "TLS handshake timeout")
		assert.Equal(t, awshttp.DefaultHTTPTransportTLSHandleshakeTimeout, time.Since(began).Round(time.Second))
		assert.False(t, receipt.MaybeSent())
	})
}

func TestAWSNeedsNoHTTPClientInItsConfig(t *testing.T) {
	s := onLoopback(t, awsSQS, awsSQS.accepting())
	require.NoError(t, sendMessage(t.Context(), sdks.SQS(s.sluice, awsConfig(s.url, nil)), s.url))
	assert.EqualValues(t, 1, s.stats().Sent)
}
