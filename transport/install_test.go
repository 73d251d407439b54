package transport_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A pooledBase counts how often its idle connections are closed.
type pooledBase struct {
	reply
	closed int
}

func (b *pooledBase) CloseIdleConnections() { b.closed++ }

func TestNilBaseIsFixedInNew(t *testing.T) {
	original := http.DefaultTransport
	defer func() { http.DefaultTransport = original }()

	calls := 0
	http.DefaultTransport = ok200.with(func(*http.Response) { calls++ })
	http.DefaultTransport = mustNew(t, transport.Config{})
	assert.Equal(t, 200, fetch(http.DefaultClient, request(t.Context(), "GET /")).status)
	assert.Equal(t, 1, calls)
}

func TestCloseIdleConnectionsIsForwarded(t *testing.T) {
	own, other := new(pooledBase), new(pooledBase)
	tr := mustNew(t, transport.Config{Base: own})
	(&http.Client{Transport: tr}).CloseIdleConnections()
	(&http.Client{Transport: tr.Wrap(other)}).CloseIdleConnections()
	(&http.Client{Transport: tr.Wrap(ok200)}).CloseIdleConnections()
	assert.Equal(t, 1, own.closed)
	assert.Equal(t, 1, other.closed)
}

func TestWrapSharesTheQueues(t *testing.T) {
	for name, tc := range map[string]struct {
		base   func(*transport.Transport) http.RoundTripper
		status int
	}{
		"another base":         {func(*transport.Transport) http.RoundTripper { return status(201) }, 201},
		"nil":                  {func(*transport.Transport) http.RoundTripper { return nil }, 200},
		"itself pays once":     {func(tr *transport.Transport) http.RoundTripper { return tr }, 200},
		"its own wrap as well": {func(tr *transport.Transport) http.RoundTripper { return tr.Wrap(status(201)) }, 201},
	} {
		bubble(t, name, func(t *testing.T) {
			r := hostRig(t, transport.Host{Limit: throttle.Leaky(1, sec), MaxInFlight: 1})
			r.get()
			r.client.Transport = r.Wrap(tc.base(r.Transport))
			r.get().answered(t, tc.status, sec)
		})
	}
}

func TestRefusalByAnInnerTransportIsNotRetriedAndWasNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := hostRig(t, hourly)
		inner.get()
		inner.client.Transport = mustNew(t, transport.Config{Base: inner.Transport})
		ctx, receipt := queue.Track(t.Context())
		inner.do(ctx, "PUT /").refused(t, queue.ErrTooLate, 0)
		assert.False(t, receipt.MaybeSent())
	})
}

// installed returns a rig that calls through a go-retryablehttp client and that client's own base.
func installed(t *testing.T, h transport.Host, set func(*retryablehttp.Client), script ...reply) (*rig, *pooledBase) {
	t.Helper()
	r := hostRig(t, h, script...)
	base, client := &pooledBase{reply: r.serve}, retryablehttp.NewClient()
	client.HTTPClient.Transport, client.Logger = base, nil
	if set != nil {
		set(client)
	}
	r.Install(client)
	r.client.Transport = reply(func(req *http.Request) (*http.Response, error) {
		if req.Body != nil {
			defer req.Body.Close() // the client copies it, and leaves it open
		}
		return client.StandardClient().Transport.RoundTrip(req)
	})
	return r, base
}

