//go:build unix

package soak

import (
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// An entry is what the origin and the caller each know of one call.
type entry struct {
	acted                     atomic.Int32 // how often the origin acted on it
	unsafe, notSent, received bool         // the caller's
}

// An origin is a server that misbehaves, and keeps a ledger of what it acts on.
type origin struct {
	ledger   []entry // by call; made whole at the start, so that it is no part of any growth
	arrivals atomic.Int64
	garbled  atomic.Int64 // request bodies that arrived complete and wrong
}

// A behaviour is one way to answer. Those that do not act turn the call away.
type behaviour struct {
	acts  bool
	serve func(http.ResponseWriter, *http.Request)
}

// faults take turns, one in every faultEvery arrivals.
var faults = []behaviour{
	{false, fail(http.StatusTooManyRequests, 10, "Retry-After", "0.03")},
	{false, fail(http.StatusTooManyRequests, 10)},
	{false, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, r.URL.String(), http.StatusTemporaryRedirect)
	}},
	{true, fail(http.StatusBadGateway, 10)},
	{true, fail(http.StatusServiceUnavailable, 100<<10)},
	{true, fail(http.StatusConflict, 10)},
	{true, reset},
	{true, stall},
	{true, midway(http.StatusOK, reset)},
	{true, midway(http.StatusOK, stall)},
	{true, midway(http.StatusServiceUnavailable, stall)},
}

const faultEvery = 8

func fail(status, size int, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if header != nil {
			w.Header().Set(header[0], header[1])
		}
		http.Error(w, strings.Repeat("x", size), status)
	}
}

// reset drops an HTTP/1 connection, or resets an HTTP/2 stream.
func reset(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

// stall outlasts both AttemptTimeout and the time for which a body is kept.
func stall(w http.ResponseWriter, r *http.Request) {
	select {
	case <-r.Context().Done():
	case <-time.After(1200 * time.Millisecond):
	}
	reset(w, r)
}

func midway(status int, then http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(status)
		fmt.Fprint(w, "part")
		_ = http.NewResponseController(w).Flush() // the caller may have gone
		then(w, r)
	}
}

func succeed(w http.ResponseWriter, r *http.Request) {
	time.Sleep(rand.N(5 * time.Millisecond))
	w.Header().Set("RateLimit", "limit=100000, remaining=90000, reset=1")
	fmt.Fprint(w, r.URL.RawQuery)
}

// ServeHTTP answers a call, whose query is its number. So is its body, if it has one.
func (o *origin) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b := behaviour{true, succeed}
	if n := o.arrivals.Add(1); n%faultEvery == 0 {
		b = faults[int(n/faultEvery)%len(faults)]
	}
	if id, err := strconv.Atoi(r.URL.RawQuery); err == nil && b.acts {
		o.ledger[id].acted.Add(1) // on the headers alone, which is the strictest
	}
	if body, err := io.ReadAll(r.Body); err == nil && r.Method != http.MethodGet && string(body) != r.URL.RawQuery {
		o.garbled.Add(1)
	}
	b.serve(w, r)
}

// listen serves o on loopback: over TLS with both HTTP/1.1 and HTTP/2, or in the clear.
func (o *origin) listen(t *testing.T, secure bool) *httptest.Server {
	t.Helper()
	s := httptest.NewUnstartedServer(o)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	if s.EnableHTTP2 = secure; secure {
		s.StartTLS()
	} else {
		s.Start()
	}
	t.Cleanup(s.Close)
	return s
}
