package transporttest

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
)

var errLost = fmt.Errorf("transporttest: connection lost: %w", io.ErrUnexpectedEOF)

// RoundTrip answers one call in memory, on the caller's goroutine, whatever
// host it names. It reads the request's body to the end and closes it.
//
// If the request's context has ended by the time of the answer, RoundTrip
// returns the context's error. That cuts transit and latency short, but a
// Handler that blocks must watch the context itself. The Handler's output is
// buffered: test a stream on loopback.
func (p *Provider) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	recorder := httptest.NewRecorder()
	if err := p.serve(recorder, asServed(req)); err != nil {
		return nil, err
	}
	resp := recorder.Result()
	resp.Request = req
	if req.Method == http.MethodHead {
		resp.Body = http.NoBody
	}
	return resp, nil
}

// serve is ServeHTTP with the failures that a connection would report.
func (p *Provider) serve(w http.ResponseWriter, r *http.Request) (err error) {
	defer func() {
		switch cause := recover(); cause {
		case nil:
		case http.ErrAbortHandler:
			err = errLost
		default:
			panic(cause)
		}
	}()
	body := r.Body
	failure := p.answer(w, r)
	if err := cmp.Or(r.Context().Err(), failure); err != nil {
		return err
	}
	return copyBody(io.Discard, body)
}

func copyBody(to io.Writer, body io.Reader) error {
	_, err := io.Copy(to, body)
	if err != nil {
		return fmt.Errorf("transporttest: reading the request body: %w", err)
	}
	return nil
}

// asServed copies a client's request into the form that a server hands to its
// handler, which is then free to change it.
func asServed(req *http.Request) *http.Request {
	r := req.Clone(req.Context())
	r.Method = cmp.Or(r.Method, http.MethodGet)
	r.Host = cmp.Or(r.Host, r.URL.Host)
	r.RequestURI = r.URL.RequestURI()
	r.URL.Path = cmp.Or(r.URL.Path, "/")
	r.Body = http.NoBody
	if req.Body != nil {
		r.Body = io.NopCloser(req.Body) // RoundTrip closes it, once
	}
	return r
}
