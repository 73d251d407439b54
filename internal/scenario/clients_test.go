package scenario

import (
	"math"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport"
)

// sluice is Sluice with these settings for every host.
func sluice(t *testing.T, host transport.Host) Client {
	t.Helper()
	return sluiceWith(t, transport.Config{Hosts: map[string]transport.Host{"*": host}})
}

// unconfigured is Sluice with nothing set.
func unconfigured(t *testing.T) Client {
	t.Helper()
	return sluiceWith(t, transport.Config{})
}

func sluiceWith(t *testing.T, cfg transport.Config) Client {
	t.Helper()
	return func(base http.RoundTripper) http.RoundTripper {
		cfg.Base = base
		rt, err := transport.New(cfg)
		require.NoError(t, err)
		return rt
	}
}

// plain is go-retryablehttp with its defaults.
func plain(*testing.T) Client {
	return func(base http.RoundTripper) http.RoundTripper {
		client := retryablehttp.NewClient()
		client.HTTPClient.Transport, client.Logger = base, nil
		return &retryablehttp.RoundTripper{Client: client}
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// each plays every scenario of the kinds as a subtest, and logs its figures.
func each(t *testing.T, client func(*testing.T) Client, check func(*testing.T, Figures), kinds ...Kind) {
	t.Helper()
	for _, kind := range kinds {
		t.Run(kind.Name, func(t *testing.T) {
			for _, s := range kind.Scenarios {
				inBubble(t, s.Name, func(t *testing.T) {
					f := s.Run(client(t), Conditions{})
					t.Log(f)
					check(t, f)
				})
			}
		})
	}
}

func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// atLeast and atMost fail in one line, since the figures have been logged. NaN fails both.
func atLeast[N int | float64](t *testing.T, what string, got, want N) {
	t.Helper()
	if got < want || math.IsNaN(float64(got)) {
		t.Errorf("%s: %.5g, want at least %v", what, float64(got), want)
	}
}

func atMost[N int | float64](t *testing.T, what string, got, want N) {
	t.Helper()
	if got > want || math.IsNaN(float64(got)) {
		t.Errorf("%s: %.5g, want at most %v", what, float64(got), want)
	}
}
