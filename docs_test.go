package sluice_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each Go block of a task page is a run of lines from a file that is compiled and tested.
func TestTaskPagesShowTestedCode(t *testing.T) {
	unindented := func(name string) string {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		return strings.NewReplacer("\t", "", "\r", "").Replace(string(text))
	}
	for page, sources := range map[string][]string{
		"docs/batch.md":    {"examples/batch/main.go"},
		"docs/priority.md": {"examples/fleet/process.go"},
		"docs/budget.md":   {"examples/budget/main.go"},
		"docs/llm.md":      {"examples/sdks/llm_test.go"},
		"docs/grpc.md":     {"transport/sluicegrpc/example_test.go"},
		"docs/failover.md": {"examples/gateway/spread.go", "examples/checkout/main.go"},
		"docs/testing.md":  {"transport/transporttest/manual_test.go"},
	} {
		var code strings.Builder
		for _, name := range sources {
			code.WriteString(unindented(name))
		}
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(unindented(page), -1)
		require.NotEmpty(t, blocks, page)
		for _, block := range blocks {
			assert.Contains(t, code.String(), block[1], page)
		}
	}
}
