package sdks_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/examples/sdks"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// A site is a vendor's SDK, wired as the docs say, and a server for it to call.
type site struct {
	client
	t      *testing.T
	url    string
	base   http.RoundTripper
	sluice *transport.Transport

	mu       sync.Mutex
	requests []request
}

// A request is what the server saw of one attempt.
type request struct {
	header http.Header
	body   string
}

const loopback = "127.0.0.1"

// onLoopback serves h on a real socket. amend may change the vendor's Host.
func onLoopback(t *testing.T, v *vendor, h http.Handler, amend ...func(*transport.Host)) *site {
	s := &site{t: t}
	server := httptest.NewServer(s.recording(h))
	t.Cleanup(server.Close)
	s.url, s.base = server.URL, server.Client().Transport
	return s.wire(v, amend)
}

// inMemory opens no socket, so that it works on synctest's clock.
func inMemory(t *testing.T, v *vendor, h http.Handler, amend ...func(*transport.Host)) *site {
	s := &site{t: t, url: "http://" + loopback}
	s.base = transporttest.New(transporttest.Config{Handler: s.recording(h)})
	return s.wire(v, amend)
}

func (s *site) wire(v *vendor, amend []func(*transport.Host)) *site {
	host, ok := sdks.Hosts()[v.host]
	require.True(s.t, ok, v.host)
	for _, f := range amend {
		f(&host)
	}
	var err error
	s.sluice, err = transport.New(transport.Config{Base: s.base, Hosts: map[string]transport.Host{loopback: host}})
	require.NoError(s.t, err)
	s.client = v.connect(s)
	return s
}

func (s *site) recording(h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body []byte
		if r.Body != nil {
			body, _ = io.ReadAll(r.Body) // a short body shows in the record
		}
		s.mu.Lock()
		s.requests = append(s.requests, request{r.Header.Clone(), string(body)})
		s.mu.Unlock()
		h.ServeHTTP(w, r)
	}
}

func (s *site) seen() []request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *site) stats() queue.Stats { return s.sluice.Stats()[loopback] }

// accepting answers every call with success.
func (v *vendor) accepting() http.Handler { return problem{status: http.StatusOK, body: v.success} }

// refusing turns every call away for a second.
func (v *vendor) refusing() http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if v.quota != nil {
			v.quota(w.Header(), transporttest.Quota{Limit: 100, Reset: time.Second, RetryAfter: time.Second})
		}
		if v.hinted {
			w.Header().Set("Retry-After", "1")
		}
		v.throttled.ServeHTTP(w, r)
	}
}

// eachVendor runs f for all vendors at once. They mostly sleep, so t.Parallel's
// one for each core would be too few.
func eachVendor(t *testing.T, f func(*testing.T, *vendor)) {
	var wg sync.WaitGroup
	for _, v := range vendors {
		wg.Go(func() { t.Run(v.name, func(t *testing.T) { f(t, v) }) })
	}
	wg.Wait()
}

func bubble(t *testing.T, name string, f func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}
