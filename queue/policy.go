package queue

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pattern"
	"github.com/sluice/sluice/throttle"
)

const (
	defaultCapacity  = 10_000
	defaultMaxWait   = 90 * time.Second
	defaultMaxPause  = 10 * time.Minute
	defaultMaxQueues = 100_000
)

// A Policy is the settings that an [Engine] applies to a host. Fields that are not
// explained here are as in transport.Host, and any func may be nil.
type Policy struct {
	// Pattern is what the user called these settings. Wildcard says that they serve
	// any number of hosts, whose queues may be evicted.
	Pattern  string
	Wildcard bool
	// Fallback says that the user wrote no settings for the hosts that these serve.
	Fallback bool

	Limit, Overall        throttle.Limit
	Capacity, MaxInFlight int
	MaxWait, MaxPause     time.Duration
	NoLearning            bool
	MaxAttempts           int
	Backoff               func() backoff.BackOff
	KeyLimit              func(key string) throttle.Limit

	// Routes lists all that Match can return. These funcs are given [Call].Request.
	// Match is called under the queue's lock, and so must not run users' code.
	Routes   []*Route
	Match    func(request any) *Route
	Key      func(request any) string
	Estimate func(request any) map[string]int
	// Share returns what Key and Estimate are both given in place of a request, so that they can share work.
	Share func(request any) any

	// Protocol is for the protocol's own settings, which an attempt finds through [Call.Attempt].
	Protocol any

	prepared   bool
	routes     map[string]*Route // by canonical pattern
	hasCap     bool              // in Limit or a route
	ignoresKey bool              // so that a key meant for another host cannot multiply a cap
}

// A Route is a kind of call that has its own cost, limit and pauses.
type Route struct {
	Pattern string
	Limit   throttle.Limit
	Cost    int // at least 1
	Billed  bool

	canonical string
}

// Prepare readies p for an Engine, after which p must not change. Its error says
// which setting is invalid and how to fix it.
func (p *Policy) Prepare(hasStore bool) error {
	switch {
	case p.MaxWait < NoWait:
		return fmt.Errorf("MaxWait is %v; make it positive, queue.NoWait, or 0 for the default", p.MaxWait)
	case p.MaxPause < 0:
		return fmt.Errorf("MaxPause is %v; make it positive, or 0 for the default", p.MaxPause)
	case p.MaxAttempts < 0:
		return fmt.Errorf("MaxAttempts is %d; make it 1 for no retries, or 0 for the default", p.MaxAttempts)
	case p.Capacity < 0:
		return fmt.Errorf("Capacity is %d; make it positive, or 0 for the default", p.Capacity)
	case p.MaxInFlight < 0:
		return fmt.Errorf("MaxInFlight is %d; make it positive, or 0 for no limit", p.MaxInFlight)
	}
	if err := checkLimit(p.Limit, hasStore); err != nil {
		return err
	}
	if err := checkLimit(p.Overall, hasStore); err != nil {
		return fmt.Errorf("Overall: %w", err)
	}
	p.hasCap = meter.Unbox(p.Limit).HasCap()
	p.routes = make(map[string]*Route, len(p.Routes))
	for _, r := range p.Routes {
		if err := p.checkRoute(r, hasStore); err != nil {
			return fmt.Errorf("Routes[%q]: %w", r.Pattern, err)
		}
		r.canonical = pattern.Canonical(r.Pattern)
		p.routes[r.canonical] = r
		p.hasCap = p.hasCap || meter.Unbox(r.Limit).HasCap()
	}
	p.ignoresKey = p.hasCap && p.Key == nil && p.KeyLimit == nil
	p.prepared = true
	return nil
}

// checkPrepared returns an error if an Engine could not enforce p.
func (p *Policy) checkPrepared(hasStore bool) error {
	switch {
	case !p.prepared:
		return fmt.Errorf("sluice: Policy %q is not prepared; call its Prepare method, and check the error", p.Pattern)
	case (p.hasCap || meter.Unbox(p.Overall).HasCap()) && !hasStore:
		return fmt.Errorf("sluice: Policy %q has a Daily or Monthly cap, which needs EngineConfig.Store and cannot be in Total", p.Pattern)
	}
	return nil
}

func (p *Policy) checkRoute(r *Route, hasStore bool) error {
	if err := checkLimit(r.Limit, hasStore); err != nil {
		return err
	}
	cost := meter.Charge{Cost: int64(r.Cost)}
	switch {
	case r.Cost < 0:
		return fmt.Errorf("Cost is %d; make it positive, or 0 for the default", r.Cost)
	case !meter.Unbox(p.Overall).Fits(cost):
		return fmt.Errorf("Cost %d could never pass Overall; lower the cost or raise the burst", r.Cost)
	case !meter.Unbox(r.Limit).Fits(cost) || p.KeyLimit == nil && !meter.Unbox(p.Limit).Fits(cost):
		return fmt.Errorf("Cost %d could never pass the Limit; lower the cost or raise the burst", r.Cost)
	}
	return nil
}

func checkLimit(l throttle.Limit, hasStore bool) error {
	if err := meter.Unbox(l).Validate(); err != nil {
		return fmt.Errorf("Limit: %w", err)
	}
	if meter.Unbox(l).HasCap() && !hasStore {
		return errors.New("Limit: a restart would forget a Daily or Monthly cap; set Config.Store when calling New")
	}
	return nil
}

func (p *Policy) maxPause() time.Duration { return cmp.Or(p.MaxPause, defaultMaxPause) }

// maxWait returns the MaxWait of a call with these options.
func (p *Policy) maxWait(o *options) time.Duration {
	return cmp.Or(o.maxWait, p.MaxWait, defaultMaxWait)
}

// sameRoute returns p's route for the calls that r covers, or nil. r may be nil, or
// belong to an earlier policy.
func (p *Policy) sameRoute(r *Route) *Route {
	if r == nil {
		return nil
	}
	return p.routes[r.canonical]
}

func (p *Policy) match(request any) *Route {
	if p.Match == nil {
		return nil
	}
	return p.Match(request)
}

// keyOf returns the key whose allowance a request spends. It runs users' code.
func (p *Policy) keyOf(request any, o *options) string {
	switch {
	case p.ignoresKey:
		return ""
	case o.hasKey || p.Key == nil:
		return o.key
	}
	return p.Key(request)
}

// limitFor returns the limit of one key's queue. It runs users' code.
func (p *Policy) limitFor(key string, hasStore bool) (meter.Limit, error) {
	if err := p.checkPrepared(hasStore); err != nil {
		return meter.Limit{}, err
	}
	if p.KeyLimit == nil {
		return meter.Unbox(p.Limit), nil
	}
	l := p.KeyLimit(key)
	if meter.Unbox(l).IsZero() {
		return meter.Unbox(p.Limit), nil
	}
	if err := checkLimit(l, hasStore); err != nil {
		return meter.Limit{}, fmt.Errorf("sluice: host %q: KeyLimit returned a bad %w", p.Pattern, err)
	}
	if own := meter.Unbox(l); own.Adds {
		return meter.Unbox(p.Limit).With(own.Rules()...), nil
	}
	return meter.Unbox(l).WithCapsOf(meter.Unbox(p.Limit)), nil
}

// TakesThrottles reports whether a throttle of one of r's calls is about r alone, unless the
// downstream says otherwise. That is so if r has a limit of its own. r may be nil.
func (r *Route) TakesThrottles() bool { return r != nil && !meter.Unbox(r.Limit).IsZero() }

// name returns the pattern of r, or "" if r is nil.
func (r *Route) name() string {
	if r == nil {
		return ""
	}
	return r.Pattern
}
