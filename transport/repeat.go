package transport

import (
	"net/http"
	"strings"

	"github.com/sluice/sluice/queue"
)

const (
	keyHeader  = "Idempotency-Key"
	xKeyHeader = "X-Idempotency-Key"
)

// A subject is a request, with the settings for its attempt in hand. The rules on what
// may be repeated need nothing else, and so serve gRPC too.
type subject struct {
	req   *http.Request
	host  *Host
	route *queue.Route
	// idempotent is set if the request's protocol marks it as safe to repeat.
	idempotent bool
	// vouched is set if the host's Idempotent says so.
	vouched bool
}

// setHost gives the subject its settings. Idempotent may read the body, so it is asked
// here, before the base has that.
func (c *subject) setHost(p *queue.Policy, route *queue.Route) {
	h := p.Protocol.(*Host)
	if h != c.host {
		c.vouched = h.Idempotent != nil && !isRead(c.req.Method) && h.Idempotent(c.req)
	}
	c.host, c.route = h, route
}

// mayRepeat applies the rules that no verdict can overrule.
func (c *subject) mayRepeat(r *result) bool {
	if hasHeader(c.req, "DPoP") && (r.acted || r.resp != nil) {
		return false // the server has seen this single-use proof
	}
	return !r.acted || c.safe()
}

func (c *subject) billed() bool {
	return c.host.Billed || c.route != nil && c.route.Billed
}

// safe reports whether the call may be repeated after it may have been acted on.
func (c *subject) safe() bool {
	req := c.req
	switch {
	case c.billed():
		return false
	case isRead(req.Method), c.idempotent:
		return true
	}
	// A repeat of a conditional write would turn its own success into a 412.
	return (req.Method == http.MethodPut || req.Method == http.MethodDelete || c.keyed()) && !isConditional(req)
}

func (c *subject) keyed() bool {
	if c.vouched {
		return true
	}
	if name := c.host.IdempotencyHeader; name != "" {
		return hasHeader(c.req, name)
	}
	return hasAnyHeader(c.req, keyHeader, xKeyHeader)
}

func isConditional(req *http.Request) bool {
	return hasAnyHeader(req, "If-Match", "If-None-Match", "If-Unmodified-Since")
}

func isRead(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

// hasAnyHeader is hasHeader for several names, in one pass over the headers. Each name starts with a letter.
func hasAnyHeader(req *http.Request, names ...string) bool {
	const lowerCase = 0x20
	for key := range req.Header {
		for _, name := range names {
			if len(key) == len(name) && key[0]|lowerCase == name[0]|lowerCase && strings.EqualFold(key, name) && hasHeader(req, name) {
				return true
			}
		}
	}
	return false
}

func hasHeader(req *http.Request, name string) bool {
	return strings.TrimSpace(headerValue(req, name)) != ""
}
