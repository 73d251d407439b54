package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
)

func TestOnlyPodsThatShareAvoid429s(t *testing.T) {
	var out strings.Builder
	require.NoError(t, compare(t.Context(), &out, testserver.StartRedis(t).Addr))
	assert.Regexp(t, `each on its own: +80 calls in .*, [1-9]\d* got 429\nthrough Redis: +80 calls in .*, 0 got 429\n`, out.String())
}
