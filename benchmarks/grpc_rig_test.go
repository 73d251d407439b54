package benchmarks

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/sluicegrpc"
)

// grpcMethod has no descriptor, so nothing marks it as safe to repeat.
const grpcMethod = "/shop.Till/Charge"

// A grpcSetup is what every gRPC contender is told. Zero fields tell nothing.
type grpcSetup struct{ rate, burst, inFlight int }

// A grpcContender is a library's options for a connection.
type grpcContender struct {
	name    string
	options func(testing.TB, grpcSetup) []grpc.DialOption
}

var (
	grpcMiddleware = grpcContender{"go-grpc-middleware", middlewareOptions}
	grpcSluice     = grpcContender{sluice, sluiceOptions}
	grpcContenders = []grpcContender{grpcMiddleware, {"grpc-go retry policy", retryPolicyOptions}, grpcSluice}
)

// A waitingLimiter is the limiter that go-grpc-middleware leaves to its user.
type waitingLimiter struct{ *rate.Limiter }

func (l waitingLimiter) Limit(ctx context.Context) error { return l.Wait(ctx) }

func middlewareOptions(_ testing.TB, s grpcSetup) []grpc.DialOption {
	limiter := waitingLimiter{rate.NewLimiter(rate.Inf, 0)}
	if s.rate > 0 {
		limiter.Limiter = rate.NewLimiter(rate.Limit(s.rate), max(s.burst, 1))
	}
	retries := []retry.CallOption{retry.WithMax(5), retry.WithBackoff(retry.BackoffExponentialWithJitter(250*ms, 0.2))}
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(retries...), ratelimit.UnaryClientInterceptor(limiter)),
		grpc.WithChainStreamInterceptor(retry.StreamClientInterceptor(retries...), ratelimit.StreamClientInterceptor(limiter)),
	}
}

func retryPolicyOptions(testing.TB, grpcSetup) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 5, "initialBackoff": "0.25s", "maxBackoff": "30s", "backoffMultiplier": 2,
		"retryableStatusCodes": ["RESOURCE_EXHAUSTED", "UNAVAILABLE"]}}]}`)}
}

func sluiceOptions(tb testing.TB, s grpcSetup) []grpc.DialOption {
	var h transport.Host
	switch {
	case s.inFlight > 0:
		h.Limit = throttle.InFlight(s.inFlight)
	case s.burst > 0:
		h.Limit = throttle.Token(s.rate, time.Second, s.burst)
	case s.rate > 0:
		h.Limit = throttle.Leaky(s.rate, time.Second)
	}
	t, err := transport.New(transport.Config{Hosts: map[string]transport.Host{"api.example.com": h}})
	require.NoError(tb, err)
	return sluicegrpc.DialOptions(t)
}

// grpcCell is sweep.cell for the gRPC contenders.
func grpcCell(t *testing.T, tab *table, run func(*testing.T, grpcContender)) {
	t.Helper()
	if tab.skipsNext() {
		return
	}
	for _, c := range grpcContenders {
		if !tab.alone || c.name == sluice {
			synctest.Test(t, func(t *testing.T) { run(t, c) })
		}
	}
}

// serveGRPC returns a connection, in memory, to a real server that gives every call to handle.
func serveGRPC(tb testing.TB, options []grpc.DialOption, handle func(grpc.ServerStream) error) *grpc.ClientConn {
	listener := bufconn.Listen(1 << 20)
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error { return handle(s) }))
	go func() { _ = server.Serve(listener) }()
	conn, err := grpc.NewClient("passthrough:///api.example.com:443", append(options,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
	)...)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		_ = conn.Close()
		server.Stop()
	})
	return conn
}

// answerOnce reads one message, and sends one.
func answerOnce(s grpc.ServerStream) error {
	var m emptypb.Empty
	err := s.RecvMsg(&m)
	if err != nil {
		return err
	}
	return s.SendMsg(&m)
}

// readStream opens a stream, sends one message, and reads to the end.
func readStream(ctx context.Context, conn *grpc.ClientConn, desc *grpc.StreamDesc) error {
	s, err := conn.NewStream(ctx, desc, grpcMethod)
	if err != nil {
		return err
	}
	_ = s.SendMsg(new(emptypb.Empty)) // RecvMsg gives any error
	_ = s.CloseSend()
	for err == nil {
		err = s.RecvMsg(new(emptypb.Empty))
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
