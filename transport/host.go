package transport

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"net/http"
	"strings"

	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/internal/learn"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/sched"
)

// A host is a checked Host.
type host struct {
	Host
	policy sched.Policy
}

func newHost(cfg Host, stored bool) (*host, error) {
	h := &host{Host: cfg, policy: sched.Policy{
		Bounds:  sched.Bounds{Limit: meter.Limit(cfg.Limit), Capacity: cfg.Capacity, MaxInFlight: cfg.MaxInFlight},
		MaxWait: cfg.MaxWait, MaxPause: cfg.MaxPause, NoLearning: cfg.NoLearning,
	}}
	if cfg.KeyLimit != nil {
		h.policy.KeyLimit = func(key string) meter.Limit { return meter.Limit(cfg.KeyLimit(key)) }
	}
	switch {
	case cfg.MaxAttempts < 0:
		return nil, fmt.Errorf("MaxAttempts is %d; make it 1 for no retries, or 0 for the default", cfg.MaxAttempts)
	case cfg.AttemptTimeout < 0:
		return nil, fmt.Errorf("AttemptTimeout is %v; make it positive, or 0 for none", cfg.AttemptTimeout)
	case strings.ContainsFunc(cfg.IdempotencyHeader, func(r rune) bool { return r <= ' ' || r > '~' || r == ':' }):
		return nil, fmt.Errorf(`IdempotencyHeader %q is not a header name; write it like "Idempotency-Key"`, cfg.IdempotencyHeader)
	}
	if err := h.policy.Validate(stored); err != nil {
		return nil, err
	}
	if err := h.addRoutes(stored); err != nil {
		return nil, err
	}
	h.policy.Keyless = cfg.Key == nil && cfg.KeyLimit == nil && h.policy.HasCap()
	return h, nil
}

// keyOf returns the key whose allowance a request spends.
func (h *host) keyOf(req *http.Request, opts *sched.Options) string {
	switch {
	case h.policy.Keyless:
		return ""
	case opts.HasKey || h.Key == nil:
		return opts.Key
	}
	return h.Key(req)
}

// WithKey sets the key whose allowance calls made with the context spend. It
// wins over Host.Key. A host that has a Daily or Monthly cap, and neither Key nor
// KeyLimit, ignores it: a key that was meant for another host must not multiply a cap.
func WithKey(ctx context.Context, key string) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Key, o.HasKey = key, true })
}

// KeyByHeader returns a Host.Key that gives each value of a request header its
// own allowance. Requests without the header share one.
func KeyByHeader(name string) func(*http.Request) string {
	name = http.CanonicalHeaderKey(name)
	return func(req *http.Request) string { return headerValue(req, name) }
}

// headerValue is Header.Get but also finds a name that an SDK
// wrote straight into the map, in a letter case of its own.
func headerValue(req *http.Request, name string) string {
	if values := req.Header[name]; len(values) > 0 {
		return values[0]
	}
	for key, values := range req.Header {
		if len(key) == len(name) && len(values) > 0 && strings.EqualFold(key, name) {
			return values[0]
		}
	}
	return ""
}

var seed = maphash.MakeSeed()

// sourceOf tells apart the calls that may spend different quotas: by credential,
// and by route, or else by method and first path segment.
func sourceOf(subject any, route string) learn.Source {
	req := subject.(*http.Request)
	credential := header.Credential(req.Header)
	if route != "" {
		return learn.Source{Credential: credential, Kind: hash(route)}
	}
	first, _, _ := strings.Cut(strings.TrimPrefix(req.URL.Path, "/"), "/")
	return learn.Source{Credential: credential, Kind: hash(cmp.Or(req.Method, http.MethodGet), first)}
}

func hash(parts ...string) (sum uint64) {
	for _, s := range parts {
		sum = 31*sum + maphash.String(seed, s)
	}
	return sum
}
