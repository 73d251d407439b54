package sluicegrpc_test

import (
	"context"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
	"github.com/sluice/sluice/transport/preset"
	"github.com/sluice/sluice/transport/sluicegrpc"
	"github.com/sluice/sluice/transport/transporttest"
)

func bodyOf(req *http.Request) string {
	body, err := req.GetBody()
	must(err)
	text, err := io.ReadAll(body)
	must(err)
	return string(text)
}

func as(ctx context.Context, user string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+user)
}

func TestGRPCAndHTTPSpendOneAllowance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{})
		r := newRig(t, setup{host: transport.Host{Limit: throttle.Leaky(1, sec)}, config: transport.Config{Base: provider}}, echo)
		for _, call := range kinds {
			_, err := call(t.Context(), r, charge)
			require.NoError(t, err)
			resp, err := (&http.Client{Transport: r.transport}).Get("https://" + host)
			require.NoError(t, err)
			resp.Body.Close()
		}
		assert.Equal(t, []time.Duration{0, 2 * sec, 4 * sec, 6 * sec}, r.arrived())
		assert.EqualValues(t, 8, r.transport.Stats()[host].Sent)
	})
}

func TestACallCountsForItsTargetsHost(t *testing.T) {
	for target, want := range map[string]string{
		"passthrough:///API.example.com:443": host,
		"passthrough:///other.example:8443":  "other.example:8443",
		"passthrough:///:50051":              "localhost:50051",
		"passthrough:///[::1]:50051":         "[::1]:50051",
		"fake://8.8.8.8/api.example.com":     host,
		"fake:api.example.com:443":           host,
		"unix:///run/till.sock":              "run.till.sock.unix",
		"unix-abstract:till":                 "till.unix-abstract",
	} {
		t.Run(target, func(t *testing.T) {
			fake := manual.NewBuilderWithScheme("fake")
			fake.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: "in memory"}}})
			s := setup{target: target, options: []grpc.DialOption{grpc.WithResolvers(fake)}}
			play(t, s, echo, func(t *testing.T, r *rig) {
				require.NoError(t, r.call(t.Context(), charge))
				assert.Equal(t, []string{want}, slices.Collect(maps.Keys(r.transport.Stats())))
			})
		})
	}
}

func TestAFileGivesRoutesAndKeys(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sluice.yaml")
	require.NoError(t, os.WriteFile(path, []byte(`
hosts:
  api.example.com:
    key_header: Authorization
    routes:
      POST /shop.Till/Charge: {limit: 1/s}
`), 0o600))
	cfg, err := configfile.Load(path)
	require.NoError(t, err)
	forEachKind(t, setup{config: cfg}, echo, func(t *testing.T, r *rig, call kind) {
		for _, c := range [][2]string{{"ann", charge}, {"ann", lookUp}, {"bob", charge}, {"ann", charge}} {
			_, err := call(as(t.Context(), c[0]), r, c[1])
			require.NoError(t, err)
		}
		assert.Equal(t, []time.Duration{0, 0, 0, sec}, r.arrived())
	})
}

func TestEstimateReadsTheMessageAsJSON(t *testing.T) {
	h := transport.Host{
		Limit:    throttle.Leaky(1, sec).Of("letters"),
		Estimate: func(req *http.Request) map[string]int { return map[string]int{"letters": len(bodyOf(req)) - len(`""`)} },
	}
	for _, name := range []string{"unary", "server stream"} {
		play(t, setup{host: h}, echo, func(t *testing.T, r *rig) {
			for range 2 {
				_, err := kinds[name](t.Context(), r, charge)
				require.NoError(t, err)
			}
			assert.Equal(t, []time.Duration{0, 2 * sec}, r.arrived(), name)
		})
	}
}

func TestEveryPresetPassesEveryKindOfCall(t *testing.T) {
	presets := []transport.Host{
		preset.Adyen(), preset.Anthropic(), preset.GitHub(), preset.Nginx(), preset.OpenAI(),
		preset.PayPal(), preset.Shopify(), preset.Slack(), preset.Square(), preset.Stripe(),
	}
	for i, h := range presets {
		for name, call := range kinds {
			play(t, setup{host: h}, first(1, fail(exhaustedFor(sec))), func(t *testing.T, r *rig) {
				_, err := call(as(t.Context(), "ann"), r, charge)
				require.NoError(t, err, "preset %d, %s", i, name)
			})
		}
	}
}

