// Package sluicegrpc puts a gRPC client's calls through the queues of a [transport.Transport].
//
// A call counts as "POST /package.Service/Method" to the host of its connection's target,
// with its outgoing metadata as headers. So one [transport.Config] serves HTTP and gRPC:
// hosts, routes, keys, stores, events and stats. Package queue has the per-call settings.
//
// A call is repeated only if it provably never left or was turned away, or if it is safe
// to repeat. A ResourceExhausted proves that it was turned away only if it comes with
// RetryInfo, QuotaFailure or a grpc-retry-pushback-ms trailer. A call is safe if its method
// has an idempotency_level, or if it has an idempotency key as [transport.Host] describes.
//
// Every error has a gRPC status. A refusal also matches [*queue.Error] and its reasons.
package sluicegrpc

import (
	"net"
	"net/url"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/resolver"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// DialOptions returns the options that put a connection's unary calls and streams through
// t, which must not be nil. They also turn off any retry policy of a service config, whose
// attempts would bypass the queue.
//
// Interceptors that are chained before these options run once for a call, and Sluice sees
// the metadata that they add. Those that are chained after run for each attempt.
//
// A stream counts as in flight until it has been read to its end or its context ends. One
// that is turned away before the server's first message is opened again, and what was sent
// on it is sent again. For that the messages must be protocol buffers and, if the client
// streams, total 1 MiB at most and have drawn no response headers.
func DialOptions(t *transport.Transport) []grpc.DialOption {
	if t == nil {
		panic("sluice: DialOptions was given a nil Transport; check the error from transport.New")
	}
	c := &client{engine: bridge.Engine(t)}
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(c.unary),
		grpc.WithChainStreamInterceptor(c.stream),
		grpc.WithDisableRetry(),
	}
}

// A client holds the interceptors.
type client struct {
	engine *queue.Engine
	latest atomic.Pointer[target] // mostly there is only one, and parsing it would take longer than a call
}

// scheme is that of every call, since gRPC's default port is 443 with or without TLS.
const scheme = "https"

// A target is a connection's target as the program wrote it, and the host that it names.
type target struct{ text, host string }

func (c *client) targetOf(cc *grpc.ClientConn) *target {
	t := c.latest.Load()
	if t == nil || t.text != cc.Target() {
		t = &target{cc.Target(), hostOf(cc.CanonicalTarget())}
		c.latest.Store(t)
	}
	return t
}

// hostOf returns the host that a canonical target names. As in gRPC's own :authority,
// that is localhost for a Unix socket or a bare port.
func hostOf(canonical string) string {
	u, err := url.Parse(canonical)
	if err != nil {
		_, endpoint, _ := strings.Cut(canonical, ":///") // it has a percent sign, as before an IPv6 zone
		return endpoint
	}
	endpoint := resolver.Target{URL: *u}.Endpoint()
	host, port, err := net.SplitHostPort(endpoint)
	switch {
	case u.Scheme == "unix" || u.Scheme == "unix-abstract":
		return "localhost"
	case err == nil && host == "":
		return "localhost:" + port
	}
	return endpoint
}
