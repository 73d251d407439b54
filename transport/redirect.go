package transport

import (
	"context"
	"net/http"

	"github.com/sluice/sluice/queue"
)

// Each hop of a redirect is a RoundTrip of its own, yet a call's units are charged
// once, to the hop that does the work. So a hop that is redirected leaves a record
// of the units in the context of its response's Request, where the next hop finds it.

type unitsKey struct{}

// isRedirect reports whether an http.Client may follow resp with another hop.
func isRedirect(resp *http.Response) bool {
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther,
		http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		return resp.Header.Get("Location") != ""
	}
	return false
}

// handOn returns resp's Request with the record for the next hop. A 307 or 308 asks
// for the same request elsewhere, so that hop did no work and keeps no units.
func (c *call) handOn(resp *http.Response) *http.Request {
	moved := resp.StatusCode == http.StatusTemporaryRedirect || resp.StatusCode == http.StatusPermanentRedirect
	record := c.Redirected(c.req.Context(), moved)
	if record == nil {
		return resp.Request
	}
	req := resp.Request
	if req == nil {
		req = c.original
	}
	return req.WithContext(context.WithValue(req.Context(), unitsKey{}, record))
}

// earlierHops returns the record that the hop before req left. It is the zero one if
// that hop had nothing to say, or did not go through Sluice.
func earlierHops(req *http.Request) *queue.Redirect {
	if earlier := req.Response.Request; earlier != nil {
		if record, ok := earlier.Context().Value(unitsKey{}).(*queue.Redirect); ok {
			return record
		}
	}
	return new(queue.Redirect)
}
