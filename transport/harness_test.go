package transport_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	ms  = time.Millisecond
	sec = time.Second

	api = "https://api.test"
)

type (
	hosts  = map[string]transport.Host
	routes = map[string]transport.Route
	times  = []time.Duration
)

// bubble runs a subtest on synctest's clock.
func bubble(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

// A rig is a Transport over a scripted base, in memory. When its test ends it
// checks that every request and response body was closed, and that no call
// still counts as waiting or in flight.
type rig struct {
	*transport.Transport
	t      *testing.T
	client *http.Client
	start  time.Time

	mu       sync.Mutex
	script   []reply
	attempts []attempt
	bodies   []*spyBody
	events   []queue.Event
}

// An attempt is a request as it reached the base.
type attempt struct {
	*http.Request
	at   time.Duration
	body string
}

// newRig answers attempts with the replies in turn, and then goes on with the
// last. With none it answers 200.
func newRig(t *testing.T, cfg transport.Config, script ...reply) *rig {
	t.Helper()
	r := &rig{t: t, start: time.Now(), script: script}
	if cfg.Base = reply(r.serve); cfg.OnEvent == nil {
		cfg.OnEvent = func(_ context.Context, e queue.Event) { r.locked(func() { r.events = append(r.events, e) }) }
	}
	r.Transport = mustNew(t, cfg)
	r.client = &http.Client{Transport: r.Transport}
	t.Cleanup(func() {
		synctest.Wait()
		for _, b := range r.bodies {
			assert.True(t, b.closed.Load(), "a %s body was left open", b.of)
		}
		for name, s := range r.Stats() {
			assert.Zero(t, s.Waiting, "calls still wait for %s", name)
			assert.Zero(t, s.InFlight, "calls to %s are still in flight", name)
		}
	})
	return r
}

// hostRig is newRig with settings for the host of api alone.
func hostRig(t *testing.T, h transport.Host, script ...reply) *rig {
	t.Helper()
	return newRig(t, only(h), script...)
}

func only(h transport.Host) transport.Config { return transport.Config{Hosts: hosts{"api.test": h}} }

func mustNew(t *testing.T, cfg transport.Config) *transport.Transport {
	t.Helper()
	tr, err := transport.New(cfg)
	require.NoError(t, err)
	return tr
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *rig) serve(req *http.Request) (*http.Response, error) {
	a, next := attempt{Request: req, at: r.now()}, status(200)
	if req.Body != nil {
		data, _ := io.ReadAll(req.Body)
		a.body = string(data)
		req.Body.Close()
	}
	r.locked(func() {
		if len(r.script) > 0 {
			next = r.script[min(len(r.attempts), len(r.script)-1)]
		}
		r.attempts = append(r.attempts, a)
	})
	resp, err := next(req)
	if resp != nil && resp.Body != nil && resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols {
		resp.Body = r.spy("response", resp.Body)
	}
	return resp, err
}

type spyBody struct {
	io.ReadCloser
	of     string
	read   atomic.Int64
	closed atomic.Bool
}

func (r *rig) spy(of string, body io.ReadCloser) *spyBody {
	b := &spyBody{ReadCloser: body, of: of}
	r.locked(func() { r.bodies = append(r.bodies, b) })
	return b
}

func (b *spyBody) Read(p []byte) (int, error) {
	if b.closed.Load() {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := b.ReadCloser.Read(p)
	b.read.Add(int64(n))
	return n, err
}

func (b *spyBody) Close() error {
	b.closed.Store(true)
	return b.ReadCloser.Close()
}

func (r *rig) now() time.Duration { return time.Since(r.start) }

// until lets time pass, and all that is due by then happen.
func (r *rig) until(at time.Duration) {
	time.Sleep(at - r.now())
	synctest.Wait()
}

// sent returns when each attempt reached the base.
func (r *rig) sent() (at times) {
	r.locked(func() {
		for _, a := range r.attempts {
			at = append(at, a.at)
		}
	})
	return at
}

// request builds a request from a line such as "POST /v1/charges" or
// "GET https://other.test/", and pairs of header names and values. Writes have
// the body "payload", which can be replayed.
func request(ctx context.Context, line string, header ...string) *http.Request {
	method, url, _ := strings.Cut(line, " ")
	if strings.HasPrefix(url, "/") {
		url = api + url
	}
	var body io.Reader
	if slices.Contains([]string{"POST", "PUT", "PATCH"}, method) {
		body = strings.NewReader("payload")
	}
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	req.Header = headers(header...)
	return req
}

func headers(pairs ...string) http.Header {
	h := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		h.Add(pair[0], pair[1])
	}
	return h
}

// A result is what a caller got, with the body read and closed.
type result struct {
	status       int
	body         string
	err, readErr error
	at           time.Duration // when the client returned
}

func collect(resp *http.Response, err error) result {
	if err != nil {
		return result{err: err}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return result{status: resp.StatusCode, body: string(data), readErr: err}
}

func fetch(client *http.Client, req *http.Request) result {
	return collect(client.Do(req))
}

// open sends a request, and leaves the response to the caller.
func (r *rig) open(req *http.Request) (*http.Response, error) {
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = r.spy("request", req.Body)
	}
	if get := req.GetBody; get != nil {
		req.GetBody = func() (io.ReadCloser, error) {
			body, err := get()
			if err != nil {
				return nil, err
			}
			return r.spy("replayed", body), nil
		}
	}
	return r.client.Do(req)
}

// hold makes a call that must succeed, and returns its body unread.
func (r *rig) hold(ctx context.Context, line string) io.ReadCloser {
	r.t.Helper()
	resp, err := r.open(request(ctx, line))
	require.NoError(r.t, err)
	return resp.Body
}

func (r *rig) send(req *http.Request) result {
	resp, err := r.open(req)
	at := r.now()
	res := collect(resp, err)
	res.at = at
	return res
}

func (r *rig) do(ctx context.Context, line string, header ...string) result {
	return r.send(request(ctx, line, header...))
}

func (r *rig) get() result { return r.do(r.t.Context(), "GET /") }

// begin starts a call, lets it get as far as it can now, and returns a func that awaits it.
func (r *rig) begin(ctx context.Context, line string) func() result {
	done := make(chan result, 1)
	go func() { done <- r.do(ctx, line) }()
	synctest.Wait()
	return sync.OnceValue(func() result { return <-done })
}

// crowd starts n calls, one behind the other, and returns a func that awaits them all.
func (r *rig) crowd(ctx context.Context, n int, line string) func() []result {
	var calls []func() result
	for range n {
		calls = append(calls, r.begin(ctx, line))
	}
	return func() (all []result) {
		for _, call := range calls {
			all = append(all, call())
		}
		return all
	}
}

// passes reports whether a call would leave at once.
func (r *rig) passes(line string, header ...string) bool {
	return r.do(queue.WithMaxWait(r.t.Context(), queue.NoWait), line, header...).err == nil
}

// answered asserts that a call got a status at a time.
func (res result) answered(t *testing.T, status int, at time.Duration) {
	t.Helper()
	assert.NoError(t, res.err)
	assert.NoError(t, res.readErr)
	assert.Equal(t, status, res.status)
	assert.Equal(t, at, res.at)
}

// refused asserts that a call was refused for a reason at a time.
func (res result) refused(t *testing.T, reason error, at time.Duration) queue.Error {
	t.Helper()
	var refusal *queue.Error
	require.ErrorAs(t, res.err, &refusal, "status %d at %v", res.status, res.at)
	assert.ErrorIs(t, res.err, reason)
	assert.Equal(t, at, res.at)
	return *refusal
}

// A reply answers one attempt.
type reply func(*http.Request) (*http.Response, error)

func (f reply) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// status answers with pairs of header names and values, and a body such as "answer 503".
func status(code int, header ...string) reply {
	return func(req *http.Request) (*http.Response, error) {
		return &http.Response{
			StatusCode: code, Header: headers(header...), Request: req, ContentLength: -1,
			Body: io.NopCloser(strings.NewReader(fmt.Sprint("answer ", code))),
		}, nil
	}
}

func retryAfter(hint string) reply { return status(429, "Retry-After", hint) }

func (f reply) with(change func(*http.Response)) reply {
	return func(req *http.Request) (*http.Response, error) {
		resp, err := f(req)
		change(resp)
		return resp, err
	}
}

func (f reply) saying(body string) reply {
	return f.with(func(resp *http.Response) { resp.Body = io.NopCloser(strings.NewReader(body)) })
}

// dripping sends the parts of a body a gap apart. Like a real body, it fails once
// its request's context ends.
func (f reply) dripping(gap time.Duration, parts ...string) reply {
	return f.with(func(resp *http.Response) {
		ctx, cancel := context.WithCancel(resp.Request.Context())
		pr, pw := io.Pipe()
		resp.Body = struct {
			io.Reader
			io.Closer
		}{pr, closerFunc(func() error { cancel(); return pr.Close() })}
		go func() {
			defer func() { pw.CloseWithError(ctx.Err()) }()
			for i, part := range parts {
				if i > 0 && !nap(ctx, gap) {
					return
				}
				_, _ = io.WriteString(pw, part)
			}
		}()
	})
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

// after answers late, or fails as net/http does if the context ends first.
func (f reply) after(d time.Duration) reply {
	return func(req *http.Request) (*http.Response, error) {
		if !nap(req.Context(), d) {
			return nil, context.Cause(req.Context())
		}
		return f(req)
	}
}

func nap(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func failing(err error) reply { return func(*http.Request) (*http.Response, error) { return nil, err } }

var (
	errReset = &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}
	errDial  = &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}

	ok200, lost, undialled = status(200), failing(errReset), failing(errDial)
)

// every is a Host.Backoff with no jitter.
func every(d time.Duration) func() backoff.BackOff {
	return func() backoff.BackOff { return backoff.NewConstantBackOff(d) }
}

func within(t *testing.T, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func cancelledAfter(t *testing.T, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(d, cancel)
	return ctx
}
