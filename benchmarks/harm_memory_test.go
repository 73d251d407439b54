package benchmarks

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/quotatest"
)

func init() {
	register("harm-memory-scopes", "Nothing configured; a million credentials and paths on one host", millionScopes)
	register("harm-memory-hosts", "Nothing configured; a million hosts that send quota headers", millionQuotas)
}

// firstOfQuota answers each call as the first to spend a quota of 100.
func firstOfQuota(spelling string, period time.Duration) roundTripFunc {
	write := quotatest.Named(spelling).Write
	return func(*http.Request) (*http.Response, error) {
		now := time.Now()
		h := http.Header{"Date": {now.UTC().Format(http.TimeFormat)}}
		write(h, quotatest.State{Now: now, Size: 100, Remaining: 99, Period: period, Reset: period})
		return &http.Response{StatusCode: http.StatusOK, Header: h, Body: http.NoBody}, nil
	}
}

// lockedForAnHour tells the calls for locked paths to wait, and accepts the rest.
func lockedForAnHour(req *http.Request) (*http.Response, error) {
	if !isLocked(req) {
		return emptyOK(req)
	}
	return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"3600"}}, Body: http.NoBody}, nil
}

func isLocked(req *http.Request) bool { return strings.HasSuffix(req.URL.Path, "/locked") }

// word spells n in letters, so that a path made of it does not look like an id.
func word(n int) string {
	return strings.Map(func(digit rune) rune { return digit - '0' + 'k' }, strconv.Itoa(n))
}

func millionScopes(t *testing.T, tab *table) {
	calls := func(path func(i int) string) func(context.Context, int) *http.Request {
		return func(ctx context.Context, i int) *http.Request {
			req := newRequest(ctx, http.MethodGet, providerURL+path(i), nil)
			req.Header.Set("Authorization", "Bearer sk_"+strconv.Itoa(i))
			return req
		}
	}
	heapOfGuesses(t, tab, "quota headers, paths with ids", firstOfQuota("GitHub", time.Hour), 2000,
		calls(func(i int) string { return "/v1/items/" + strconv.Itoa(i) }))
	heapOfGuesses(t, tab, "quota headers, paths with names", firstOfQuota("draft 7", time.Hour), 10_000,
		calls(func(i int) string { return "/" + word(i) + "/items" }))
	heapOfGuesses(t, tab, "one call in ten is told to wait an hour", roundTripFunc(lockedForAnHour), 2000,
		calls(func(i int) string {
			if i%10 == 0 {
				return "/" + word(i) + "/locked"
			}
			return "/" + word(i) + "/items"
		}))
}

func millionQuotas(t *testing.T, tab *table) {
	for _, tc := range []struct {
		spelling  string
		period    time.Duration
		perSecond time.Duration
	}{{"GitHub", time.Hour, 2000}, {"draft 7", time.Minute, 10_000}} {
		cell := fmt.Sprintf("%s, a quota for %v, %d new hosts a second", tc.spelling, tc.period, tc.perSecond)
		heapOfGuesses(t, tab, cell, firstOfQuota(tc.spelling, tc.period), tc.perSecond, func(ctx context.Context, i int) *http.Request {
			return newRequest(ctx, http.MethodGet, hostURL(i), nil)
		})
	}
}

// heapOfGuesses measures one cell. It counts failures too, since a client that refuses calls has little to remember.
func heapOfGuesses(t *testing.T, tab *table, cell string, base http.RoundTripper, perSecond time.Duration, request func(context.Context, int) *http.Request) {
	tab.cell(t, harmContenders, func(t *testing.T, c contender) {
		before := liveHeap()
		rt := c.build(t, setup{base: base})
		var healthy, succeeded float64
		peak, growth := heapOverAMillion(rt, before, perSecond, func(i int) {
			req := request(t.Context(), i)
			status := send(rt, req)
			if !isLocked(req) {
				healthy++
			}
			if status == http.StatusOK {
				succeeded++
			}
		})
		tab.row("Healthy calls that succeeded", percent, atLeast(0.995)).add(c.name, cell, succeeded/healthy)
		tab.row("Peak heap", size, under(64*mib)).add(c.name, cell, peak)
		tab.row(peakGrowth, size, under(mib)).add(c.name, cell, growth)
	})
}
