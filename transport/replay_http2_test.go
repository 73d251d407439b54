package transport_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// An h2Answer writes the frames that answer a stream.
type h2Answer func(conn *tls.Conn, stream uint32)

const h2Headers, h2RSTStream, h2Settings, h2GoAwayFrame = 1, 3, 4, 7

const h2ProtocolError, h2RefusedStream = 1, 7

func h2Frame(w io.Writer, kind, flags byte, stream uint32, payload []byte) {
	head := binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(payload)), kind, flags}, stream)
	_, _ = w.Write(append(head, payload...))
}

func h2Status(code int) h2Answer {
	flags := byte(4) // END_HEADERS
	if code >= 200 {
		flags |= 1 // END_STREAM
	}
	return func(conn *tls.Conn, stream uint32) {
		h2Frame(conn, h2Headers, flags, stream, fmt.Append(nil, "\x08\x03", code))
	}
}

func h2Reset(code uint32) h2Answer {
	return func(conn *tls.Conn, stream uint32) {
		h2Frame(conn, h2RSTStream, 0, stream, binary.BigEndian.AppendUint32(nil, code))
	}
}

// h2GoAway says that no stream after last(stream) was processed.
func h2GoAway(code uint32, last func(stream uint32) uint32) h2Answer {
	return func(conn *tls.Conn, stream uint32) {
		h2Frame(conn, h2GoAwayFrame, 0, 0, binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, last(stream)), code))
	}
}

func noStream(uint32) uint32            { return 0 }
func streamBefore(stream uint32) uint32 { return max(stream, 2) - 2 }
func thisStream(stream uint32) uint32   { return stream }
func everyStream(uint32) uint32         { return 1<<31 - 1 }

func h2HangUp(conn *tls.Conn, _ uint32) { _ = conn.Close() }

func (first h2Answer) then(second h2Answer) h2Answer {
	return func(conn *tls.Conn, stream uint32) { first(conn, stream); second(conn, stream) }
}

// A rawHTTP2 is a wire to a server that sends what net/http's cannot be made to.
type rawHTTP2 struct {
	*wire
	script chan h2Answer // answers to whole requests, in turn; then 200
}

func newRawHTTP2(t *testing.T) *rawHTTP2 {
	t.Helper()
	w := &rawHTTP2{&wire{t: t, server: httptest.NewUnstartedServer(nil)}, make(chan h2Answer, 100)}
	w.server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": w.serve}
	w.start(http2TLS, transport.Host{})
	w.base.TLSClientConfig.CurvePreferences = []tls.CurveID{tls.X25519} // these tests make many connections
	t.Cleanup(w.server.CloseClientConnections)
	return w
}

func (w *rawHTTP2) serve(_ *http.Server, conn *tls.Conn, _ http.Handler) {
	const preface, endStream = 24, 1
	h2Frame(conn, h2Settings, 0, 0, nil)
	_, _ = io.CopyN(io.Discard, conn, preface)
	var head [9]byte
	for {
		if _, err := io.ReadFull(conn, head[:]); err != nil {
			return
		}
		_, _ = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head[:])>>8))
		if head[3] > h2Headers || head[4]&endStream == 0 {
			continue
		}
		w.calls.Add(1)
		answer := h2Status(200)
		select {
		case answer = <-w.script:
		default:
		}
		answer(conn, binary.BigEndian.Uint32(head[5:]))
	}
}

// expect warms a connection, and sets the answers to the next requests.
func (w *rawHTTP2) expect(answers ...h2Answer) {
	w.warm(w.base)
	w.calls.Store(0)
	for _, answer := range answers {
		w.script <- answer
	}
}

func TestUnsafeCallArrivesOnceHoweverItsStreamDies(t *testing.T) {
	deaths := map[string]h2Answer{
		"the connection closes":            h2HangUp,
		"GOAWAY that covers it":            h2GoAway(0, thisStream).then(h2HangUp),
		"GOAWAY that covers every stream":  h2GoAway(0, everyStream).then(h2HangUp),
		"GOAWAY with an error":             h2GoAway(h2ProtocolError, thisStream).then(h2HangUp),
		"GOAWAY, and then PROTOCOL_ERROR":  h2GoAway(0, thisStream).then(h2Reset(h2ProtocolError)),
		"a 1xx, and then a PROTOCOL_ERROR": h2Status(103).then(h2Reset(h2ProtocolError)),
	}
	for code := range uint32(15) { // the last has no meaning
		if code != h2RefusedStream {
			deaths[fmt.Sprint("RST_STREAM ", code)] = h2Reset(code)
		}
	}
	for name, death := range deaths {
		t.Run(name, func(t *testing.T) {
			w := newRawHTTP2(t)
			for _, u := range unsafeCalls {
				eachWay(t, func(ctx context.Context, route string, receipt *queue.Receipt) {
					w.through(route, u.host)
					w.expect(death)
					err := fetch(w.client, u.request(ctx, w.wire)).err
					require.Error(t, err, "%s, %s", u.name, route)
					assert.NotContains(t, err.Error(), "GetBody")
					assert.NotErrorIs(t, err, context.Canceled)
					assert.EqualValues(t, 1, w.calls.Load(), "%s, %s", u.name, route)
					assert.True(t, receipt == nil || receipt.MaybeSent() && receipt.Attempts() == 1, "%s, %s", u.name, route)
				})
			}
		})
	}
}

