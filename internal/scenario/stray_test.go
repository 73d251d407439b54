package scenario

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

func TestStrayThrottlesLeaveARealLimitInUse(t *testing.T) {
	const perSecond, span, runs = 30, 2 * time.Minute, 3
	withStore := func(t *testing.T) Client { return sluiceWith(t, transport.Config{Store: memstore.New()}) }
	for _, c := range []struct {
		client   func(*testing.T) Client
		name     string
		counted  algorithm
		hint     bool
		noise    float64
		leastUse float64
	}{
		{unconfigured, "a bucket", bucket, true, 0.01, 0.95},
		{unconfigured, "a bucket", bucket, true, 0.05, 0.9},
		{unconfigured, "a window", fixedWindow, true, 0.05, 0.75},
		{unconfigured, "a bucket", bucket, false, 0.03, 0.85},
		{withStore, "a bucket, with a store", bucket, true, 0.05, 0.9},
	} {
		t.Run(fmt.Sprintf("%s, hint %t, noise %v", c.name, c.hint, c.noise), func(t *testing.T) {
			served := 0
			for seed := range uint64(runs) {
				synctest.Test(t, func(t *testing.T) {
					r := newRun(c.client(t), Conditions{Seed: seed})
					r.provide(r.noise(c.noise), limit{algorithm: c.counted, size: perSecond, period: time.Second, hint: c.hint}.rule())
					r.pool(16, span, func(i int) request { return request{role: limited, target: withID("GET /v1/items", i)} })
					allServed(t, r)
					served += len(r.calls)
				})
			}
			atLeast(t, "share of the allowance used", float64(served)/(runs*perSecond*span.Seconds()), c.leastUse)
		})
	}
}

func TestAJobThatStartsInASpentWindowSoonFindsItsRate(t *testing.T) {
	const seed = 30 // its first throttles come in two episodes, and so measure a rate of one a second
	calls := make([]int, 5)
	for i := range calls { // backoff is random, and a few runs in a hundred climb slowly all the same
		synctest.Test(t, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{Seed: seed})
			r.provide(limit{algorithm: fixedWindow, size: 1000, period: 10 * time.Second, per: perResource, spent: 999}.rule())
			r.pool(32, 30*time.Second, func(i int) request {
				return request{role: limited, target: withID("GET /v1/items", rand.New(rand.NewPCG(seed, uint64(i))).IntN(10))}
			})
			calls[i] = len(r.wait())
		})
	}
	slices.Sort(calls)
	atLeast(t, "calls in the median run", calls[len(calls)/2], 3000)
}

func TestOneHintDoesNotHideALimitThatGivesNone(t *testing.T) {
	inBubble(t, "", func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		hint := r.during(20*time.Second, 20400*time.Millisecond, refuse(http.StatusTooManyRequests, time.Second))
		r.provide(hint, limit{algorithm: bucket, size: 3, period: time.Second}.rule())
		r.pool(16, 10*time.Minute, func(i int) request { return request{role: limited, target: withID("GET /v1/items", i)} })
		atMost(t, "throttles", r.figures().Throttled, 80)
	})
}
