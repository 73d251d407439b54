package storetest

import (
	"flag"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
)

var update = flag.Bool("update", false, "rewrite the golden files of the current format")

// Pinned checks what a store holds against the golden file of the current format.
func Pinned(t *testing.T, path, stored string) {
	t.Helper()
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(stored), 0o600))
	}
	golden, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, string(golden), stored, "If the format was meant to change, run the test with -update.")
}

// Sample is the time of the state that golden files hold.
var Sample = time.Date(2027, time.January, 15, 12, 0, 0, 0, time.UTC)

func sampleRequest(seq uint64, calls []throttle.Call) throttle.Request {
	return throttle.Request{Key: "api.example.com", Member: "a", Seq: seq, Calls: calls, Scopes: []throttle.Scope{
		{Limit: throttle.All(
			throttle.Token(10, sec, 1000).Of("tokens"), throttle.Window(2, 10*sec),
			throttle.Daily(5, time.UTC), throttle.Monthly(900, time.UTC).Of("tokens"),
		)},
		{Route: "GET /slow", Limit: throttle.Leaky(3, time.Minute)},
	}}
}

func sampleRefund(calls []throttle.Call) throttle.Request {
	req := sampleRequest(2, calls)
	req.Scopes[0].Settlements = []throttle.Settlement{{At: Sample, Unit: "tokens", Delta: -100}}
	return req
}

// WriteSample puts every kind of state into an empty store.
func WriteSample(t *testing.T, spend Spend) {
	t.Helper()
	_, err := spend(Sample, sampleRequest(1, slices.Concat(tokens(800, 0), routed(2))))
	require.NoError(t, err)
	req := sampleRefund(nil)
	req.Scopes[1].Pause, req.Notes = 5*sec, note("hold/5/0/0", "held", sec)
	_, err = spend(Sample, req)
	require.NoError(t, err)

	req = sampleRequest(3, ranked(1, routed(2)))
	req.Scopes = []throttle.Scope{{}, {Route: "GET /streams/{id}", Limit: throttle.InFlight(1)}}
	_, err = spend(Sample, req)
	require.NoError(t, err)
}

// ReadSample checks that a store carries on from what WriteSample once left.
func ReadSample(t *testing.T, spend Spend) {
	t.Helper()
	req := sampleRefund(slices.Concat(tokens(201, 0), hurried(1))) // a repeat, so it refunds nothing
	reply, err := spend(Sample.Add(sec), req)
	require.NoError(t, err)
	require.Equal(t, "1 capped 395h59m59s; 1 refused 9s; paused 4s on route", Describe(reply, 2))

	req = sampleRequest(1, slices.Concat(tokens(400, 0), routed(1)))
	req.Member = "b"
	req.Scopes[0].Limit = throttle.Token(10, sec, 1000).Of("tokens")
	reply, err = spend(Sample.Add(sec), req)
	require.NoError(t, err)
	require.Equal(t, "1 refused 9s; turn 38.99s on route; paused 4s on route", Describe(reply, 2))
	require.Equal(t, 2, reply.Members)
}
