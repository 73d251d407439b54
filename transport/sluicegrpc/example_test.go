package sluicegrpc_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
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
