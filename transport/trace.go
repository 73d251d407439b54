package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
)

// A tracedRequest is a copy of a request that follows its own progress through
// net/http. It learns whether it ever had a connection, and whether net/http
// replayed it, which means sent it again unasked. net/http does that on HTTP/1 when
// a reused connection dies, and on HTTP/2 after some stream errors.
//
// If stop is set, the request must arrive at most once. net/http does not replay a
// body that has no GetBody, and returns an error that gives the reason instead. So
// the copy has no GetBody, and one with no body is given a decoy once its headers
// are fixed. A base can undo both by making its own copy, so gotConn also stops a
// replay that is about to be written.
type tracedRequest struct {
	context.Context // the request's

	hooks httptrace.ClientTrace
	stop  context.CancelCauseFunc
	halt  chan struct{} // the copy's Request.Cancel, for a base that detaches the context; may be nil

	mu       sync.Mutex
	req      http.Request
	conn     net.Conn // the latest connection
	interim  int32    // how many 1xx responses have come
	stage    stage
	http2    bool // the latest headers were written as HTTP/2
	replays  bool // net/http takes the request to be idempotent
	finished bool // the base has returned
	progress

	// These never change. They come last to keep the struct within 512 bytes, past which it is slower to allocate.
	direct     bool // the base is net/http's Transport, with nothing in between
	bodiless   bool
	nilBody    bool // the decoy stands in for nil, and not for http.NoBody
	rewindable bool // Sluice can get the body again
}

// progress is what a trace has seen of a request.
type progress struct {
	sought   bool // a connection was asked for
	got      bool // a connection was given
	replayed bool // the request may have arrived more than once
	stopped  stopReason
}

// A stopReason is why a trace has cancelled its request.
type stopReason uint8

const (
	notStopped stopReason = iota
	forReplay
	forClosedBody
)

func (s stopReason) err() error {
	return [...]error{notStopped: nil, forReplay: errNoReplay, forClosedBody: errBodyClosed}[s]
}

// A stage is how far a request has come on its latest connection.
type stage uint8

const (
	settled   stage = iota // nothing is under way, so a base is free to make another call
	connected              // it has a connection, and has written nothing
	written                // it has begun to write, and has no final answer
)

// maxInterim stands in for net/http's bound on 1xx responses, which a hook turns off.
const maxInterim = 1 << 16

var (
	errNoReplay   = errors.New("sluice: no answer, and the call was not replayed since it may have been acted on")
	errBodyClosed = errors.New("sluice: the connection was retired before it took the request")
	errInterim    = errors.New("sluice: too many 1xx responses")
)

// newTracedRequest copies req. If stop is not nil, it must cancel ctx.
func newTracedRequest(ctx context.Context, stop context.CancelCauseFunc, req *http.Request, a *attempt) *tracedRequest {
	t := &tracedRequest{Context: ctx, stop: stop, direct: a.direct, bodiless: !hasBody(req)}
	t.hooks.GetConn = t.getConn
	t.hooks.GotConn = t.gotConn
	// The other hooks look for replays. There are none if withholding GetBody is enough to prevent them.
	if !a.once || a.guarded {
		t.replays = replayable(req)
		t.hooks.WroteHeaderField = t.wroteHeaderField
		t.hooks.GotFirstResponseByte = t.settle
		t.hooks.Got1xxResponse = t.gotInterim
	}
	if stop != nil && t.bodiless && t.direct {
		t.hooks.WroteHeaders = t.wroteHeaders
	}
	if httptrace.ContextClientTrace(ctx) != nil {
		t.Context = httptrace.WithClientTrace(ctx, &t.hooks) // which adds the caller's hooks to t's
	}
	t.req = *req.WithContext(t)
	t.nilBody, t.rewindable = req.Body == nil, !t.bodiless && req.GetBody != nil
	//nolint:staticcheck // Request.Cancel is deprecated, but Client.Timeout sets it
	if stop != nil && t.bodiless {
		if !t.direct {
			t.halt = make(chan struct{})
		}
		t.req.Cancel = t.halt
		if req.Cancel != nil {
			go t.forward(req.Cancel)
		}
	}
	return t
}

// cancelLocked ends the request by each means that it has. why may be nil.
func (t *tracedRequest) cancelLocked(why error) {
	t.stop(why)
	if t.halt != nil {
		close(t.halt)
		t.halt = nil
	}
}

// forward turns a Request.Cancel into the end of the context, so that every
// cancellation passes through Err.
func (t *tracedRequest) forward(cancel <-chan struct{}) {
	select {
	case <-cancel:
		t.mu.Lock()
		defer t.mu.Unlock()
		t.cancelLocked(nil)
	case <-t.Done():
	}
}

// Err takes the lock, to order a change of decoy before the reads that net/http
// makes once it sees that the request is cancelled.
func (t *tracedRequest) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.Context.Err()
}

// tracedKey finds the tracedRequest of a Transport whose base is another Transport.
type tracedKey struct{}

func (t *tracedRequest) Value(key any) any {
	if key == (tracedKey{}) {
		return t
	}
	if key == clientTraceKey {
		return &t.hooks
	}
	return t.Context.Value(key)
}

