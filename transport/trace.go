package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"regexp"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/queue"
)

// A connTrace watches whether an attempt ever had a connection to be written to,
// and whether net/http sends it again by itself. It does that on HTTP/1 when a
// reused connection dies, and on HTTP/2 after some stream errors.
type connTrace struct {
	req   http.Request // the attempt's own copy
	hooks httptrace.ClientTrace
	stop  context.CancelCauseFunc // set if a replay is forbidden

	sought, got atomic.Bool
	pending     atomic.Int32 // the HTTP version of a request that is written and unanswered
	again       atomic.Bool  // a connection was taken while one was pending
}

var errNoReplay = errors.New("sluice: connection lost, and a Billed call is not sent twice")

// forbidReplay returns a context that ends if net/http starts to replay the attempt.
func (t *connTrace) forbidReplay(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, t.stop = context.WithCancelCause(ctx)
	return ctx, func() { t.stop(nil) }
}

func (t *connTrace) attach(ctx context.Context) context.Context {
	t.hooks.GetConn = func(string) { t.sought.Store(true) }
	t.hooks.GotConn = t.gotConn
	t.hooks.WroteHeaderField = func(name string, _ []string) {
		if strings.HasPrefix(name, ":") {
			t.pending.Store(2)
		}
		t.pending.CompareAndSwap(0, 1)
	}
	// What follows an answer is no replay: a base may fetch a token first, say.
	t.hooks.GotFirstResponseByte = func() { t.pending.Store(0) }
	return httptrace.WithClientTrace(ctx, &t.hooks)
}

// gotConn runs on the caller's goroutine, before anything is written to the connection.
func (t *connTrace) gotConn(info httptrace.GotConnInfo) {
	if t.got.Store(true); t.pending.Load() == 0 {
		return
	}
	// An HTTP/2 replay gets here only if the call has no body. It nearly always follows
	// a routine GOAWAY, so stopping it loses calls that the server never saw. Only a
	// write is worth that.
	if t.again.Store(true); t.stop == nil || t.pending.Load() == 2 && isRead(t.req.Method) {
		return
	}
	t.stop(errNoReplay)
	// HTTP/2 looks at the context before it writes, and shares its connection. HTTP/1 does neither.
	secure, _ := info.Conn.(*tls.Conn)
	if info.Conn != nil && (secure == nil || secure.ConnectionState().NegotiatedProtocol != "h2") {
		_ = info.Conn.Close()
	}
}

// provesUnsent reports whether an attempt that failed cannot have left. t may be nil.
func (t *connTrace) provesUnsent(req *http.Request, err error) bool {
	if t != nil && (t.sought.Load() || t.got.Load()) {
		return !t.got.Load() || !t.again.Load() && unprocessed.MatchString(err.Error())
	}
	// If net/http replays the request, the dial that failed may have followed a delivery.
	op, ok := errors.AsType[*net.OpError](err)
	return isRefusal(err) || ok && (op.Op == "dial" || op.Op == "proxyconnect") && !replayable(req)
}

// unprocessed matches what net/http returns, for want of GetBody, when an HTTP/2
// server has said that it did not process a request, or the connection was retired
// before it took the request. These errors have no types.
var unprocessed = regexp.MustCompile(`^(http2: Transport: cannot retry err \[[^]]*(graceful shutdown GOAWAY|REFUSED_STREAM)` +
	`|net/http: cannot rewind body after connection loss$)`)

// isRefusal reports whether a base's error comes from another queue inside it.
func isRefusal(err error) bool {
	_, ok := errors.AsType[*queue.Error](err)
	return ok
}

// replayable reports whether net/http silently sends req again when a reused
// HTTP/1 connection dies.
func replayable(req *http.Request) bool {
	_, keyed := req.Header[keyHeader]
	_, xKeyed := req.Header[xKeyHeader]
	return (!hasBody(req) || req.GetBody != nil) && (isRead(req.Method) || keyed || xKeyed)
}
