//go:build unix

package main

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A journal is a log that can be read while it is written.
type journal struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.String()
}

// await returns the first match of pattern in what read returns, once there is one.
func await(t *testing.T, read func() string, pattern string) string {
	t.Helper()
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		text := read()
		if match := regexp.MustCompile(pattern).FindString(text); match != "" {
			return match
		}
		require.Less(t, time.Since(start), time.Minute, "no %s in:\n%s", pattern, text)
	}
}

func TestHangupReloadsGoodSettingsOnly(t *testing.T) {
	shipped, err := os.ReadFile("sluice.yaml")
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "sluice.yaml")
	require.NoError(t, os.WriteFile(path, shipped, 0o600))

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	log, done := &journal{}, make(chan error, 1)
	go func() { done <- run(ctx, path, "127.0.0.1:0", slog.New(slog.NewTextHandler(log, nil))) }()

	read := func(path string) string {
		url := await(t, log.String, `http://127\.0\.0\.1:\d+`+path)
		resp, err := http.Get(url)
		require.NoError(t, err)
		defer resp.Body.Close()
		page, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return string(page)
	}
	scrape := func() string { return read("/metrics") }
	reloadWith := func(limit string) {
		require.NoError(t, os.WriteFile(path, []byte(strings.Replace(string(shipped), "limit: 10/s", limit, 1)), 0o600))
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGHUP))
	}
	const rate = `sluice_rate_configured_per_second{sluice_host_pattern="search.example.com"} `
	await(t, scrape, rate+"10\n")
	await(t, scrape, `sluice_wait_duration_seconds_count{sluice_held_by="Limit"`)
	await(t, func() string { return read("/debug/sluice") }, `(?s)search.example.com.*Held by Limit.*leaky 10/s`)

	reloadWith("limt: 40/s")
	await(t, log.String, `kept the old settings.*sluice.yaml:5: unknown key`)
	reloadWith("limit: daily 5 UTC")
	await(t, log.String, `kept the old settings.*Config.Store`)
	assert.Contains(t, scrape(), rate+"10\n")

	reloadWith("limit: 40/s")
	await(t, log.String, "msg=reloaded")
	assert.Contains(t, scrape(), rate+"40\n")

	stop()
	assert.NoError(t, <-done)
}

func TestBadSettingsStopTheStart(t *testing.T) {
	assert.ErrorIs(t, run(t.Context(), "missing.yaml", "127.0.0.1:0", slog.New(slog.DiscardHandler)), os.ErrNotExist)
}
