package transport_test

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
)

// These tests are about net/http's own, silent repeats, so they use real connections.

func TestUnsafeCallArrivesOnceWhenItsConnectionIsLost(t *testing.T) {
	billed := transport.Host{Billed: true}
	for _, tc := range []struct {
		name, method string
		host         transport.Host
		header       []string
	}{
		{"POST", "POST", transport.Host{}, nil},
		{"conditional PUT", "PUT", transport.Host{}, []string{"If-None-Match", "*"}},
		{"Billed GET", "GET", billed, nil},
		{"Billed HEAD", "HEAD", billed, nil},
		{"Billed keyed POST", "POST", billed, keyed},
		{"Billed keyed DELETE", "DELETE", billed, keyed},
		{"Billed route", "GET", transport.Host{Routes: routes{"GET /{$}": {Billed: true}}}, nil},
	} {
		// A base is often shared, so a queue's very first call may get a used connection.
		for _, warmedBy := range []string{"Sluice", "another client"} {
			t.Run(tc.name+"/warmed by "+warmedBy, func(t *testing.T) {
				overWires(t, allProtocols, tc.host, hangUp, func(t *testing.T, w *wire) {
					w.warm(map[string]http.RoundTripper{"Sluice": w.client.Transport, "another client": w.base}[warmedBy])
					res, maybeSent := w.track(tc.method, tc.header...)
					assert.Error(t, res.err)
					assert.True(t, maybeSent)
					assert.EqualValues(t, 1, w.calls.Load())
				})
			})
		}
	}
}

func TestBilledCallLooksTheSameToTheServer(t *testing.T) {
	for _, method := range []string{"GET", "HEAD", "TRACE", "DELETE", "POST"} {
		t.Run(method, func(t *testing.T) {
			seen := make(chan string, 1)
			overWires(t, allProtocols, transport.Host{Billed: true}, func(_ *wire, _ int, _ http.ResponseWriter, req *http.Request) {
				body, _ := io.ReadAll(req.Body)
				seen <- fmt.Sprint(req.Header, req.ContentLength, req.TransferEncoding, string(body))
			}, func(t *testing.T, w *wire) {
				require.NoError(t, fetch(&http.Client{Transport: w.base}, w.request(t.Context(), method, keyed...)).err)
				want := <-seen
				for range 2 {
					require.NoError(t, fetch(w.client, w.request(t.Context(), method, keyed...)).err)
					assert.Equal(t, want, <-seen)
				}
			})
		})
	}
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

// An h2Frame is an HTTP/2 frame's type, flags and payload.
type h2Frame struct {
	kind, flags byte
	payload     string
}

var (
	h2ProtocolError = h2Frame{3, 0, "\x00\x00\x00\x01"}                 // RST_STREAM, which promises nothing
	h2RefusedStream = h2Frame{3, 0, "\x00\x00\x00\x07"}                 // RST_STREAM, and nothing was done
	h2GoAway        = h2Frame{7, 0, "\x00\x00\x00\x00\x00\x00\x00\x00"} // nothing was done on this connection
)

func h2Status(code int) h2Frame { return h2Frame{1, 5, fmt.Sprint("\x08\x03", code)} }

func (f h2Frame) write(w io.Writer, stream uint32) {
	if f == h2GoAway {
		stream = 0
	}
	head := binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(f.payload)), f.kind, f.flags}, stream)
	_, _ = w.Write(append(head, f.payload...))
}

// rawHTTP2 answers whole requests with the frames in turn, and then goes on with
// the last. net/http's server cannot be made to send them.
func rawHTTP2(t *testing.T, h transport.Host, answers ...h2Frame) *wire {
	t.Helper()
	w := &wire{t: t, server: httptest.NewUnstartedServer(nil)}
	w.server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){
		"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
			const preface, headersFrame, settingsFrame, endStream = 24, 1, 4, 1
			h2Frame{kind: settingsFrame}.write(conn, 0)
			var head [9]byte
			for skip := int64(preface); ; skip = int64(binary.BigEndian.Uint32(head[:]) >> 8) {
				_, _ = io.CopyN(io.Discard, conn, skip)
				if _, err := io.ReadFull(conn, head[:]); err != nil {
					return
				}
				if head[3] <= headersFrame && head[4]&endStream != 0 {
					answers[min(int(w.calls.Add(1)), len(answers))-1].write(conn, binary.BigEndian.Uint32(head[5:]))
				}
			}
		},
	}
	w.start(http2TLS, h)
	t.Cleanup(w.server.CloseClientConnections)
	return w
}

// net/http repeats a request whose stream the server refuses, and also one that it
// resets with PROTOCOL_ERROR, although that may have been acted on.
func TestHTTP2Replays(t *testing.T) {
	for _, method := range []string{"POST", "DELETE"} { // with a body, and without
		t.Run("a Billed write arrives once/"+method, func(t *testing.T) {
			w := rawHTTP2(t, transport.Host{Billed: true}, h2ProtocolError, h2Status(200))
			res, maybeSent := w.track(method, keyed...)
			assert.Error(t, res.err)
			assert.True(t, maybeSent)
			assert.EqualValues(t, 1, w.calls.Load())
		})
	}
	for method, h := range map[string]transport.Host{"POST": {}, "GET": {Billed: true}} {
		t.Run("a 429 after a replay is no proof/"+method, func(t *testing.T) {
			w := rawHTTP2(t, h, h2ProtocolError, h2Status(429))
			_, maybeSent := w.track(method)
			assert.True(t, maybeSent)
			assert.LessOrEqual(t, w.calls.Load(), int32(2), "Sluice adds no attempt of its own")
		})
	}
	for name, unprocessed := range map[string]h2Frame{"REFUSED_STREAM": h2RefusedStream, "GOAWAY": h2GoAway} {
		for _, method := range []string{"POST", "GET"} {
			for _, billed := range []bool{false, true} {
				t.Run(fmt.Sprint(name, " loses no call/", method, "/Billed ", billed), func(t *testing.T) {
					w := rawHTTP2(t, transport.Host{Billed: billed}, unprocessed, h2Status(200))
					res, _ := w.track(method)
					assert.Equal(t, result{status: 200}, res)
					assert.EqualValues(t, 2, w.calls.Load())
				})
			}
		}
		t.Run(name+" proves a Billed call unsent", func(t *testing.T) {
			res, maybeSent := rawHTTP2(t, transport.Host{Billed: true}, unprocessed).track("POST")
			assert.Error(t, res.err)
			assert.False(t, maybeSent)
		})
	}
}
