package redisstore_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// midday returns a zone in which no day ends during a test.
func midday() *time.Location { return time.FixedZone("", (12-time.Now().UTC().Hour())*3600) }

// spender starts a process, and returns a func that makes n calls and counts those that pass.
func spender(t *testing.T, client *redis.Client, key string, h transport.Host) func(n int) int {
	t.Helper()
	tr, err := transport.New(transport.Config{
		Base: transporttest.New(transporttest.Config{}), Hosts: map[string]transport.Host{key: h},
		Store: redisstore.New(client, redisstore.Options{Timeout: time.Minute}),
	})
	require.NoError(t, err)
	return func(n int) (passed int) {
		for range n {
			resp, err := (&http.Client{Transport: tr}).Get("https://api.test/x/1")
			if err != nil {
				assert.ErrorContains(t, err, "spent cap")
				continue
			}
			resp.Body.Close()
			passed++
		}
		return passed
	}
}

func TestCapOutlivesARedisThatLosesItsData(t *testing.T) {
	server := testserver.StartRedis(t)
	client := connect(t, server.Addr)
	spend := spender(t, client, "api.test", transport.Host{Limit: throttle.Daily(100, midday())})

	assert.Equal(t, 30, spend(30))
	server.Restart()
	assert.Equal(t, 10, spend(10), "after a restart with no data")

	require.NoError(t, client.Save(t.Context()).Err())
	assert.Equal(t, 20, spend(20))
	server.Restart()
	assert.Equal(t, 40, spend(100), "after a restart from an old snapshot")

	require.NoError(t, client.FlushAll(t.Context()).Err())
	assert.Zero(t, spend(100))
}

func TestProcessesThatSpellACapDifferentlyShareIt(t *testing.T) {
	client, zone := connect(t, testserver.StartRedis(t).Addr), midday()
	on := func(pattern string) transport.Host {
		return transport.Host{Routes: map[string]transport.Route{pattern: {Limit: throttle.Daily(10, zone)}}}
	}
	a, b := spender(t, client, "api.test:443", on("/x/{id}")), spender(t, client, "api.test", on("/x/{item}"))
	assert.Equal(t, []int{3, 3, 3, 1, 0}, []int{a(3), b(3), a(3), b(3), a(3)})
}

// v1.golden has spent 2 of a daily cap, in a record that has no identity.
func TestFirstReleasesTallyIsCountedOnceAndRestored(t *testing.T) {
	client := connect(t, testserver.StartRedis(t).Addr)
	spend := load(t, client, "v1.golden")
	req := request(throttle.Daily(5, time.UTC), 1)
	for _, want := range []string{"3 false", "4 false", "4 true"} { // a loss holds the last call
		if want == "4 true" {
			spend = clocked(t, client)
		}
		reply, err := spend(storetest.Sample, req)
		require.NoError(t, err)
		assert.Equal(t, want, fmt.Sprint(reply.Tallies[0][0].Used, reply.Restored))
		req.Scopes[0].Seen = reply.Tallies[0]
	}
}
