package memstore

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
)

func TestKeysCountApartAndOnlyExpiredOnesAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := New()
		granted := func(key string, per time.Duration) bool {
			reply, err := store.Spend(t.Context(), throttle.Request{
				Key: key, Scopes: []throttle.Scope{{Limit: throttle.Window(1, per)}}, Calls: []throttle.Call{{Cost: 1}},
			})
			require.NoError(t, err)
			return reply.Decisions[0].Granted
		}
		require.True(t, granted("kept", time.Hour))
		for i := range 1000 {
			require.True(t, granted(fmt.Sprint(i), time.Second))
			time.Sleep(time.Second)
		}
		assert.False(t, granted("kept", time.Hour))
		assert.Less(t, len(store.ledgers), 200)
	})
}
