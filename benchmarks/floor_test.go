package benchmarks

import (
	"context"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/sluice/sluice/internal/digest"
)

// A floor takes only the steps that Sluice's promises force on a call, and does no work in
// them. It limits nothing. It shows how much of a target is left for all the rest.
//
// Every call reads its context, and takes a lock and the time both as it leaves and at its answer.
type floor struct {
	scans      bool // the answer's headers, for quotas
	identifies bool // hashes the credential and the path, and looks up one remaining count
	copies     bool // a write that has no idempotency key, so that net/http cannot replay it
	traces     bool // that copy, to know whether it was sent

	base  http.RoundTripper
	epoch time.Time
	mu    sync.Mutex
	last  time.Duration
}

type floorKey struct{}

func (f *floor) stamp() {
	f.mu.Lock()
	f.last = time.Since(f.epoch)
	f.mu.Unlock()
}

func (f *floor) leave(ctx context.Context) error {
	_ = ctx.Value(floorKey{})
	f.stamp()
	return ctx.Err()
}

func (f *floor) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	if f.identifies || f.copies {
		scan(req.Header)
	}
	if f.identifies {
		digest.Add(digest.Of(req.Header["Authorization"][0]), req.URL.Path)
	}
	if err := f.leave(ctx); err != nil {
		return nil, err
	}
	if f.traces {
		req = traced(req)
	} else if f.copies {
		req = req.WithContext(ctx)
	}
	resp, err := f.base.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if f.scans {
		scan(resp.Header)
	}
	if f.identifies && resp.Header["X-Ratelimit-Remaining"] == nil {
		resp.StatusCode = 0
	}
	f.stamp()
	return resp, nil
}

// scan visits each header, and does nothing with it.
func scan(h http.Header) {
	for name := range h {
		_ = name
	}
}

// traced allocates what a trace needs: a context, its hooks, and a copy of the request.
func traced(req *http.Request) *http.Request {
	t := &struct {
		context.Context
		hooks       httptrace.ClientTrace
		req         http.Request
		sought, got bool
	}{Context: req.Context()}
	t.hooks.GetConn = func(string) { t.sought = true }
	t.hooks.GotConn = func(httptrace.GotConnInfo) { t.got = true }
	t.req = *req.WithContext(t)
	return &t.req
}

// floorInterceptor is a floor for a unary call, which has to collect the headers and trailers.
func floorInterceptor(testing.TB, grpcSetup) []grpc.DialOption {
	f := &floor{epoch: time.Now()}
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if err := f.leave(ctx); err != nil {
				return err
			}
			a := new(struct {
				header, trailer metadata.MD
				room            [3]grpc.CallOption
			})
			return next(ctx, method, req, reply, cc, append(append(a.room[:0], opts...), grpc.Header(&a.header), grpc.Trailer(&a.trailer))...)
		})}
}

// floorRaces sets each floor against the peers of the call that it is for.
func floorRaces() (races []race) {
	over := func(name string, f *floor) {
		c := everydayCalls[slices.IndexFunc(everydayCalls, func(c everydayCall) bool { return c.name == name })]
		races = append(races, race{rivals: c.race().rivals, entries: []entry{{name, c.through(f.over)}}})
	}
	over("GET", &floor{scans: true})
	over("Quota headers", &floor{identifies: true})
	over("POST", &floor{scans: true, copies: true})
	over("POST Billed", &floor{scans: true, copies: true, traces: true})
	return append(races,
		race{rivals: installRace.rivals, entries: []entry{{"Install", clientDo(func(tb testing.TB, base http.RoundTripper) *retryablehttp.Client {
			return retrying((&floor{scans: true}).over(tb, base)).Client
		})}}},
		race{rivals: unaryEntries(true)[:2], entries: []entry{{"gRPC", unaryCalls(floorInterceptor, true)}}},
	)
}

func (f *floor) over(_ testing.TB, base http.RoundTripper) http.RoundTripper {
	f.base, f.epoch = base, time.Now()
	return f
}

// BenchmarkFloor lists each floor under "sluice", beside the peers.
func BenchmarkFloor(b *testing.B) {
	for _, r := range floorRaces() {
		b.Run(r.entries[0].name, r.benchmark)
	}
}