func TestUnsafeCallArrivesOnceBehindABaseThatHidesEveryCancellation(t *testing.T) {
	w := newRawHTTP2(t)
	w.client.Transport = mustNew(t, transport.Config{Base: reply(func(req *http.Request) (*http.Response, error) {
		own, err := http.NewRequestWithContext(context.WithoutCancel(req.Context()), req.Method, req.URL.String(), strings.NewReader("signed"))
		require.NoError(t, err)
		return w.base.RoundTrip(own)
	})})
	w.expect(h2Reset(h2ProtocolError))
	res, maybeSent := w.track("POST")
	assert.Error(t, res.err)
	assert.True(t, maybeSent)
	assert.EqualValues(t, 1, w.calls.Load())
}

func TestUnsafeCallThatWasNotProcessedIsSentAgainAtOnce(t *testing.T) {
	for name, unprocessed := range map[string]h2Answer{
		"REFUSED_STREAM":         h2Reset(h2RefusedStream),
		"GOAWAY after no stream": h2GoAway(0, noStream),
		"GOAWAY just before it":  h2GoAway(0, streamBefore),
		"GOAWAY in two steps":    h2GoAway(0, everyStream).then(h2GoAway(0, streamBefore)),
		"GOAWAY with an error":   h2GoAway(h2ProtocolError, streamBefore),
	} {
		t.Run(name, func(t *testing.T) {
			w := newRawHTTP2(t)
			for _, u := range unsafeCalls {
				eachWay(t, func(ctx context.Context, route string, receipt *queue.Receipt) {
					if (route == "cloned" || route == "detached") && !u.hasBody() && name != "REFUSED_STREAM" {
						return // this GOAWAY cannot be told from a PROTOCOL_ERROR
					}
					u.host.MaxAttempts, u.host.Backoff = 1, every(time.Hour)
					w.through(route, u.host)
					w.expect(unprocessed)
					assert.Equal(t, result{status: 200}, fetch(w.client, u.request(ctx, w.wire)), "%s, %s", u.name, route)
					assert.EqualValues(t, 2, w.calls.Load())
					assert.True(t, receipt == nil || receipt.MaybeSent() && receipt.Attempts() == 1)
				})
			}
		})
	}
}

// net/http closes the body, and with no GetBody would then try to read it.
func TestConnectionThatRetiresAtTheLastMomentLosesNoBody(t *testing.T) {
	w := newRawHTTP2(t)
	w.through("direct", transport.Host{MaxAttempts: 1})
	w.expect(h2GoAway(0, noStream))
	retire := sync.OnceFunc(func() { w.warm(w.base) }) // it meets the GOAWAY, and leaves a new connection
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { retire() }})
	assert.Equal(t, result{status: 200}, fetch(w.client, withFileLikeBody(w.request(ctx, "POST"))))
}

// withFileLikeBody gives req bodies that cannot be read once they are closed.
func withFileLikeBody(req *http.Request) *http.Request {
	get := req.GetBody
	req.GetBody = func() (io.ReadCloser, error) {
		body, err := get()
		return &spyBody{ReadCloser: body}, err
	}
	req.Body = &spyBody{ReadCloser: req.Body}
	return req
}

func TestUnprocessedCallIsSentAgainThroughTwoTransports(t *testing.T) {
	w := newRawHTTP2(t)
	w.client.Transport = mustNew(t, transport.Config{Base: w.client.Transport, Hosts: hosts{"*": {MaxAttempts: 1}}})
	for _, u := range unsafeCalls[:2] {
		w.expect(h2GoAway(0, noStream))
		assert.Equal(t, result{status: 200}, fetch(w.client, u.request(t.Context(), w.wire)), u.name)
	}
}

