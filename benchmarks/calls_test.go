package benchmarks

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// ample is a rate, and a burst, that no machine reaches.
const ample = 1_000_000_000

var ampleToken = throttle.Token(ample, time.Second, ample)

// A workload builds one stack. Each caller then asks it for a func that makes
// one call inside the limit, and reports whether that succeeded.
type workload func(testing.TB) (newCaller func(id int) func() bool)

// A load is how many callers run a workload at once.
type load struct {
	name string
	run  func(*testing.B, workload)
}

var loads = []load{
	{"one caller", func(b *testing.B, w workload) {
		call := w(b)(0)
		defer reportCPU(b, cpuTime(b))
		for b.Loop() {
			if !call() {
				b.Fatal("a call failed")
			}
		}
	}},
	{"all cores", func(b *testing.B, w workload) {
		newCaller, calls := w(b), make(chan func() bool, runtime.GOMAXPROCS(0))
		for id := range cap(calls) {
			calls <- newCaller(id)
		}
		b.ResetTimer()
		b.RunParallel(func(pb *testing.PB) {
			for call := <-calls; pb.Next(); {
				if !call() {
					b.Error("a call failed")
					return
				}
			}
		})
	}},
}

// cpuTime returns the processor time that the process has used, garbage collection included.
func cpuTime(tb testing.TB) time.Duration {
	var usage syscall.Rusage
	require.NoError(tb, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// reportCPU adds the processor time of each call to b's result. A busy machine affects that less than the elapsed time.
func reportCPU(b *testing.B, before time.Duration) {
	b.ReportMetric(float64(cpuTime(b)-before)/float64(b.N), "cpu-ns/op")
}

// canned is a base that allocates nothing. Wrappers change a response, so each
// caller has its own. A request names its caller in ProtoMinor, which clients
// ignore and copies keep.
type canned []*http.Response

func newCanned() canned {
	responses := make(canned, runtime.GOMAXPROCS(0))
	for i := range responses {
		responses[i] = &http.Response{StatusCode: http.StatusOK, ContentLength: -1, Header: answerHeaders.Clone()}
	}
	return responses
}

func (c canned) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := c[req.ProtoMinor]
	resp.Body = spentBody{}
	return resp, nil
}

// answerHeaders are those that an API usually sends.
var answerHeaders = http.Header{
	"Cache-Control": {"no-store"},
	"Content-Type":  {"application/json"},
	"Date":          {"Wed, 01 Jan 2025 00:00:00 GMT"},
	"Server":        {"nginx"},
	"Vary":          {"Accept-Encoding"},
	"X-Request-Id":  {"req_0123456789abcdef"},
}

// spentBody is not http.NoBody, which a wrapper may take a short cut for.
type spentBody struct{}

func (spentBody) Read([]byte) (int, error) { return 0, io.EOF }
func (spentBody) Close() error             { return nil }

func withDeadline(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), time.Hour)
	tb.Cleanup(cancel)
	return ctx
}

// cannedRequest is a request for a canned base, with a deadline.
func cannedRequest(ctx context.Context, caller int, origin string) *http.Request {
	req := newRequest(ctx, http.MethodGet, origin+"/v1/charges/ch_123", nil)
	req.ProtoMinor = caller
	return req
}

func succeeded(resp *http.Response, err error) bool {
	return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
}

// A callCase is one way to configure Sluice, and to call it.
type callCase struct {
	name    string
	host    transport.Host
	total   transport.Total
	hosts   int                                   // taken in turn; zero means one
	mark    func(context.Context) context.Context // applied once
	tracked bool                                  // each call has a receipt of its own
}

// through is the case's traffic through Sluice's RoundTrip.
func (c callCase) through(tb testing.TB) func(int) func() bool {
	return c.callers(tb, newTransport(tb, transport.Config{Base: newCanned(), Hosts: everyHost(c.host), Total: c.total}))
}

