// Proxy lets programs that are not written in Go spend the same allowances. It listens on
// loopback, and forwards /name/path only to the upstream that its settings give that name:
//
//	go run ./examples/proxy -config examples/proxy/sluice.yaml -upstream search=https://search.example.com
//	curl -i 'http://127.0.0.1:8080/search/v1/items?q=pump'
//
// Callers bring their own credentials. A call that Sluice refuses gets a 429 or a 503, with
// Retry-After. To share with Go programs too, give each Config the same Store.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
)

func main() {
	targets := upstreams{}
	flag.Func("upstream", "`name=URL` to forward /name/ to; may be repeated", targets.add)
	path := flag.String("config", "", "the YAML `file` of limits; without one they are learned")
	port := flag.Int("port", 8080, "the port on 127.0.0.1")
	flag.Parse()
	log.Fatal(run(targets, *path, *port))
}

func run(targets upstreams, path string, port int) error {
	if len(targets) == 0 {
		return errors.New("there is nowhere to forward to; give -upstream name=URL")
	}
	var cfg transport.Config
	var err error
	if path != "" {
		cfg, err = configfile.Load(path)
	}
	if err != nil {
		return err
	}
	t, err := transport.New(cfg)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
	if err != nil {
		return err
	}
	log.Printf("listening on http://%s", listener.Addr())
	server := &http.Server{Handler: newProxy(t, targets), ReadHeaderTimeout: 10 * time.Second}
	return server.Serve(listener)
}

// upstreams holds, by name, the only places that calls are forwarded to.
type upstreams map[string]*url.URL

var validName = regexp.MustCompile(`^[\w-]+$`)

func (u upstreams) add(setting string) error {
	name, address, _ := strings.Cut(setting, "=")
	target, err := url.Parse(address)
	switch {
	case !validName.MatchString(name) || err != nil || target.Host == "" || target.Scheme != "http" && target.Scheme != "https":
		return errors.New("write it like search=https://search.example.com")
	case u[name] != nil:
		return fmt.Errorf("%q is given twice", name)
	}
	u[name] = target
	return nil
}

func newProxy(t *transport.Transport, targets upstreams) http.Handler {
	mux := http.NewServeMux()
	for name, target := range targets {
		mux.Handle("/"+name+"/", http.StripPrefix("/"+name, &httputil.ReverseProxy{
			Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
			Transport:    t,
			ErrorHandler: answerError,
		}))
	}
	return mux
}

// answerError tells a caller why there is no answer from the upstream.
func answerError(w http.ResponseWriter, _ *http.Request, err error) {
	refusal, refused := errors.AsType[*queue.Error](err)
	if !refused {
		// The call may have been acted on, so nothing here invites another try.
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	status := http.StatusTooManyRequests
	switch {
	case errors.Is(err, queue.ErrCost): // no wait can help
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
		return
	case errors.Is(err, queue.ErrDown), errors.Is(err, queue.ErrStore), errors.Is(err, queue.ErrClosed):
		status = http.StatusServiceUnavailable
	}
	w.Header().Set("Retry-After", strconv.Itoa(max(1, int(math.Ceil(refusal.RetryAfter.Seconds())))))
	http.Error(w, err.Error(), status)
}
