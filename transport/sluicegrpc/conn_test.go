package sluicegrpc_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestClosingTheConnectionReleasesACallThatWaits(t *testing.T) {
	forEachKind(t, setup{}, fail(exhaustedFor(time.Minute)), func(t *testing.T, r *rig, call kind) {
		time.AfterFunc(sec, func() { _ = r.Close() })
		_, err := call(t.Context(), r, charge)
		assert.Equal(t, codes.Canceled, status.Code(err))
		assert.Equal(t, sec, time.Since(r.start))
	})
}

func TestWaitForReadyOutlastsAnOutageAndThenKeepsToTheLimit(t *testing.T) {
	forEachKind(t, setup{host: transport.Host{Limit: throttle.Leaky(1, sec)}}, echo, func(t *testing.T, r *rig, call kind) {
		r.down.Store(true)
		time.AfterFunc(150*sec, func() { r.down.Store(false) })
		require.Error(t, r.call(t.Context(), charge))
		var all sync.WaitGroup
		for range 3 {
			all.Go(func() {
				_, err := call(t.Context(), r, charge, grpc.WaitForReady(true))
				assert.NoError(t, err)
			})
		}
		all.Wait()
		arrived := r.arrived()
		require.Len(t, arrived, 3)
		assert.Equal(t, 2*sec, arrived[2]-arrived[0])
	})
}
