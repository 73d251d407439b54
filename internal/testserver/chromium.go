package testserver

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Chromium runs headless Chromium once, with an empty profile, and returns what it prints.
// The arguments give a page on loopback and what to do with it, such as --dump-dom. It
// resolves no name, and makes none of the calls that a browser makes by itself.
func Chromium(tb testing.TB, args ...string) string {
	tb.Helper()
	flags := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + tb.TempDir(),
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE " + loopback,
	}
	if os.Geteuid() == 0 {
		flags = append(flags, "--no-sandbox") // it does not start as root otherwise
	}
	ctx, cancel := context.WithTimeout(tb.Context(), 2*patience)
	defer cancel()
	var complaints strings.Builder
	cmd := exec.CommandContext(ctx, find(tb, "chromium"), append(flags, args...)...)
	cmd.Stderr, cmd.SysProcAttr, cmd.WaitDelay = &complaints, dieWithParent(), 10*time.Second
	out, err := cmd.Output()
	require.NoError(tb, err, complaints.String())
	return string(out)
}
