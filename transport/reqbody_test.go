package transport_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

const mib = 1 << 20

// upload builds a POST that has no GetBody.
func upload(ctx context.Context, body io.Reader, length int) *http.Request {
	req := request(ctx, "POST /")
	closer, ok := body.(io.ReadCloser)
	if !ok {
		closer = io.NopCloser(body)
	}
	req.Body, req.GetBody, req.ContentLength = closer, nil, int64(length)
	return req
}

func TestSmallBodyOfKnownLengthIsKept(t *testing.T) {
	for _, tc := range []struct{ size, declared, attempts int }{{1, 1, 2}, {mib, mib, 2}, {mib + 1, mib + 1, 1}, {7, 0, 1}, {7, -1, 1}} {
		bubble(t, fmt.Sprint(tc.size, " bytes declared as ", tc.declared), func(t *testing.T) {
			r, body := newRig(t, transport.Config{}, retryAfter("1"), ok200), strings.Repeat("x", tc.size)
			r.send(upload(t.Context(), iotest.HalfReader(strings.NewReader(body)), tc.declared))
			require.Len(t, r.attempts, tc.attempts)
			for _, a := range r.attempts {
				assert.Zero(t, strings.Compare(body, a.body)) // Equal would print both
			}
		})
	}
}

func TestHostsFuncsCanReadAKeptBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		saw := map[string]string{}
		read := func(who string, req *http.Request) string {
			body, err := req.GetBody()
			require.NoError(t, err)
			data, _ := io.ReadAll(body)
			saw[who] = string(data)
			return ""
		}
		r := hostRig(t, transport.Host{
			Key:        func(req *http.Request) string { return read("Key", req) },
			Estimate:   func(req *http.Request) map[string]int { read("Estimate", req); return nil },
			Idempotent: func(req *http.Request) bool { read("Idempotent", req); return true },
			Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
				read("Classify", a.Request)
				return v
			},
		}, status(503), ok200)
		req := upload(t.Context(), r.spy("request", io.NopCloser(strings.NewReader("hi"))), 2)
		before := req.Clone(t.Context())
		resp, err := r.RoundTrip(req)
		assert.Equal(t, 200, collect(resp, err).status)
		assert.Equal(t, map[string]string{"Key": "hi", "Estimate": "hi", "Idempotent": "hi", "Classify": "hi"}, saw)
		assert.Same(t, req, resp.Request)
		assert.Equal(t, before, req)
	})
}

func TestBadBodyIsNeverSent(t *testing.T) {
	for want, body := range map[string]io.Reader{
		"has 3 bytes, but its ContentLength is 5":  strings.NewReader("abc"),
		"longer than its ContentLength of 5":       strings.NewReader("abcdef"),
		"reading the request body: unexpected EOF": io.MultiReader(strings.NewReader("abc"), iotest.ErrReader(io.ErrUnexpectedEOF)),
	} {
		bubble(t, want, func(t *testing.T) {
			r := newRig(t, transport.Config{})
			assert.ErrorContains(t, r.send(upload(t.Context(), body, 5)).err, want)
			assert.Empty(t, r.sent())
		})
	}
}

// bytesOf is an Estimate that reads the body. One that cannot be read has no units.
func bytesOf(req *http.Request) map[string]int {
	body, err := req.GetBody()
	if err != nil {
		return nil
	}
	n, _ := io.Copy(io.Discard, body)
	return map[string]int{"bytes": int(n)}
}

func TestReadingABodyHeedsTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := hostRig(t, transport.Host{Estimate: bytesOf})
		silent, _ := io.Pipe()
		res := r.send(upload(cancelledAfter(t, 100*ms), silent, 5))
		assert.ErrorIs(t, res.err, context.Canceled)
		assert.Equal(t, 100*ms, res.at)
		assert.Empty(t, r.sent())
	})
}

// A lockedBody cannot be closed while it is being read, like the body that a server gives its handler.
type lockedBody struct {
	io.Reader
	busy   chan struct{}
	closed atomic.Bool
}

func (b *lockedBody) Read(p []byte) (int, error) {
	b.busy <- struct{}{}
	defer func() { <-b.busy }()
	return b.Reader.Read(p)
}

func (b *lockedBody) Close() error {
	b.busy <- struct{}{}
	defer func() { <-b.busy }()
	b.closed.Store(true)
	return nil
}

func TestRefusalDoesNotWaitForAStalledBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{Hosts: map[string]transport.Host{"*": {Limit: throttle.Leaky(1, time.Hour)}}})
		r.send(request(t.Context(), "GET /"))
		pr, pw := io.Pipe()
		time.AfterFunc(time.Minute, func() { _ = pw.Close() })
		body := &lockedBody{Reader: pr, busy: make(chan struct{}, 1)}
		res := r.send(upload(t.Context(), body, 5))
		assert.ErrorIs(t, res.err, queue.ErrTooLate)
		assert.Equal(t, 10*ms, res.at)
		time.Sleep(time.Minute)
		assert.True(t, body.closed.Load())
	})
}

// trickle returns the body "01234", which gives a byte after each gap.
func trickle(gap time.Duration) io.Reader {
	pr, pw := io.Pipe()
	go func() {
		for i := range 5 {
			fmt.Fprint(pw, i)
			time.Sleep(gap)
		}
		_ = pw.Close()
	}()
	return pr
}

func TestSlowBodyIsCopiedAsItIsSent(t *testing.T) {
	for _, header := range []http.Header{{}, headers("Expect", "100-continue")} {
		bubble(t, fmt.Sprint(header), func(t *testing.T) {
			r := newRig(t, transport.Config{}, retryAfter("1"), ok200)
			req := upload(t.Context(), trickle(2*sec), 5)
			req.Header = header
			assert.Equal(t, 200, r.send(req).status)
			require.Len(t, r.attempts, 2)
			assert.Equal(t, []string{"01234", "01234"}, []string{r.attempts[0].body, r.attempts[1].body})
		})
	}
}

func TestEstimateWaitsForASlowBodyUnlessItStalls(t *testing.T) {
	for gap, want := range map[time.Duration]map[string]int{900 * ms: {"bytes": 5}, 1100 * ms: nil} {
		bubble(t, fmt.Sprint(gap), func(t *testing.T) {
			r := hostRig(t, transport.Host{Estimate: func(req *http.Request) map[string]int {
				assert.Equal(t, want, bytesOf(req))
				asked := time.Now()
				assert.Equal(t, want, bytesOf(req))
				assert.Zero(t, time.Since(asked), "it waits only once")
				return nil
			}})
			assert.Equal(t, 200, r.send(upload(t.Context(), trickle(gap), 5)).status)
			assert.Equal(t, "01234", r.attempts[0].body)
		})
	}
}

// An unwantedBody fails the test if it is read.
type unwantedBody struct {
	t      *testing.T
	closed atomic.Bool
}

func (b *unwantedBody) Read([]byte) (int, error) {
	b.t.Error("the body was read")
	return 0, io.EOF
}

func (b *unwantedBody) Close() error {
	b.closed.Store(true)
	return nil
}

func TestServerCanRefuseABodyBeforeItIsRead(t *testing.T) {
	overWires(t, allProtocols, transport.Host{}, func(_ *wire, _ int, rw http.ResponseWriter, _ *http.Request) {
		rw.WriteHeader(http.StatusUnauthorized)
	}, func(t *testing.T, w *wire) {
		w.base.ExpectContinueTimeout = time.Minute
		req, body := w.request(t.Context(), "POST", "Expect", "100-continue"), &unwantedBody{t: t}
		req.Body, req.GetBody, req.ContentLength = body, nil, 900_000
		assert.Equal(t, 401, fetch(w.client, req).status)
		assert.Eventually(t, body.closed.Load, time.Minute, ms)
	})
}

func TestEarlyRefusalDoesNotWaitForASlowBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tr := mustNew(t, transport.Config{Base: reply(func(req *http.Request) (*http.Response, error) {
			_ = req.Body.Close()
			return status(401)(req)
		})})
		start := time.Now()
		assert.Equal(t, 401, collect(tr.RoundTrip(upload(t.Context(), trickle(200*ms), 5))).status)
		assert.Equal(t, 10*ms, time.Since(start))
		time.Sleep(time.Minute)
	})
}

