package testserver

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// HAProxyConfig describes an HAProxy that answers 429 while its http_req_rate,
// over all clients, is above Calls in a Period. The rate counts denied calls too.
type HAProxyConfig struct {
	Calls  int
	Period time.Duration
}

// HAProxy is a running HAProxy.
type HAProxy struct {
	URL string // such as http://127.0.0.1:41234

	tb testing.TB
}

// haproxyConf takes the period in milliseconds, and the calls allowed in it.
// HAProxy answers its monitor-uri before it counts anything.
const haproxyConf = `
global
	maxconn 400
	nbthread 1
frontend limited
	mode http
	bind fd@3
	timeout client 10m
	monitor-uri /ready
	stick-table type integer size 10 store http_req_rate(%dms)
	http-request track-sc0 int(1)
	http-request deny deny_status 429 if { sc_http_req_rate(0) gt %d }
	http-request return status 200 content-type text/plain string ok
`

// StartHAProxy starts an HAProxy whose allowance is unspent.
func StartHAProxy(tb testing.TB, cfg HAProxyConfig) *HAProxy {
	tb.Helper()
	program, dir := find(tb, "haproxy"), tb.TempDir()
	conf := filepath.Join(dir, "haproxy.cfg")
	require.NoError(tb, os.WriteFile(conf, fmt.Appendf(nil, haproxyConf, cfg.Period.Milliseconds(), cfg.Calls), 0o600))

	// HAProxy does not say when it has bound a port, so it inherits a socket
	// that is bound already. Nobody else can then answer at that address.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(loopback)})
	require.NoError(tb, err)
	defer func() { require.NoError(tb, listener.Close()) }()
	socket, err := listener.File()
	require.NoError(tb, err)
	defer func() { require.NoError(tb, socket.Close()) }()

	h := &HAProxy{URL: "http://" + listener.Addr().String(), tb: tb}
	cmd := exec.Command(program, "-db", "-f", conf)
	cmd.ExtraFiles = []*os.File{socket}
	p, err := start(dir, func(string) bool { return h.answers() }, cmd)
	require.NoError(tb, err)
	tb.Cleanup(p.kill)
	return h
}

func (h *HAProxy) answers() bool {
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Second}
	resp, err := client.Get(h.URL + "/ready")
	if err != nil {
		return false
	}
	resp.Body.Close()
	return true
}

// Transport returns a new transport for this HAProxy. Its idle connections are closed when the test ends.
func (h *HAProxy) Transport() *http.Transport {
	t := &http.Transport{MaxIdleConnsPerHost: 256}
	h.tb.Cleanup(t.CloseIdleConnections)
	return t
}
