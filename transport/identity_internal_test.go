package transport

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/queue"
)

func typicalRequest() *http.Request {
	req := httptest.NewRequest(http.MethodPost, "/v1/charges/ch_1a2B/refunds?expand=x&key=k", nil)
	req.Header = http.Header{
		"Authorization": {"Bearer 0123456789abcdef0123456789abcdef"}, "Accept": {"*/*"}, "User-Agent": {"test/1.0"},
		"Idempotency-Key": {"1"}, "Cookie": {"theme=dark; session=s"},
	}
	return req
}

// Stores keep these hashes, so the figures here must never change.
func TestIdentityIsTheSameInEveryProcessAndRelease(t *testing.T) {
	id := identify(typicalRequest(), "", false)
	id.Family = 0 // no store keeps it
	assert.Equal(t, queue.Identity{Credential: 0xc638ae79bfd167c, Endpoint: 0xed74b70a6f510710, Resource: 0x38ae2221c64ce1ea, Safe: true}, id)
	assert.Equal(t, uint64(0x9664365d2fc3305e), identify(typicalRequest(), "POST /v1/", false).Endpoint)
}

func TestIdentityTellsResourcesAndEndpointsApart(t *testing.T) {
	of := func(method, target, route string) queue.Identity {
		return identify(httptest.NewRequest(method, target, nil), route, false)
	}
	first := of("GET", "/v1/orders/1", "")
	assert.Zero(t, first.Credential)
	assert.Equal(t, first, of("GET", "/v1/orders/1?page=2", ""))
	assert.NotEqual(t, first.Resource, of("GET", "/v1/orders/2", "").Resource)
	assert.NotEqual(t, first.Resource, of("PUT", "/v1/orders/1", "").Resource)
	assert.Equal(t, first.Endpoint, of("GET", "/v1/orders/2", "").Endpoint)
	assert.Equal(t, first.Endpoint, of("GET", "/v1/orders/a%2Fb", "").Endpoint)
	assert.NotEqual(t, first.Endpoint, of("GET", "/v1/exports/1", "").Endpoint)
	assert.Equal(t, of("GET", "/a", "/").Endpoint, of("PUT", "/b", "/").Endpoint)
	assert.Equal(t, of("GET", "/", ""), identify(&http.Request{URL: new(url.URL)}, "", false))
}

func TestOnlyACallThatCanBeRepeatedSeemsSafe(t *testing.T) {
	for call, want := range map[[2]string]bool{
		{"GET", "If-None-Match"}: true, {"PUT", "Accept"}: true, {"PUT", "If-Match"}: false,
		{"POST", "Accept"}: false, {"POST", "Idempotency-Key"}: true, {"POST", "X-Idempotency-Key"}: true,
	} {
		req := httptest.NewRequest(call[0], "/", nil)
		req.Header.Set(call[1], "x")
		assert.Equal(t, want, identify(req, "", false).Safe, call)
	}
}

func TestIdentifyAllocatesNothing(t *testing.T) {
	req := typicalRequest()
	req.Header.Set("X-A-Name-That-Is-Far-Longer-Than-Any-That-Is-Read-Whole-Api-Key", "k")
	assert.Zero(t, testing.AllocsPerRun(10, func() { identify(req, "", false) }))
}

func BenchmarkIdentify(b *testing.B) {
	req := typicalRequest()
	for b.Loop() {
		identify(req, "", false)
	}
}