func TestKeptBodiesShare64MiBAndGiveItBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var kept atomic.Int32
		data := make([]byte, mib)
		tr := mustNew(t, transport.Config{
			Base: reply(func(req *http.Request) (*http.Response, error) {
				_ = req.Body.Close()
				return ok200.after(time.Minute)(req)
			}),
			Hosts: hosts{"api.test": {Estimate: func(req *http.Request) map[string]int {
				if req.GetBody != nil {
					kept.Add(1)
				}
				return nil
			}}},
		})
		send := func(ctx context.Context, body io.Reader) result { return collect(tr.RoundTrip(upload(ctx, body, mib))) }
		silent, _ := io.Pipe()
		assert.Error(t, send(cancelledAfter(t, ms), silent).err)
		assert.Error(t, send(t.Context(), strings.NewReader("short")).err)
		assert.Error(t, send(queue.WithCost(t.Context(), -1), bytes.NewReader(data)).err)
		assert.Error(t, send(within(t, sec), bytes.NewReader(data)).err)
		for range 2 {
			kept.Store(0)
			for range 70 {
				go func() { assert.Equal(t, 200, send(t.Context(), bytes.NewReader(data)).status) }()
			}
			time.Sleep(time.Hour)
			assert.EqualValues(t, 64, kept.Load())
		}
	})
}

func TestBodyMayWaitForTheServer(t *testing.T) {
	t.Parallel()
	echo := func(_ *wire, _ int, rw http.ResponseWriter, req *http.Request) {
		control := http.NewResponseController(rw)
		_ = control.EnableFullDuplex()
		if req.Header.Get("Answer") == "first" {
			_ = control.Flush()
		}
		_, _ = io.Copy(rw, req.Body)
	}
	for name, header := range map[string][]string{"for the response": {"Answer", "first"}, "for 100 Continue": {"Expect", "100-continue"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			overWires(t, []string{http1, http2TLS}, transport.Host{}, echo, func(t *testing.T, w *wire) {
				t.Parallel()
				pr, pw := io.Pipe()
				write := func() { fmt.Fprint(pw, "hello"); _ = pw.Close() }
				ctx := httptrace.WithClientTrace(within(t, time.Minute), &httptrace.ClientTrace{Got100Continue: func() { go write() }})
				req := w.request(ctx, "POST", header...)
				req.Body, req.GetBody, req.ContentLength = pr, nil, 5
				w.base.ExpectContinueTimeout = time.Minute
				resp, err := w.client.Do(req)
				if header[0] == "Answer" {
					go write()
				}
				assert.Equal(t, result{status: 200, body: "hello"}, collect(resp, err))
			})
		})
	}
}

func TestTokensAreCountedBehindAReverseProxy(t *testing.T) {
	host := preset.OpenAI()
	host.Limit = throttle.Window(10_000, time.Hour).Of("tokens")
	overWires(t, []string{http1}, host, func(*wire, int, http.ResponseWriter, *http.Request) {}, func(t *testing.T, w *wire) {
		target, _ := url.Parse(w.server.URL)
		proxy := httputil.NewSingleHostReverseProxy(target)
		proxy.Transport = w.client.Transport
		proxy.ErrorHandler = func(rw http.ResponseWriter, _ *http.Request, _ error) { rw.WriteHeader(http.StatusTooManyRequests) }
		front := httptest.NewServer(proxy)
		defer front.Close()
		body := `{"model":"m","messages":[{"role":"user","content":"` + strings.Repeat("abc ", 4000) + `"}]}`
		for range 50 {
			require.NoError(t, collect(front.Client().Post(front.URL+"/v1/chat/completions", "application/json", strings.NewReader(body))).err)
		}
		assert.EqualValues(t, 2, w.calls.Load())
	})
}

func TestStandardClientRepeatsAnyBodyAfterInstall(t *testing.T) {
	data := strings.Repeat("x", 2*mib)
	type (
		seeker struct {
			io.ReadSeeker
			io.Closer
		}
		file struct {
			*strings.Reader
			io.Closer
		}
	)
	for name, body := range map[string]io.Reader{
		"a plain reader": io.MultiReader(strings.NewReader(data)),
		"a seeker":       seeker{strings.NewReader(data), http.NoBody},
		"a file":         file{strings.NewReader(data), http.NoBody},
	} {
		bubble(t, name, func(t *testing.T) {
			var client *retryablehttp.Client
			r, _ := installed(t, transport.Host{}, func(c *retryablehttp.Client) { client = c }, retryAfter("1"), ok200)
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, api, body)
			require.NoError(t, err)
			assert.Equal(t, 200, fetch(client.StandardClient(), req).status)
			require.Len(t, r.attempts, 2)
			assert.True(t, r.attempts[0].body == data && r.attempts[1].body == data)
		})
	}
}