func TestAPresetCountsTheTokensOfAMessageAndOfAStreamThatItCannotRead(t *testing.T) {
	h := preset.OpenAI()
	h.Limit = throttle.Leaky(1024, sec).Of("tokens")
	prompt, err := structpb.NewStruct(map[string]any{"model": "m", "max_tokens": 2048})
	require.NoError(t, err)
	play(t, setup{host: h}, fail(status.Error(codes.NotFound, "no")), func(t *testing.T, r *rig) {
		for range 2 {
			require.Error(t, r.Invoke(t.Context(), charge, prompt, new(structpb.Struct)))
		}
		for range 2 {
			_, err := kinds["client stream"](t.Context(), r, charge)
			require.Error(t, err)
		}
		assert.Equal(t, []time.Duration{0, 2 * sec, 2 * sec, 6 * sec}, r.arrived())
	})
}

func TestAnOperatorCanPauseAndSeeAGRPCHost(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{Limit: throttle.Window(10, time.Hour)}}, echo, func(t *testing.T, r *rig, call kind) {
		require.NoError(t, r.transport.Pause(t.Context(), host, 5*sec))
		_, err := call(t.Context(), r, charge)
		require.NoError(t, err)
		assert.Equal(t, []time.Duration{5 * sec}, r.arrived())
		allowances, err := r.transport.Allowances(t.Context())
		require.NoError(t, err)
		require.Len(t, allowances, 1)
		assert.Equal(t, host, allowances[0].Host)
		assert.Equal(t, 9, allowances[0].Remaining)
	})
}

func TestACapInAStoreCountsOnlyWhatMayHaveBeenActedOn(t *testing.T) {
	for name, call := range kinds {
		store, err := filestore.Open(filepath.Join(t.TempDir(), "store"))
		require.NoError(t, err)
		s := setup{host: transport.Host{Limit: throttle.Daily(2, time.UTC)}, config: transport.Config{Store: store}}
		play(t, s, first(2, fail(exhaustedFor(sec))), func(t *testing.T, r *rig) {
			for range 2 {
				_, err := call(t.Context(), r, charge)
				require.NoError(t, err, name)
			}
			_, err := call(t.Context(), r, charge)
			require.ErrorIs(t, err, queue.ErrTooLate, name)
			assert.Len(t, r.arrived(), 4, name)
			require.NoError(t, r.transport.Shutdown(t.Context()))
		})
	}
}

func TestAHintHoldsOnlyTheCredentialThatDrewIt(t *testing.T) {
	play(t, setup{host: transport.Host{MaxAttempts: 1}}, first(1, fail(exhaustedFor(20*sec))), func(t *testing.T, r *rig) {
		require.Error(t, r.call(as(t.Context(), "ann"), charge))
		time.Sleep(ms)
		require.NoError(t, r.call(as(t.Context(), "bob"), charge))
		require.NoError(t, r.call(as(t.Context(), "ann"), charge))
		assert.Equal(t, []time.Duration{0, ms, 20 * sec}, r.arrived())
	})
}

func TestAQuotaInMetadataIsKeptTo(t *testing.T) {
	for name, set := range map[string]func(grpc.ServerStream, metadata.MD){
		"headers":  func(s grpc.ServerStream, md metadata.MD) { must(s.SetHeader(md)) },
		"trailers": grpc.ServerStream.SetTrailer,
	} {
		answer := func(n int, s grpc.ServerStream) error {
			set(s, metadata.Pairs("x-ratelimit-limit", "3", "x-ratelimit-remaining", strconv.Itoa(2-(n-1)%3), "x-ratelimit-reset", "10"))
			return echo(n, s)
		}
		play(t, setup{}, answer, func(t *testing.T, r *rig) {
			for range 4 {
				require.NoError(t, r.call(t.Context(), charge))
			}
			assert.GreaterOrEqual(t, r.arrived()[3], 10*sec, name)
		})
	}
}

