package sluicegrpc_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

func pushBack(code codes.Code, values ...string) handler {
	return func(_ int, s grpc.ServerStream) error {
		s.SetTrailer(metadata.MD{"grpc-retry-pushback-ms": values})
		return status.Error(code, "not now")
	}
}

// trailing sets a trailer, and then lets h go on.
func trailing(name, value string, h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		s.SetTrailer(metadata.Pairs(name, value))
		return h(n, s)
	}
}

// begun sends headers, and then lets h go on.
func begun(h handler) handler {
	return func(n int, s grpc.ServerStream) error {
		must(s.SendHeader(nil))
		return h(n, s)
	}
}

func TestAHandlerThatHasRepliedIsNotRunAgain(t *testing.T) {
	forEachKind(t, setup{}, greet(fail(exhaustedFor(sec))), func(t *testing.T, r *rig, call kind) {
		ctx, receipt := queue.Track(t.Context())
		_, err := call(ctx, r, charge)
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.Len(t, r.arrived(), 1)
		assert.True(t, receipt.MaybeSent())
	})
}

func TestACallIsRepeatedOnlyIfItWasTurnedAwayOrIsSafe(t *testing.T) {
	exhausted, unavailable := status.Error(codes.ResourceExhausted, "no"), status.Error(codes.Unavailable, "no")
	const (
		never      = -1
		javaSize   = "gRPC message exceeds maximum size 4194304: 5000000"
		dotNetSize = "Received message exceeds the maximum configured message size."
	)
	for name, c := range map[string]struct {
		answer    handler
		method    string
		after     time.Duration // the least time until the second attempt
		maybeSent bool          // if there is none
	}{
		"RetryInfo":                     {answer: fail(exhaustedFor(3 * sec)), method: charge, after: 3 * sec},
		"QuotaFailure":                  {answer: fail(detailed(codes.ResourceExhausted, &errdetails.QuotaFailure{})), method: charge},
		"pushback":                      {answer: pushBack(codes.ResourceExhausted, "2500"), method: charge, after: 2500 * ms},
		"retry-after":                   {answer: trailing("retry-after", "3", fail(exhausted)), method: charge, after: 3 * sec},
		"pushback after headers":        {begun(pushBack(codes.ResourceExhausted, "1")), charge, never, true},
		"Java's size limit":             {fail(status.Error(codes.ResourceExhausted, javaSize)), lookUp, never, true},
		".NET's size limit":             {fail(status.Error(codes.ResourceExhausted, dotNetSize)), lookUp, never, true},
		"a bare ResourceExhausted":      {fail(exhausted), charge, never, true},
		"the same, if safe":             {answer: fail(exhausted), method: lookUp},
		"Unavailable":                   {fail(unavailable), charge, never, true},
		"Unavailable with RetryInfo":    {fail(detailed(codes.Unavailable, retryIn(sec))), charge, never, true},
		"Unavailable with pushback":     {pushBack(codes.Unavailable, "10"), charge, never, true},
		"Unavailable, if idempotent":    {answer: fail(detailed(codes.Unavailable, retryIn(4*sec))), method: reset, after: 4 * sec},
		"Unavailable, with no schema":   {fail(unavailable), "/other.Service/Get", never, true},
		"Internal, if safe":             {answer: fail(status.Error(codes.Internal, "no")), method: lookUp},
		"NotFound, though safe":         {fail(status.Error(codes.NotFound, "no")), lookUp, never, true},
		"negative pushback":             {pushBack(codes.Unavailable, "-1"), lookUp, never, true},
		"malformed pushback":            {pushBack(codes.ResourceExhausted, "soon"), lookUp, never, true},
		"repeated pushback":             {pushBack(codes.ResourceExhausted, "1", "1"), lookUp, never, true},
		"pushback longer than any wait": {pushBack(codes.ResourceExhausted, "9223372036854775807"), charge, never, false},
	} {
		t.Run(name, func(t *testing.T) {
			forEachKind(t, setup{}, first(1, c.answer), func(t *testing.T, r *rig, call kind) {
				ctx, receipt := queue.Track(t.Context())
				reply, err := call(ctx, r, c.method)
				if c.after == never {
					assert.Contains(t, []string{"no", "not now", "Unavailable", javaSize, dotNetSize}, status.Convert(err).Message())
					assert.Len(t, r.arrived(), 1)
					assert.Equal(t, c.maybeSent, receipt.MaybeSent())
				} else {
					require.NoError(t, err)
					assert.Equal(t, "ab", reply)
					require.Len(t, r.arrived(), 2)
					assert.InDelta(t, c.after+200*ms, r.arrived()[1], float64(200*ms))
					assert.Equal(t, 2, receipt.Attempts())
				}
				assert.Zero(t, r.inFlight())
			})
		})
	}
}

