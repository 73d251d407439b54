package redisstore_test

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
)

func connect(tb testing.TB, addr string) *redis.Client {
	tb.Helper()
	client := redis.NewClient(&redis.Options{Addr: addr})
	tb.Cleanup(func() { _ = client.Close() })
	return client
}

// clocked empties Redis, and returns a store in it that goes by the test's clock.
func clocked(t *testing.T, client *redis.Client) storetest.Spend {
	t.Helper()
	require.NoError(t, client.FlushAll(t.Context()).Err())
	store := redisstore.New(client, redisstore.Options{})
	store.UseClock()
	return func(now time.Time, req throttle.Request) (throttle.Reply, error) {
		require.NoError(t, client.Set(t.Context(), "clock", now.UnixMicro(), 0).Err())
		return store.Spend(t.Context(), req)
	}
}

func TestConforms(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	storetest.Conform(t, 300, func(t *testing.T) storetest.Spend { return clocked(t, client) })
}