// clientTraceKey is the key under which net/http looks for a request's hooks. To answer
// for it saves the context that httptrace.WithClientTrace would allocate.
var clientTraceKey = func() any {
	spy := &keySpy{Context: context.Background()}
	httptrace.ContextClientTrace(spy)
	return spy.key
}()

// A keySpy is a context that records the last key that it was asked for.
type keySpy struct {
	context.Context
	key any
}

func (s *keySpy) Value(key any) any {
	s.key = key
	return nil
}

// settleOuter tells the Transports around this one that the next send is no replay.
func settleOuter(ctx context.Context) {
	if outer, ok := ctx.Value(tracedKey{}).(*tracedRequest); ok {
		outer.settle()
		settleOuter(outer.Context)
	}
}

// A decoy is an empty body that net/http does not know to be empty. It is never sent.
type decoy struct{}

func (decoy) Read([]byte) (int, error) { return 0, io.EOF }
func (decoy) Close() error             { return nil }

// setDecoyLocked puts the decoy in or takes it out. After a cancellation it does
// neither, since net/http then reads the request without waiting for its hooks.
func (t *tracedRequest) setDecoyLocked(in bool) {
	if t.stop == nil || !t.bodiless || t.finished || t.Context.Err() != nil {
		return
	}
	switch _, isIn := t.req.Body.(decoy); {
	case in && !isIn:
		t.req.Body = decoy{}
	case !in && isIn && t.nilBody:
		t.req.Body = nil
	case !in && isIn:
		t.req.Body = http.NoBody
	}
}

func (t *tracedRequest) getConn(string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sought = true
}

// gotConn runs on the caller's goroutine, before anything is written to the connection.
func (t *tracedRequest) gotConn(info httptrace.GotConnInfo) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before, sameConn := t.stage, sameConn(t.conn, info.Conn)
	t.got, t.conn, t.stage = true, info.Conn, connected
	switch {
	case t.finished || before == settled:
	case before == connected:
		// HTTP/2 has closed the body, unread, and for want of GetBody would now send it.
		if t.stop != nil && t.rewindable && isHTTP2(info.Conn, true) {
			t.stopped = forClosedBody
			t.cancelLocked(t.stopped.err())
		}
	case t.stop == nil:
		t.replayed = true
	case t.bodiless && (t.http2 && sameConn || !t.http2 && !t.replays):
		// HTTP/2 stays on a connection only after REFUSED_STREAM, and HTTP/1 replays
		// this request only if no byte left. Another base may have reasons of its own.
		t.replayed = t.replayed || !t.direct
	default:
		t.replayed, t.stopped = true, forReplay
		t.cancelLocked(t.stopped.err())
		// HTTP/2 looks at the context before it writes, and shares its connection. HTTP/1 does neither.
		if info.Conn != nil && !isHTTP2(info.Conn, t.http2) {
			_ = info.Conn.Close()
		}
	}
}

// sameConn compares only TLS connections, since == panics on some other types.
func sameConn(a, b net.Conn) bool {
	secure, ok := a.(*tls.Conn)
	return ok && b == net.Conn(secure)
}

// isHTTP2 returns the guess for a connection that does not show its protocol.
func isHTTP2(conn net.Conn, guess bool) bool {
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.ConnectionState().NegotiatedProtocol == "h2"
	}
	return guess
}

// wroteHeaderField runs before the field reaches the wire. By then HTTP/2 has
// decided whether there is a body, and HTTP/1 has not.
func (t *tracedRequest) wroteHeaderField(name string, _ []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if name == keyHeader || name == xKeyHeader {
		t.replays = true // a base may have added the key
	}
	if t.stage == written {
		return
	}
	t.stage, t.http2 = written, strings.HasPrefix(name, ":")
	if t.http2 {
		t.setDecoyLocked(true)
	}
	if t.stopped != notStopped && t.conn != nil {
		// The base has hidden the cancellation from net/http. To close the connection
		// fails its other streams too, but nothing else can stop the replay now.
		_ = t.conn.Close()
	}
}

func (t *tracedRequest) wroteHeaders() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.http2 && t.replays {
		t.setDecoyLocked(true)
	}
}

// settle notes that what follows is no replay: a base may fetch a token first, say.
func (t *tracedRequest) settle() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stage = settled
	if t.http2 {
		t.setDecoyLocked(false)
	}
}

// gotInterim undoes settle, because HTTP/2 still replays after a 1xx response.
func (t *tracedRequest) gotInterim(int, textproto.MIMEHeader) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.http2 {
		t.stage = written
		t.setDecoyLocked(true)
	}
	t.interim++
	if t.interim > maxInterim {
		return errInterim
	}
	return nil
}

// finish ends the trace, and reports what it saw.
func (t *tracedRequest) finish() progress {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finished = true
	return t.progress
}

// replayable reports whether net/http silently sends req again when a reused
// HTTP/1 connection dies.
func replayable(req *http.Request) bool {
	_, keyed := req.Header[keyHeader]
	_, xKeyed := req.Header[xKeyHeader]
	return (!hasBody(req) || req.GetBody != nil) && (isRead(req.Method) || keyed || xKeyed)
}
