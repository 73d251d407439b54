package sluice_test

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const modulePath = "github.com/sluice/sluice"

func goOutput(t *testing.T, args ...string) string {
	t.Helper()
	var complaints strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	require.NoError(t, err, complaints.String())
	return string(out)
}

// Redis, flock, OpenTelemetry, YAML and gRPC are for those who import the package that needs them.
func TestTransportCompilesOnlyItsOwnLibraries(t *testing.T) {
	assert.Subset(t, []string{
		modulePath,
		"github.com/cenkalti/backoff/v4",
		"github.com/dunglas/httpsfv",
		"github.com/hashicorp/go-cleanhttp",
		"github.com/hashicorp/go-retryablehttp",
		"golang.org/x/time",
	}, strings.Fields(goOutput(t, "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", "./transport", "./transport/preset")))
}

func TestOnlySluicegrpcCompilesGRPC(t *testing.T) {
	lines := goOutput(t, "list", "-f", "{{.ImportPath}} {{join .Deps \" \"}}", "./queue/...", "./throttle/...", "./transport/...")
	for line := range strings.Lines(lines) {
		packages := strings.Fields(line)
		assert.Equal(t, packages[0] == modulePath+"/transport/sluicegrpc", slices.Contains(packages, "google.golang.org/grpc"), packages[0])
	}
}

func TestLayersImportOnlyThoseAbove(t *testing.T) {
	for layer, banned := range map[string][]string{
		"throttle": {modulePath + "/queue", modulePath + "/transport", "net/http"},
		"queue":    {modulePath + "/transport", "net/http"},
	} {
		packages := strings.Fields(goOutput(t, "list", "-deps", "./"+layer))
		assert.Contains(t, packages, modulePath+"/throttle")
		for _, name := range banned {
			assert.NotContains(t, packages, name, layer)
		}
	}
}

// Each part of the scheduler can be read and tested alone. Only package queue joins them.
func TestPartsImportNeitherQueueNorEachOther(t *testing.T) {
	parts := []string{"internal/fair", "internal/storeclient", "internal/retry", "internal/hold", "internal/pace", "internal/quota", "internal/outage", "internal/concurrency"}
	for _, part := range parts {
		packages := strings.Fields(goOutput(t, "list", "-deps", "./"+part))
		assert.NotContains(t, packages, "net/http", part)
		for _, other := range append([]string{"queue", "transport"}, parts...) {
			assert.Equal(t, other == part, slices.Contains(packages, modulePath+"/"+other), "whether %s compiles %s", part, other)
		}
	}
}

// A replace applies only inside this checkout, so users would build something else.
func TestRootModuleReplacesNothing(t *testing.T) {
	var file struct {
		Module  struct{ Path string }
		Replace []any
	}
	require.NoError(t, json.Unmarshal([]byte(goOutput(t, "mod", "edit", "-json")), &file))
	assert.Equal(t, modulePath, file.Module.Path)
	assert.Empty(t, file.Replace)
}
