package main

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachMailArrivesOnceAndTheResetGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		r := new(relay)
		require.NoError(t, run(&out, r.dial))

		assert.Len(t, r.delivered, readers+1)
		assert.Len(t, slices.Compact(slices.Sorted(slices.Values(r.delivered))), readers+1)
		assert.Contains(t, out.String(), "0.25s Password reset to user@example.com\n")
		assert.Contains(t, out.String(), "32 attempts, 1 put off by the relay\n")
	})
}
