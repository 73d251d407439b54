package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestBodyThatCannotBeHadAgainIsSentOnce(t *testing.T) {
	stream := func(t *testing.T) *http.Request {
		req := request(t.Context(), "PUT /")
		req.GetBody, req.ContentLength = nil, -1
		return req
	}
	bubble(t, "503", func(t *testing.T) {
		r := newRig(t, transport.Config{}, status(503), ok200)
		r.send(stream(t)).answered(t, 503, 0)
		assert.Len(t, r.sent(), 1)
	})
	bubble(t, "429, whose hint still holds the next such call", func(t *testing.T) {
		r := newRig(t, transport.Config{}, retryAfter("5"), ok200)
		r.send(stream(t)).answered(t, 429, 0)
		r.send(stream(t)).answered(t, 200, 5*sec)
	})
	bubble(t, "a GetBody that fails costs nothing, and hides no answer", func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec), MaxInFlight: 1}, retryAfter("5"), ok200)
		ctx, receipt := queue.Track(t.Context())
		req := request(ctx, "POST /")
		req.GetBody = func() (io.ReadCloser, error) { return nil, errors.New("the file is gone") }
		r.send(req).answered(t, 429, 5*sec)
		assert.False(t, receipt.MaybeSent())
		assert.Equal(t, 1, receipt.Attempts())
		r.get().answered(t, 200, 5*sec)
	})
}

// The rig checks that bodies are closed. These are the ways out on which no base sees one.
func TestRequestBodyIsClosedWhenNothingIsSent(t *testing.T) {
	for _, tc := range []struct {
		name string
		ctx  func(*testing.T, *rig) context.Context
		want error
	}{
		{"too late", func(t *testing.T, _ *rig) context.Context { return within(t, sec) }, queue.ErrTooLate},
		{"too dear", func(t *testing.T, _ *rig) context.Context { return queue.WithCost(t.Context(), -1) }, queue.ErrCost},
		{"cancelled while waiting", func(t *testing.T, _ *rig) context.Context { return cancelledAfter(t, sec) }, context.Canceled},
		{"expired before", func(t *testing.T, _ *rig) context.Context { return within(t, -sec) }, context.DeadlineExceeded},
		{"full", func(t *testing.T, r *rig) context.Context {
			r.begin(t.Context(), "GET /")
			return t.Context()
		}, queue.ErrFull},
		{"shut down", func(t *testing.T, r *rig) context.Context {
			require.NoError(t, r.Shutdown(t.Context()))
			return t.Context()
		}, queue.ErrClosed},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, time.Minute), Capacity: 2})
			r.get()
			ctx, receipt := queue.Track(tc.ctx(t, r))
			req := request(ctx, "POST /")
			assert.ErrorIs(t, r.send(req).err, tc.want)
			assert.True(t, req.Body.(*spyBody).closed.Load())
			assert.False(t, receipt.MaybeSent())
		})
	}
	bubble(t, "no URL", func(t *testing.T) {
		r := newRig(t, transport.Config{})
		assert.ErrorContains(t, collect(r.RoundTrip(&http.Request{Body: r.spy("request", http.NoBody)})).err, "URL")
	})
}

func TestRequestIsLeftUnchanged(t *testing.T) {
	for _, line := range []string{"GET http://api.test/", "POST /", "DELETE /"} {
		bubble(t, line, func(t *testing.T) {
			r := hostRig(t, transport.Host{Billed: true, AttemptTimeout: sec}, retryAfter("1"), ok200)
			req := request(t.Context(), line, keyed...)
			before := req.Clone(t.Context())
			resp, err := r.RoundTrip(req)
			require.NoError(t, err)
			defer resp.Body.Close()
			assert.Same(t, req, resp.Request)
			assert.Len(t, r.sent(), 2)
			req.GetBody, before.GetBody = nil, nil // funcs are never equal
			assert.Equal(t, before, req)
		})
	}
}

