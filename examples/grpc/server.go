package main

import (
	"context"
	"net"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

const streamsAtOnce = 3

// A service stands in for a provider. It knows nothing of Sluice.
type service struct {
	pb.UnimplementedTestServiceServer
	calls   *rate.Limiter
	streams chan struct{}
}

func serve(listener net.Listener) *grpc.Server {
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, &service{calls: rate.NewLimiter(50, 20), streams: make(chan struct{}, streamsAtOnce)})
	go func() { _ = server.Serve(listener) }() // it ends with Stop
	return server
}

func (s *service) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	if !s.calls.Allow() {
		return nil, turnAway()
	}
	time.Sleep(10 * time.Millisecond)
	return &pb.SimpleResponse{}, nil
}

func (s *service) StreamingOutputCall(_ *pb.StreamingOutputCallRequest, stream grpc.ServerStreamingServer[pb.StreamingOutputCallResponse]) error {
	select {
	case s.streams <- struct{}{}:
		defer func() { <-s.streams }()
	default:
		return turnAway()
	}
	for range 5 {
		time.Sleep(20 * time.Millisecond)
		err := stream.Send(&pb.StreamingOutputCallResponse{})
		if err != nil {
			return err
		}
	}
	return nil
}

// turnAway returns an error with RetryInfo, which tells a client that nothing was done.
func turnAway() error {
	s, err := status.New(codes.ResourceExhausted, "slow down").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(100 * time.Millisecond)})
	if err != nil {
		return err
	}
	return s.Err()
}
