package sluicegrpc_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/queue"
)

// These tests chain an interceptor after Sluice's. Its streams need not keep the promises that grpc-go's do.

// wrapStreams has wrap stand in front of each attempt's stream.
func wrapStreams(wrap func(grpc.ClientStream) grpc.ClientStream) grpc.DialOption {
	return grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		s, err := next(ctx, desc, cc, method, opts...)
		if err != nil {
			return nil, err
		}
		return wrap(s), nil
	})
}

// A picky stream will not send one text, and stays open.
type picky struct {
	grpc.ClientStream
	text string
}

func (p picky) SendMsg(m any) error {
	if m.(*wrapperspb.StringValue).Value == p.text {
		return status.Error(codes.PermissionDenied, "not that")
	}
	return p.ClientStream.SendMsg(m)
}

func TestAStreamFailsIfAMessageCannotBeSentAgain(t *testing.T) {
	for name, second := range map[string]handler{"silent": echo, "with headers": sendHeader(echo)} {
		for _, desc := range []*grpc.StreamDesc{clientStreams, bothStream} {
			attempts := 0
			pickyLater := wrapStreams(func(s grpc.ClientStream) grpc.ClientStream {
				attempts++
				if attempts == 1 {
					return s
				}
				return picky{s, "b"}
			})
			whole := 0
			answer := func(n int, s grpc.ServerStream) error {
				if n == 1 {
					return after(sec, fail(exhaustedFor(sec)))(n, s)
				}
				err := second(n, s)
				if err == nil {
					whole++
				}
				return err
			}
			play(t, setup{options: []grpc.DialOption{pickyLater}}, answer, func(t *testing.T, r *rig) {
				s, err := r.NewStream(t.Context(), desc, charge)
				require.NoError(t, err)
				require.NoError(t, s.SendMsg(wrapperspb.String("a")))
				require.NoError(t, s.SendMsg(wrapperspb.String("b")))
				time.Sleep(3 * sec)
				_ = s.SendMsg(wrapperspb.String("c"))
				require.NoError(t, s.CloseSend())
				reply, err := readAll(s)
				assert.Empty(t, reply, name)
				assert.Equal(t, codes.PermissionDenied, status.Code(err), name)
				assert.Zero(t, r.inFlight(), name)
				assert.Zero(t, whole, "the server must not take a part of the upload for all of it")
			})
		}
	}
}

// sendHeader sends headers, and then lets h go on.
func sendHeader(h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		_ = s.SendHeader(nil) // the caller may have gone
		return h(n, s)
	}
}

func TestAStreamFreesItsSlotWithItsContextThoughItsOptionsAreDropped(t *testing.T) {
	drop := grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
		return next(ctx, desc, cc, method)
	})
	for _, desc := range []*grpc.StreamDesc{serverStreams, clientStreams, bothStream} {
		play(t, setup{options: []grpc.DialOption{drop}}, sendHeader(hang), func(t *testing.T, r *rig) {
			ctx, cancel := context.WithCancel(t.Context())
			s, err := r.NewStream(ctx, desc, charge)
			require.NoError(t, err)
			require.NoError(t, s.SendMsg(wrapperspb.String("a")))
			assert.Equal(t, 1, r.inFlight())
			cancel()
			time.Sleep(sec)
			assert.Zero(t, r.inFlight())
			assert.Equal(t, codes.Canceled, status.Code(s.RecvMsg(new(wrapperspb.StringValue))))
		})
	}
}

// A refusing stream gives an error in place of each message.
type refusing struct {
	grpc.ClientStream
	err error
}

func (r refusing) RecvMsg(m any) error {
	_ = r.ClientStream.RecvMsg(m)
	return r.err
}

func TestAnotherQueuesRefusalClearsOnlyACallThatNeverLeft(t *testing.T) {
	other, err := queue.New(queue.Config{})
	require.NoError(t, err)
	require.NoError(t, other.Shutdown(t.Context()))
	refusal := other.Do(t.Context(), nil)

	for _, sent := range []bool{false, true} {
		unary := grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if sent {
				must(next(ctx, method, req, reply, cc, opts...))
			}
			return refusal
		})
		stream := grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			if !sent {
				return nil, refusal
			}
			s, err := next(ctx, desc, cc, method, opts...)
			return refusing{s, refusal}, err
		})
		forEachKind(t, setup{options: []grpc.DialOption{unary, stream}}, echo, func(t *testing.T, r *rig, call kind) {
			ctx, receipt := queue.Track(t.Context())
			_, err := call(ctx, r, lookUp)
			require.ErrorIs(t, err, queue.ErrClosed)
			assert.Equal(t, sent, receipt.MaybeSent())
			assert.Len(t, r.arrived(), receipt.Attempts())
			assert.LessOrEqual(t, receipt.Attempts(), 1)
		})
	}
}

// A headless stream hides its headers.
type headless struct{ grpc.ClientStream }

func (h headless) Header() (metadata.MD, error) {
	_, err := h.ClientStream.Header()
	return nil, err
}

func TestAStreamWhoseHeadersAreHiddenLosesNoMessageInSilence(t *testing.T) {
	hide := wrapStreams(func(s grpc.ClientStream) grpc.ClientStream { return headless{s} })
	play(t, setup{options: []grpc.DialOption{hide}}, echo, func(t *testing.T, r *rig) {
		_, err := kinds["server stream"](t.Context(), r, charge)
		assert.ErrorContains(t, err, "chain it before")
	})
}

func TestAnInterceptorMayKeepACallsOptions(t *testing.T) {
	// It answers from a cache, and refreshes that in the background.
	var refreshes sync.WaitGroup
	cache := grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, _ any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		refreshes.Go(func() {
			time.Sleep(sec)
			assert.NoError(t, next(ctx, method, req, new(wrapperspb.StringValue), cc, opts...))
		})
		return nil
	})
	play(t, setup{options: []grpc.DialOption{cache}}, echo, func(t *testing.T, r *rig) {
		for range 3 {
			require.NoError(t, r.call(t.Context(), lookUp))
		}
		refreshes.Wait()
		assert.Len(t, r.arrived(), 3)
	})
}
