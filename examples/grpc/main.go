// Grpc puts a generated gRPC client through Sluice. The server is embedded. It allows 50
// unary calls a second, which the client has to learn, and three streams at once, which
// the client is told.
//
//	go run ./examples/grpc
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/sluicegrpc"
)

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer serve(listener).Stop()
	err = run(context.Background(), os.Stdout, listener.Addr().String())
	if err != nil {
		log.Print(err)
	}
}

func run(ctx context.Context, out io.Writer, target string, options ...grpc.DialOption) error {
	const host = "127.0.0.1"
	t, err := transport.New(transport.Config{Hosts: map[string]transport.Host{
		host: {Routes: map[string]transport.Route{
			"POST /grpc.testing.TestService/StreamingOutputCall": {Limit: throttle.InFlight(streamsAtOnce)},
		}},
	}})
	if err != nil {
		return err
	}
	options = append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))
	conn, err := grpc.NewClient(target, append(options, sluicegrpc.DialOptions(t)...)...)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	client := pb.NewTestServiceClient(conn)

	// burst makes n calls at once, and reports on them.
	burst := func(n int, name string, call func() error) {
		start, before := time.Now(), t.Stats()[host].Throttled
		var failed atomic.Int32
		var wg sync.WaitGroup
		for range n {
			wg.Go(func() {
				if call() != nil {
					failed.Add(1)
				}
			})
		}
		wg.Wait()
		fmt.Fprintf(out, "%d %s in %.1fs: %d failed, %d turned away and sent again\n",
			n, name, time.Since(start).Seconds(), failed.Load(), t.Stats()[host].Throttled-before)
	}
	burst(12, "streams", func() error { return download(ctx, client) })
	burst(150, "unary calls", func() error {
		_, err := client.UnaryCall(ctx, &pb.SimpleRequest{})
		return err
	})
	return t.Shutdown(ctx)
}

// download reads a stream to its end, which frees its place for the next.
func download(ctx context.Context, client pb.TestServiceClient) error {
	stream, err := client.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{})
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
