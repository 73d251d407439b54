// Package statuspage shows what a Transport is doing, on one page for whoever is on call:
// what holds each host's calls and what to change, what is left of each allowance, the
// backlog, and what has been learned.
//
//	mux.Handle("/debug/sluice", statuspage.Handler(t))
//
// The page is read-only, and has no script or outside asset. It shows host names and route
// patterns, but no URL, header value, key or tenant. It checks no credentials, so serve it
// on a private port, as you would net/http/pprof.
package statuspage

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/sluice/sluice/transport"
)

// Handler returns the page for t. It answers GET and HEAD, at whatever path it is given.
//
// It shows 100 hosts at most, those in trouble first. The query "host=TEXT" keeps the hosts
// whose names contain the text. The query "format=json", or an Accept header that starts with
// application/json, gives the same in JSON.
func Handler(t *transport.Transport) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "the status page is read-only", http.StatusMethodNotAllowed)
			return
		}
		query := r.URL.Query()
		format := query.Get("format")
		if format == "" && strings.HasPrefix(r.Header.Get("Accept"), "application/json") {
			format = "json"
		}
		if format != "" && format != "html" && format != "json" {
			http.Error(w, "the format is not known; use html or json", http.StatusBadRequest)
			return
		}

		status := newReport(r.Context(), t, query.Get("host"))
		var body bytes.Buffer
		var err error
		if format == "json" {
			w.Header().Set("Content-Type", "application/json")
			encoder := json.NewEncoder(&body)
			encoder.SetIndent("", "  ")
			err = encoder.Encode(status)
		} else {
			w.Header().Set("Content-Type", "text/html; charset=utf-8")
			err = page.Execute(&body, status)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Security-Policy", securityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		_, _ = body.WriteTo(w) // it fails only if the reader has gone
	})
}
