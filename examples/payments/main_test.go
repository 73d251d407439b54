package main

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

func inMemory(h http.Handler) (http.RoundTripper, func()) {
	return transporttest.New(transporttest.Config{Handler: h}), func() {}
}

func TestCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		start := time.Now()
		without, with, err := compare(&out, inMemory)
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 10*time.Second)

		// The queue holds 50 of the 60 charges, and one in five of those gets a 502.
		assert.Equal(t, map[outcome]int{succeeded: 40 + searches, unknown: 10, refused: 10}, with.outcomes)
		assert.Len(t, with.arrivals, 50+searches)
		assert.Zero(t, with.throttled())
		assert.Zero(t, with.duplicates)
		assert.Equal(t, 2030*time.Millisecond, with.waits[len(with.waits)-1].Round(time.Millisecond))

		assert.Greater(t, without.throttled(), charges+searches)
		assert.Positive(t, without.duplicates)
		assert.Positive(t, without.outcomes[gaveUp])

		assert.Regexp(t, fmt.Sprintf(`429s from the provider +%d +0\n`, without.throttled()), out.String())
		assert.Regexp(t, fmt.Sprintf(`Duplicate charges +%d +0\n`, without.duplicates), out.String())
		assert.Contains(t, out.String(), "0.0s 101 "+strings.Repeat("█", 16)+strings.Repeat("░", 35)+"\n")
	})
}

func TestLoopbackReachesBothHosts(t *testing.T) {
	p := newProvider()
	base, disconnect := onLoopback(p)
	defer disconnect()
	client, err := withSluice(base)
	require.NoError(t, err)
	for _, host := range []string{payHost, searchHost} {
		assert.Equal(t, succeeded, outcomeOf(client.Get("http://"+host+"/")))
	}
	assert.Len(t, p.pay.Arrivals(), 1)
	assert.Len(t, p.search.Arrivals(), 1)
}