func TestAReplyThatIsTooLargeIsNoThrottle(t *testing.T) {
	alwaysHints := func(n int, s grpc.ServerStream) error {
		s.SetTrailer(metadata.Pairs("grpc-retry-pushback-ms", "1000"))
		return echo(n, s)
	}
	for name, s := range map[string]setup{
		"for the client": {options: []grpc.DialOption{grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(1))}},
		"for the server": {server: []grpc.ServerOption{grpc.MaxSendMsgSize(1)}},
	} {
		t.Run(name, func(t *testing.T) {
			forEachKind(t, s, alwaysHints, func(t *testing.T, r *rig, call kind) {
				for _, method := range []string{charge, lookUp} {
					ctx, receipt := queue.Track(t.Context())
					_, err := call(ctx, r, method)
					assert.Equal(t, codes.ResourceExhausted, status.Code(err))
					assert.True(t, receipt.MaybeSent())
				}
				assert.Equal(t, []time.Duration{0, 0}, r.arrived())
				assert.Zero(t, r.transport.Stats()[host].Throttled)
			})
		})
	}
}

func TestHostSettingsSayWhatIsSafe(t *testing.T) {
	inBody := func(req *http.Request) bool { return strings.Contains(bodyOf(req), `"a"`) }
	isProof := func(a *transport.Answer, v transport.Verdict) transport.Verdict {
		v.Rejected = status.Code(a.Err) == codes.Unavailable && a.Response.Header.Get("Shed") == "yes"
		return v
	}
	shed := func(_ int, s grpc.ServerStream) error {
		s.SetTrailer(metadata.Pairs("shed", "yes"))
		return status.Error(codes.Unavailable, "no")
	}
	for name, c := range map[string]struct {
		host     transport.Host
		method   string
		metadata metadata.MD
		arrivals int
	}{
		"an idempotency key":  {transport.Host{}, charge, metadata.Pairs("idempotency-key", "1"), 5},
		"IdempotencyHeader":   {transport.Host{IdempotencyHeader: "X-Once"}, charge, metadata.Pairs("x-once", "1"), 5},
		"Idempotent":          {transport.Host{Idempotent: inBody}, charge, nil, 5},
		"Classify":            {transport.Host{Classify: isProof, MaxAttempts: 2}, charge, nil, 2},
		"a host is Billed":    {transport.Host{Billed: true}, lookUp, nil, 1},
		"a route is Billed":   {transport.Host{Routes: map[string]transport.Route{"POST /shop.Till/": {Billed: true}}}, lookUp, nil, 1},
		"one attempt at most": {transport.Host{MaxAttempts: 1}, lookUp, nil, 1},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, setup{host: c.host}, shed, func(t *testing.T, r *rig) {
				err := r.call(metadata.NewOutgoingContext(t.Context(), c.metadata), c.method)
				assert.Equal(t, codes.Unavailable, status.Code(err))
				assert.Len(t, r.arrived(), c.arrivals)
			})
		})
	}
}

