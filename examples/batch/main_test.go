package main

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryItemIsFetchedOnceAtNearlyTheProvidersRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		provider, start := newProvider(), time.Now()
		require.NoError(t, run(t.Context(), &out, provider))
		assert.Less(t, time.Since(start).Seconds(), 1.3*items/perSecond)

		accepted, paths := 0, map[string]bool{}
		for _, a := range provider.Arrivals() {
			if !a.Throttled {
				accepted++
				paths[a.Path] = true
			}
		}
		assert.Equal(t, items, accepted)
		assert.Len(t, paths, items)
		assert.Less(t, len(provider.Arrivals())-accepted, items/10, "429s")
		assert.Contains(t, out.String(), "\r[##############################] 3000/3000, in ")
	})
}

func TestTheTimeLeftIsRightByHalfway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		require.NoError(t, run(t.Context(), &out, newProvider()))

		frames := regexp.MustCompile(`(\S+) left`).FindAllStringSubmatch(out.String(), -1)
		require.NotEmpty(t, frames)
		secondHalf := frames[len(frames)/2:]
		shown, err := time.ParseDuration(secondHalf[0][1])
		require.NoError(t, err)
		assert.InDelta(t, float64(len(secondHalf))*redrawEvery.Seconds(), shown.Seconds(), 2)
	})
}

func TestAnInterruptEndsTheJobAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		ctx, interrupt := context.WithCancel(t.Context())
		time.AfterFunc(3*time.Second, interrupt)
		require.ErrorIs(t, run(ctx, &out, newProvider()), context.Canceled)
		assert.Contains(t, out.String(), "/3000, in 3s ")
	})
}
