package sluicegrpc_test

import (
	"errors"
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
	"github.com/sluice/sluice/transport"
)

// failBad ends a call whose message is "bad" with err, and serves the rest.
func failBad(err error) handler {
	return after(10*ms, func(_ int, s grpc.ServerStream) error {
		if text, _ := readAll(s); text == "bad" {
			return err
		}
		return s.SendMsg(wrapperspb.String("ok"))
	})
}

func TestAHintIsAFactOnlyForCallsThatAreAlike(t *testing.T) {
	play(t, setup{host: transport.Host{MaxAttempts: 1}}, first(1, fail(exhaustedFor(20*sec))), func(t *testing.T, r *rig) {
		require.Error(t, r.call(t.Context(), charge))
		time.Sleep(ms)
		require.NoError(t, r.Invoke(t.Context(), charge, wrapperspb.String("other"), new(wrapperspb.StringValue)))
		require.NoError(t, r.call(metadata.AppendToOutgoingContext(t.Context(), "x-goog-request-params", "parent=other"), charge))
		require.NoError(t, r.call(t.Context(), charge))
		assert.Equal(t, []time.Duration{0, ms, ms, 20 * sec}, r.arrived())
	})
}

func TestBadItemsCostNoGoodOne(t *testing.T) {
	for _, bad := range []error{errors.New("no such row"), status.Error(codes.ResourceExhausted, "full"), status.Error(codes.Unavailable, "no")} {
		play(t, setup{}, failBad(bad), func(t *testing.T, r *rig) {
			var all sync.WaitGroup
			for i := range 80 {
				item := "good"
				if i >= 10 && i < 40 {
					item = "bad"
				}
				all.Go(func() {
					err := r.Invoke(queue.WithMaxWait(t.Context(), sec), charge, wrapperspb.String(item), new(wrapperspb.StringValue))
					assert.Equal(t, item == "good", err == nil, "%v: item %d", bad, i)
				})
				time.Sleep(20 * ms)
			}
			all.Wait()
		})
	}
}

func TestAPoolGetsPastARowOfItemsThatAreUnavailable(t *testing.T) {
	play(t, setup{}, failBad(status.Error(codes.Unavailable, "no")), func(t *testing.T, r *rig) {
		items := make(chan string)
		var pool sync.WaitGroup
		for range 32 {
			pool.Go(func() {
				for item := range items {
					err := r.Invoke(t.Context(), charge, wrapperspb.String(item), new(wrapperspb.StringValue))
					assert.Equal(t, item == "good", err == nil, err)
				}
			})
		}
		for i := range 300 {
			item := "good"
			if i >= 50 && i < 250 {
				item = "bad"
			}
			items <- item
		}
		close(items)
		pool.Wait()
		assert.Less(t, time.Since(r.start), 7*90*sec, "one wait for each flight of bad items")
	})
}

func TestAHandlersOwnErrorsAreNoOutage(t *testing.T) {
	play(t, setup{}, failBad(errors.New("no such row")), func(t *testing.T, r *rig) {
		require.NoError(t, r.call(t.Context(), charge))
		for range 29 {
			require.ErrorContains(t, r.Invoke(t.Context(), charge, wrapperspb.String("bad"), new(wrapperspb.StringValue)), "no such row")
		}
		assert.Equal(t, 300*ms, time.Since(r.start))
	})
}
