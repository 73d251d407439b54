package preset_test

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// A bucket is a provider that charges each call the same amount, and reports what is left.
type bucket struct {
	size, perSecond, charge float64
	headers                 func(left float64, full time.Duration) []string

	mu        sync.Mutex
	used      float64
	at        time.Time
	throttled int
}

func (b *bucket) RoundTrip(*http.Request) (*http.Response, error) {
	defer time.Sleep(300 * ms)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used, b.at = max(0, b.used-time.Since(b.at).Seconds()*b.perSecond), time.Now()
	resp := &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("{}"))}
	headers := []string{"Date: " + b.at.UTC().Format(http.TimeFormat)}
	if over := b.used + b.charge - b.size; over > 1e-6 {
		b.throttled++
		resp.StatusCode, headers = 429, append(headers, fmt.Sprint("Retry-After: ", math.Ceil(over/b.perSecond)))
	} else {
		b.used += b.charge
	}
	resp.Header = header(append(headers, b.headers(b.size-b.used, time.Duration(b.used/b.perSecond*float64(sec)))...))
	return resp, nil
}

// The presets' units must be the ones that the providers' headers are read in.
func TestBurstIsHeldToAReportedBucket(t *testing.T) {
	prompt := chat("m", strings.Repeat("word", 2000))
	for _, c := range []struct {
		name     string
		host     transport.Host
		call     call
		provider *bucket
	}{
		{"OpenAI's tokens", preset.OpenAI(), prompt, &bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left float64, full time.Duration) []string {
			return []string{"x-ratelimit-limit-tokens: 30000", fmt.Sprint("x-ratelimit-remaining-tokens: ", int(left)), fmt.Sprint("x-ratelimit-reset-tokens: ", full.Round(ms))}
		}}},
		{"OpenAI's project tokens", preset.OpenAI(), prompt, &bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left float64, full time.Duration) []string {
			return []string{"x-ratelimit-limit-project-tokens: 30000", fmt.Sprint("x-ratelimit-remaining-project-tokens: ", int(left)), fmt.Sprint("x-ratelimit-reset-project-tokens: ", full.Round(ms))}
		}}},
		{"Anthropic's fast mode", preset.Anthropic(), prompt, &bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left float64, full time.Duration) []string {
			const name = "anthropic-fast-input-tokens-"
			return []string{name + "limit: 30000", fmt.Sprint(name, "remaining: ", int(left)), name + "reset: " + time.Now().Add(full).UTC().Format(time.RFC3339)}
		}}},
		{"Anthropic's input tokens", preset.Anthropic(), prompt, &bucket{size: 30_000, perSecond: 500, charge: 2000, headers: func(left float64, full time.Duration) []string {
			const name = "anthropic-ratelimit-input-tokens-"
			return []string{name + "limit: 30000", fmt.Sprint(name, "remaining: ", int(math.Round(left/1000)*1000)), name + "reset: " + time.Now().Add(full).UTC().Format(time.RFC3339)}
		}}},
		{"Shopify's calls", preset.Shopify(), orders, &bucket{size: 40, perSecond: 2, charge: 1, headers: func(left float64, _ time.Duration) []string {
			return []string{fmt.Sprintf("X-Shopify-Shop-Api-Call-Limit: %d/40", 40-int(left))}
		}}},
	} {
		bubble(t, c.name, func(t *testing.T) {
			tr, err := transport.New(transport.Config{Base: c.provider, Hosts: map[string]transport.Host{"provider.test": c.host}})
			require.NoError(t, err)
			r := &rig{Transport: tr, t: t}
			const n = 200
			took := r.wait(c.call) + r.burst(n-1, func(int) call { return c.call })
			shortest := (n*c.provider.charge - c.provider.size) / c.provider.perSecond
			assert.InEpsilon(t, shortest, took.Seconds(), 0.05)
			tests := 0
			if shortest > 90 {
				tests = 1 // a quota is tested before it holds a call that long
			}
			assert.Equal(t, tests, c.provider.throttled)
		})
	}
}
