package sluice_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// TestReadmeProgramRunsFromAFetchedModule does what a new user does: it fetches
// the module with git into a program outside the checkout, and runs the README's.
func TestReadmeProgramRunsFromAFetchedModule(t *testing.T) {
	const module = "github.com/sluice/sluice"
	readme, err := os.ReadFile("README.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go\n(package main\n.*?)```.*?```text\n(.*?)```").FindSubmatch(readme)
	require.NotNil(t, blocks, "the README has a program, and then its output")

	var env []string
	run := func(dir string, args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		var stderr strings.Builder
		cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
		out, err := cmd.Output()
		require.NoError(t, err, "%v: %s", args, &stderr)
		return string(out)
	}
	checkout, err := os.Getwd()
	require.NoError(t, err)
	downloads := filepath.Join(strings.TrimSpace(run("", "go", "env", "GOMODCACHE")), "cache", "download")

	// The repository holds the working tree, so that the test sees changes not yet committed.
	repo, program, cache := t.TempDir(), t.TempDir(), t.TempDir()
	env = []string{
		"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_COUNT=2",
		"GIT_CONFIG_KEY_0=url.file://" + repo + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_CONFIG_KEY_1=protocol.file.allow", "GIT_CONFIG_VALUE_1=always",
		// Other modules come from the user's cache, which this one must not enter.
		"GOMODCACHE=" + cache, "GOPROXY=file://" + downloads, "GOPRIVATE=" + module, "GOSUMDB=off", "GOWORK=off",
	}
	t.Cleanup(func() {
		clean := exec.Command("go", "clean", "-modcache")
		clean.Env = append(os.Environ(), env...)
		require.NoError(t, clean.Run())
	})
	run(repo, "git", "init", "--quiet")
	run(repo, "git", "--work-tree", checkout, "add", "--all")
	run(repo, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "--message", "Snapshot")
	run(repo, "git", "tag", "v0.1.0")

	require.NoError(t, os.WriteFile(filepath.Join(program, "main.go"), blocks[1], 0o600))
	run(program, "go", "mod", "init", "example.com/program")
	run(program, "go", "mod", "edit", "-require", module+"@v0.1.0")
	require.Equal(t, string(blocks[2]), run(program, "go", "run", "-mod=mod", "."))
}
