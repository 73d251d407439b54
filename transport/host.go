package transport

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/sluice/sluice/internal/classifier"
	"github.com/sluice/sluice/internal/memo"
	"github.com/sluice/sluice/queue"
)

// newPolicy checks a host's settings, and returns them as the engine needs them.
func newPolicy(h Host, hasStore bool) (*queue.Policy, error) {
	switch {
	case h.AttemptTimeout < 0:
		return nil, fmt.Errorf("AttemptTimeout is %v; make it positive, or 0 for none", h.AttemptTimeout)
	case strings.ContainsFunc(h.IdempotencyHeader, func(r rune) bool { return r <= ' ' || r > '~' || r == ':' }):
		return nil, fmt.Errorf(`IdempotencyHeader %q is not a header name; write it like "Idempotency-Key"`, h.IdempotencyHeader)
	}
	h.mayObject, h.Idempotent = classifier.MayObject(h.Classify), sparingBody(h.Idempotent)
	p := &queue.Policy{
		Limit: h.Limit, Overall: h.Overall, Capacity: h.Capacity, MaxInFlight: h.MaxInFlight, MaxWait: h.MaxWait, MaxPause: h.MaxPause,
		NoLearning: h.NoLearning, MaxAttempts: h.MaxAttempts, Backoff: h.Backoff, KeyLimit: h.KeyLimit,
		Key: forEngine(sparingBody(h.Key)), Estimate: forEngine(sparingBody(h.Estimate)), Protocol: &h,
	}
	if h.Key != nil && h.Estimate != nil {
		p.Share = withMemo
	}
	if len(h.Routes) > 0 {
		router, err := newRouter(h.Routes)
		if err != nil {
			return nil, err
		}
		p.Routes, p.Match = router.routes[1:], forEngine(router.match)
	}
	return p, p.Prepare(hasStore)
}

// withMemo lets a preset read a request's body once, for both its key and its estimate.
func withMemo(request any) any {
	req := asHTTP(request)
	if !hasBody(req) {
		return req
	}
	return memo.Attach(req)
}

// forEngine adapts a func of a request, which may be nil, to a queue.Policy.
func forEngine[T any](f func(*http.Request) T) func(any) T {
	if f == nil {
		return nil
	}
	return func(request any) T { return f(asHTTP(request)) }
}

// WithKey sets the key whose allowance calls made with the context spend. It
// wins over Host.Key. A host that has a Daily or Monthly cap, and neither Key nor
// KeyLimit, ignores it: a key that was meant for another host must not multiply a cap.
func WithKey(ctx context.Context, key string) context.Context {
	return queue.WithKey(ctx, key)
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
