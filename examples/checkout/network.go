package main

import (
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

// A network stands in for the real one, with a fake server for each provider.
type network struct {
	providers map[string]*transporttest.Provider

	fault       func(*http.Request) (*http.Response, error) // answers for the primary while that is down
	from, until time.Time
}

func newNetwork() *network {
	cfg := transporttest.Config{
		Limit:   transporttest.Bucket(50, time.Second, 5),
		Latency: func() time.Duration { return 80 * time.Millisecond },
	}
	return &network{providers: map[string]*transporttest.Provider{primary: transporttest.New(cfg), backup: transporttest.New(cfg)}}
}

// fail takes the primary down between two times from now. Call it before any request.
func (n *network) fail(from, until time.Duration, fault func(*http.Request) (*http.Response, error)) {
	n.fault, n.from, n.until = fault, time.Now().Add(from), time.Now().Add(until)
}

func (n *network) RoundTrip(req *http.Request) (*http.Response, error) {
	now := time.Now()
	if req.URL.Host == primary && now.After(n.from) && now.Before(n.until) {
		return n.fault(req)
	}
	return n.providers[req.URL.Host].RoundTrip(req)
}

func refuseConnection(req *http.Request) (*http.Response, error) {
	_ = req.Body.Close()
	return nil, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
}
