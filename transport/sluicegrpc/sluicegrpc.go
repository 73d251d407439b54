// Package sluicegrpc puts a gRPC client's calls through the queues of a [transport.Transport].
//
// A call counts as "POST /package.Service/Method" to the host of its connection's target,
// with its outgoing metadata as headers. So one [transport.Config] serves HTTP and gRPC:
// hosts, routes, keys, stores, events and stats. Package queue has the per-call settings.
//
// A call is repeated only if it provably never left or was turned away, or if it is safe
// to repeat. A ResourceExhausted proves that it was turned away only if it comes before any
// headers, with RetryInfo, QuotaFailure, or a grpc-retry-pushback-ms or retry-after trailer.
// So a handler must not pass on such an error after it has done work. A call is safe if its
// method has an idempotency_level, if it has an idempotency key as [transport.Host] describes,
// or if the service config's retry policy covers its error.
//
// Every error has a gRPC status. A refusal also matches [*queue.Error] and its reasons.
package sluicegrpc

import (
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// DialOptions returns the options that put a connection's unary calls and streams through
// t, which must not be nil. Sluice takes over any retry policy of a service config, whose
// attempts would otherwise bypass the queue.
//
// Interceptors that are chained before these options run once for a call, and Sluice sees
// the metadata that they add. Those that are chained after run for each attempt.
//
// A stream counts as in flight until it has been read to its end or its context ends. One
// that is turned away within two seconds, before any message, is opened again, and what was
// sent on it is sent again. For that the messages must be protocol buffers and, if the client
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
	conns  sync.Map             // from *grpc.ClientConn to *conn, until it is closed
	latest atomic.Pointer[conn] // mostly there is only one
}
