package transport

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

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

// movesWork reports whether a redirect asks for the same request elsewhere, so that its hop did no work.
func movesWork(resp *http.Response) bool {
	return resp.StatusCode == http.StatusTemporaryRedirect || resp.StatusCode == http.StatusPermanentRedirect
}

// handOn returns resp's Request with the record for the next hop.
func (c *call) handOn(resp *http.Response) *http.Request {
	record := c.Redirected(c.req.Context(), movesWork(resp))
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

// A laterHopError is the refusal of a hop that follows one which may have done the work.
type laterHopError struct {
	refusal error
	status  int // of the earlier hop
}

// afterEarlierHops keeps a refusal of req from reading as if the whole call was not sent.
func afterEarlierHops(req *http.Request, refusal error) error {
	for ; req != nil && req.Response != nil; req = req.Response.Request {
		if !movesWork(req.Response) {
			return &laterHopError{refusal, req.Response.StatusCode}
		}
	}
	return refusal
}

func (e *laterHopError) Error() string {
	return fmt.Sprintf("sluice: the call was answered with a %d and may have been acted on, but its redirect was refused: %v", e.status, e.refusal)
}

func (e *laterHopError) Unwrap() error { return e.refusal }

// Timeout is for *url.Error, which asks only the error directly inside it.
func (e *laterHopError) Timeout() bool { return (&url.Error{Err: e.refusal}).Timeout() }
