package transport

import (
	"math/rand/v2"
	"net/http"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/internal/digest"
	"github.com/sluice/sluice/queue"
)

// This file puts gRPC calls under the same settings and rules as HTTP requests.

func init() {
	bridge.Engine = func(t any) *queue.Engine { return t.(*Transport).engine }
	bridge.Judge = judgeRPC
}

// asHTTP returns the Request of a queue.Call as routes and a Host's funcs see it.
func asHTTP(request any) *http.Request {
	if req, ok := request.(*http.Request); ok {
		return req
	}
	return request.(bridge.Request).HTTP()
}

func isInRPCHandler(request any) bool {
	rpc, ok := request.(bridge.Request)
	return ok && rpc.IsInHandler()
}

// judgeRPC is call.judge for a gRPC call.
func judgeRPC(rpc bridge.Request, policy *queue.Policy, route *queue.Route, a *bridge.Answer) queue.Outcome {
	s := subject{req: rpc.HTTP(), idempotent: a.Safe || rpc.IsIdempotent()}
	s.setHost(policy, route)
	v := Verdict{Retry: a.Transient, Rejected: a.Rejected, After: a.After}
	if a.Throttled {
		v.Slow = s.throttledScope()
	}
	r, o := result{err: a.Err}, queue.Outcome{Err: a.Err}
	if a.Metadata != nil {
		// gRPC answers with a 200 whatever its status. Shown a 429, a classifier that was
		// written for HTTP would take any ResourceExhausted for proof that nothing was done.
		r.resp = &http.Response{Status: "200 OK", StatusCode: http.StatusOK, Header: a.Metadata, Body: http.NoBody, Request: s.req}
		o = queue.Outcome{Status: a.Status}
	}
	s.decide(&r, v, a.Attempt, &o)
	return o
}

// fingerprint returns a hash of what a gRPC call is about, since gRPC names that in the message
// and not in the path. A call whose message cannot be seen is not known to be like any other.
// For HTTP it returns zero.
func fingerprint(request any) uint64 {
	const longest = 16 << 10 // a queue's lock may be held
	rpc, isRPC := request.(bridge.Request)
	if !isRPC {
		return 0
	}
	message, ok := rpc.Message(longest)
	if !ok {
		return rand.Uint64() //nolint:gosec // it only has to differ from others
	}
	resource := rpc.HTTP().Header.Get("X-Goog-Request-Params") // Google's clients name it there
	if resource == "" && len(message) == 0 {
		return 0
	}
	return digest.Add(digest.Of(resource), string(message))
}
