package sluicegrpc_test

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

// greet sends one message, and then lets h go on.
func greet(h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		must(s.SendMsg(wrapperspb.String("hello")))
		return h(n, s)
	}
}

// after waits before h goes on.
func after(d time.Duration, h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		time.Sleep(d)
		return h(n, s)
	}
}

// mirror sends back each message as it comes.
func mirror(_ int, s grpc.ServerStream) error {
	for m := new(wrapperspb.StringValue); s.RecvMsg(m) == nil; {
		must(s.SendMsg(m))
	}
	return nil
}

func TestACallHoldsItsSlotToItsEnd(t *testing.T) {
	slow := func(n int, s grpc.ServerStream) error {
		defer time.Sleep(sec)
		return echo(n, s)
	}
	forEachKind(t, setup{host: transport.Host{MaxInFlight: 2}}, slow, func(t *testing.T, r *rig, call kind) {
		var calls sync.WaitGroup
		for range 5 {
			calls.Go(func() {
				_, err := call(t.Context(), r, charge)
				assert.NoError(t, err)
			})
		}
		calls.Wait()
		assert.Equal(t, []time.Duration{0, 0, sec, sec, 2 * sec}, r.arrived())
	})
}

func TestAStreamThatIsNotReadFreesItsSlotWithItsContextOrConnection(t *testing.T) {
	for name, h := range map[string]handler{"silent": hang, "answered": greet(hang)} {
		for _, desc := range []*grpc.StreamDesc{serverStreams, clientStreams, bothStream} {
			play(t, setup{}, h, func(t *testing.T, r *rig) {
				ctx, cancel := context.WithCancel(t.Context())
				for _, ctx := range []context.Context{ctx, t.Context()} {
					s, err := r.NewStream(ctx, desc, charge)
					require.NoError(t, err)
					require.NoError(t, s.SendMsg(wrapperspb.String("a")))
				}
				assert.Equal(t, 2, r.inFlight(), name)
				cancel()
				assert.Equal(t, 1, r.inFlight(), name)
				assert.Zero(t, r.transport.Stats()[host].Failed, name)
				require.NoError(t, r.Close())
				assert.Zero(t, r.inFlight(), name)
			})
		}
	}
}

func TestALateThrottlePausesOthersButRepeatsNothing(t *testing.T) {
	// A streaming client's next call is not known to be the same, and so tests the pause.
	for name, next := range map[string]time.Duration{"server stream": 67 * sec, "both stream": 60 * sec} {
		play(t, setup{}, first(1, greet(after(time.Minute, fail(exhaustedFor(7*sec))))), func(t *testing.T, r *rig) {
			ctx, receipt := queue.Track(t.Context())
			reply, err := kinds[name](ctx, r, lookUp)
			assert.Equal(t, "hello", reply)
			assert.Equal(t, codes.ResourceExhausted, status.Code(err))
			assert.True(t, receipt.MaybeSent())
			assert.EqualValues(t, 1, r.transport.Stats()[host].Throttled)

			_, err = kinds[name](t.Context(), r, lookUp)
			require.NoError(t, err)
			assert.Equal(t, []time.Duration{0, next}, r.arrived(), name)
		})
	}
}

func TestALateFailureIsCountedAndTold(t *testing.T) {
	var events []queue.Event
	cfg := transport.Config{OnEvent: func(_ context.Context, e queue.Event) { events = append(events, e) }}
	play(t, setup{config: cfg}, greet(fail(status.Error(codes.Unavailable, "gone"))), func(t *testing.T, r *rig) {
		_, err := kinds["server stream"](t.Context(), r, lookUp)
		assert.Equal(t, "gone", status.Convert(err).Message())
		assert.Len(t, r.arrived(), 1)
		assert.EqualValues(t, 1, r.transport.Stats()[host].Failed)
		assert.Equal(t, []queue.Event{{Kind: queue.EventFailed, Host: host, Pattern: host, Attempt: 1, Status: http.StatusServiceUnavailable}}, events[1:])
	})
}

func TestAfterHeadersASafeCallIsSentAgainUnlessTheClientStreams(t *testing.T) {
	answer := func(n int, s grpc.ServerStream) error {
		must(s.SetHeader(metadata.Pairs("x-served-by", "a")))
		return first(1, fail(exhaustedFor(sec)))(n, s)
	}
	for name, arrivals := range map[string]int{"unary": 2, "server stream": 2, "client stream": 1, "both stream": 1} {
		play(t, setup{}, answer, func(t *testing.T, r *rig) {
			ctx, receipt := queue.Track(t.Context())
			_, err := kinds[name](ctx, r, lookUp)
			assert.Equal(t, arrivals == 1, err != nil, name)
			assert.Len(t, r.arrived(), arrivals, name)
			assert.True(t, receipt.MaybeSent(), name)
		})
	}
}

