package transport_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// These tests are about net/http's own, silent repeats, so they use real connections.

// An unsafeCall is a kind of call that must arrive at most once.
type unsafeCall struct {
	name, method string
	host         transport.Host
	header       http.Header
	bodiless     bool
}

var unsafeCalls = []unsafeCall{
	{name: "POST", method: "POST"},
	{name: "POST with no body", method: "POST", bodiless: true},
	{name: "blank key", method: "POST", header: headers("Idempotency-Key", "")},
	{name: "blank key and no body", method: "POST", header: headers("X-Idempotency-Key", " "), bodiless: true},
	{name: "key with no value", method: "POST", header: http.Header{"Idempotency-Key": nil}},
	{name: "key with no value and no body", method: "POST", header: http.Header{"Idempotency-Key": nil}, bodiless: true},
	{name: "another host's key", method: "POST", host: transport.Host{IdempotencyHeader: "Request-Id"}, header: headers(keyed...)},
	{name: "a key that the preset's provider does not read", method: "POST", host: preset.Square(), header: headers(keyed...)},
	{name: "conditional PUT", method: "PUT", header: headers("If-None-Match", "*")},
	{name: "conditional keyed DELETE", method: "DELETE", header: headers("If-Match", "v1", "Idempotency-Key", "k")},
	{name: "Billed GET", method: "GET", host: transport.Host{Billed: true}},
	{name: "Billed HEAD", method: "HEAD", host: transport.Host{Billed: true}},
	{name: "Billed keyed POST", method: "POST", host: transport.Host{Billed: true}, header: headers(keyed...)},
	{name: "Billed route", method: "GET", host: transport.Host{Routes: routes{"GET /{$}": {Billed: true}}}},
}

func (u unsafeCall) request(ctx context.Context, w *wire) *http.Request {
	req := w.request(ctx, u.method)
	if u.header != nil {
		req.Header = u.header.Clone()
	}
	if u.bodiless {
		req.Body, req.GetBody, req.ContentLength = nil, nil, 0
	}
	return req
}

func (u unsafeCall) hasBody() bool { return !u.bodiless && (u.method == "POST" || u.method == "PUT") }

// routesToNetHTTP are the ways in which a base hands a request on.
var routesToNetHTTP = map[string]func(http.RoundTripper) http.RoundTripper{
	"direct":  func(base http.RoundTripper) http.RoundTripper { return base },
	"wrapped": func(base http.RoundTripper) http.RoundTripper { return reply(base.RoundTrip) },
	"cloned": func(base http.RoundTripper) http.RoundTripper {
		return reply(func(req *http.Request) (*http.Response, error) { return base.RoundTrip(req.Clone(req.Context())) })
	},
	"detached": func(base http.RoundTripper) http.RoundTripper {
		return reply(func(req *http.Request) (*http.Response, error) {
			return base.RoundTrip(req.Clone(context.WithoutCancel(req.Context())))
		})
	},
	"oauth2": func(base http.RoundTripper) http.RoundTripper {
		return &oauth2.Transport{Base: base, Source: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "token"})}
	},
}

// through puts a new Transport over one of the routesToNetHTTP.
func (w *wire) through(route string, h transport.Host) {
	if h.Backoff == nil {
		h.Backoff = every(ms)
	}
	w.client.Transport = mustNew(w.t, transport.Config{Base: routesToNetHTTP[route](w.base), Hosts: hosts{"*": h}})
}

// eachWay runs f for each route to net/http, with a receipt and with none.
func eachWay(t *testing.T, f func(ctx context.Context, route string, receipt *queue.Receipt)) {
	t.Helper()
	for route := range routesToNetHTTP {
		f(t.Context(), route, nil)
		ctx, receipt := queue.Track(t.Context())
		f(ctx, route, receipt)
	}
}

