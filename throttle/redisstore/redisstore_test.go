package redisstore_test

import (
	"context"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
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
func clocked(t *testing.T, client redis.UniversalClient) storetest.Spend {
	t.Helper()
	flush := func(ctx context.Context, node *redis.Client) error { return node.FlushAll(ctx).Err() }
	if cluster, ok := client.(*redis.ClusterClient); ok {
		require.NoError(t, cluster.ForEachMaster(t.Context(), flush))
	} else {
		require.NoError(t, client.FlushAll(t.Context()).Err())
	}
	store, clock := redisstore.New(client, redisstore.Options{}), new(time.Time)
	store.UseClock(clock)
	return func(now time.Time, req throttle.Request) (throttle.Reply, error) {
		*clock = now
		return store.Spend(t.Context(), req)
	}
}

var seeds = flag.Int("seeds", 25, "how many runs of random traffic to compare with a Ledger")

func TestConforms(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	storetest.Conform(t, *seeds, func(t *testing.T) storetest.Spend { return clocked(t, client) })
}

func TestClusterConforms(t *testing.T) {
	t.Parallel()
	cluster := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{testserver.StartRedisCluster(t)[0].Addr}})
	t.Cleanup(func() { _ = cluster.Close() })
	storetest.Conform(t, *seeds/5, func(t *testing.T) storetest.Spend { return clocked(t, cluster) })
}

func TestValkeyConforms(t *testing.T) {
	t.Parallel()
	client := connect(t, testserver.StartValkey(t).Addr)
	storetest.Conform(t, *seeds/5, func(t *testing.T) storetest.Spend { return clocked(t, client) })
}

func request(limit throttle.Limit, calls int) throttle.Request {
	return throttle.Request{
		Key: "api.example.com", Member: "a", Scopes: []throttle.Scope{{Limit: limit}},
		Calls: slices.Repeat([]throttle.Call{{Cost: 1}}, calls),
	}
}

// Past a thousand entries a window's log joins some, which random traffic never reaches.
func TestLongWindowConformsAndStaysBounded(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	spend := clocked(t, client)
	var ledger throttle.Ledger
	for i := range 1800 {
		now := storetest.Sample.Add(time.Duration(i) * 700 * time.Microsecond)
		req := request(throttle.Window(2500, time.Second), 2)
		req.Seq = uint64(i)
		if i%7 == 0 {
			req.Scopes[0].Settlements = []throttle.Settlement{{At: now.Add(-time.Duration(i%500) * 700 * time.Microsecond), Delta: -1}}
		}
		got, err := spend(now, req)
		require.NoError(t, err)
		require.Equal(t, ledger.Apply(now, req), got, "step %d", i)
	}
	assert.Less(t, client.HLen(t.Context(), "sluice:{v1:api.example.com}:scope:").Val(), int64(1300))
}

func TestEveryKeyExpiresAndNoLimitWritesNone(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	store := redisstore.New(client, redisstore.Options{})
	_, err := store.Spend(t.Context(), request(throttle.Limit{}, 3))
	require.NoError(t, err)
	assert.Zero(t, client.DBSize(t.Context()).Val())

	req := request(throttle.All(throttle.Window(5, time.Hour), throttle.Leaky(1, time.Minute)), 3)
	req.Scopes[0].Settlements = []throttle.Settlement{{Delta: -1}}
	_, err = store.Spend(t.Context(), req)
	require.NoError(t, err)
	for key, life := range map[string]time.Duration{"scope:": time.Hour, "settled:a": 5 * time.Minute, "members": 11 * time.Second, "shares": 11 * time.Second} {
		ttl := client.PTTL(t.Context(), "sluice:{v1:api.example.com}:"+key).Val()
		assert.Positive(t, ttl, key)
		assert.LessOrEqual(t, ttl, life+time.Millisecond, key)
	}
	assert.EqualValues(t, 4, client.DBSize(t.Context()).Val())
}

// The first release drops a member that has gone, and leaves its share.
func TestSharesOfDroppedMembersKeepNoNewcomerOut(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	spend := clocked(t, client)
	const shares = "sluice:{v1:api.example.com}:shares"
	hasShare := func(member string) bool {
		req := request(throttle.Leaky(1, time.Second), 0)
		req.Member = member
		reply, err := spend(storetest.Sample, req)
		require.NoError(t, err)
		return !reply.NoShare
	}
	require.True(t, hasShare("a"))
	require.NoError(t, client.ZAdd(t.Context(), shares, redis.Z{Score: 20, Member: "gone"}).Err())
	require.False(t, hasShare("b"))
	require.True(t, hasShare("a"))
	assert.True(t, hasShare("b"))
	assert.Equal(t, []string{"a", "b"}, client.ZRange(t.Context(), shares, 0, -1).Val())
}

func TestPrefixesKeepAllowancesApart(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	var got []bool
	for _, prefix := range []string{"", "live", "{live}", "live", "sluice"} {
		reply, err := redisstore.New(client, redisstore.Options{Prefix: prefix}).Spend(t.Context(), request(throttle.Window(1, time.Hour), 1))
		require.NoError(t, err)
		got = append(got, reply.Decisions[0].Granted)
	}
	assert.Equal(t, []bool{true, true, true, false, false}, got)
}

func TestBrokenStateIsAnErrorAndNoFreshAllowance(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	store := redisstore.New(client, redisstore.Options{})
	const key = "sluice:{v1:api.example.com}:scope:"
	for _, state := range []string{"", "junk", "\x80", "\xc0", "\xc2", "\x85\xa5clo"} {
		require.NoError(t, client.HSet(t.Context(), key, "state", state).Err())
		_, err := store.Spend(t.Context(), request(throttle.Daily(1, time.UTC), 1))
		assert.ErrorContains(t, err, "redisstore: ", "%q", state)
		assert.Equal(t, state, client.HGet(t.Context(), key, "state").Val())
	}
}

func TestFullRedisGrantsNothing(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	require.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	_, err := redisstore.New(client, redisstore.Options{}).Spend(t.Context(), request(throttle.Daily(1, time.UTC), 1))
	assert.ErrorContains(t, err, "OOM")
}

func TestABanOnTheHostIsStoredAsAPauseOnlyForTheFirstRelease(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	spend := clocked(t, client)
	// send returns the pause that this release reports, and the one that the first would read.
	send := func(pause time.Duration, notes ...throttle.Note) [2]time.Duration {
		req := request(throttle.Window(9, time.Hour), 1)
		req.Scopes[0].Pause, req.Notes = pause, notes
		reply, err := spend(storetest.Sample, req)
		require.NoError(t, err)
		until, err := client.Eval(t.Context(), "return cmsgpack.unpack(redis.call('HGET', KEYS[1], 'state')).paused", []string{"sluice:{v1:api.example.com}:scope:"}).Int64()
		require.NoError(t, err)
		return [2]time.Duration{reply.Paused[0], max(0, time.UnixMicro(until).Sub(storetest.Sample))}
	}
	const sec = time.Second
	assert.Equal(t, [2]time.Duration{0, 0}, send(0, throttle.Note{Name: "hold/4/7/0", Value: "held", Life: 9 * sec}))
	assert.Equal(t, [2]time.Duration{0, 9 * sec}, send(0, throttle.Note{Name: "hold/5/0/0", Value: "held", Life: 9 * sec}))
	assert.Equal(t, [2]time.Duration{2 * sec, 9 * sec}, send(2*sec))
	assert.Equal(t, [2]time.Duration{2 * sec, 2 * sec}, send(0, throttle.Note{Name: "hold/5/0/0", Value: "cleared", Life: 9 * sec}))
}