func TestARefusalHasACodeAndStillMatchesItsReason(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{Limit: throttle.Leaky(1, time.Minute)}}, echo, func(t *testing.T, r *rig, call kind) {
		refuses := func(ctx context.Context, reason error, code codes.Code) {
			t.Helper()
			_, err := call(ctx, r, charge)
			require.ErrorIs(t, err, reason)
			require.ErrorAs(t, err, new(*queue.Error))
			assert.Equal(t, code, status.Code(err))
			assert.Empty(t, status.Convert(err).Details(), "passed on by a handler, a detail would be taken for proof")
		}
		require.NoError(t, r.call(t.Context(), charge))
		refuses(queue.WithMaxWait(t.Context(), sec), queue.ErrTooLate, codes.ResourceExhausted)
		hurried, cancel := context.WithTimeout(t.Context(), sec)
		defer cancel()
		refuses(hurried, context.DeadlineExceeded, codes.DeadlineExceeded)
		refuses(queue.WithCost(t.Context(), -1), queue.ErrCost, codes.InvalidArgument)
		require.NoError(t, r.transport.Shutdown(t.Context()))
		refuses(t.Context(), queue.ErrClosed, codes.Unavailable)
		assert.Len(t, r.arrived(), 1)
	})
}

func TestAnOutageHoldsCallsAndAHandlerWaitsOnlyBriefly(t *testing.T) {
	var kinds []string
	cfg := transport.Config{OnEvent: func(_ context.Context, e queue.Event) {
		if e.Kind == queue.EventDown {
			kinds = append(kinds, e.Kind+" "+strconv.Itoa(e.Status))
		}
	}}
	outage := func(n int, s grpc.ServerStream) error {
		time.Sleep(10 * ms)
		if n == 1 {
			return echo(n, s)
		}
		return status.Error(codes.Unavailable, "no")
	}
	play(t, setup{config: cfg}, outage, func(t *testing.T, r *rig) {
		for range 13 {
			_ = r.call(t.Context(), charge)
		}
		assert.Contains(t, kinds, "down 503")
		var tests sync.WaitGroup
		for range 40 { // these are ahead in the line to test the host
			tests.Go(func() { _ = r.call(queue.WithMaxWait(t.Context(), time.Minute), charge) })
		}
		synctest.Wait()

		began := time.Now()
		err := r.call(grpc.NewContextWithServerTransportStream(t.Context(), struct{ grpc.ServerTransportStream }{}), charge)
		require.ErrorIs(t, err, queue.ErrDown)
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.Equal(t, 2*sec, time.Since(began))
		tests.Wait()
	})
}

func TestAClosedConnectionIsNoOutageAndCostsNothing(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{Limit: throttle.Token(1, time.Hour, 5)}}, echo, func(t *testing.T, r *rig, call kind) {
		require.NoError(t, r.Close())
		for range 20 {
			_, err := call(t.Context(), r, lookUp)
			assert.Equal(t, codes.Canceled, status.Code(err))
		}
		assert.Zero(t, time.Since(r.start))
		assert.Zero(t, r.transport.Stats()[host].Failed)
	})
}

func TestANilTransportIsCaughtAtOnce(t *testing.T) {
	assert.PanicsWithValue(t, "sluice: DialOptions was given a nil Transport; check the error from transport.New", func() { sluicegrpc.DialOptions(nil) })
}

func TestAQuotasResetIsReadByTheServersClock(t *testing.T) {
	answer := func(n int, s grpc.ServerStream) error {
		now := time.Now().Add(time.Minute).UTC() // its clock is fast
		must(s.SetHeader(metadata.Pairs("date", now.Format(http.TimeFormat), "x-ratelimit-limit", "3",
			"x-ratelimit-remaining", strconv.Itoa(2-(n-1)%3), "x-ratelimit-reset", now.Add(10*sec).Format(time.RFC3339))))
		return echo(n, s)
	}
	play(t, setup{}, answer, func(t *testing.T, r *rig) {
		for range 4 {
			require.NoError(t, r.call(t.Context(), charge))
		}
		assert.InDelta(t, 11, r.arrived()[3].Seconds(), 1)
	})
}
