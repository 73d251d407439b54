// Package memo lets the funcs that are given one request share what they work out from it.
// A preset's Key and Estimate are separate funcs, which users may wrap or replace, and
// without it each would read the whole body.
package memo

import (
	"context"
	"net/http"
)

// A carrier is a request's copy, and that copy's context.
type carrier struct {
	context.Context
	req   http.Request
	value any
}

// Attach returns a copy of req that can keep a value for [Of]. One goroutine at a time may use it.
func Attach(req *http.Request) *http.Request {
	c := &carrier{Context: req.Context()}
	c.req = *req.WithContext(c)
	return &c.req
}

// Of returns compute(req). For a request from [Attach] it computes that only once. A copy of
// such a request may have another body, and so shares nothing.
func Of[T any](req *http.Request, compute func(*http.Request) *T) *T {
	c, attached := req.Context().(*carrier)
	if !attached || req != &c.req {
		return compute(req)
	}
	value, known := c.value.(*T)
	if !known {
		value = compute(req)
		c.value = value
	}
	return value
}
