package main

import (
	"fmt"
	"net/http"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

const pagesPerSite = 6

// The last of the sites takes only four pages in two seconds, and says so with a 429.
var sites = []string{"blog.example", "docs.example", "strict.example"}

// A web stands in for the network, with a fake server for each site.
type web map[string]*transporttest.Provider

func newWeb() web {
	w := web{}
	for i, site := range sites {
		cfg := transporttest.Config{Handler: http.HandlerFunc(page), Latency: func() time.Duration { return 30 * time.Millisecond }}
		if i == len(sites)-1 {
			cfg.Limit, cfg.RetryAfter = transporttest.SlidingWindow(4, 2*time.Second), true
		}
		w[site] = transporttest.New(cfg)
	}
	return w
}

func (w web) RoundTrip(req *http.Request) (*http.Response, error) {
	return w[req.URL.Host].RoundTrip(req)
}

// page links to every page of its own site, and to the first of every other.
func page(w http.ResponseWriter, r *http.Request) {
	for n := range pagesPerSite {
		fmt.Fprintf(w, "https://%s/%d\n", r.Host, n)
	}
	for _, site := range sites {
		fmt.Fprintf(w, "https://%s/0\n", site)
	}
}
