package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"net/http"
	"regexp"
	"slices"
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
	cfg.Routes = maps.Clone(cfg.Routes)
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
	return h, h.addRoutes(stored)
}

// A routeHandler lets a ServeMux find a route. It is never served.
type routeHandler struct {
	http.Handler
	route *sched.Route
}

func (h *host) addRoutes(stored bool) error {
	if len(h.Routes) == 0 {
		return nil
	}
	mux := http.NewServeMux()
	for i, pattern := range slices.Sorted(maps.Keys(h.Routes)) {
		cfg := h.Routes[pattern]
		r := &sched.Route{Index: i, Pattern: pattern, Limit: meter.Limit(cfg.Limit), Cost: int64(cmp.Or(cfg.Cost, 1))}
		if err := cmp.Or(h.checkRoute(r, stored), register(mux, pattern, r)); err != nil {
			return fmt.Errorf("Routes[%q]: %w", pattern, err)
		}
		h.policy.Routes = append(h.policy.Routes, r)
	}
	// A miss is slow, as the mux looks for other methods to suggest. This fails
	// only if the user's own pattern matches everything already.
	_ = register(mux, "/", nil)
	h.policy.Match = func(subject any) *sched.Route {
		req := subject.(*http.Request)
		if req.Method == "" {
			req = &http.Request{Method: http.MethodGet, URL: req.URL}
		}
		found, pattern := mux.Handler(req)
		if r, ok := found.(*routeHandler); ok {
			return r.route
		}
		return h.policy.Route(pattern) // the mux would redirect to it, from an untidy path
	}
	return nil
}

func (h *host) checkRoute(r *sched.Route, stored bool) error {
	if err := sched.ValidateLimit(r.Limit, stored); err != nil {
		return err
	}
	method, _, _ := strings.Cut(r.Pattern, "/")
	cost := meter.Charge{Cost: r.Cost}
	switch {
	case method != "" && strings.TrimRight(method, " \t") == method || len(strings.Fields(method)) > 1:
		return errors.New(`the path must start with a slash, with no host before it, as in "POST /v1/charges"`)
	case method != strings.ToUpper(method):
		return errors.New(`the method would never match; write it in capitals, as in "POST /v1/charges"`)
	case strings.Contains(r.Pattern, "?"):
		return errors.New("a pattern cannot match a query; leave it out")
	case r.Cost < 0:
		return fmt.Errorf("Cost is %d; make it positive, or 0 for the default", r.Cost)
	case !r.Limit.Fits(cost) || h.KeyLimit == nil && !h.policy.Limit.Fits(cost):
		return fmt.Errorf("Cost %d could never pass the Limit; lower the cost or raise the burst", r.Cost)
	}
	return nil
}

// register adds a pattern to mux, which reports a bad one only by panicking.
func register(mux *http.ServeMux, pattern string, r *sched.Route) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%s; write a net/http ServeMux pattern that conflicts with no other",
				registeredAt.ReplaceAllString(fmt.Sprint(p), ""))
		}
	}()
	mux.Handle(pattern, &routeHandler{route: r})
	return nil
}

// registeredAt matches the source positions in the mux's complaints, which are ours.
var registeredAt = regexp.MustCompile(` \(registered at .*?\)`)

// WithKey sets the key whose allowance calls made with the context spend. It
// wins over Host.Key.
func WithKey(ctx context.Context, key string) context.Context {
	return sched.WithOptions(ctx, func(o *sched.Options) { o.Key, o.HasKey = key, true })
}

// KeyByHeader returns a Host.Key that gives each value of a request header its
// own allowance. Requests without the header share one.
func KeyByHeader(name string) func(*http.Request) string {
	name = http.CanonicalHeaderKey(name)
	return func(req *http.Request) string {
		if values := req.Header[name]; len(values) > 0 {
			return values[0]
		}
		return ""
	}
}

var seed = maphash.MakeSeed()

// sourceOf tells apart the calls that may spend different quotas: by credential,
// and by route, or else by method and first path segment.
func sourceOf(subject any, route string) learn.Source {
	req := subject.(*http.Request)
	kind := [2]string{route}
	if route == "" {
		first, _, _ := strings.Cut(strings.TrimPrefix(req.URL.Path, "/"), "/")
		kind = [2]string{cmp.Or(req.Method, http.MethodGet), first}
	}
	return learn.Source{Credential: header.Credential(req.Header), Kind: hash(kind[0], kind[1])}
}

func hash(parts ...string) (sum uint64) {
	for _, s := range parts {
		sum = 31*sum + maphash.String(seed, s)
	}
	return sum
}
