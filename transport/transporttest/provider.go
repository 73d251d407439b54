// Package transporttest provides a fake rate-limited provider for tests.
//
// A [Provider] enforces a limit, answers 429 beyond it, and records every
// arrival. Use it as an [http.RoundTripper] to stay in memory, which works
// under [testing/synctest], or as the [http.Handler] of a loopback server.
//
// It shares no arithmetic with the rest of Sluice, so that it can catch
// Sluice's mistakes.
package transporttest

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"
)

// Config describes a [Provider]. The zero Config answers every call at once
// with an empty 200.
type Config struct {
	// Limit is one allowance over all calls. A refused call spends none of it.
	Limit Limit

	// RetryAfter adds a Retry-After header to each 429, in whole seconds,
	// rounded up. Without it a 429 is bare.
	RetryAfter bool

	// Transit returns how long a call takes to reach the provider, and Latency
	// how long the provider then takes to answer, even with a 429. Nil means no
	// delay. Neither runs concurrently with itself or the other, so they may
	// share a seeded random source.
	Transit, Latency func() time.Duration

	// Headers may add to the headers of every answer, given the quota as the
	// call's arrival left it. Date is already set to the time of arrival.
	// Headers may run concurrently with itself.
	Headers func(http.Header, Quota)

	// Handler answers accepted calls, once their latency has passed. Like a real
	// server it also acts on a call whose caller has hung up since it arrived.
	// It can drop the connection by panicking with [http.ErrAbortHandler].
	// Nil means an empty 200.
	Handler http.Handler
}

// Arrival records one call that reached a [Provider].
type Arrival struct {
	Time               time.Time
	Method, Host, Path string
	Throttled          bool // refused by the limit or a ban, with a 429
}

// Provider is a fake rate-limited server. Goroutines may share it.
type Provider struct {
	cfg Config

	mu          sync.Mutex
	allowance   allowance
	bannedUntil time.Time
	arrivals    []Arrival
}

// New returns a Provider whose allowance is unspent.
func New(cfg Config) *Provider {
	p := &Provider{cfg: cfg}
	p.SetLimit(cfg.Limit)
	return p
}

// SetLimit replaces the limit. A bucket keeps its level and a window the calls
// it has counted. A limit of another kind starts unspent.
func (p *Provider) SetLimit(l Limit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.allowance.change(time.Now(), l)
}

// Ban refuses every call that arrives in the next d, whatever the limit says.
// It replaces an earlier ban, so Ban(0) lifts one.
func (p *Provider) Ban(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bannedUntil = time.Now().Add(d)
}

// Arrivals returns a copy of the record of all calls so far, oldest first.
func (p *Provider) Arrivals() []Arrival {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.arrivals)
}

// ServeHTTP answers one call. A call whose context ends in transit never arrives.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	sleep(ctx, p.draw(p.cfg.Transit))
	if ctx.Err() != nil {
		return
	}

	now, quota := p.arrive(r)
	throttled := quota.RetryAfter > 0
	w.Header().Set("Date", now.UTC().Format(http.TimeFormat))
	if throttled && p.cfg.RetryAfter {
		seconds := (quota.RetryAfter-1)/time.Second + 1
		w.Header().Set("Retry-After", strconv.FormatInt(int64(seconds), 10))
	}
	if p.cfg.Headers != nil {
		p.cfg.Headers(w.Header(), quota)
	}

	sleep(ctx, p.draw(p.cfg.Latency))
	switch {
	case throttled:
		http.Error(w, http.StatusText(http.StatusTooManyRequests), http.StatusTooManyRequests)
	case p.cfg.Handler != nil:
		p.cfg.Handler.ServeHTTP(w, r)
	}
}

// arrive judges a call, charges it if it is accepted, and records it.
func (p *Provider) arrive(r *http.Request) (time.Time, Quota) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	p.allowance.advance(now)
	wait := max(p.allowance.wait(), p.bannedUntil.Sub(now))
	if wait == 0 {
		p.allowance.spend()
	}
	p.arrivals = append(p.arrivals, Arrival{Time: now, Method: r.Method, Host: r.Host, Path: r.URL.Path, Throttled: wait > 0})
	quota := p.allowance.quota()
	quota.RetryAfter = wait
	return now, quota
}

func (p *Provider) draw(delay func() time.Duration) time.Duration {
	if delay == nil {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return delay()
}

// sleep returns after d, or as soon as ctx ends.
func sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}
