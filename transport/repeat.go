package transport

import (
	"net/http"
	"strings"
)

const (
	keyHeader  = "Idempotency-Key"
	xKeyHeader = "X-Idempotency-Key"
)

// mayRepeat applies the rules that no verdict can overrule.
func (c *call) mayRepeat(r *result) bool {
	switch req := c.req; {
	case hasBody(req) && req.GetBody == nil:
		return false
	case hasHeader(req, "DPoP") && (r.acted || r.resp != nil):
		return false // the server has seen this single-use proof
	}
	return !r.acted || c.safe()
}

// safe reports whether the call may be repeated after it may have been acted on.
func (c *call) safe() bool {
	req := c.req
	switch {
	case c.billed():
		return false
	case isRead(req.Method):
		return true
	case isConditional(req):
		return false // a repeat would turn its own success into a 412
	}
	return req.Method == http.MethodPut || req.Method == http.MethodDelete || c.keyed()
}

func (c *call) keyed() bool {
	if c.host.Idempotent != nil && c.host.Idempotent(c.req) {
		return true
	}
	if name := c.host.IdempotencyHeader; name != "" {
		return hasHeader(c.req, name)
	}
	return hasHeader(c.req, keyHeader) || hasHeader(c.req, xKeyHeader)
}

func isConditional(req *http.Request) bool {
	return hasHeader(req, "If-Match") || hasHeader(req, "If-None-Match") || hasHeader(req, "If-Unmodified-Since")
}

func isRead(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

func hasHeader(req *http.Request, name string) bool {
	return strings.TrimSpace(headerValue(req, name)) != ""
}
