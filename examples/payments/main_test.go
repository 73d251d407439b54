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

func TestWithSluiceMoreCustomersPayAndNonePaysTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		start := time.Now()
		without, with, err := compare(&out, inMemory)
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 10*time.Second)

		// The queue holds 50 of the 60 charges, and one in five of those gets a 502.
		assert.Equal(t, 50, count(with.fates, chargedOnce))
		assert.Equal(t, 10, count(with.fates, turnedAway))
		assert.Equal(t, 10, count(with.orders, unknown))
		assert.Equal(t, searches, count(with.searches, succeeded))
		assert.Len(t, with.arrivals, 50+searches)
		assert.Zero(t, with.throttled())
		assert.Equal(t, 2030*time.Millisecond, with.took.Round(time.Millisecond))

		assert.Greater(t, without.throttled(), charges+searches)
		assert.Less(t, count(without.fates, chargedOnce), 50)
		assert.Positive(t, count(without.fates, chargedTwice))
		assert.Positive(t, count(without.fates, lost))

		assert.Regexp(t, fmt.Sprintf(`got a 429 +%d +0\n`, without.throttled()), out.String())
		assert.Regexp(t, fmt.Sprintf(`charged TWICE +%d +0\n`, count(without.fates, chargedTwice)), out.String())
		assert.Regexp(t, `\n  0 s +█+░+\n`, out.String())
		assert.Contains(t, out.String(), "orders  "+strings.Repeat(".", 50)+strings.Repeat("r", 10)+"\n")
		assert.Contains(t, out.String(), "With Sluice, 50 paid once and 0 paid twice.\n")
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
