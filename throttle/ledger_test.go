package throttle_test

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/throttle"
)

// through returns a store that keeps nothing but the JSON in saved.
func through(saved *[]byte) storetest.Spend {
	return func(now time.Time, req throttle.Request) (reply throttle.Reply, err error) {
		var ledger throttle.Ledger
		if *saved != nil {
			if err := json.Unmarshal(*saved, &ledger); err != nil {
				return reply, err
			}
		}
		reply = ledger.Apply(now, req)
		*saved, err = json.Marshal(ledger)
		return reply, err
	}
}

func TestSavedLedgerConforms(t *testing.T) {
	storetest.Conform(t, 5, func(*testing.T) storetest.Spend { return through(new([]byte)) })
}

func TestLedgerFormat(t *testing.T) {
	var saved []byte
	storetest.WriteSample(t, through(&saved))
	indented, err := json.MarshalIndent(json.RawMessage(saved), "", "  ")
	require.NoError(t, err)
	storetest.Pinned(t, "testdata/ledger-current.json", string(indented)+"\n")

	for _, name := range []string{"ledger-v1.json", "ledger-current.json"} {
		golden, err := os.ReadFile("testdata/" + name)
		require.NoError(t, err)
		storetest.ReadSample(t, through(&golden))
	}
}

func TestLedgerRejectsWhatItCannotTrust(t *testing.T) {
	for data, want := range map[string]string{
		`null`:                               "damaged",
		`{}`:                                 "damaged",
		`[1]`:                                "damaged",
		`{"version":1,"scopes":{"":null}}`:   "damaged",
		`{"version":2,"scopes":"different"}`: "version 2",
		`{"version":1,"scopes":{"":{"rates":{"leaky/1s/0/":{"n":0}}}}}`: "damaged",
		`{"version":1,"scopes":{"":{"caps":{"daily/0s/0/":null}}}}`:     "damaged",
	} {
		assert.ErrorContains(t, json.Unmarshal([]byte(data), new(throttle.Ledger)), want, data)
	}
}

func TestLedgerAtRestKeepsNothing(t *testing.T) {
	var ledger throttle.Ledger
	storetest.WriteSample(t, func(now time.Time, req throttle.Request) (throttle.Reply, error) {
		return ledger.Apply(now, req), nil
	})
	end := time.Date(2027, time.February, 1, 0, 0, 0, 0, time.UTC)
	assert.Equal(t, end, ledger.Expires().UTC(), "the monthly cap lasts longest")

	ledger.Apply(end, throttle.Request{Member: "a", Scopes: []throttle.Scope{{}}, Calls: []throttle.Call{{Cost: 1}}})
	saved, err := json.Marshal(ledger)
	require.NoError(t, err)
	assert.JSONEq(t, `{"version":1}`, string(saved))
}

// A call that will not wait gets from a store just what it gets in memory.
func TestLedgerAnswersAsMemoryDoes(t *testing.T) {
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 0))
		n := 1 + r.IntN(20)
		kinds := []throttle.Limit{
			throttle.Leaky(n, time.Second), throttle.Token(n, time.Second, 3+r.IntN(20)), throttle.Window(n+2, time.Second),
		}
		limit := throttle.All(kinds[r.IntN(3)], kinds[r.IntN(3)].Of("tokens"))
		var ledger throttle.Ledger
		var memory meter.Meter
		var now time.Duration
		memory.SetLimit(now, meter.Unbox(limit))
		for step := range 200 {
			now += time.Duration(r.IntN(200_000)) * time.Microsecond
			call := throttle.Call{Cost: 1 + r.Int64N(2), Units: map[string]int64{"tokens": r.Int64N(4)}}
			charge := meter.Charge{Cost: call.Cost}.With("tokens", call.Units["tokens"])
			wait := memory.ReadyAt(now, meter.Charge{}, charge) - now
			if wait == 0 {
				memory.Spend(now, now, charge)
			}
			req := throttle.Request{Scopes: []throttle.Scope{{Limit: limit}}, Calls: []throttle.Call{call}}
			got := ledger.Apply(storetest.Sample.Add(now), req).Decisions[0]
			require.Equal(t, wait == 0, got.Granted, "seed %d, step %d", seed, step)
			require.InDelta(t, wait, got.Wait, float64(time.Microsecond), "seed %d, step %d", seed, step)
		}
	}
}

func TestRequestWithNoMemberLeavesNothingToStore(t *testing.T) {
	var l throttle.Ledger
	now := time.Now()
	l.Apply(now, throttle.Request{Scopes: []throttle.Scope{{Limit: throttle.Monthly(1, time.UTC)}}})
	assert.False(t, l.Expires().After(now))
}
