package filestore_test

import (
	"net/http"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// The first release wrote v1-caps.golden on the first day of synctest's clock. Each
// host had Daily(10), and spent four calls of it under the spelling in its case's name.
func TestCapsStoredUnderEarlierNamesStillCount(t *testing.T) {
	daily := throttle.Daily(10, time.UTC)
	onRoute := func(pattern string) transport.Host {
		return transport.Host{Routes: map[string]transport.Route{pattern: {Limit: daily}}}
	}
	for _, tc := range []struct {
		name, key, url string
		host           transport.Host
	}{
		{"port.test:443", "port.test:443", "https://port.test/", transport.Host{Limit: daily}},
		{"port.test:443, renamed", "port.test", "https://port.test/", transport.Host{Limit: daily}},
		{"plain.test, renamed", "plain.test:443", "https://plain.test/", transport.Host{Limit: daily}},
		{"/x/{id}", "route.test", "https://route.test/x/1", onRoute("/x/{id}")},
		{"/x/{id}, renamed", "route.test", "https://route.test/x/1", onRoute("/x/{item}")},
		{"both.test:443 and /x/{id}, renamed", "both.test", "https://both.test/x/1", onRoute("/x/{item}")},
		{"two calls each with the keys a and b", "keys.test", "https://keys.test/", transport.Host{Limit: daily}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				path, provider := tempPath(t), transporttest.New(transporttest.Config{})
				require.NoError(t, os.WriteFile(path, contents(t, "testdata/v1-caps.golden"), 0o600))
				for range 3 { // each restart must count the old calls once
					tr, err := transport.New(transport.Config{Base: provider, Store: open(t, path), Hosts: map[string]transport.Host{tc.key: tc.host}})
					require.NoError(t, err)
					for _, key := range []string{"a", "b", "a"} {
						req, err := http.NewRequestWithContext(transport.WithKey(t.Context(), key), http.MethodGet, tc.url, nil)
						require.NoError(t, err)
						resp, err := tr.RoundTrip(req)
						if err == nil {
							resp.Body.Close()
						}
					}
				}
				assert.Len(t, provider.Arrivals(), 6)
			})
		})
	}
}
