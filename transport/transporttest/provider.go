// Package transporttest provides a fake rate-limited provider for tests.
//
// A [Provider] enforces limits on calls, tokens or concurrency, answers 429 beyond
// them, plays bans and outages, and records every arrival. Use it as an
// [http.RoundTripper] to stay in memory, which works under [testing/synctest], or
// as the [http.Handler] of a loopback server.
//
// It shares no arithmetic with the rest of Sluice, so that it can catch
// Sluice's mistakes.
package transporttest

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"time"
)

// Config describes a [Provider]. The zero Config answers every call at once
// with an empty 200.
type Config struct {
	// Limit is one allowance over all calls. A refused call spends none of it.
	Limit Limit

	// Rules are further allowances: for each credential, for some paths, or in tokens.
	// A call has to fit Limit and every rule that covers it, and otherwise spends nothing.
	Rules []Rule

	// RetryAfter adds a Retry-After header to each 429, in whole seconds,
	// rounded up. Without it a 429 is bare.
	RetryAfter bool

	// Transit returns how long a call takes to reach the provider, and Latency
	// how long the provider then takes to answer, even with a 429. Nil means no
	// delay. Neither runs concurrently with itself or the other, so they may
	// share a seeded random source.
	Transit, Latency func() time.Duration

	// Headers may add to the headers of every answer outside an outage, given Limit's
	// quota as the call's arrival left it. Date is already set to the time of arrival.
	// Headers may run concurrently with itself. See [QuotaHeaders].
	Headers func(http.Header, Quota)

	// Handler answers accepted calls, once their latency has passed. Like a real
	// server it also acts on a call whose caller has hung up since it arrived.
	// It can drop the connection by panicking with [http.ErrAbortHandler].
	// Nil means an empty 200.
	Handler http.Handler

	// Refusal answers the calls that a limit or a ban refuses, for a provider that says
	// so in its own way. Nil means a 429 in plain text.
	Refusal http.Handler
}

// Arrival records one call that reached a [Provider].
type Arrival struct {
	Time               time.Time
	Method, Host, Path string
	Throttled          bool // refused by a limit or a ban
}

// Call is an [Arrival] with its query and headers.
type Call struct {
	Arrival
	RawQuery string
	Header   http.Header
	Failed   bool // it met an outage
}

// Provider is a fake rate-limited server. Goroutines may share it.
type Provider struct {
	cfg   Config
	rules []*rule // mu guards their allowances

	mu          sync.Mutex
	allowance   allowance
	bannedUntil time.Time
	outage      outage
	calls       []Call
}

// New returns a Provider whose allowances are unspent. It panics if a Rule's Route is not a valid pattern.
func New(cfg Config) *Provider {
	p := &Provider{cfg: cfg}
	for _, r := range cfg.Rules {
		p.rules = append(p.rules, newRule(r))
	}
	p.SetLimit(cfg.Limit)
	return p
}

// SetLimit replaces Config.Limit. A bucket keeps its level and a window the calls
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
	arrivals := slices.Grow([]Arrival(nil), len(p.calls))
	for _, c := range p.calls {
		arrivals = append(arrivals, c.Arrival)
	}
	return arrivals
}

// Calls is [Provider.Arrivals] with each call's query and headers.
func (p *Provider) Calls() []Call {
	p.mu.Lock()
	defer p.mu.Unlock()
	calls := slices.Clone(p.calls)
	for i := range calls {
		calls[i].Header = calls[i].Header.Clone()
	}
	return calls
}

// ServeHTTP answers one call. A call whose context ends in transit never arrives.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := p.answer(w, r)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
}

// answer answers one call, or returns the error of a connection that fails.
func (p *Provider) answer(w http.ResponseWriter, r *http.Request) error {
	ctx := r.Context()
	sleep(ctx, p.draw(p.cfg.Transit))
	if ctx.Err() != nil {
		return nil
	}
	down := p.meetOutage(r)
	if down != nil {
		return down.answer(ctx, w, p.draw(p.cfg.Latency))
	}
	claims, err := p.claimsOf(r)
	if err != nil {
		return err
	}

	now, wait := p.arrive(r, claims)
	if wait == 0 {
		defer p.finish(claims)
	}
	w.Header().Set("Date", now.UTC().Format(http.TimeFormat))
	if wait > 0 && p.cfg.RetryAfter {
		w.Header().Set("Retry-After", wholeSeconds(wait))
	}
	for _, c := range claims {
		if c.headers != nil {
			c.headers(w.Header(), c.quota)
		}
	}

	sleep(ctx, p.draw(p.cfg.Latency))
	switch {
	case wait > 0 && p.cfg.Refusal != nil:
		p.cfg.Refusal.ServeHTTP(w, r)
	case wait > 0:
		http.Error(w, http.StatusText(http.StatusTooManyRequests), http.StatusTooManyRequests)
	case p.cfg.Handler != nil:
		p.cfg.Handler.ServeHTTP(w, r)
	}
	return nil
}

// arrive judges a call, charges it if it is accepted, records it, and sets each claim's
// quota. It returns how long the call would have had to wait.
func (p *Provider) arrive(r *http.Request, claims []claim) (now time.Time, wait time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now = time.Now()
	wait = p.bannedUntil.Sub(now)
	for _, c := range claims {
		c.allowance.advance(now)
		wait = max(wait, c.allowance.wait(c.cost))
	}
	for i, c := range claims {
		if wait == 0 {
			c.allowance.spend(c.cost)
		}
		claims[i].quota = c.allowance.quota(wait)
	}
	p.record(now, r).Throttled = wait > 0
	return now, wait
}

// finish notes that an accepted call is no longer in flight.
func (p *Provider) finish(claims []claim) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range claims {
		c.allowance.running -= c.cost
	}
}

// record adds a call to the record, and returns its entry. It needs p.mu.
func (p *Provider) record(now time.Time, r *http.Request) *Call {
	c := Call{Arrival: Arrival{Time: now, Method: r.Method, Host: r.Host, Path: r.URL.Path}, RawQuery: r.URL.RawQuery}
	if len(r.Header) > 0 {
		c.Header = r.Header.Clone()
	}
	p.calls = append(p.calls, c)
	return &p.calls[len(p.calls)-1]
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