// plain is the same hosts through a peer, with a stack for each and no other feature.
func (c callCase) plain(peer contender) workload {
	return func(tb testing.TB) func(int) func() bool {
		s := setup{base: newCanned(), rate: ample, burst: ample}
		if c.hosts == 0 {
			return callCase{}.callers(tb, peer.build(tb, s))
		}
		stacks := map[string]http.RoundTripper{}
		for i := range c.hosts {
			stacks[cannedRequest(tb.Context(), 0, hostURL(i)).URL.Host] = peer.build(tb, s)
		}
		return callCase{hosts: c.hosts}.callers(tb, roundTripFunc(func(req *http.Request) (*http.Response, error) {
			return stacks[req.URL.Host].RoundTrip(req)
		}))
	}
}

func (c callCase) callers(tb testing.TB, rt http.RoundTripper) func(int) func() bool {
	return func(id int) func() bool {
		ctx := withDeadline(tb)
		if c.mark != nil {
			ctx = c.mark(ctx)
		}
		requests := make([]*http.Request, max(c.hosts, 1))
		for i := range requests {
			requests[i] = cannedRequest(ctx, id, hostURL(i))
			require.True(tb, succeeded(rt.RoundTrip(requests[i])))
		}
		switch {
		case c.tracked:
			return func() bool {
				tracked, receipt := queue.Track(ctx)
				return succeeded(rt.RoundTrip(requests[0].WithContext(tracked))) && receipt.MaybeSent()
			}
		case c.hosts == 0:
			return func() bool { return succeeded(rt.RoundTrip(requests[0])) }
		}
		// Padded, since two callers' counters could share a cache line.
		turn := &struct {
			n int
			_ [120]byte
		}{n: id * c.hosts / runtime.GOMAXPROCS(0)}
		return func() bool {
			turn.n++
			return succeeded(rt.RoundTrip(requests[turn.n%c.hosts]))
		}
	}
}

// queueDo is Queue.Do round a call that does nothing.
func queueDo(limit throttle.Limit) workload {
	return func(tb testing.TB) func(int) func() bool {
		q, err := queue.New(queue.Config{Limit: limit})
		require.NoError(tb, err)
		return func(int) func() bool {
			ctx := withDeadline(tb)
			return func() bool { return q.Do(ctx, func(context.Context) error { return nil }) == nil }
		}
	}
}

func limiterWait(tb testing.TB) func(int) func() bool {
	limiter := rate.NewLimiter(ample, ample)
	return func(int) func() bool {
		ctx := withDeadline(tb)
		return func() bool { return limiter.Wait(ctx) == nil }
	}
}

// clientDo is go-retryablehttp's own Do, on the client that build returns.
func clientDo(build func(testing.TB, http.RoundTripper) *retryablehttp.Client) workload {
	return func(tb testing.TB) func(int) func() bool {
		client := build(tb, newCanned())
		return func(id int) func() bool {
			req, err := retryablehttp.FromRequest(cannedRequest(withDeadline(tb), id, providerURL))
			require.NoError(tb, err)
			return func() bool { return succeeded(client.Do(req)) }
		}
	}
}

func installed(tb testing.TB, base http.RoundTripper) *retryablehttp.Client {
	client := retrying(base).Client
	newTransport(tb, transport.Config{Hosts: everyHost(transport.Host{Limit: ampleToken})}).Install(client)
	return client
}

func overXTime(tb testing.TB, base http.RoundTripper) *retryablehttp.Client {
	return buildXTime(tb, setup{base: base, rate: ample, burst: ample}).(*retryablehttp.RoundTripper).Client
}

// onLoopback is an http.Client calling a real server in the same process.
func onLoopback(c contender) workload {
	return func(tb testing.TB) func(int) func() bool {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			maps.Copy(w.Header(), answerHeaders)
			fmt.Fprint(w, `{"id":"ch_123"}`)
		}))
		tb.Cleanup(server.Close)
		wire := &http.Transport{MaxIdleConnsPerHost: runtime.GOMAXPROCS(0)}
		client := &http.Client{Transport: c.build(tb, setup{base: wire, rate: ample, burst: ample})}
		return func(int) func() bool {
			req := newRequest(withDeadline(tb), http.MethodGet, server.URL+"/v1/charges/ch_123", nil)
			return func() bool { return send(roundTripFunc(client.Do), req) == http.StatusOK }
		}
	}
}