func TestHeaderAndTrailerAreThoseOfTheLastAttempt(t *testing.T) {
	answer := func(n int, s grpc.ServerStream) error {
		if n == 1 {
			s.SetTrailer(metadata.Pairs("attempt", "1"))
			return exhaustedFor(sec)
		}
		must(s.SetHeader(metadata.Pairs("attempt", "2")))
		s.SetTrailer(metadata.Pairs("attempt", "2"))
		return echo(n, s)
	}
	play(t, setup{}, answer, func(t *testing.T, r *rig) {
		s, err := r.NewStream(t.Context(), serverStreams, charge)
		require.NoError(t, err)
		ctx := s.Context()
		require.NoError(t, s.SendMsg(wrapperspb.String("a")))
		header, err := s.Header()
		require.NoError(t, err)
		assert.Equal(t, []string{"2"}, header["attempt"])
		require.NoError(t, ctx.Err(), "it outlasts the first attempt")
		_, err = readAll(s)
		require.NoError(t, err)
		assert.Equal(t, []string{"2"}, s.Trailer()["attempt"])
		require.Error(t, s.Context().Err())
	})
}

func TestAStreamWithNoMessagesEndsWell(t *testing.T) {
	play(t, setup{}, fail(nil), func(t *testing.T, r *rig) {
		for _, name := range []string{"server stream", "both stream"} {
			reply, err := kinds[name](t.Context(), r, charge)
			require.NoError(t, err)
			assert.Empty(t, reply)
		}
		assert.Zero(t, r.inFlight())
	})
}

func TestAnUploadArrivesWholeOrFails(t *testing.T) {
	parts := slices.Repeat([]string{strings.Repeat("x", 100<<10)}, 15)
	upload := streamed(clientStreams, parts...)

	// The server reads nothing, so flow control holds the client back until it is turned away.
	play(t, setup{}, first(2, after(sec, fail(exhaustedFor(sec)))), func(t *testing.T, r *rig) {
		reply, err := upload(t.Context(), r, charge)
		require.NoError(t, err)
		assert.Len(t, reply, 15*100<<10)
		assert.Len(t, r.arrived(), 3)
	})

	readsFirst := func(_ int, s grpc.ServerStream) error {
		_, err := readAll(s)
		must(err)
		return exhaustedFor(sec)
	}
	play(t, setup{}, first(1, readsFirst), func(t *testing.T, r *rig) {
		_, err := upload(t.Context(), r, charge)
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.Len(t, r.arrived(), 1, "it was too long to keep")
	})
}

func TestASenderIsNotToldOfAnAttemptThatIsReplaced(t *testing.T) {
	play(t, setup{}, first(2, fail(exhaustedFor(sec))), func(t *testing.T, r *rig) {
		s, err := r.NewStream(t.Context(), clientStreams, charge)
		require.NoError(t, err)
		for _, text := range []string{"a", "b", "c"} {
			require.NoError(t, s.SendMsg(wrapperspb.String(text)))
			time.Sleep(700 * ms)
		}
		require.NoError(t, s.CloseSend())
		var reply wrapperspb.StringValue
		require.NoError(t, s.RecvMsg(&reply))
		assert.Equal(t, "abc", reply.Value)
	})
	play(t, setup{}, fail(status.Error(codes.NotFound, "no")), func(t *testing.T, r *rig) {
		s, err := r.NewStream(t.Context(), clientStreams, charge)
		require.NoError(t, err)
		synctest.Wait()
		assert.Same(t, io.EOF, s.SendMsg(wrapperspb.String("a")))
		assert.Equal(t, codes.NotFound, status.Code(s.RecvMsg(new(wrapperspb.StringValue))))
	})
}

func TestRepliesCanBeReadWhileMessagesAreSentAgain(t *testing.T) {
	answer := func(n int, s grpc.ServerStream) error {
		if n > 1 {
			return mirror(n, s)
		}
		_, err := readAll(s)
		must(err)
		return exhaustedFor(sec)
	}
	// With windows this small, the server stops reading until its replies are read.
	small := setup{
		options: []grpc.DialOption{grpc.WithStaticStreamWindowSize(64 << 10)},
		server:  []grpc.ServerOption{grpc.StaticStreamWindowSize(64 << 10)},
	}
	play(t, small, answer, func(t *testing.T, r *rig) {
		reply, err := streamed(bothStream, slices.Repeat([]string{strings.Repeat("x", 10<<10)}, 90)...)(t.Context(), r, charge)
		require.NoError(t, err)
		assert.Len(t, reply, 90*10<<10)
	})
}