func TestInstallLeavesOneRetryLayer(t *testing.T) {
	for _, tc := range []struct {
		name, line string
		host       transport.Host
		retryMax   int
		sent       times
	}{
		{name: "RetryMax and Backoff apply", line: "PUT /", retryMax: 2, sent: times{0, sec, 3 * sec}},
		{name: "RetryMax may exceed the default", line: "GET /", retryMax: 5, sent: times{0, sec, 3 * sec, 7 * sec, 15 * sec, 31 * sec}},
		{name: "or be zero", line: "GET /", sent: times{0}},
		{name: "MaxAttempts applies too", line: "GET /", host: transport.Host{MaxAttempts: 2}, retryMax: 4, sent: times{0, sec}},
		{name: "each attempt pays", line: "GET /", host: transport.Host{Limit: throttle.Leaky(1, 10*sec)}, retryMax: 1, sent: times{0, 10 * sec}},
		{name: "an unsafe POST is not repeated", line: "POST /", retryMax: 4, sent: times{0}},
	} {
		bubble(t, tc.name, func(t *testing.T) {
			r, base := installed(t, tc.host, func(c *retryablehttp.Client) { c.RetryMax = tc.retryMax }, status(502))
			assert.Equal(t, "answer 502", r.do(t.Context(), tc.line).body, "the last response is returned")
			assert.Equal(t, tc.sent, r.sent())
			assert.Zero(t, base.closed, "other calls need the pool")
		})
	}
}

func TestInstallKeepsTheClientsHooks(t *testing.T) {
	check := func(retry bool, err error) func(*retryablehttp.Client) {
		return func(c *retryablehttp.Client) {
			c.CheckRetry = func(context.Context, *http.Response, error) (bool, error) { return retry, err }
		}
	}
	bubble(t, "CheckRetry narrows", func(t *testing.T) {
		r, _ := installed(t, transport.Host{}, check(false, nil), retryAfter("5"), ok200)
		r.get().answered(t, 429, 0)
		r.get().answered(t, 200, 5*sec)
	})
	bubble(t, "CheckRetry never widens", func(t *testing.T) {
		r, _ := installed(t, transport.Host{}, check(true, nil), status(502), status(404))
		r.do(t.Context(), "POST /").answered(t, 502, 0)
		r.get().answered(t, 404, 0)
	})
	bubble(t, "CheckRetry's error is returned", func(t *testing.T) {
		fatal := errors.New("fatal")
		r, _ := installed(t, transport.Host{}, check(false, fatal), status(502))
		assert.ErrorIs(t, r.get().err, fatal)
		assert.Len(t, r.sent(), 1)
	})
	for name, failure := range map[string]reply{"a response": status(502), "an error": lost} {
		bubble(t, "ErrorHandler is told the true count after "+name, func(t *testing.T) {
			var counts []int
			r, _ := installed(t, transport.Host{}, func(c *retryablehttp.Client) {
				c.RetryMax = 2
				c.ErrorHandler = func(resp *http.Response, err error, tries int) (*http.Response, error) {
					counts = append(counts, tries)
					return resp, err
				}
			}, failure)
			r.get()
			assert.Equal(t, []int{3}, counts)
		})
	}
	bubble(t, "a timeout is still one after retries", func(t *testing.T) {
		r, _ := installed(t, transport.Host{AttemptTimeout: sec}, nil, ok200.after(time.Hour))
		assert.True(t, timedOut(r.get().err))
		assert.Len(t, r.sent(), 5)
	})
	bubble(t, "a PrepareRetry that fails hides no answer", func(t *testing.T) {
		r, _ := installed(t, transport.Host{}, func(c *retryablehttp.Client) {
			c.PrepareRetry = func(*http.Request) error { return errors.New("no key to sign with") }
		}, status(502), ok200)
		r.do(t.Context(), "PUT /").answered(t, 502, sec)
	})
	bubble(t, "PrepareRetry", func(t *testing.T) {
		r, _ := installed(t, transport.Host{}, func(c *retryablehttp.Client) {
			c.PrepareRetry = func(req *http.Request) error {
				req.Header.Set("Signature", "fresh")
				return nil
			}
		}, retryAfter("1"), ok200)
		r.do(t.Context(), "POST /", "Signature", "stale").answered(t, 200, sec)
		assert.Equal(t, "stale", r.attempts[0].Header.Get("Signature"))
		assert.Equal(t, "fresh", r.attempts[1].Header.Get("Signature"))
	})
}