func TestUnsafeCallArrivesOnceWhenItsConnectionIsLost(t *testing.T) {
	overWires(t, allProtocols, transport.Host{}, hangUp, func(t *testing.T, w *wire) {
		for _, u := range unsafeCalls {
			eachWay(t, func(ctx context.Context, route string, receipt *queue.Receipt) {
				w.through(route, u.host)
				w.warm(w.base) // a base is often shared, so a queue's very first call may get a used connection
				assert.Error(t, fetch(w.client, u.request(ctx, w)).err, "%s, %s", u.name, route)
				assert.EqualValues(t, 1, w.calls.Swap(0), "%s, %s", u.name, route)
				assert.True(t, receipt == nil || receipt.MaybeSent() && receipt.Attempts() == 1, "%s, %s", u.name, route)
			})
		}
	})
}

func TestUnsafeCallLooksTheSameToTheServer(t *testing.T) {
	seen := make(chan string, 1)
	overWires(t, allProtocols, transport.Host{}, func(_ *wire, _ int, _ http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		req.Header.Del("Authorization") // which one route adds
		seen <- fmt.Sprint(req.Method, req.Header, req.ContentLength, req.TransferEncoding, string(body))
	}, func(t *testing.T, w *wire) {
		for _, u := range unsafeCalls {
			require.NoError(t, fetch(&http.Client{Transport: w.base}, u.request(t.Context(), w)).err)
			want := <-seen
			eachWay(t, func(ctx context.Context, route string, _ *queue.Receipt) {
				w.through(route, u.host)
				require.NoError(t, fetch(w.client, u.request(ctx, w)).err)
				assert.Equal(t, want, <-seen, "%s, %s", u.name, route)
			})
		}
	})
}

// A staleConn fails its next write, as does one that the server has just reset.
type staleConn struct {
	net.Conn
	stale *atomic.Bool
}

func (c staleConn) Write(p []byte) (int, error) {
	if c.stale.Swap(false) {
		time.Sleep(5 * ms) // so that net/http hears of the write's failure before that of the read
		return 0, &net.OpError{Op: "write", Net: "tcp", Err: syscall.EPIPE}
	}
	return c.Conn.Write(p)
}

func TestUnsafeCallThatAStaleConnectionNeverTookIsSent(t *testing.T) {
	overWires(t, []string{http1, http1TLS}, transport.Host{}, func(*wire, int, http.ResponseWriter, *http.Request) {}, func(t *testing.T, w *wire) {
		var stale atomic.Bool
		dial := w.base.DialContext
		w.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			return staleConn{conn, &stale}, err
		}
		for _, u := range unsafeCalls {
			eachWay(t, func(ctx context.Context, route string, receipt *queue.Receipt) {
				if route != "direct" && route != "oauth2" && !u.hasBody() && u.name != "POST with no body" {
					return // net/http would replay it for any reason, and does not say which
				}
				u.host.MaxAttempts = 1
				w.through(route, u.host)
				w.warm(w.base)
				stale.Store(true)
				assert.Equal(t, result{status: 200}, fetch(w.client, u.request(ctx, w)), "%s, %s", u.name, route)
				assert.EqualValues(t, 1, w.calls.Swap(0))
				assert.True(t, receipt == nil || receipt.Attempts() == 1)
			})
		}
	})
}

func TestCapCountsOnlyWhatMayHaveArrived(t *testing.T) {
	capped := func(w *wire) {
		h := transport.Host{Limit: throttle.Monthly(3, time.UTC).Of("cents"), MaxAttempts: 1}
		w.client.Transport = mustNew(w.t, transport.Config{Base: w.base, Store: memstore.New(), Hosts: hosts{"127.0.0.1": h}})
	}
	call := func(w *wire, method string) error {
		return fetch(w.client, w.request(queue.WithUnits(w.t.Context(), "cents", 1), method, keyed...)).err
	}
	for _, method := range []string{"GET", "POST"} {
		t.Run("a refused port costs nothing/"+method, func(t *testing.T) {
			overWires(t, allProtocols, transport.Host{}, func(*wire, int, http.ResponseWriter, *http.Request) {}, func(t *testing.T, w *wire) {
				capped(w)
				w.refuseDials.Store(true)
				for range 5 {
					assert.ErrorIs(t, call(w, method), errDial)
				}
				w.refuseDials.Store(false)
				for range 5 {
					_ = call(w, method)
				}
				assert.EqualValues(t, 3, w.calls.Load())
			})
		})
		t.Run("a safe call is not replayed unpaid/"+method, func(t *testing.T) {
			overWires(t, allProtocols, transport.Host{}, hangUp, func(t *testing.T, w *wire) {
				capped(w)
				for range 5 {
					w.warm(w.base)
					assert.Error(t, call(w, method))
				}
				assert.EqualValues(t, 3, w.calls.Load())
			})
		})
	}
}

