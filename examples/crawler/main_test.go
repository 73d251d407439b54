package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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
