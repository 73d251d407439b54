// Package connect_test checks connect-go's clients and handlers over Sluice's HTTP transport.
package connect_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

type text = wrapperspb.StringValue

func exhausted(t *testing.T, message string, details ...proto.Message) *connect.Error {
	t.Helper()
	exhausted := connect.NewError(connect.CodeResourceExhausted, errors.New(message))
	for _, m := range details {
		detail, err := connect.NewErrorDetail(m)
		require.NoError(t, err)
		exhausted.AddDetail(detail)
	}
	return exhausted
}

// Connect sends every ResourceExhausted as a 429, whatever the handler has done by then.
func TestAResourceExhaustedRepeatsACallOnlyIfThatWasTurnedAwayOrIsSafe(t *testing.T) {
	hinted := exhausted(t, "slow down")
	hinted.Meta().Set("Retry-After", "2")
	safe := []connect.Option{connect.WithIdempotency(connect.IdempotencyNoSideEffects)}
	for name, c := range map[string]struct {
		err     error // of the handler's first run
		options []connect.Option
		server  connect.HandlerOption
		runs    int
		wait    time.Duration // the least
	}{
		"the handler runs out of something": {err: exhausted(t, "disk full"), runs: 1},
		"its error is too long to be read":  {err: exhausted(t, strings.Repeat("disk full ", 3000)), runs: 1},
		"the reply is too large":            {server: connect.WithSendMaxBytes(200), runs: 1},
		"the same, for a safe call":         {server: connect.WithSendMaxBytes(200), options: safe, runs: 1},
		"a safe call is told nothing more":  {err: exhausted(t, "slow down"), options: safe, runs: 2},
		"a limiter sends RetryInfo":         {err: exhausted(t, "slow down", &errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)}), runs: 2, wait: 3 * time.Second},
		"a limiter sends a QuotaFailure":    {err: exhausted(t, "slow down", &errdetails.QuotaFailure{}), runs: 2},
		"a limiter sends a Retry-After":     {err: hinted, runs: 2, wait: 2 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const procedure = "/shop.Till/Charge"
				handlerOptions := []connect.HandlerOption{connect.WithOptions(c.options...), connect.WithCompressMinBytes(1 << 20)}
				if c.server != nil {
					handlerOptions = append(handlerOptions, c.server)
				}
				var runs int
				handler := connect.NewUnaryHandlerSimple(procedure, func(context.Context, *text) (*text, error) {
					runs++
					if runs == 1 && c.err != nil {
						return nil, c.err
					}
					return wrapperspb.String(strings.Repeat("x", 1000)), nil
				}, handlerOptions...)
				sluice, err := transport.New(transport.Config{Base: transporttest.New(transporttest.Config{Handler: handler})})
				require.NoError(t, err)
				client := connect.NewClient[text, text](&http.Client{Transport: sluice}, "https://api.example.com"+procedure,
					connect.WithOptions(c.options...), connect.WithHTTPGet())

				ctx, receipt := queue.Track(t.Context())
				began := time.Now()
				_, err = client.CallUnary(ctx, connect.NewRequest(wrapperspb.String("a")))
				assert.Equal(t, c.runs, runs)
				assert.True(t, receipt.MaybeSent())
				assert.GreaterOrEqual(t, time.Since(began), c.wait)
				if c.runs == 1 {
					assert.Equal(t, connect.CodeResourceExhausted, connect.CodeOf(err))
				} else {
					assert.NoError(t, err)
				}
			})
		})
	}
}
