package transport

import (
	"cmp"
	"net/http"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/internal/digest"
	"github.com/sluice/sluice/internal/endpoint"
	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/queue"
)

// maxPathBytes is how much of a path tells calls apart. Few servers accept more.
const maxPathBytes = 8 << 10

// identify returns the scopes that a request is in. The resource is its method and
// path. The endpoint is its route, or else its method and path with the ids blanked.
// The hashes are the same in every process and release, since stores keep them.
// Only the credential can be zero, which means that there is none.
func identify(request any, route string, keyed bool) (id queue.Identity) {
	req := asHTTP(request)
	method := cmp.Or(req.Method, http.MethodGet)
	// RawPath is set if the path has an escaped slash, which does not end a segment.
	path := cmp.Or(req.URL.RawPath, req.URL.Path, "/")
	path = path[:min(len(path), maxPathBytes)]

	methodSum := digest.Of(method)
	id.Resource, id.Safe = digest.Add(methodSum, path), seemsSafe(method, req)
	if !keyed {
		id.Credential = header.Credential(req.Header, req.URL.RawQuery)
	}
	rpc, isRPC := request.(bridge.Request)
	if isRPC {
		id.Safe = id.Safe || rpc.IsIdempotent()
	}
	switch {
	case route != "":
		id.Endpoint = digest.Of(route)
		id.Family = id.Endpoint
	case isRPC: // a method's name has no ids, whatever it looks like
		id.Endpoint, id.Family = id.Resource, id.Resource
	default:
		id.Endpoint, id.Family, id.Parent = endpoint.Hash(methodSum, path)
		if !isRead(method) { // providers limit and suspend writes apart from reads
			id.Family = ^id.Family
		}
	}
	return id
}

// seemsSafe is call.safe as far as the request alone shows it. It only chooses among tests.
func seemsSafe(method string, req *http.Request) bool {
	if isRead(method) {
		return true
	}
	isKeyed := req.Header[keyHeader] != nil || req.Header[xKeyHeader] != nil
	return (method == http.MethodPut || method == http.MethodDelete || isKeyed) && !isConditional(req)
}