func TestResponseIsKeptWhileItsCallIsRetried(t *testing.T) {
	const most = 64 << 10
	host := transport.Host{Backoff: every(5 * sec), MaxInFlight: 1, MaxAttempts: 2}
	bubble(t, "up to 64 KiB, with its headers, and without its slot", func(t *testing.T) {
		body := strings.Repeat("x", most)
		r := hostRig(t, host, status(503, "Request-Id", "r1").saying(body), ok200, retryAfter("1"))
		time.AfterFunc(sec, func() {
			r.locked(func() { assert.True(t, r.bodies[0].closed.Load()) })
			r.get().answered(t, 200, sec)
		})
		resp, err := r.open(request(t.Context(), "GET /"))
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, "r1", resp.Header.Get("Request-Id"))
		assert.NoError(t, iotest.TestReader(resp.Body, []byte(body)))
		assert.Len(t, r.sent(), 3)
	})
	for name, length := range map[string]int64{"known": most + 1, "unknown": -1} {
		body := strings.Repeat("x", most) + "y"
		large := func(code int) reply {
			return status(code).saying(body).with(func(resp *http.Response) { resp.ContentLength = length })
		}
		for _, code := range []int{429, 503} {
			bubble(t, fmt.Sprintf("a larger %d is retried/length %s", code, name), func(t *testing.T) {
				r := hostRig(t, host, large(code), ok200)
				r.get().answered(t, 200, 5*sec)
				r.locked(func() { assert.True(t, r.bodies[0].closed.Load()) })
			})
		}
		bubble(t, "a larger one is whole if it is the last/length "+name, func(t *testing.T) {
			res := hostRig(t, host, large(503)).get()
			res.answered(t, 503, 5*sec)
			assert.Equal(t, body, res.body)
		})
		bubble(t, "a larger one that was kept ends in an error/length "+name, func(t *testing.T) {
			res := hostRig(t, host, large(503), retryAfter("1")).get()
			assert.Equal(t, 503, res.status)
			assert.Equal(t, body[:most], res.body)
			assert.ErrorContains(t, res.readErr, "cut at 64 KiB")
		})
	}
	bubble(t, "one that stalls is closed at the time cap", func(t *testing.T) {
		r := hostRig(t, host, status(502).dripping(time.Hour, "db ", "down"), retryAfter("1"))
		call := r.begin(t.Context(), "GET /")
		r.until(sec)
		r.locked(func() { assert.True(t, r.bodies[0].closed.Load()) })
		res := call()
		assert.Equal(t, times{0, 5 * sec}, r.sent())
		assert.Equal(t, 502, res.status)
		assert.Equal(t, "db ", res.body)
		assert.Error(t, res.readErr, "a part must not pass for the whole")
	})
	bubble(t, "one that broke off still does", func(t *testing.T) {
		broken := status(503).with(func(resp *http.Response) {
			resp.Body = io.NopCloser(io.MultiReader(strings.NewReader("db "), iotest.ErrReader(errReset)))
		})
		res := hostRig(t, host, broken, retryAfter("1")).get()
		assert.Equal(t, "db ", res.body)
		assert.ErrorIs(t, res.readErr, errReset)
	})
	bubble(t, "the last attempt's is not copied", func(t *testing.T) {
		res := hostRig(t, host, status(502).dripping(time.Minute, "db ", "down")).get()
		res.answered(t, 502, 5*sec)
		assert.Equal(t, "db down", res.body)
	})
}

func TestSlotIsHeldAsLongAsTheBody(t *testing.T) {
	for scope, cfg := range map[string]transport.Config{
		"host": only(transport.Host{MaxInFlight: 1}), "total": {Total: transport.Total{MaxInFlight: 1}},
	} {
		for name, end := range map[string]func(io.ReadCloser, context.CancelFunc){
			"until it ends":          func(body io.ReadCloser, _ context.CancelFunc) { _, _ = io.ReadAll(body) },
			"until it is closed":     func(body io.ReadCloser, _ context.CancelFunc) { body.Close() },
			"until its context ends": func(_ io.ReadCloser, cancel context.CancelFunc) { cancel() },
		} {
			bubble(t, scope+"/"+name, func(t *testing.T) {
				r := newRig(t, cfg)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				body := r.hold(ctx, "GET /")
				defer body.Close()
				time.AfterFunc(3*sec, func() { end(body, cancel) })
				r.get().answered(t, 200, 3*sec)
			})
		}
	}
	bubble(t, "a late Close frees nothing twice", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxInFlight: 1}, status(404))
		var bodies []io.Closer
		for range 101 {
			body := r.hold(t.Context(), "GET /")
			_, err := io.ReadAll(body)
			require.NoError(t, err)
			bodies = append(bodies, body)
		}
		defer r.hold(t.Context(), "GET /").Close()
		for _, body := range bodies {
			body.Close()
		}
		assert.Zero(t, r.now())
		assert.False(t, r.passes("GET /"))
	})
	bubble(t, "a failure, or an answer with no body, frees it at once", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxInFlight: 1}, lost, status(204).with(func(resp *http.Response) { resp.Body = http.NoBody }))
		require.Error(t, r.do(t.Context(), "POST /").err)
		r.hold(t.Context(), "GET /")
		assert.True(t, r.passes("GET /"))
	})
}