func TestOneGoroutineCanSendWhileAnotherReceives(t *testing.T) {
	answer := func(n int, s grpc.ServerStream) error {
		if n <= 3 {
			return after(time.Duration(n-1)*10*ms, fail(exhaustedFor(sec)))(n, s)
		}
		return mirror(n, s)
	}
	play(t, setup{}, answer, func(t *testing.T, r *rig) {
		const letters = "abcdefghijklmnopqrstuvwxyz"
		s, err := r.NewStream(t.Context(), bothStream, charge)
		require.NoError(t, err)
		go func() {
			for _, letter := range letters {
				assert.NoError(t, s.SendMsg(wrapperspb.String(string(letter))))
				time.Sleep(5 * ms)
			}
			assert.NoError(t, s.CloseSend())
		}()
		reply, err := readAll(s)
		require.NoError(t, err)
		assert.Equal(t, letters, reply)
	})
}

func TestAMessageThatCannotBeSentEndsTheStream(t *testing.T) {
	play(t, setup{}, hang, func(t *testing.T, r *rig) {
		s, err := r.NewStream(t.Context(), bothStream, lookUp, grpc.MaxCallSendMsgSize(1))
		require.NoError(t, err)
		assert.ErrorContains(t, s.SendMsg(wrapperspb.String("long")), "larger than max")
		assert.Zero(t, r.inFlight())
		assert.EqualValues(t, 1, r.transport.Stats()[host].Sent)
	})
}

func TestAPanicInAHostsFuncReachesTheCaller(t *testing.T) {
	h := transport.Host{MaxInFlight: 1, Classify: func(*transport.Answer, transport.Verdict) transport.Verdict { panic("oops") }}
	forEachKind(t, setup{host: h}, echo, func(t *testing.T, r *rig, call kind) {
		assert.PanicsWithValue(t, "oops", func() { _, _ = call(t.Context(), r, charge) })
		assert.Zero(t, r.inFlight())
	})
}

func TestAFleetsStreamsShareAnInFlightLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := setup{host: transport.Host{Limit: throttle.InFlight(1)}, config: transport.Config{Store: memstore.New()}}
		// The first stream outlasts a lease, and so has to renew it.
		first, second := newRig(t, s, greet(after(time.Minute, echo))), newRig(t, s, echo)
		var calls sync.WaitGroup
		for _, r := range []*rig{first, second} {
			calls.Go(func() {
				_, err := kinds["server stream"](t.Context(), r, charge)
				assert.NoError(t, err)
				assert.NoError(t, r.transport.Shutdown(t.Context()))
			})
			time.Sleep(sec)
		}
		calls.Wait()
		require.Len(t, second.arrived(), 1)
		assert.InDelta(t, 61, second.arrived()[0].Seconds(), 1)
	})
}

func TestAStreamsContextEndsWithTheStream(t *testing.T) {
	for _, desc := range []*grpc.StreamDesc{serverStreams, clientStreams, bothStream} {
		play(t, setup{}, after(sec, fail(status.Error(codes.NotFound, "no"))), func(t *testing.T, r *rig) {
			s, err := r.NewStream(t.Context(), desc, charge)
			require.NoError(t, err)
			require.NoError(t, s.SendMsg(wrapperspb.String("a")))
			ctx := s.Context()
			assert.Equal(t, codes.NotFound, status.Code(s.RecvMsg(new(wrapperspb.StringValue))))
			synctest.Wait()
			assert.Error(t, ctx.Err())
		})
	}
}

func TestOnFinishRunsForAStreamThatIsGivenUpBeforeItsMessage(t *testing.T) {
	play(t, setup{}, echo, func(t *testing.T, r *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		var ends []codes.Code
		_, err := r.NewStream(ctx, serverStreams, charge, grpc.OnFinish(func(err error) { ends = append(ends, status.Code(err)) }))
		require.NoError(t, err)
		cancel()
		assert.Zero(t, r.inFlight())
		assert.Equal(t, []codes.Code{codes.Canceled}, ends)
		assert.Empty(t, r.arrived())
	})
}
