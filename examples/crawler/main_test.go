package main

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

func TestCrawlIsWholeAndPolite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		w := newWeb()
		require.NoError(t, run(&out, w))
		assert.NotContains(t, out.String(), "skipped")

		for site, server := range w {
			arrivals, pages := server.Arrivals(), map[string]bool{}
			for i, a := range arrivals {
				if !a.Throttled {
					pages[a.Path] = true
				}
				switch {
				case i == 0:
				case arrivals[i-1].Throttled:
					assert.Equal(t, 2030*time.Millisecond, a.Time.Sub(arrivals[i-1].Time), "the latency, then Retry-After")
				case site == "strict.example":
					assert.GreaterOrEqual(t, a.Time.Sub(arrivals[i-1].Time), 200*time.Millisecond)
				default:
					assert.Equal(t, 200*time.Millisecond, a.Time.Sub(arrivals[i-1].Time), "another site's rest holds up nobody")
				}
			}
			assert.Len(t, pages, pagesPerSite, site)
		}
		assert.Contains(t, out.String(), "docs.example: 6 requests, 0 throttled\nstrict.example: 7 requests, 1 throttled\n")
	})
}

// A dying web has one site that refuses connections once it has served so many pages.
type dying struct {
	web
	site  string
	pages atomic.Int64
}

func (d *dying) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Host == d.site && d.pages.Add(-1) < 0 {
		d.web[d.site].Outage(time.Hour, transporttest.Unreachable)
	}
	return d.web.RoundTrip(req)
}

func TestCrawlEndsThoughASiteIsDead(t *testing.T) {
	for name, c := range map[string]struct {
		pages, skipped int
		within         time.Duration
	}{
		"it never answers": {0, 1, 10 * time.Second},
		"it dies half way": {2, pagesPerSite - 2, 10*time.Minute + 5*time.Second}, // MaxPause
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var out strings.Builder
				w, start := &dying{web: newWeb(), site: "docs.example"}, time.Now()
				w.pages.Store(int64(c.pages))
				require.NoError(t, run(&out, w))
				assert.Less(t, time.Since(start), c.within)
				assert.Equal(t, c.skipped, strings.Count(out.String(), "skipped https://docs.example"))
				assert.Len(t, w.web["blog.example"].Arrivals(), pagesPerSite)
			})
		})
	}
}
