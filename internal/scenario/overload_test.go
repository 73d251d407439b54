package scenario

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

// eachAt is each for a provider with the given latency, and a client with nothing set.
func eachAt(t *testing.T, latency time.Duration, kind Kind, check func(*testing.T, Figures)) {
	t.Helper()
	for _, s := range kind.Scenarios {
		inBubble(t, s.Name, func(t *testing.T) {
			f := s.Run(unconfigured(t), Conditions{Latency: latency})
			t.Log(f)
			check(t, f)
		})
	}
}

func TestOverloadedProviderIsKeptBusyWithCallsThatItCanAnswerInTime(t *testing.T) {
	eachAt(t, 100*time.Millisecond, Overloaded, func(t *testing.T, f Figures) { atLeast(t, "capacity used", f.Used, 0.9) })
}

func TestOverloadOfAnyShapeIsRiddenOut(t *testing.T) {
	eachAt(t, 100*time.Millisecond, OverloadedAnyhow, func(t *testing.T, f Figures) { atLeast(t, "capacity used", f.Used, 0.8) })
}

func TestPoolThatOverloadsAProviderLosesNoCall(t *testing.T) {
	eachAt(t, 100*time.Millisecond, OverloadedByAPool, func(t *testing.T, f Figures) {
		atLeast(t, "capacity used", f.Used, 0.85)
		atMost(t, "calls that failed", f.Failed, 0)
	})
}

func TestOverloadedEndpointLeavesAHealthyOneAlone(t *testing.T) {
	eachAt(t, 100*time.Millisecond, OverloadedNeighbour, func(t *testing.T, f Figures) {
		atLeast(t, "healthy calls that succeeded", f.Succeeded, 1)
		atLeast(t, "healthy calls that were prompt", f.Prompt, 0.99)
		atLeast(t, "capacity used", f.Used, 0.9)
	})
}

func TestLossesThatNoLimitHelpsWithCostNothing(t *testing.T) {
	bare := func(base http.RoundTripper) http.RoundTripper { return base }
	for _, kind := range Lossy {
		for _, s := range kind.Scenarios {
			t.Run(kind.Name+"/"+s.Name, func(t *testing.T) {
				var ours, theirs Figures
				conditions := Conditions{Latency: 5 * time.Second}
				synctest.Test(t, func(t *testing.T) { ours = s.Run(unconfigured(t), conditions) })
				synctest.Test(t, func(*testing.T) { theirs = s.Run(bare, conditions) })
				t.Logf("%v\nwith no client: %v", ours, theirs)
				atLeast(t, "calls served, over a plain client's", ours.Used/theirs.Used, 0.99)
			})
		}
	}
}
