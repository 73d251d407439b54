package sched

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Special values of MaxWait.
const (
	NoWait  time.Duration = -1
	Forever time.Duration = meter.Never
)

const (
	defaultCapacity  = 10_000
	defaultMaxWait   = 90 * time.Second
	defaultMaxPause  = 10 * time.Minute
	defaultMaxQueues = 100_000
)

// Bounds are what a queue and the total over all queues both have.
type Bounds struct {
	Limit                 meter.Limit
	Capacity, MaxInFlight int
}

// Validate names the field at fault and its mend.
func (b Bounds) Validate(hasStore bool) error {
	switch {
	case b.Capacity < 0:
		return fmt.Errorf("Capacity is %d; make it positive, or 0 for the default", b.Capacity)
	case b.MaxInFlight < 0:
		return fmt.Errorf("MaxInFlight is %d; make it positive, or 0 for no limit", b.MaxInFlight)
	}
	return ValidateLimit(b.Limit, hasStore)
}

// ValidateLimit says what is wrong with the field Limit, and its mend.
func ValidateLimit(l meter.Limit, hasStore bool) error {
	if err := l.Validate(); err != nil {
		return fmt.Errorf("Limit: %w", err)
	}
	if l.HasCap() && !hasStore {
		return errors.New("Limit: a restart would forget a Daily or Monthly cap; set Config.Store when calling New")
	}
	return nil
}

// A Policy is the settings of a queue. It does not change once in use.
type Policy struct {
	Bounds
	Pattern           string // what the user called these settings
	Wildcard          bool   // whether they serve any number of hosts
	MaxWait, MaxPause time.Duration
	NoLearning        bool
	Keyless           bool                         // every key spends one allowance
	KeyLimit          func(key string) meter.Limit // users' code; may be nil
	Routes            map[string]*Route            // by Route.Canonical
	Match             func(subject any) *Route     // nil if there are no Routes
}

// A Route is a kind of call with its own cost, limit and pauses.
type Route struct {
	Pattern   string
	Canonical string // the same for every spelling of Pattern
	Limit     meter.Limit
	Cost      int64
	Billed    bool // for the Set's user
}

func (r *Route) pattern() string {
	if r == nil {
		return ""
	}
	return r.Pattern
}

// Validate names the field at fault and its mend. It does not look at Routes.
func (p *Policy) Validate(hasStore bool) error {
	switch {
	case p.MaxWait < NoWait:
		return fmt.Errorf("MaxWait is %v; make it positive, queue.NoWait, or 0 for the default", p.MaxWait)
	case p.MaxPause < 0:
		return fmt.Errorf("MaxPause is %v; make it positive, or 0 for the default", p.MaxPause)
	}
	return p.Bounds.Validate(hasStore)
}

// HasCap reports whether the policy's own limit, or that of a route, has a cap.
func (p *Policy) HasCap() bool {
	for _, r := range p.Routes {
		if r.Limit.HasCap() {
			return true
		}
	}
	return p.Limit.HasCap()
}

func (p *Policy) maxPause() time.Duration { return cmp.Or(p.MaxPause, defaultMaxPause) }

// route returns the route that covers the same calls as r, which may be nil or
// belong to an earlier policy.
func (p *Policy) route(r *Route) *Route {
	if r == nil {
		return nil
	}
	return p.Routes[r.Canonical]
}

func (p *Policy) match(subject any) *Route {
	if p.Match == nil {
		return nil
	}
	return p.Match(subject)
}

// limitFor returns the limit of one key's queue. It runs users' code.
func (p *Policy) limitFor(key string, hasStore bool) (meter.Limit, error) {
	if p.KeyLimit != nil {
		if l := p.KeyLimit(key); !l.IsZero() {
			if err := ValidateLimit(l, hasStore); err != nil {
				return l, fmt.Errorf("sluice: host %q: KeyLimit returned a bad %w", p.Pattern, err)
			}
			return l, nil
		}
	}
	return p.Limit, nil
}