// Run with -race: these cancellations come while a hook may be changing the request.
func TestCallWithNoBodyCanBeCancelledAtAnyMoment(t *testing.T) {
	overWires(t, allProtocols, transport.Host{Billed: true}, func(_ *wire, _ int, _ http.ResponseWriter, req *http.Request) {
		<-req.Context().Done()
		panic(http.ErrAbortHandler) // a 200 could still reach a client that is closing its connection
	}, func(t *testing.T, w *wire) {
		for i := range 60 {
			soon := time.Duration(i+1) * 50 * time.Microsecond
			req := w.request(t.Context(), "GET")
			switch i % 3 {
			case 0:
				req = req.WithContext(within(t, soon))
			case 1:
				cancel := make(chan struct{})
				time.AfterFunc(soon, func() { close(cancel) })
				req.Cancel = cancel //nolint:staticcheck // it is what is tested
			case 2:
				assert.True(t, timedOut(fetch(&http.Client{Transport: w.client.Transport, Timeout: soon}, req).err))
				continue
			}
			assert.Error(t, fetch(w.client, req).err)
		}
	})
}

func TestDialErrorAfterADeliveryIsNoProof(t *testing.T) {
	overWires(t, []string{http1, http1TLS}, transport.Host{}, func(w *wire, n int, rw http.ResponseWriter, req *http.Request) {
		w.refuseDials.Store(true)
		hangUp(w, n, rw, req)
	}, func(t *testing.T, w *wire) {
		w.warm(w.base)
		res, maybeSent := w.track("POST", keyed...)
		assert.ErrorIs(t, res.err, errDial)
		assert.True(t, maybeSent)
		assert.EqualValues(t, 1, w.calls.Load())
	})
}

func TestA429AfterADeliveryIsNoProof(t *testing.T) {
	overWires(t, []string{http1, http1TLS}, transport.Host{MaxAttempts: 1}, func(w *wire, n int, rw http.ResponseWriter, req *http.Request) {
		if n == 1 {
			hangUp(w, n, rw, req)
		}
		rw.WriteHeader(http.StatusTooManyRequests)
	}, func(t *testing.T, w *wire) {
		w.warm(w.base)
		res, maybeSent := w.track("POST", keyed...)
		assert.Equal(t, 429, res.status)
		assert.True(t, maybeSent)
	})
}

// Only a call that is traced, as a tracked one is, can know of the replay.
func TestConflictAfterASilentReplayIsOurOwnAttempt(t *testing.T) {
	overWires(t, allProtocols, transport.Host{}, func(w *wire, n int, rw http.ResponseWriter, req *http.Request) {
		switch n {
		case 1:
			hangUp(w, n, rw, req)
		case 2:
			rw.WriteHeader(http.StatusConflict)
		}
	}, func(t *testing.T, w *wire) {
		w.warm(w.base)
		res, _ := w.track("POST", keyed...)
		assert.Equal(t, 200, res.status)
	})
}

