package preset_test

import (
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
	"github.com/sluice/sluice/transport/transporttest"
)

// A bucket is an allowance that charges each call the same amount, and reports what is left.
type bucket struct {
	size, perSecond, charge int
	headers                 func(left int, full time.Duration) []string
}

func (b bucket) provider() *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		RetryAfter: true, Latency: func() time.Duration { return 300 * ms },
		Rules: []transporttest.Rule{{
			Limit:   transporttest.Bucket(b.perSecond, sec, b.size),
			Cost:    func(*http.Request) int { return b.charge },
			Headers: func(h http.Header, q transporttest.Quota) { maps.Copy(h, header(b.headers(q.Remaining, q.Reset))) },
		}},
	})
}

// The presets' units must be the ones that the providers' headers are read in.
func TestBurstIsHeldToAReportedBucket(t *testing.T) {
	prompt := chat("m", strings.Repeat("word", 2000))
	for _, c := range []struct {
		name   string
		host   transport.Host
		call   call
		bucket bucket
	}{
		{"OpenAI's tokens", preset.OpenAI(), prompt, bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left int, full time.Duration) []string {
			return []string{"x-ratelimit-limit-tokens: 30000", fmt.Sprint("x-ratelimit-remaining-tokens: ", left), fmt.Sprint("x-ratelimit-reset-tokens: ", full.Round(ms))}
		}}},
		{"OpenAI's project tokens", preset.OpenAI(), prompt, bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left int, full time.Duration) []string {
			return []string{"x-ratelimit-limit-project-tokens: 30000", fmt.Sprint("x-ratelimit-remaining-project-tokens: ", left), fmt.Sprint("x-ratelimit-reset-project-tokens: ", full.Round(ms))}
		}}},
		{"Anthropic's fast mode", preset.Anthropic(), prompt, bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left int, full time.Duration) []string {
			const name = "anthropic-fast-input-tokens-"
			return []string{name + "limit: 30000", fmt.Sprint(name, "remaining: ", left), name + "reset: " + time.Now().Add(full).UTC().Format(time.RFC3339)}
		}}},
		{"Anthropic's input tokens", preset.Anthropic(), prompt, bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left int, full time.Duration) []string {
			const name = "anthropic-ratelimit-input-tokens-"
			return []string{name + "limit: 30000", fmt.Sprint(name, "remaining: ", (left+500)/1000*1000), name + "reset: " + time.Now().Add(full).UTC().Format(time.RFC3339)}
		}}},
		{"Shopify's calls", preset.Shopify(), orders, bucket{size: 40, perSecond: 2, charge: 1, headers: func(left int, _ time.Duration) []string {
			return []string{fmt.Sprintf("X-Shopify-Shop-Api-Call-Limit: %d/40", 40-left)}
		}}},
	} {
		bubble(t, c.name, func(t *testing.T) {
			provider := c.bucket.provider()
			tr, err := transport.New(transport.Config{Base: provider, Hosts: map[string]transport.Host{"provider.test": c.host}})
			require.NoError(t, err)
			r := &rig{Transport: tr, t: t}
			const n = 200
			took := r.wait(c.call) + r.burst(n-1, func(int) call { return c.call })
			shortest := float64(n*c.bucket.charge-c.bucket.size) / float64(c.bucket.perSecond)
			assert.InEpsilon(t, shortest, took.Seconds(), 0.05)
			tests := 0
			if shortest > 90 {
				tests = 1 // a quota is tested before it holds a call that long
			}
			assert.Len(t, provider.Arrivals(), n+tests)
		})
	}
}
