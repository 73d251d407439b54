package transport_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

const (
	http1    = "HTTP1"
	http1TLS = "HTTP1 over TLS"
	http2TLS = "HTTP2 over TLS"
	http2    = "HTTP2"
)

// A wire is a Transport over real connections to a server on loopback.
type wire struct {
	t      *testing.T
	server *httptest.Server
	base   *http.Transport
	client *http.Client
	// calls counts the requests that arrived, but for those to /warm.
	calls, dials atomic.Int32
	refuseDials  atomic.Bool
}

// overWires runs a test for each of the protocols. The handler is told which call it has, from 1.
func overWires(t *testing.T, protocols []string, h transport.Host, handler func(*wire, int, http.ResponseWriter, *http.Request), f func(*testing.T, *wire)) {
	t.Helper()
	for _, protocol := range protocols {
		t.Run(protocol, func(t *testing.T) {
			w := &wire{t: t}
			w.server = httptest.NewUnstartedServer(http.HandlerFunc(func(rw http.ResponseWriter, req *http.Request) {
				if req.URL.Path != "/warm" {
					handler(w, int(w.calls.Add(1)), rw, req)
				}
			}))
			w.start(protocol, h)
			f(t, w)
		})
	}
}

var allProtocols = []string{http1, http1TLS, http2, http2TLS}

