package main

import (
	"net/http"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

// A network stands in for the real one, with a fake server for each provider.
type network map[string]*transporttest.Provider

func newNetwork() network { return network{primary: newProvider(nil), backup: newProvider(nil)} }

func newProvider(h http.Handler) *transporttest.Provider {
	return transporttest.New(transporttest.Config{
		Limit:   transporttest.Bucket(50, time.Second, 5),
		Latency: func() time.Duration { return 80 * time.Millisecond },
		Handler: h,
	})
}

// fail has the primary refuse connections between two times from now.
func (n network) fail(from, until time.Duration) {
	time.AfterFunc(from, func() { n[primary].Outage(until-from, transporttest.Unreachable) })
}

func (n network) RoundTrip(req *http.Request) (*http.Response, error) {
	return n[req.URL.Host].RoundTrip(req)
}