func TestCallThatNeverHadAConnectionWasNotSent(t *testing.T) {
	for name, header := range map[string][]string{"POST": nil, "keyed POST": keyed} {
		t.Run(name, func(t *testing.T) {
			overWires(t, allProtocols, transport.Host{Billed: true}, hangUp, func(t *testing.T, w *wire) {
				w.refuseDials.Store(true)
				res, maybeSent := w.track("POST", header...)
				assert.ErrorIs(t, res.err, errDial)
				assert.False(t, maybeSent)
				assert.EqualValues(t, 5, w.dials.Load(), "any method is tried again")
			})
		})
	}
	t.Run("a handshake that is cut off", func(t *testing.T) {
		overWires(t, []string{http1TLS, http2TLS}, transport.Host{}, func(*wire, int, http.ResponseWriter, *http.Request) {}, func(t *testing.T, w *wire) {
			var handshakes atomic.Int32
			w.base.TLSClientConfig.VerifyConnection = func(tls.ConnectionState) error {
				if handshakes.Add(1) == 1 {
					return io.EOF
				}
				return nil
			}
			assert.Equal(t, 200, fetch(w.client, w.request(t.Context(), "POST")).status)
			assert.EqualValues(t, 1, w.calls.Load())
		})
	})
	t.Run("an untrusted certificate", func(t *testing.T) {
		overWires(t, []string{http1TLS, http2TLS}, transport.Host{}, hangUp, func(t *testing.T, w *wire) {
			w.base.TLSClientConfig.ServerName = "other.test"
			res, maybeSent := w.track("PUT")
			assert.ErrorAs(t, res.err, new(*tls.CertificateVerificationError))
			assert.False(t, maybeSent)
			assert.EqualValues(t, 1, w.dials.Load(), "trying again cannot help")
		})
	})
}

func TestRequestThatCannotBeWrittenIsNoStaleConnection(t *testing.T) {
	for name, spoil := range map[string]func(*http.Request){
		"a wrong length":      func(req *http.Request) { req.ContentLength++ },
		"a control character": func(req *http.Request) { req.URL.RawQuery = "a=\n" },
	} {
		t.Run(name, func(t *testing.T) {
			overWires(t, []string{http1}, transport.Host{}, hangUp, func(t *testing.T, w *wire) {
				ctx, receipt := queue.Track(t.Context())
				req := w.request(ctx, "POST")
				spoil(req)
				err := fetch(w.client, req).err
				assert.Error(t, err)
				// Now and then net/http tells only that it has closed the connection, which is no proof.
				assert.True(t, !receipt.MaybeSent() || errors.Is(err, net.ErrClosed), err)
				assert.EqualValues(t, 1, w.dials.Load())
			})
		})
	}
}

type tokenSource func() (*oauth2.Token, error)

func (f tokenSource) Token() (*oauth2.Token, error) { return f() }

func TestCallThatFailsBeforeItLeavesIsNotSentAndCostsNothing(t *testing.T) {
	var tokenErr error
	for name, spoil := range map[string]func(*http.Request){
		"no token":      func(*http.Request) { tokenErr = &oauth2.RetrieveError{ErrorCode: "temporarily_unavailable"} },
		"header value":  func(req *http.Request) { req.Header.Set("Name", "value\n") },
		"header name":   func(req *http.Request) { req.Header.Set("a name", "value") },
		"trailer":       func(req *http.Request) { req.Trailer = http.Header{"Name": {"value\n"}} },
		"scheme":        func(req *http.Request) { req.URL.Scheme = "htp" },
		"method":        func(req *http.Request) { req.Method = "PO ST" },
		"no URL's host": func(req *http.Request) { req.URL.Host = "" },
	} {
		t.Run(name, func(t *testing.T) {
			overWires(t, []string{http1, http2TLS}, transport.Host{}, func(_ *wire, _ int, rw http.ResponseWriter, req *http.Request) {
				fmt.Fprint(rw, req.Header.Get("Authorization"))
			}, func(t *testing.T, w *wire) {
				source := tokenSource(func() (*oauth2.Token, error) { return &oauth2.Token{AccessToken: "token"}, tokenErr })
				w.client.Transport = mustNew(t, transport.Config{
					Base: &oauth2.Transport{Base: w.base, Source: source}, Store: memstore.New(),
					Hosts: hosts{"*": {Limit: throttle.Monthly(1, time.UTC), Backoff: every(ms)}},
				})
				for _, method := range []string{"GET", "POST"} {
					ctx, receipt := queue.Track(t.Context())
					req := w.request(ctx, method)
					spoil(req)
					assert.Error(t, fetch(w.client, req).err)
					assert.False(t, receipt.MaybeSent(), method)
				}
				tokenErr = nil
				assert.Equal(t, result{status: 200, body: "Bearer token"}, fetch(w.client, w.request(t.Context(), "POST")))
				assert.EqualValues(t, 1, w.calls.Load())
			})
		})
	}
}