func (w *wire) start(protocol string, h transport.Host) {
	var protocols http.Protocols
	protocols.SetHTTP1(protocol != http2)
	protocols.SetHTTP2(protocol == http2TLS)
	protocols.SetUnencryptedHTTP2(protocol == http2)
	w.server.Config.ErrorLog = log.New(io.Discard, "", 0)
	if w.server.EnableHTTP2 = protocol == http2TLS; strings.HasSuffix(protocol, "TLS") {
		w.server.StartTLS()
	} else {
		w.server.Config.Protocols = &protocols
		w.server.Start()
	}
	w.t.Cleanup(w.server.Close)

	w.base = w.server.Client().Transport.(*http.Transport)
	w.base.Protocols = &protocols
	w.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if w.dials.Add(1); w.refuseDials.Load() {
			return nil, errDial
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	w.t.Cleanup(w.base.CloseIdleConnections)
	h.Backoff = every(ms)
	w.client = &http.Client{Transport: mustNew(w.t, transport.Config{Base: w.base, Hosts: hosts{"*": h}})}
}

func (w *wire) request(ctx context.Context, method string, header ...string) *http.Request {
	return request(ctx, method+" "+w.server.URL, header...)
}

// track makes a call, and also returns whether its receipt says MaybeSent.
func (w *wire) track(method string, header ...string) (result, bool) {
	ctx, receipt := queue.Track(w.t.Context())
	res := fetch(w.client, w.request(ctx, method, header...))
	return res, receipt.MaybeSent()
}

// warm leaves a used connection in the base's pool, on which net/http replays.
func (w *wire) warm(through http.RoundTripper) {
	w.t.Helper()
	require.Equal(w.t, 200, fetch(&http.Client{Transport: through}, request(w.t.Context(), "GET "+w.server.URL+"/warm")).status)
}

// hangUp takes in a request, and drops the connection or stream with no answer.
func hangUp(_ *wire, _ int, _ http.ResponseWriter, req *http.Request) {
	_, _ = io.Copy(io.Discard, req.Body)
	panic(http.ErrAbortHandler)
}

func TestStreamedUploadIsNotBuffered(t *testing.T) {
	// The server answers each line before the next is written, so any buffering would hang.
	heard := make(chan string)
	overWires(t, allProtocols, transport.Host{Billed: true, AttemptTimeout: time.Hour}, func(_ *wire, _ int, rw http.ResponseWriter, req *http.Request) {
		for lines := bufio.NewScanner(req.Body); lines.Scan(); {
			heard <- lines.Text()
		}
		rw.WriteHeader(http.StatusServiceUnavailable)
	}, func(t *testing.T, w *wire) {
		pr, pw := io.Pipe()
		go func() {
			defer io.Closer(pw).Close()
			for i := range 3 {
				fmt.Fprintln(pw, i)
				assert.Equal(t, fmt.Sprint(i), <-heard)
			}
		}()
		req, err := http.NewRequestWithContext(within(t, time.Minute), http.MethodPut, w.server.URL, pr)
		require.NoError(t, err)
		assert.Equal(t, 503, fetch(w.client, req).status)
		assert.EqualValues(t, 1, w.calls.Load())
	})
}

func TestRetriesShareOneConnection(t *testing.T) {
	overWires(t, allProtocols, transport.Host{AttemptTimeout: time.Hour, MaxInFlight: 1}, func(_ *wire, n int, rw http.ResponseWriter, _ *http.Request) {
		if n < 3 {
			http.Error(rw, "busy", http.StatusServiceUnavailable)
		}
	}, func(t *testing.T, w *wire) {
		w.base.MaxConnsPerHost = 1
		assert.Equal(t, 200, fetch(w.client, w.request(t.Context(), "GET")).status)
		assert.EqualValues(t, 3, w.calls.Load())
		assert.EqualValues(t, 1, w.dials.Load())
	})
}

func TestStalledBodyGivesUpItsConnection(t *testing.T) {
	t.Parallel()
	overWires(t, []string{http1, http2TLS}, transport.Host{}, func(_ *wire, n int, rw http.ResponseWriter, req *http.Request) {
		if n == 1 {
			rw.WriteHeader(http.StatusServiceUnavailable)
			rw.(http.Flusher).Flush()
			<-req.Context().Done()
		}
	}, func(t *testing.T, w *wire) {
		t.Parallel()
		w.base.MaxConnsPerHost = 1
		assert.Equal(t, 200, fetch(w.client, w.request(within(t, time.Minute), "GET")).status)
	})
}

func TestAnswerToHEADHasNoBodyToKeep(t *testing.T) {
	overWires(t, allProtocols, transport.Host{}, func(_ *wire, n int, rw http.ResponseWriter, _ *http.Request) {
		if rw.Header().Set("Content-Length", "1000000"); n == 1 {
			rw.WriteHeader(http.StatusServiceUnavailable)
		}
	}, func(t *testing.T, w *wire) {
		assert.Equal(t, 200, fetch(w.client, w.request(t.Context(), "HEAD")).status)
	})
}

func TestTrailersSurviveAPeek(t *testing.T) {
	host := transport.Host{MaxInFlight: 1, AttemptTimeout: time.Hour, Classify: onWord("THROTTLED", turnedAway)}
	overWires(t, allProtocols, host, func(_ *wire, _ int, rw http.ResponseWriter, _ *http.Request) {
		rw.Header().Set("Trailer", "Checksum")
		fmt.Fprint(rw, "data")
		rw.Header().Set("Checksum", "42")
	}, func(t *testing.T, w *wire) {
		resp, err := w.client.Get(w.server.URL)
		assert.Equal(t, result{status: 200, body: "data"}, collect(resp, err))
		assert.Equal(t, "42", resp.Trailer.Get("Checksum"))
	})
}

func TestUpgradedConnectionIsWritable(t *testing.T) {
	host := transport.Host{MaxInFlight: 1, AttemptTimeout: time.Hour, Billed: true, Classify: onWord("THROTTLED", turnedAway)}
	overWires(t, []string{http1, http1TLS}, host, func(_ *wire, _ int, rw http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(rw).Hijack()
		if !assert.NoError(t, err) {
			return
		}
		defer io.Closer(conn).Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\n")
		said, _ := io.ReadAll(buffered)
		fmt.Fprint(conn, strings.ToUpper(string(said)))
	}, func(t *testing.T, w *wire) {
		resp, err := w.client.Do(w.request(t.Context(), "GET", "Connection", "Upgrade", "Upgrade", "shout"))
		require.NoError(t, err)
		defer resp.Body.Close()
		conn, ok := resp.Body.(interface {
			io.Writer
			CloseWrite() error
		})
		require.True(t, ok)
		assert.ErrorIs(t, fetch(w.client, w.request(queue.WithMaxWait(t.Context(), queue.NoWait), "GET")).err, queue.ErrTooLate, "it holds its slot")

		fmt.Fprint(conn, "hello")
		require.NoError(t, conn.CloseWrite())
		assert.Equal(t, result{status: 101, body: "HELLO"}, collect(resp, nil))
		w.warm(w.client.Transport)
	})
}

func TestNginx(t *testing.T) {
	t.Parallel()
	// burst sends calls at once, which must all succeed, and returns how many 429s they met.
	burst := func(t *testing.T, cfg testserver.NginxConfig, h transport.Host, calls int) int64 {
		cfg.NoDelay, cfg.Status = true, 429
		nginx := testserver.StartNginx(t, cfg)
		tr := mustNew(t, transport.Config{Base: nginx.Transport(), Hosts: hosts{"127.0.0.1": h}})
		var wg sync.WaitGroup
		for range calls {
			wg.Go(func() {
				assert.Equal(t, result{status: 200, body: "ok\n"}, fetch(&http.Client{Transport: tr}, request(t.Context(), "POST "+nginx.URL)))
			})
		}
		wg.Wait()
		return tr.Stats()["127.0.0.1"].Throttled
	}
	t.Run("a paced burst meets no 429", func(t *testing.T) {
		t.Parallel()
		// With one call in flight, a stall can bunch only two arrivals.
		h := transport.Host{Limit: throttle.Leaky(40, sec), MaxInFlight: 1}
		assert.Zero(t, burst(t, testserver.NginxConfig{Rate: 40, Burst: 4, TLS: true}, h, 40))
	})
	t.Run("an unpaced one meets some, and loses no call", func(t *testing.T) {
		t.Parallel()
		h := transport.Host{MaxAttempts: 1000, MaxWait: queue.Forever, NoLearning: true, Backoff: every(100 * ms)}
		assert.Positive(t, burst(t, testserver.NginxConfig{Rate: 10, Burst: 10}, h, 20))
	})
}