func TestAServiceConfigsRetriesGoThroughTheQueue(t *testing.T) {
	policy := grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{"service": "shop.Till"}], "retryPolicy": {"maxAttempts": 3,
		"initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE", "ABORTED"]}}]}`)
	unavailable := fail(status.Error(codes.Unavailable, "no"))
	for name, c := range map[string]struct {
		host     transport.Host
		method   string
		answer   handler
		arrivals int
	}{
		"a code of the policy":   {transport.Host{}, charge, unavailable, 3},
		"one that is no failure": {transport.Host{}, charge, fail(status.Error(codes.Aborted, "no")), 3},
		"another code":           {transport.Host{}, charge, fail(status.Error(codes.Internal, "no")), 1},
		"another service":        {transport.Host{}, "/other.Service/Get", unavailable, 1},
		"after headers":          {transport.Host{}, charge, begun(unavailable), 1},
		"Billed":                 {transport.Host{Billed: true}, charge, unavailable, 1},
		"MaxAttempts":            {transport.Host{MaxAttempts: 2}, charge, unavailable, 2},
	} {
		t.Run(name, func(t *testing.T) {
			forEachKind(t, setup{host: c.host, options: []grpc.DialOption{policy}}, c.answer, func(t *testing.T, r *rig, call kind) {
				_, err := call(t.Context(), r, c.method)
				assert.Equal(t, "no", status.Convert(err).Message())
				assert.Len(t, r.arrived(), c.arrivals)
				assert.EqualValues(t, c.arrivals, r.transport.Stats()[host].Sent)
			})
		})
	}
}

func TestACallThatFoundNoConnectionIsRepeatedWhateverItsMethod(t *testing.T) {
	forEachKind(t, setup{}, echo, func(t *testing.T, r *rig, call kind) {
		r.down.Store(true)
		time.AfterFunc(500*ms, func() { r.down.Store(false) })
		reply, err := call(t.Context(), r, charge)
		require.NoError(t, err)
		assert.Equal(t, "ab", reply)
		assert.Len(t, r.arrived(), 1)
	})
	forEachKind(t, setup{}, echo, func(t *testing.T, r *rig, call kind) {
		r.down.Store(true)
		ctx, receipt := queue.Track(t.Context())
		_, err := call(ctx, r, charge)
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.Equal(t, 5, receipt.Attempts())
		assert.False(t, receipt.MaybeSent())
	})
}

func TestAnInterceptorThatDropsOptionsCannotGetACallRepeated(t *testing.T) {
	drop := grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, _ ...grpc.CallOption) error {
		return next(ctx, method, req, reply, cc)
	})
	play(t, setup{options: []grpc.DialOption{drop}}, fail(status.Error(codes.Unavailable, "no")), func(t *testing.T, r *rig) {
		require.Error(t, r.call(t.Context(), charge))
		assert.Len(t, r.arrived(), 1)
	})
}

func TestTheCallerGetsTheAttemptThatMayHaveBeenActedOn(t *testing.T) {
	answer := func(n int, _ grpc.ServerStream) error {
		if n == 1 {
			return status.Error(codes.Internal, "half done")
		}
		return exhaustedFor(sec)
	}
	forEachKind(t, setup{}, answer, func(t *testing.T, r *rig, call kind) {
		_, err := call(t.Context(), r, reset)
		assert.Equal(t, "half done", status.Convert(err).Message())
		assert.Len(t, r.arrived(), 5)
	})
}

func TestRetriesKeepWithinMaxWait(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{MaxWait: 30 * sec}}, fail(exhaustedFor(12*sec)), func(t *testing.T, r *rig, call kind) {
		ctx, receipt := queue.Track(t.Context())
		_, err := call(ctx, r, charge)
		assert.Equal(t, "ResourceExhausted", status.Convert(err).Message())
		assert.Equal(t, []time.Duration{0, 12 * sec, 24 * sec}, r.arrived())
		assert.Equal(t, 24*sec, time.Since(r.start))
		assert.False(t, receipt.MaybeSent())
	})
}

func TestACallerWhoHangsUpBetweenAttemptsIsToldSo(t *testing.T) {
	forEachKind(t, setup{}, fail(exhaustedFor(10*sec)), func(t *testing.T, r *rig, call kind) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(sec, cancel)
		_, err := call(ctx, r, charge)
		assert.Equal(t, codes.Canceled, status.Code(err))
		assert.Equal(t, sec, time.Since(r.start))
	})
}

func TestAttemptTimeoutEndsAnAttemptWithNoAnswer(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{AttemptTimeout: sec}}, first(2, hang), func(t *testing.T, r *rig, call kind) {
		_, err := call(t.Context(), r, charge)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.ErrorContains(t, err, "AttemptTimeout (1s)")
		assert.Equal(t, sec, time.Since(r.start))

		reply, err := call(t.Context(), r, lookUp)
		require.NoError(t, err)
		assert.Equal(t, "ab", reply)
		assert.Len(t, r.arrived(), 3)
	})
}

func TestOnFinishRunsOnceForACall(t *testing.T) {
	forEachKind(t, setup{}, first(2, fail(exhaustedFor(sec))), func(t *testing.T, r *rig, call kind) {
		var ends []codes.Code
		note := grpc.OnFinish(func(err error) { ends = append(ends, status.Code(err)) })
		var trailer metadata.MD
		_, err := call(t.Context(), r, charge, note, grpc.Trailer(&trailer), note)
		require.NoError(t, err)
		assert.NotNil(t, trailer)
		_, err = call(queue.WithCost(t.Context(), -1), r, charge, note)
		require.Error(t, err)
		assert.Equal(t, []codes.Code{codes.OK, codes.OK, codes.InvalidArgument}, ends)
	})
}

func TestAMessageThatCannotBeEncodedIsNoFailureOfTheServer(t *testing.T) {
	const notUTF8 = "\xff"
	for name, call := range map[string]kind{
		"unary": func(ctx context.Context, r *rig, method string, _ ...grpc.CallOption) (string, error) {
			return "", r.Invoke(ctx, method, wrapperspb.String(notUTF8), new(wrapperspb.StringValue))
		},
		"server stream": streamed(serverStreams, notUTF8),
		"both stream":   streamed(bothStream, "a", notUTF8),
	} {
		play(t, setup{}, echo, func(t *testing.T, r *rig) {
			for range 30 {
				_, err := call(t.Context(), r, lookUp)
				require.ErrorContains(t, err, "invalid UTF-8", name)
				assert.Zero(t, r.inFlight(), name)
			}
			require.NoError(t, r.call(t.Context(), lookUp), name)
			assert.Zero(t, time.Since(r.start), name)
			assert.Zero(t, r.transport.Stats()[host].Failed, name)
		})
	}
}
