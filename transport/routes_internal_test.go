package transport

import (
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRememberedRoutesAgreeWithServeMux(t *testing.T) {
	mux, routes := http.NewServeMux(), map[string]Route{}
	for _, pattern := range []string{
		"GET /v1/charges/{id}", "POST /v1/charges", "POST /v1/charges/{id}/refunds", "/v1/files/",
		"GET /v1/{$}", "DELETE\t/v1/charges/{rest...}", "/a%20b/x", "GET /v1/charges/search", "PUT /{$}",
	} {
		mux.Handle(pattern, http.NotFoundHandler())
		routes[pattern] = Route{}
	}
	router, err := newRouter(routes)
	require.NoError(t, err)

	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	matched := map[string]bool{}
	for range 30_000 {
		target := "https://example.com" + pick("/v1", "/v1", "/v1/charges", "/v1/charges", "/a%20b", "")
		for range random.IntN(4) {
			target += "/" + pick("charges", "files", "refunds", "search", "x", "ch_1", "ch_2", "", "", ".", "..", "a%2Fb", "%7Bid%7D", "GET")
		}
		req, err := http.NewRequestWithContext(t.Context(), pick("GET", "HEAD", "POST", "PUT", "DELETE", "PATCH"), target, nil)
		require.NoError(t, err)
		_, want := mux.Handler(req)
		var got string
		if r := router.match(req); r != nil {
			got = r.Pattern
		}
		if matched[got] = true; got != want {
			require.Equal(t, want, got, "%s %s", req.Method, target)
		}
	}
	require.Len(t, matched, len(routes)+1)
}

func TestRoutesMaySpellWildcardsAsProvidersDo(t *testing.T) {
	router, err := newRouter(map[string]Route{"GET /v1/lookup/:id": {}, "/*": {}, "/v2/*": {}, "PUT /v2/": {}, "/v3/:id": {}, "/v3/{id}": {}})
	require.NoError(t, err)
	for path, want := range map[string]string{
		"/v1/lookup/7": "GET /v1/lookup/:id", "/v2/a/b": "/v2/*", "/v2/a": "/v2/*", "/v2/": "/v2/*", "/v2": "/v2/*", "/": "/*", "/v3/7": "/v3/{id}",
	} {
		route := router.match(httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
		require.NotNil(t, route, path)
		require.Equal(t, want, route.Pattern)
	}
	_, err = newRouter(map[string]Route{"/:id/{": {}})
	require.ErrorContains(t, err, "bad wildcard")
}
