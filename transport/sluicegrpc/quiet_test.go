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
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/transport"
)

var streamKinds = []string{"server stream", "client stream", "both stream"}

func TestQuietStreamsThatBreakTogetherAreNoOutage(t *testing.T) {
	const watches = 20
	lost := after(5*sec, fail(status.Error(codes.Unavailable, "lost")))
	for _, h := range []handler{lost, begun(lost)} {
		for _, name := range streamKinds {
			play(t, setup{}, first(1+watches, func(n int, s grpc.ServerStream) error {
				if n == 1 {
					return echo(n, s)
				}
				return h(n, s)
			}), func(t *testing.T, r *rig) {
				require.NoError(t, r.call(t.Context(), lookUp))
				var all sync.WaitGroup
				for range watches {
					all.Go(func() {
						_, err := kinds[name](t.Context(), r, charge)
						assert.Equal(t, "lost", status.Convert(err).Message(), name)
					})
				}
				all.Wait()
				_, err := kinds[name](t.Context(), r, charge)
				require.NoError(t, err, name)
				assert.Equal(t, 5*sec, time.Since(r.start), name)
			})
		}
	}
}

func TestSilentStreamsThatTheCallerEndsAreNoFailures(t *testing.T) {
	for _, lasts := range []time.Duration{500 * ms, 5 * sec} {
		for _, name := range streamKinds {
			play(t, setup{}, hang, func(t *testing.T, r *rig) {
				for range 3 {
					ctx, cancel := context.WithTimeout(t.Context(), lasts)
					_, err := kinds[name](ctx, r, charge)
					cancel()
					assert.Equal(t, codes.DeadlineExceeded, status.Code(err), name)
				}
				assert.Zero(t, r.inFlight(), name)
				assert.Zero(t, r.transport.Stats()[host].Failed, name)
			})
		}
	}
}

func TestAttemptTimeoutRunsFromTheEndOfAnUpload(t *testing.T) {
	for want, h := range map[codes.Code]handler{codes.OK: echo, codes.DeadlineExceeded: hang} {
		play(t, setup{host: transport.Host{AttemptTimeout: sec}}, h, func(t *testing.T, r *rig) {
			s, err := r.NewStream(t.Context(), clientStreams, charge)
			require.NoError(t, err)
			for range 3 {
				require.NoError(t, s.SendMsg(wrapperspb.String("a")))
				time.Sleep(3 * sec)
			}
			require.NoError(t, s.CloseSend())
			assert.Equal(t, want, status.Code(s.RecvMsg(new(wrapperspb.StringValue))))
			assert.LessOrEqual(t, time.Since(r.start), 10*sec)
		})
	}
}
