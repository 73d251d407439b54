package sluicegrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/sluicegrpc"
)

const (
	ms  = time.Millisecond
	sec = time.Second

	host = "api.example.com"

	charge = "/shop.Till/Charge"
	lookUp = "/shop.Till/LookUp" // it has no side effects
	reset  = "/shop.Till/Reset"  // it is idempotent
)

func TestMain(m *testing.M) {
	const types = `input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue"`
	var file descriptorpb.FileDescriptorProto
	must(prototext.Unmarshal([]byte(`name: "shop.proto" package: "shop" syntax: "proto3" dependency: "google/protobuf/wrappers.proto"
		service { name: "Till"
			method { name: "Charge" `+types+` }
			method { name: "LookUp" `+types+` options { idempotency_level: NO_SIDE_EFFECTS } }
			method { name: "Reset" `+types+` options { idempotency_level: IDEMPOTENT } } }`), &file))
	descriptor, err := protodesc.NewFile(&file, protoregistry.GlobalFiles)
	must(err)
	must(protoregistry.GlobalFiles.RegisterFile(descriptor))
	goleak.VerifyTestMain(m)
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// A handler serves the nth call to arrive, counting from 1, whatever its method and kind.
type handler func(n int, s grpc.ServerStream) error

// A rig is a real grpc-go client and server, joined in memory and run in virtual time.
type rig struct {
	*grpc.ClientConn
	transport *transport.Transport
	start     time.Time
	down      atomic.Bool // dials fail

	mu       sync.Mutex
	arrivals []time.Duration
}

// A setup is the settings for a rig. Its options come after Sluice's.
type setup struct {
	host    transport.Host
	config  transport.Config // Hosts is filled in from host if it is nil
	target  string
	options []grpc.DialOption
	server  []grpc.ServerOption
}

func play(t *testing.T, s setup, h handler, script func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { script(t, newRig(t, s, h)) })
}

func newRig(t *testing.T, s setup, h handler) *rig {
	t.Helper()
	if s.config.Hosts == nil {
		s.config.Hosts = map[string]transport.Host{host: s.host}
	}
	if s.target == "" {
		s.target = "passthrough:///" + host + ":443"
	}
	tr, err := transport.New(s.config)
	require.NoError(t, err)
	r := &rig{transport: tr, start: time.Now()}

	listener := bufconn.Listen(1 << 20)
	server := grpc.NewServer(append(s.server, grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		r.mu.Lock()
		r.arrivals = append(r.arrivals, time.Since(r.start))
		n := len(r.arrivals)
		r.mu.Unlock()
		return h(n, stream)
	}))...)
	go func() { _ = server.Serve(listener) }()

	dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		if r.down.Load() {
			return nil, errors.New("connection refused")
		}
		return listener.DialContext(ctx)
	})
	options := append(sluicegrpc.DialOptions(tr), dial, grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.ClientConn, err = grpc.NewClient(s.target, append(options, s.options...)...)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = r.Close()
		server.Stop()
	})
	return r
}

// arrived returns when each call reached the server.
func (r *rig) arrived() []time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return append([]time.Duration(nil), r.arrivals...)
}

func (r *rig) inFlight() int {
	synctest.Wait()
	return r.transport.Stats()[host].InFlight
}

func (r *rig) call(ctx context.Context, method string) error {
	return r.Invoke(ctx, method, wrapperspb.String("a"), new(wrapperspb.StringValue))
}

// A kind makes a whole call that sends "a" and, if the client streams, "b". It returns the replies.
type kind func(ctx context.Context, r *rig, method string, opts ...grpc.CallOption) (string, error)

var (
	serverStreams = &grpc.StreamDesc{ServerStreams: true}
	clientStreams = &grpc.StreamDesc{ClientStreams: true}
	bothStream    = &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}

	kinds = map[string]kind{
		"unary": func(ctx context.Context, r *rig, method string, opts ...grpc.CallOption) (string, error) {
			var reply wrapperspb.StringValue
			err := r.Invoke(ctx, method, wrapperspb.String("ab"), &reply, opts...)
			return reply.Value, err
		},
		"server stream": streamed(serverStreams, "ab"),
		"client stream": streamed(clientStreams, "a", "b"),
		"both stream":   streamed(bothStream, "a", "b"),
	}
)

// streamed does what generated code and its callers do. It fills in one message again and again.
func streamed(desc *grpc.StreamDesc, texts ...string) kind {
	return func(ctx context.Context, r *rig, method string, opts ...grpc.CallOption) (string, error) {
		s, err := r.NewStream(ctx, desc, method, opts...)
		if err != nil {
			return "", err
		}
		var m wrapperspb.StringValue
		for _, m.Value = range texts {
			err := s.SendMsg(&m)
			if errors.Is(err, io.EOF) {
				break
			}
			if err != nil {
				return "", err
			}
		}
		must(s.CloseSend())
		if !desc.ServerStreams {
			m.Reset()
			err := s.RecvMsg(&m)
			return m.Value, err
		}
		return readAll(s)
	}
}

func readAll(s interface{ RecvMsg(any) error }) (string, error) {
	var all strings.Builder
	for {
		var m wrapperspb.StringValue
		err := s.RecvMsg(&m)
		if errors.Is(err, io.EOF) {
			return all.String(), nil
		}
		if err != nil {
			return all.String(), err
		}
		all.WriteString(m.Value)
	}
}

func forEachKind(t *testing.T, s setup, h handler, script func(*testing.T, *rig, kind)) {
	t.Helper()
	for name, call := range kinds {
		t.Run(name, func(t *testing.T) {
			play(t, s, h, func(t *testing.T, r *rig) { script(t, r, call) })
		})
	}
}

// echo answers with all that it was sent, in one message.
func echo(_ int, s grpc.ServerStream) error {
	text, err := readAll(s)
	if err != nil {
		return err
	}
	return s.SendMsg(wrapperspb.String(text))
}

// first has h serve the first so many calls, and echoes the rest.
func first(calls int, h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		if n <= calls {
			return h(n, s)
		}
		return echo(n, s)
	}
}

func fail(err error) handler { return func(int, grpc.ServerStream) error { return err } }

// hang answers nothing until its caller has gone.
func hang(_ int, s grpc.ServerStream) error {
	<-s.Context().Done()
	return status.FromContextError(s.Context().Err()).Err()
}

func detailed(code codes.Code, detail protoadapt.MessageV1) error {
	s, err := status.New(code, fmt.Sprint(code)).WithDetails(detail)
	must(err)
	return s.Err()
}

func retryIn(d time.Duration) *errdetails.RetryInfo {
	return &errdetails.RetryInfo{RetryDelay: durationpb.New(d)}
}

func exhaustedFor(d time.Duration) error { return detailed(codes.ResourceExhausted, retryIn(d)) }
