package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
)

func TestJobOverUnequalKeysEndsWithinATenthOfTheShortestTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const prompts, allKeys = 2100, 1_550_000
		tokens := 0
		for n := range prompts {
			tokens += tokensOf(n + 1)
		}
		shortest := time.Duration(tokens-allKeys) * time.Minute / allKeys // each key starts with a minute's worth

		var out strings.Builder
		start := time.Now()
		require.NoError(t, runJob(&out, prompts))
		t.Log(out.String(), "The shortest time is", shortest)
		assert.GreaterOrEqual(t, time.Since(start), shortest)
		assert.LessOrEqual(t, time.Since(start), shortest*11/10)
		assert.Contains(t, out.String(), "with 0 throttled")
	})
}

func TestAPromptGoesOnlyToAKeyThatItFits(t *testing.T) {
	provider := newKeyedProvider()
	s, err := newSpreader(provider)
	require.NoError(t, err)
	hurried := queue.WithMaxWait(t.Context(), queue.NoWait)
	require.NoError(t, s.send(hurried, request{MaxTokens: 900_000}))
	require.NoError(t, s.send(hurried, request{MaxTokens: 400_000}))
	err = s.send(hurried, request{MaxTokens: 400_000})
	assert.ErrorIs(t, err, queue.ErrTooLate)
	assert.ErrorIs(t, err, queue.ErrCost)
	assert.Len(t, provider.Calls(), 2)
}