func TestCallThatWasNeverProcessedWasNotSent(t *testing.T) {
	for _, u := range unsafeCalls[:2] {
		t.Run(u.name+"/GOAWAY, and then a refused port", func(t *testing.T) {
			w := newRawHTTP2(t)
			w.expect(h2GoAway(0, noStream))
			w.refuseDials.Store(true)
			ctx, receipt := queue.Track(t.Context())
			assert.ErrorIs(t, fetch(w.client, u.request(ctx, w.wire)).err, errDial)
			assert.False(t, receipt.MaybeSent())
		})
		t.Run(u.name+"/a 429 after REFUSED_STREAM", func(t *testing.T) {
			w := newRawHTTP2(t)
			w.through("direct", transport.Host{MaxAttempts: 1})
			w.expect(h2Reset(h2RefusedStream), h2Status(429))
			ctx, receipt := queue.Track(t.Context())
			assert.Equal(t, 429, fetch(w.client, u.request(ctx, w.wire)).status)
			assert.False(t, receipt.MaybeSent())
		})
	}
}

func TestServerThatKeepsRefusingIsGivenTime(t *testing.T) {
	refused := failing(fmt.Errorf("http2: Transport: cannot retry err [stream error: stream ID 1; REFUSED_STREAM; received from peer] after Request.Body was written"))
	bubble(t, "as by net/http", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 1}, refused)
		ctx, receipt := queue.Track(t.Context())
		assert.ErrorContains(t, r.do(ctx, "POST /").err, "REFUSED_STREAM")
		assert.Equal(t, times{0, 0, sec, 3 * sec, 7 * sec, 15 * sec, 31 * sec, 63 * sec}, r.sent())
		assert.False(t, receipt.MaybeSent())
	})
	bubble(t, "within the context", func(t *testing.T) {
		res := hostRig(t, transport.Host{}, refused).do(cancelledAfter(t, 2*sec), "POST /")
		assert.ErrorIs(t, res.err, context.Canceled)
		assert.Equal(t, 2*sec, res.at)
	})
	bubble(t, "within AttemptTimeout", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 1, AttemptTimeout: 5 * sec}, refused)
		assert.Equal(t, 3*sec, r.do(t.Context(), "POST /").at)
	})
}

func TestA429AfterASafeCallsReplayIsNoProof(t *testing.T) {
	w := newRawHTTP2(t)
	w.through("direct", transport.Host{MaxAttempts: 1})
	w.expect(h2Reset(h2ProtocolError), h2Status(429))
	res, maybeSent := w.track("POST", keyed...)
	assert.Equal(t, 429, res.status)
	assert.True(t, maybeSent)
}

func TestRoutineGoAwaysLoseNoCall(t *testing.T) {
	const callers, each = 16, 30
	var arrivals [callers * each]atomic.Int32
	overWires(t, []string{http2, http2TLS}, transport.Host{MaxAttempts: 1}, func(_ *wire, n int, rw http.ResponseWriter, req *http.Request) {
		var id int
		_, _ = fmt.Sscan(req.Header.Get("Id"), &id)
		arrivals[id].Add(1)
		if body, _ := io.ReadAll(req.Body); req.ContentLength > 0 && string(body) != "payload" {
			rw.WriteHeader(http.StatusBadRequest)
		}
		if n%10 == 0 {
			rw.Header().Set("Connection", "close") // net/http's server then sends GOAWAY
		}
	}, func(t *testing.T, w *wire) {
		w.client.Timeout = time.Minute
		w.through("oauth2", transport.Host{MaxAttempts: 1})
		clients := []*http.Client{{Transport: mustNew(t, transport.Config{Base: w.base, Hosts: hosts{"*": {MaxAttempts: 1}}}), Timeout: time.Minute}, w.client}
		var wg sync.WaitGroup
		var resent atomic.Int32
		for caller := range callers {
			wg.Go(func() {
				// Whether a call meets a GOAWAY is chance, so the callers go on until one has.
				for n := 0; n < each || resent.Load() == 0 && n < 20*each; n++ {
					id := caller*each + n%each
					conns := int32(-1)
					ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { conns++ }})
					req := unsafeCalls[id%2].request(ctx, w)
					req.Header.Set("Id", fmt.Sprint(id))
					if id%4 == 0 {
						req = withFileLikeBody(req)
					}
					assert.Equal(t, result{status: 200}, fetch(clients[caller%2], req))
					assert.EqualValues(t, 1, arrivals[id].Swap(0))
					resent.Add(conns)
				}
			})
		}
		wg.Wait()
		assert.Positive(t, resent.Load(), "no call met a GOAWAY")
	})
}
