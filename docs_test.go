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
	for page, source := range map[string]string{
		"docs/testing.md": "transport/transporttest/manual_test.go",
	} {
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(unindented(page), -1)
		require.NotEmpty(t, blocks, page)
		for _, block := range blocks {
			assert.Contains(t, unindented(source), block[1], page)
		}
	}
}
