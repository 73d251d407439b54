package main

import (
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRunsShareAMonthsBudget(t *testing.T) {
	path := filepath.Join(t.TempDir(), "budget")
	synctest.Test(t, func(t *testing.T) {
		again := func() string {
			var out strings.Builder
			require.NoError(t, run(t.Context(), &out, path))
			return out.String()
		}
		const sent, spent = "sent for 8 cents\n", "not sent: the budget is spent until 2000-02-01\n"
		assert.Equal(t, strings.Repeat(sent, 5), again())
		assert.Equal(t, strings.Repeat(sent, 5), again())
		assert.Equal(t, strings.Repeat(sent, 2)+spent, again(), "96 cents leave no room for 12")
		assert.Equal(t, spent, again())
		time.Sleep(31 * 24 * time.Hour)
		assert.Equal(t, strings.Repeat(sent, 5), again())
	})
}
