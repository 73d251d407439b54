package pattern_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/pattern"
)

// ServeMux is the judge: it says when a second pattern matches the same requests as the first.
func TestPatternsAreEqualJustWhenServeMuxSaysSo(t *testing.T) {
	patterns := []string{
		"/x/{id}", "/x/{item}", "GET /x/{id}", "GET \t /x/{item}", "POST /x/{id}", "/x/", "/x/{rest...}", "/x/{$}", "/x",
		"/%78", "/x/%7Bid%7D", "/x/{a}/{b}", "/x/{b}/{a}", "/x%2Fy", "/x/y", "/", "/{all...}", "/100%", "/100%25",
	}
	for _, a := range patterns {
		for _, b := range patterns {
			assert.Equal(t, sameToMux(a, b), pattern.Canonical(a) == pattern.Canonical(b), "%q and %q", a, b)
		}
	}
}

func sameToMux(a, b string) (same bool) {
	defer func() {
		err, _ := recover().(error)
		same = err != nil && strings.Contains(err.Error(), "matches the same requests")
	}()
	mux := http.NewServeMux()
	mux.Handle(a, http.NotFoundHandler())
	mux.Handle(b, http.NotFoundHandler())
	return false
}

func TestOtherRoutersWildcardsAreWildcards(t *testing.T) {
	for written, meant := range map[string]string{
		"GET /x/:id": "GET /x/{id}", "/x/<int:id>/y": "/x/{id}/y", "/*/:item-id": "/{a}/{b}", "/x/*": "/x/", "/x/**": "/x/", "/x/*path": "/x/",
	} {
		assert.True(t, sameToMux(pattern.ForMux(written), meant), written)
		assert.Equal(t, pattern.Canonical(meant), pattern.Canonical(written))
	}
	for literal, isPartial := range map[string]bool{"/x/y:batchGet": false, "/x/%2A": false, "/x/%3Aid": false, "/x/*.json": true, "/x/:id.json": true} {
		assert.Equal(t, literal, pattern.ForMux(literal))
		assert.Equal(t, isPartial, pattern.HasPartialWildcard(literal), literal)
	}
}
