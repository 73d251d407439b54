package sluicegrpc_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThePageShowsTheExample(t *testing.T) {
	page, err := os.ReadFile("../../docs/grpc.md")
	require.NoError(t, err)
	example, err := os.ReadFile("example_test.go")
	require.NoError(t, err)
	block := regexp.MustCompile("(?s)```go\n(.*?)```").FindSubmatch(page)
	require.NotNil(t, block)
	assert.Contains(t, strings.ReplaceAll(string(example), "\n\t", "\n"), string(block[1]))
}