func TestAttemptTimeout(t *testing.T) {
	host := transport.Host{AttemptTimeout: 5 * sec, Backoff: every(sec)}
	bubble(t, "ends at the headers", func(t *testing.T) {
		res := hostRig(t, host, ok200.dripping(30*sec, "a", "b", "c")).get()
		res.answered(t, 200, 0)
		assert.Equal(t, "abc", res.body)
	})
	bubble(t, "starts when the attempt leaves", func(t *testing.T) {
		r := hostRig(t, transport.Host{AttemptTimeout: 5 * sec, Limit: throttle.Leaky(1, time.Minute)}, ok200.after(4*sec))
		r.crowd(t.Context(), 2, "GET /")()[1].answered(t, 200, 64*sec)
	})
	bubble(t, "a safe call is sent again", func(t *testing.T) {
		hostRig(t, host, ok200.after(time.Hour), ok200).get().answered(t, 200, 6*sec)
	})
	bubble(t, "an unsafe one fails with a timeout that names it", func(t *testing.T) {
		ctx, receipt := queue.Track(t.Context())
		res := hostRig(t, host, ok200.after(time.Hour), ok200).do(ctx, "POST /")
		assert.Equal(t, 5*sec, res.at)
		assert.ErrorContains(t, res.err, "AttemptTimeout")
		assert.True(t, timedOut(res.err))
		assert.NotErrorIs(t, res.err, context.Canceled)
		assert.True(t, receipt.MaybeSent())
	})
	bubble(t, "the attempt's context ends with its body", func(t *testing.T) {
		r := hostRig(t, host)
		body := r.hold(t.Context(), "GET /")
		require.NoError(t, r.attempts[0].Context().Err())
		body.Close()
		assert.Error(t, r.attempts[0].Context().Err())
	})
}

func timedOut(err error) bool {
	var e interface{ Timeout() bool }
	return errors.As(err, &e) && e.Timeout() && errors.Is(err, context.DeadlineExceeded)
}

func TestClientTimeout(t *testing.T) {
	timed := func(t *testing.T, h transport.Host, script ...reply) *rig {
		r := hostRig(t, h, script...)
		r.client.Timeout = 10 * sec
		return r
	}
	bubble(t, "a refusal comes early, and so keeps its type", func(t *testing.T) {
		r := timed(t, transport.Host{Limit: throttle.Leaky(1, 20*sec)})
		res := r.crowd(t.Context(), 2, "POST /")()[1]
		assert.Equal(t, "context deadline", res.refused(t, queue.ErrTooLate, 0).Setting)
		assert.True(t, timedOut(res.err))
	})
	bubble(t, "so does one that waited for a slot", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxInFlight: 1}, ok200.after(sec))
		defer r.hold(t.Context(), "GET /").Close()
		r.client.Timeout = 10 * sec
		res := r.do(t.Context(), "POST /")
		assert.ErrorIs(t, res.err, queue.ErrTooLate)
		assert.Less(t, res.at, 11*sec, "at the deadline itself, http.Client would replace the error")
	})
	bubble(t, "a retry that would outlast it is not waited for", func(t *testing.T) {
		timed(t, transport.Host{Backoff: every(4 * sec)}, status(503)).get().answered(t, 503, 8*sec)
	})
	bubble(t, "it frees the slot of a body that is left open", func(t *testing.T) {
		r := timed(t, transport.Host{MaxInFlight: 1})
		defer r.hold(t.Context(), "GET /").Close()
		r.until(5 * sec)
		r.get().answered(t, 200, 10*sec)
	})
}

func TestLegacyCancelEndsAWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, time.Minute)})
		r.get()
		req, cancel := request(t.Context(), "POST /"), make(chan struct{})
		req.Cancel = cancel //nolint:staticcheck // it is what is tested
		time.AfterFunc(sec, func() { close(cancel) })
		res := r.send(req)
		assert.ErrorIs(t, res.err, context.Canceled)
		assert.Equal(t, sec, res.at)
	})
}

func TestBaseThatBreaksItsContract(t *testing.T) {
	host := transport.Host{MaxInFlight: 1, AttemptTimeout: sec, MaxAttempts: 2}
	bubble(t, "nothing at all", func(t *testing.T) {
		assert.ErrorContains(t, hostRig(t, host, failing(nil)).get().err, "neither response nor error")
	})
	bubble(t, "no body and no header", func(t *testing.T) {
		bare := status(503).with(func(resp *http.Response) { *resp = http.Response{StatusCode: http.StatusServiceUnavailable} })
		assert.Equal(t, 503, hostRig(t, host, bare).get().status)
	})
	bubble(t, "an error, and a response with no body", func(t *testing.T) {
		both := func(*http.Request) (*http.Response, error) { return &http.Response{}, errReset }
		assert.ErrorIs(t, hostRig(t, host, both).get().err, errReset)
	})
	bubble(t, "both response and error", func(t *testing.T) {
		both := func(*http.Request) (*http.Response, error) {
			return &http.Response{Body: io.NopCloser(strings.NewReader(""))}, errReset
		}
		assert.ErrorIs(t, hostRig(t, host, both).get().err, errReset)
	})
}