func TestInvalidRedirectInsideTheBaseIsNoProof(t *testing.T) {
	overWires(t, []string{http1}, transport.Host{}, func(_ *wire, _ int, rw http.ResponseWriter, req *http.Request) {
		http.Redirect(rw, req, "htp://127.0.0.1/receipt", http.StatusSeeOther)
	}, func(t *testing.T, w *wire) {
		untraced := reply(func(req *http.Request) (*http.Response, error) {
			return (&http.Client{Transport: w.base}).Do(req.WithContext(t.Context()))
		})
		w.client.Transport = mustNew(t, transport.Config{Base: untraced})
		res, maybeSent := w.track("POST")
		assert.ErrorContains(t, res.err, "unsupported protocol scheme")
		assert.True(t, maybeSent)
	})
}

func TestCallersOwnTraceStillFires(t *testing.T) {
	overWires(t, allProtocols, transport.Host{Billed: true}, hangUp, func(t *testing.T, w *wire) {
		var conns atomic.Int32
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { conns.Add(1) }})
		fetch(w.client, w.request(ctx, "POST"))
		assert.EqualValues(t, 1, conns.Load())
	})
}

func TestBaseMayMakeCallsOfItsOwn(t *testing.T) {
	overWires(t, allProtocols, transport.Host{}, func(_ *wire, n int, rw http.ResponseWriter, _ *http.Request) {
		if n == 1 {
			rw.WriteHeader(http.StatusTooManyRequests)
		}
	}, func(t *testing.T, w *wire) {
		// Some credentials are refreshed under the context of the request that needs them.
		refreshing := reply(func(req *http.Request) (*http.Response, error) {
			assert.NoError(t, fetch(&http.Client{Transport: w.base}, request(req.Context(), "GET "+w.server.URL+"/warm")).err)
			return w.base.RoundTrip(req)
		})
		w.client.Transport = mustNew(t, transport.Config{Base: refreshing, Hosts: hosts{"*": {Billed: true, NoLearning: true, Backoff: every(ms)}}})
		res, _ := w.track("POST", keyed...)
		assert.Equal(t, result{status: 200}, res)
	})
}

// A listError is an error that is not comparable.
type listError []error

func (e listError) Error() string   { return errors.Join(e...).Error() }
func (e listError) Unwrap() []error { return e }

// A stepError has a comparable type, and may hold a value that is not.
type stepError struct{ error }

func TestAnotherCallsErrorAsACauseIsNoProofThatACallWasNotSent(t *testing.T) {
	for name, cause := range map[string]error{
		"a failed dial":      &net.OpError{Op: "dial", Err: errDial},
		"a list of errors":   listError{&net.OpError{Op: "dial", Err: errDial}},
		"a wrapped list":     stepError{listError{&net.OpError{Op: "dial", Err: errDial}}},
		"a refusal":          &queue.Error{Reason: queue.ErrTooLate},
		"an invalid request": errors.New("net/http: invalid method \"\""),
		"a stale connection": errors.New("http: server closed idle connection"),
	} {
		t.Run(name, func(t *testing.T) {
			var cancel atomic.Value
			overWires(t, allProtocols, transport.Host{}, func(_ *wire, _ int, _ http.ResponseWriter, req *http.Request) {
				_, _ = io.Copy(io.Discard, req.Body)
				cancel.Load().(context.CancelCauseFunc)(cause)
				<-req.Context().Done()
				panic(http.ErrAbortHandler) // a 200 could still reach a client that is closing its connection
			}, func(t *testing.T, w *wire) {
				ctx, stop := context.WithCancelCause(t.Context())
				cancel.Store(stop)
				ctx, receipt := queue.Track(ctx)
				err := fetch(w.client, w.request(ctx, "POST")).err
				assert.ErrorIs(t, err, context.Canceled)
				assert.NotErrorIs(t, err, queue.ErrTooLate)
				assert.True(t, receipt.MaybeSent())
			})
		})
	}
}
