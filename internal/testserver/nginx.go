package testserver

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"text/template"
	"time"

	"github.com/stretchr/testify/require"
)

// NginxConfig describes an nginx. The zero value answers every call with 200.
type NginxConfig struct {
	Rate    int  // limit_req's calls a second, over all clients; zero is no limit
	Burst   int  // limit_req's burst
	NoDelay bool // pass a burst at once instead of spacing it out
	Status  int  // limit_req_status; zero is nginx's own 503

	TLS      bool   // serve HTTPS, with HTTP/2 and HTTP/1.1
	Upstream string // proxy accepted calls, unbuffered and once only, to this loopback host:port
	// DownAfter, if set, is how long nginx waits for Upstream. A timeout or a lost
	// upstream then gets nginx's own 503 page, the same that limit_req gives.
	DownAfter time.Duration
}

// Nginx is a running nginx.
type Nginx struct {
	URL string // such as http://127.0.0.1:41234

	tb    testing.TB
	roots *x509.CertPool
}

// nginxConf runs a single process, which keeps its user and so can read a
// temporary directory, and which leaves no worker behind when it is killed.
//
// Accepted calls get a file, since "return 200" answers before limit_req runs.
// The upstream's connections are not reused, since nginx may repeat a call
// when a reused one dies.
var nginxConf = template.Must(template.New("nginx.conf").Parse(`
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path temp;
	proxy_temp_path temp;
	fastcgi_temp_path temp;
	uwsgi_temp_path temp;
	scgi_temp_path temp;
	client_max_body_size 0;
	{{if .Rate}}limit_req_zone $server_port zone=all:1m rate={{.Rate}}r/s;{{end}}
	server {
		listen {{.Addr}}{{if .TLS}} ssl http2{{end}};
		{{if .TLS}}ssl_certificate tls.pem; ssl_certificate_key tls.pem;{{end}}
		location / {
			{{if .Rate}}limit_req zone=all{{if .Burst}} burst={{.Burst}}{{end}}{{if .NoDelay}} nodelay{{end}};{{end}}
			{{if .Status}}limit_req_status {{.Status}};{{end}}
			{{if .Upstream}}
			proxy_pass http://{{.Upstream}};
			proxy_http_version 1.1;
			proxy_buffering off;
			proxy_request_buffering off;
			proxy_next_upstream off;
			{{if .DownAfter}}
			proxy_read_timeout {{.DownAfter.Milliseconds}}ms;
			error_page 502 504 = @down;
			{{end}}
			{{else}}
			root .;
			try_files /ok =500;
			error_page 405 = @ok;
			{{end}}
		}
		location @ok { return 200 "ok\n"; }
		location @down { return 503; }
	}
}
`))

// StartNginx starts an nginx whose allowance is unspent.
func StartNginx(tb testing.TB, cfg NginxConfig) *Nginx {
	tb.Helper()
	program, dir := find(tb, "nginx"), tb.TempDir()
	write := func(name, text string) {
		require.NoError(tb, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	write("ok", "ok\n")

	n, scheme := &Nginx{tb: tb}, "http"
	if cfg.TLS {
		var pair string
		pair, n.roots = certificate(tb)
		write("tls.pem", pair)
		scheme = "https"
	}

	wrotePID := func(string) bool { // nginx binds first.
		_, err := os.Stat(filepath.Join(dir, "nginx.pid"))
		return err == nil
	}
	untilBound(tb, func() error {
		addr := fmt.Sprintf("%s:%d", loopback, freePorts(tb, 1)[0])
		var conf strings.Builder
		require.NoError(tb, nginxConf.Execute(&conf, struct {
			NginxConfig
			Addr string
		}{cfg, addr}))
		write("nginx.conf", conf.String())

		p, err := start(dir, wrotePID, exec.Command(program, "-p", dir, "-c", "nginx.conf"))
		if err != nil {
			return err
		}
		tb.Cleanup(p.kill)
		n.URL = scheme + "://" + addr
		return nil
	})
	return n
}

// Transport returns a new transport that trusts this nginx, and speaks HTTP/2
// to it over TLS unless its Protocols are changed. Its idle connections are
// closed when the test ends.
func (n *Nginx) Transport() *http.Transport {
	t := &http.Transport{
		TLSClientConfig:     &tls.Config{RootCAs: n.roots},
		ForceAttemptHTTP2:   true,
		MaxIdleConnsPerHost: 256,
	}
	n.tb.Cleanup(t.CloseIdleConnections)
	return t
}

// certificate borrows httptest's loopback certificate. It returns that and its
// key as PEM, and a pool that trusts it.
func certificate(tb testing.TB) (string, *x509.CertPool) {
	tb.Helper()
	donor := httptest.NewTLSServer(nil)
	defer donor.Close()
	key, err := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	require.NoError(tb, err)
	roots := x509.NewCertPool()
	roots.AddCert(donor.Certificate())
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw})) +
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})), roots
}
