package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
)

// TestMain lets the test's own program stand in for the fleet's processes.
func TestMain(m *testing.M) {
	if os.Getenv("FLEET_ROLE") != "" {
		main()
		return
	}
	m.Run()
}

func TestProcessesShareTheAllowanceWithNo429(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, testserver.StartRedis(t).Addr))
	t.Log("\n" + out.String())
	assert.Regexp(t, `\d s  #+\.*\n`, out.String())
	assert.Contains(t, out.String(), "checkout: 45 calls, batch: 135 calls, 0 got 429\n")
}
