package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSettlesAndThenFailsOver(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(&out, 0))
	// Unsettled, the large model would take one prompt. The small one takes two calls.
	assert.Equal(t,
		[]string{"[large", "[large", "[large", "[large", "[small", "[small", "busy"},
		regexp.MustCompile(`\[\w+|busy`).FindAllString(out.String(), -1))
	assert.Contains(t, out.String(), "1: It lets water through, evenly. [large, 300 tokens]\n")
}

func TestFailsOverOnlyIfNothingWasCharged(t *testing.T) {
	for status, wantCalls := range map[int]int32{http.StatusTooManyRequests: 2, http.StatusBadGateway: 1} {
		var calls atomic.Int32
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			calls.Add(1)
			w.Header().Set("Retry-After", "60")
			w.WriteHeader(status)
		}))
		t.Cleanup(server.Close)
		g, err := newGateway(server.URL)
		require.NoError(t, err)
		assert.ErrorContains(t, g.complete(t.Context(), io.Discard, "Hello"), http.StatusText(status))
		assert.Equal(t, wantCalls, calls.Load())
	}
}
