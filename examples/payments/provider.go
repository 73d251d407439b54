package main

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/sluice/sluice/transport/transporttest"
)

const (
	payHost    = "pay.example.com"
	searchHost = "search.example.com"

	failEvery = 5
)

// provider is a payment API and a search API, each with its own limit.
type provider struct {
	http.ServeMux
	pay, search *transporttest.Provider

	mu      sync.Mutex
	charged map[string]int // how often each order was charged
}

func newProvider() *provider {
	p := &provider{charged: map[string]int{}}
	latency := func() time.Duration { return 30 * time.Millisecond }
	p.pay = transporttest.New(transporttest.Config{
		Limit: transporttest.Bucket(25, time.Second, 8), RetryAfter: true, Latency: latency, Handler: http.HandlerFunc(p.charge),
	})
	p.search = transporttest.New(transporttest.Config{
		Limit: transporttest.Bucket(10, time.Second, 22), RetryAfter: true, Latency: latency,
	})
	p.Handle(payHost+"/", p.pay)
	p.Handle(searchHost+"/", p.search)
	return p
}

// charge always takes the money, but now and then a gateway loses the answer.
func (p *provider) charge(w http.ResponseWriter, r *http.Request) {
	order := r.FormValue("order")
	p.mu.Lock()
	defer p.mu.Unlock()
	p.charged[order]++
	if p.charged[order] == 1 && len(p.charged)%failEvery == 0 {
		w.WriteHeader(http.StatusBadGateway)
	}
}

func (p *provider) timesCharged(order string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.charged[order]
}

// A network returns a transport that takes every host's calls to one handler.
type network func(http.Handler) (base http.RoundTripper, disconnect func())

func onLoopback(h http.Handler) (http.RoundTripper, func()) {
	server := httptest.NewServer(h)
	return &http.Transport{
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
		},
	}, server.Close
}
