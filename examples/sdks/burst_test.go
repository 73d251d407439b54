package sdks_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const burstSize = 500

// limited returns a provider that enforces a limit for each Stripe account, or else over all calls.
func (v *vendor) limited(limit transporttest.Limit, latency time.Duration) *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		Rules:   []transporttest.Rule{{Limit: limit, Key: transport.KeyByHeader("Stripe-Account"), Headers: v.quota}},
		Latency: func() time.Duration { return latency },
		Handler: v.accepting(), Refusal: v.throttled, RetryAfter: v.hinted,
	})
}

func tally(p *transporttest.Provider) (accepted, throttled int) {
	arrivals := p.Arrivals()
	for _, a := range arrivals {
		if a.Throttled {
			throttled++
		}
	}
	return len(arrivals) - throttled, throttled
}

// burst makes all its calls at once, for the given number of Stripe accounts.
func (s *site) burst(v *vendor, accounts int) {
	call := s.write
	if v == goGitHub {
		call = s.read // GitHub allows 500 new issues in an hour
	}
	errs := make([]error, burstSize)
	var wg sync.WaitGroup
	for i := range burstSize {
		ctx := context.WithValue(s.t.Context(), connectedAccount{}, fmt.Sprint("acct_", i%accounts))
		wg.Go(func() { errs[i] = call(queue.WithMaxWait(ctx, time.Hour)) })
	}
	wg.Wait()
	for _, err := range errs {
		require.NoError(s.t, err)
	}
}

// Limits here are of the sizes that providers publish, so the clock is synctest's.
// Nothing has been learned beforehand: the calls that leave before the first
// answer comes are beyond any signal's help.
func TestBurstMeetsOnlyUnavoidable429s(t *testing.T) {
	t.Parallel()
	const minute = time.Minute
	for _, c := range []struct {
		vendor      *vendor
		limit       transporttest.Limit
		unavoidable int
		shortest    time.Duration // that the limit allows
	}{
		{stripeGo, transporttest.SlidingWindow(25, time.Second), 0, 20 * time.Second},
		// A quota is tested once before it holds a call for over 90 s.
		{goGitHub, transporttest.FixedWindow(200, minute), 1, 2 * minute},
		{openAIGo, transporttest.Bucket(200, minute, 200), 300, 90 * time.Second},
		{anthropicGo, transporttest.Bucket(50, minute, 50), 450, 9 * minute},
		// Slack says nothing until a 429, so each window in the time allowed may end in one.
		{slackGo, transporttest.FixedWindow(50, minute), 450 + 10, 9 * minute},
		{awsSQS, transporttest.Bucket(300, time.Second, 1), 0, 5 * time.Second / 3},
	} {
		bubble(t, c.vendor.name, func(t *testing.T) {
			server := c.vendor.limited(c.limit, 80*time.Millisecond)
			began := time.Now()
			inMemory(t, c.vendor, server).burst(c.vendor, 1)
			accepted, throttled := tally(server)
			t.Logf("%d throttled; took %v", throttled, time.Since(began))
			assert.Equal(t, burstSize, accepted)
			assert.LessOrEqual(t, throttled, c.unavoidable)
			assert.LessOrEqual(t, time.Since(began), c.shortest*115/100)
		})
	}
}

func TestBurstAfterOneAnswerMeetsOnlyThe429ThatTestsItsQuota(t *testing.T) {
	t.Parallel()
	for _, v := range []*vendor{openAIGo, anthropicGo} {
		bubble(t, v.name, func(t *testing.T) {
			server := v.limited(transporttest.Bucket(50, time.Minute, 50), 800*time.Millisecond)
			s := inMemory(t, v, server)
			require.NoError(t, s.write(t.Context()))
			s.burst(v, 1)
			_, throttled := tally(server)
			assert.Equal(t, 1, throttled, "the backlog is over 90 s")
		})
	}
}

// Over real sockets the limits are brief, and how calls bunch is up to the machine.
func TestBurstOnLoopback(t *testing.T) {
	t.Parallel()
	const allowed = 300
	limits := map[*vendor]transporttest.Limit{
		stripeGo:    transporttest.Bucket(25, time.Second, 25),
		goGitHub:    transporttest.FixedWindow(allowed, 2*time.Second),
		openAIGo:    transporttest.Bucket(allowed, 2*time.Second, allowed),
		anthropicGo: transporttest.Bucket(allowed, 2*time.Second, allowed),
		slackGo:     transporttest.FixedWindow(allowed, 2*time.Second),
		awsSQS:      transporttest.Bucket(allowed, time.Second, allowed),
	}
	eachVendor(t, func(t *testing.T, v *vendor) {
		server := v.limited(limits[v], 0)
		s := onLoopback(t, v, server)
		if v == slackGo {
			s.write = s.read // posts to one throttled channel would go a second apart
		}
		s.burst(v, 10)
		accepted, throttled := tally(server)
		t.Logf("%d throttled", throttled)
		assert.Equal(t, burstSize, accepted)
		assert.Less(t, throttled, allowed)
	})
}
