// Proxy lets programs that are not written in Go spend the same allowances. It listens on
// loopback, and forwards /name/path only to the upstream that its settings give that name:
//
//	go run ./examples/proxy -config examples/proxy/sluice.yaml -upstream search=https://search.example.com
//	curl -i 'http://127.0.0.1:8080/search/v1/items?q=pump'
//
// Callers bring their own credentials. A call that Sluice refuses gets a 429 or a 503, with
// Retry-After. To share the allowances with other proxies and Go programs, give them all one
// store: -store takes the path of a file, or a redis:// URL.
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
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
)

func main() {
	targets := upstreams{}
	flag.Func("upstream", "`name=URL` to forward /name/ to; may be repeated", targets.add)
	path := flag.String("config", "", "the YAML `file` of limits; without one they are learned")
	store := flag.String("store", "", "a `file` or redis:// URL through which to share the allowances")
	port := flag.Int("port", 8080, "the port on 127.0.0.1")
	flag.Parse()
	log.Fatal(run(targets, *path, *store, *port))
}

func run(targets upstreams, path, store string, port int) error {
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
	if store != "" {
		cfg.Store, err = openStore(store)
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

func openStore(where string) (throttle.Store, error) {
	if !strings.Contains(where, "://") {
		return filestore.Open(where)
	}
	options, err := redis.ParseURL(where)
	if err != nil {
		return nil, fmt.Errorf("-store: %w", err)
	}
	return redisstore.New(redis.NewClient(options), redisstore.Options{}), nil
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

// newProxy uses no ServeMux, which would redirect a path such as /name/a//b.
func newProxy(t *transport.Transport, targets upstreams) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		segments := strings.Split(strings.TrimPrefix(r.URL.Path, "/"), "/")
		name, target := segments[0], targets[segments[0]]
		switch {
		case target == nil:
			http.NotFound(w, r)
		case slices.Contains(segments, ".."):
			http.Error(w, `a path with ".." could leave the upstream's own`, http.StatusBadRequest)
		default:
			http.StripPrefix("/"+name, forwarder(t, name, target)).ServeHTTP(w, r)
		}
	})
}

func forwarder(t *transport.Transport, name string, target *url.URL) http.Handler {
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // ReverseProxy drops what it cannot parse, such as a=1;b=2
			r.SetURL(target)
		},
		ModifyResponse: func(resp *http.Response) error {
			if to, err := resp.Location(); err == nil {
				resp.Header.Set("Location", asCallersSee(to, name, target))
			}
			return nil
		},
		Transport:    t,
		ErrorHandler: answerError,
	}
}

// asCallersSee returns the way to a URL through the proxy, or the URL itself if it is outside target.
func asCallersSee(to *url.URL, name string, target *url.URL) string {
	rest, isUnder := strings.CutPrefix(to.RequestURI(), strings.TrimSuffix(target.EscapedPath(), "/")+"/")
	if !isUnder || to.Scheme != target.Scheme || !strings.EqualFold(to.Host, target.Host) {
		return to.String()
	}
	if to.Fragment != "" {
		rest += "#" + to.EscapedFragment()
	}
	return "/" + name + "/" + rest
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
