package transport_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

func TestAForgottenBodyGivesItsLeasedSlotBack(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		t.Run(fmt.Sprint("HTTP/2: ", http2), func(t *testing.T) {
			t.Parallel()
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				assert.NoError(t, http.NewResponseController(w).Flush())
				if req.URL.Path == "/endless" {
					<-t.Context().Done()
				}
				w.Header().Set(http.TrailerPrefix+"Total", "7")
			}))
			server.EnableHTTP2 = http2
			server.StartTLS()
			t.Cleanup(server.Close)
			client := &http.Client{Transport: mustNew(t, transport.Config{
				Base: server.Client().Transport, Store: memstore.New(), Hosts: hosts{"*": {Limit: throttle.InFlight(1), MaxWait: time.Minute}},
			})}
			get := func(path string) *http.Response {
				req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL+path, nil)
				require.NoError(t, err)
				resp, err := client.Do(req)
				require.NoError(t, err)
				return resp
			}

			get("/endless") //nolint:bodyclose // That is the mistake under test.
			runtime.GC()
			resp := get("/")
			defer resp.Body.Close()
			_, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, "7", resp.Trailer.Get("Total"), "The caller's copy of the response should get the trailers.")
		})
	}
}
