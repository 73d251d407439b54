package sluicegrpc_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/sluicegrpc"
)

func ExampleDialOptions() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	ctx, target, creds := context.Background(), listener.Addr().String(), insecure.NewCredentials()

	t, err := transport.New(transport.Config{Hosts: map[string]transport.Host{
		"127.0.0.1": {
			Key:     transport.KeyByHeader("Authorization"), // from the outgoing metadata
			MaxWait: 5 * time.Second,
			Routes: map[string]transport.Route{
				"POST /grpc.health.v1.Health/Check": {Limit: throttle.Leaky(1, time.Minute)},
				"POST /grpc.health.v1.Health/Watch": {Limit: throttle.InFlight(15)}, // streams at once
			},
		},
	}})
	if err != nil {
		panic(err)
	}
	conn, err := grpc.NewClient(target, append(sluicegrpc.DialOptions(t), grpc.WithTransportCredentials(creds))...)
	if err != nil {
		panic(err)
	}
	defer func() { _ = conn.Close() }()

	for range 2 {
		_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
		fmt.Println(status.Code(err), errors.Is(err, queue.ErrTooLate))
	}
	// Output:
	// OK false
	// ResourceExhausted true
}

// This server sends a bare ResourceExhausted only before it does any work, so any method may be sent again.
func ExampleDialOptions_bareResourceExhausted() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	var attempts atomic.Int32
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		attempt := attempts.Add(1)
		if attempt == 1 {
			return nil, status.Error(codes.ResourceExhausted, "slow down")
		}
		return handle(ctx, req)
	}))
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	t, err := transport.New(transport.Config{Hosts: map[string]transport.Host{"127.0.0.1": {
		Classify: func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			if status.Code(a.Err) == codes.ResourceExhausted && v.Retry { // v.Retry is false for a message that is too large
				v.Rejected = true
			}
			return v
		},
	}}})
	if err != nil {
		panic(err)
	}
	conn, err := grpc.NewClient(listener.Addr().String(), append(sluicegrpc.DialOptions(t), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		panic(err)
	}
	defer func() { _ = conn.Close() }()

	_, err = healthpb.NewHealthClient(conn).Check(context.Background(), &healthpb.HealthCheckRequest{})
	fmt.Println(status.Code(err), "after", attempts.Load(), "attempts")
	// Output: OK after 2 attempts
}
