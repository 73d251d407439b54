package sdks_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/preset"
)

func readFiles(t *testing.T, pattern string) map[string]string {
	names, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, names, pattern)
	files := map[string]string{}
	for _, name := range names {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		files[name] = strings.ReplaceAll(string(text), "\r\n", "\n")
	}
	return files
}

// The page's Go blocks are this package's files, less their imports.
func TestDocsShowTheCode(t *testing.T) {
	var code, shown []string
	for name, text := range readFiles(t, "*.go") {
		if !strings.HasSuffix(name, "_test.go") {
			_, declarations, _ := strings.Cut(text, "\n)\n\n")
			code = append(code, declarations)
		}
	}
	const page = "../../docs/sdks.md"
	for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(readFiles(t, page)[page], -1) {
		shown = append(shown, block[1])
	}
	assert.ElementsMatch(t, code, shown)
}

// After an upgrade of stripe-go, this says what transport/preset/stripe_endpoints.txt lacks.
func TestStripePresetHasARouteForEachCallOfTheSDK(t *testing.T) {
	dir, err := exec.CommandContext(t.Context(), "go", "list", "-m", "-f", "{{.Dir}}", "github.com/stripe/stripe-go/v85").Output()
	require.NoError(t, err)
	method, path := regexp.MustCompile(`http\.Method(\w+)`), regexp.MustCompile(`"(/v[12]/[^"]*)"`)
	want := map[string]bool{"/": true}
	for _, text := range readFiles(t, filepath.Join(strings.TrimSpace(string(dir)), "*_service.go")) {
		for function := range strings.SplitSeq(text, "\nfunc ") {
			for _, p := range path.FindAllStringSubmatch(function, -1) {
				pattern := strings.Replace(strings.Replace(p[1], "%s", "{id}", 1), "%s", "{id2}", 1)
				want[strings.ToUpper(method.FindStringSubmatch(function)[1])+" "+pattern] = true
			}
		}
	}
	for pattern := range preset.Stripe().Routes {
		assert.True(t, want[pattern], "the SDK has no %s", pattern)
		delete(want, pattern)
	}
	assert.Empty(t, want, "the preset has no routes for these")
}
