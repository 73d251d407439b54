//go:build unix

package soak

import (
	"cmp"
	"crypto/tls"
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
	paid     *paidHost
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
	{false, refuse},
	{false, redirect(http.StatusTemporaryRedirect, "")},
	{false, redirect(http.StatusPermanentRedirect, "")},
	{true, redirect(http.StatusFound, resultPath)},
	{true, redirect(http.StatusSeeOther, resultPath)},
	{true, fail(http.StatusBadGateway, 10)},
	{true, fail(http.StatusServiceUnavailable, 100<<10)},
	{true, fail(http.StatusConflict, 10)},
	{true, reset}, // four times, as there are many error codes to get through
	{true, reset},
	{true, reset},
	{true, reset},
	{true, stall},
	{true, midway(http.StatusOK, reset)},
	{true, midway(http.StatusOK, stall)},
	{true, midway(http.StatusServiceUnavailable, stall)},
}

const faultEvery = 6

const (
	resultPath = "/result" // where a call that has been acted on is sent for its answer
	movedPath  = "/moved/" // followed by a status and a path of the paid host, to which it redirects
)

// redirect sends a call to another path, or with none to the same one.
func redirect(status int, path string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, cmp.Or(path, r.URL.Path)+"?"+r.URL.RawQuery, status)
	}
}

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
	if r.URL.Path == exactPath {
		o.paid.serveExact(w, r)
		return
	}
	b := behaviour{true, succeed}
	n := o.arrivals.Add(1)
	switch rest, moved := strings.CutPrefix(r.URL.Path, movedPath); {
	case moved:
		status, _ := strconv.Atoi(rest[:3])
		b = behaviour{false, redirect(status, o.paid.url+rest[3:])}
	case r.URL.Path == resultPath:
		b.acts = false
	case n%faultEvery == 0:
		b = faults[int(n/faultEvery)%len(faults)]
	}
	if id, err := strconv.Atoi(r.URL.RawQuery); err == nil && b.acts {
		o.ledger[id].acted.Add(1) // on the headers alone, which is the strictest
		for _, budget := range o.paid.budgets {
			if budget.path == r.URL.Path {
				budget.charge(id)
			}
		}
	}
	if body, err := io.ReadAll(r.Body); err == nil && r.ContentLength != 0 && string(body) != r.URL.RawQuery {
		o.garbled.Add(1)
	}
	b.serve(w, r)
}

// listen serves o on loopback, in the clear.
func (o *origin) listen(t *testing.T) *httptest.Server {
	t.Helper()
	s := o.unstarted(t)
	s.Start()
	return s
}

// listenTLS serves o over TLS, with both HTTP/1.1 and HTTP/2.
func (o *origin) listenTLS(t *testing.T) (*httptest.Server, *resetter) {
	t.Helper()
	lender := httptest.NewTLSServer(nil) // of its certificate
	lender.Close()
	s := o.unstarted(t)
	l := &resetter{Listener: tls.NewListener(s.Listener, &tls.Config{Certificates: lender.TLS.Certificates, NextProtos: []string{"h2", "http/1.1"}})}
	s.Listener = l
	s.Config.Protocols = new(http.Protocols)
	s.Config.Protocols.SetHTTP1(true)
	s.Config.Protocols.SetUnencryptedHTTP2(true)
	s.Start()
	s.URL = "https://" + l.Addr().String()
	return s, l
}

func (o *origin) unstarted(t *testing.T) *httptest.Server {
	t.Helper()
	s := httptest.NewUnstartedServer(o)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	t.Cleanup(s.Close)
	return s
}