// A client that nobody has given a CheckRetry has no opinion to narrow with.
func TestInstallOnAStockClientRetriesAsATransportDoes(t *testing.T) {
	for name, script := range map[string][]reply{
		"403 with a hint":              {status(403, "Retry-After", "2"), status(201)},
		"408":                          {status(408), status(201)},
		"409 behind our own attempt":   {lost, status(409), status(201)},
		"what a classifier turns away": {ok200.saying("THROTTLED"), status(201)},
	} {
		bubble(t, name, func(t *testing.T) {
			r, _ := installed(t, transport.Host{Classify: onWord("THROTTLED", turnedAway)}, nil, script...)
			assert.Equal(t, 201, r.do(t.Context(), "POST /", keyed...).status)
		})
	}
}

func TestInstalledClientPassesOnARefusal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, base := installed(t, hourly, nil)
		r.get()
		r.get().refused(t, queue.ErrTooLate, 0)
		assert.True(t, timedOut(r.do(within(t, sec), "GET /").err))
		assert.Zero(t, base.closed)
	})
}

func TestInstalledClientReplaysItsOwnKindsOfBody(t *testing.T) {
	for name, body := range map[string]func() any{
		"bytes":    func() any { return []byte("payload") },
		"a seeker": func() any { return io.NewSectionReader(strings.NewReader("payload"), 0, 7) },
		"a reader": func() any { return io.MultiReader(strings.NewReader("payload")) },
	} {
		bubble(t, name, func(t *testing.T) {
			var client *retryablehttp.Client
			r, _ := installed(t, transport.Host{}, func(c *retryablehttp.Client) { client = c }, retryAfter("1"), ok200)
			assert.Equal(t, 200, collect(client.Post(api, "text/plain", body())).status)
			require.Len(t, r.attempts, 2)
			assert.Equal(t, "payload", r.attempts[1].body)
		})
	}
}

func TestHostsFuncsMayReadABodyThatSharesItsOffset(t *testing.T) {
	read := func(req *http.Request) {
		body, err := req.GetBody()
		require.NoError(t, err)
		data, _ := io.ReadAll(body)
		assert.Equal(t, "payload", string(data))
	}
	path := filepath.Join(t.TempDir(), "body")
	require.NoError(t, os.WriteFile(path, []byte("payload"), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	for name, host := range map[string]transport.Host{
		"Key":        {Key: func(req *http.Request) string { read(req); return "" }},
		"Estimate":   {Estimate: func(req *http.Request) map[string]int { read(req); return nil }},
		"Idempotent": {Idempotent: func(req *http.Request) bool { read(req); return true }},
	} {
		for kind, body := range map[string]any{"file": file, "seeker": struct{ io.ReadSeeker }{strings.NewReader("payload")}} {
			bubble(t, name+" of a "+kind, func(t *testing.T) {
				var client *retryablehttp.Client
				r, _ := installed(t, host, func(c *retryablehttp.Client) { client = c }, retryAfter("1"), ok200)
				assert.Equal(t, 200, collect(client.Post(api, "text/plain", body)).status)
				require.Len(t, r.attempts, 2)
				for _, a := range r.attempts {
					assert.Equal(t, "payload", a.body)
				}
			})
		}
	}
}

func TestInstallOnUnusualClients(t *testing.T) {
	bubble(t, "a zero one", func(t *testing.T) {
		r, client := newRig(t, transport.Config{}, status(502)), new(retryablehttp.Client)
		r.Install(client)
		r.client = client.StandardClient()
		r.get().answered(t, 502, 0)
	})
	bubble(t, "twice", func(t *testing.T) {
		var client *retryablehttp.Client
		r, _ := installed(t, transport.Host{Limit: throttle.Leaky(1, 5*sec)}, func(c *retryablehttp.Client) { client, c.RetryMax = c, 1 }, status(502))
		r.Install(client)
		r.get()
		assert.Equal(t, times{0, 5 * sec}, r.sent())
	})
	bubble(t, "one whose http.Client is shared", func(t *testing.T) {
		shared := &http.Client{Timeout: time.Minute}
		client := &retryablehttp.Client{HTTPClient: shared}
		newRig(t, transport.Config{}).Install(client)
		assert.Nil(t, shared.Transport)
		assert.Equal(t, time.Minute, client.HTTPClient.Timeout)
	})
}
