package transport

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/sluice/sluice/queue"
)

// Forecast returns how long req would wait to leave if it were sent now, or the
// [*queue.Error] that it would be refused with. Use it to pick the key, region or provider
// that has room. It sends nothing, charges nothing, reports no event, and keeps no queue.
//
// It counts the request's cost, units, priority, tenant and deadline; the limits, caps
// and pauses; what has been learned; and the calls that would go first. It reserves
// nothing, so a call that comes in between can make the wait longer. Some waits are estimates:
//
//   - The wait for a slot assumes that answers take their usual time.
//   - In an outage the wait is until the next test may go. If the request cannot wait that
//     long, the error matches [queue.ErrDown].
//   - A learned quota that has yet to prove itself gives its wait, and never a refusal. A
//     request that cannot wait that long is sent sooner, to test the quota.
//
// With a Store, Forecast reads what the whole fleet has spent. That takes a round trip, or
// two under an Overall limit, and ends early if the request's context does.
//
// The request can still be sent afterwards. If a Host's Key or Estimate reads a body that
// has no GetBody, Forecast keeps it as RoundTrip would, and puts that copy in req.Body. So
// no other goroutine may use req meanwhile, and clones of a request need a GetBody.
func (t *Transport) Forecast(req *http.Request) (time.Duration, error) {
	if req == nil || req.URL == nil {
		return 0, errNoURL
	}
	to := queue.Destination{Scheme: req.URL.Scheme, Host: req.URL.Host}
	return t.engine.Forecast(req.Context(), &queue.Call{To: to, Request: withReadableBody(req)})
}

// withReadableBody returns req, or a copy that has a GetBody if req's body can be kept.
// The first call of that GetBody replaces the body of req.
func withReadableBody(req *http.Request) *http.Request {
	if !needsCopy(req) {
		return req
	}
	keep := sync.OnceValue(func() *bodyCopy {
		kept := newBodyCopy(req.Context(), req, int(req.ContentLength))
		req.Body = kept.open()
		kept.release()
		return kept
	})
	readable := *req
	readable.GetBody = func() (io.ReadCloser, error) {
		body, err := keep().openWhole()
		if err == nil {
			req.GetBody = keep().openWhole // so that the next forecast, or the call, makes no further copy
		}
		return body, err
	}
	return &readable
}

var errNoURL = errors.New("sluice: the request has no URL")
