//go:build unix

package soak

import (
	"context"
	"fmt"
	"io"
	"log"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

// A condition is how the providers behave for a time.
type condition int

const (
	healthy    condition = iota
	failing              // they act on each call, and answer 503
	mute                 // they act on each call, and drop the connection
	hanging              // they act on each call, and do not answer
	overloaded           // they serve a quarter of their job's speed, in order, even if the caller has gone
	banning              // they answer 429, with the time that is left
)

// A spell is a condition that lasts until its context ends.
type spell struct {
	condition
	context.Context
}

// A provider is the server of one job. Unlike the origin, it behaves well between faults.
type provider struct {
	pb.UnimplementedTestServiceServer
	job    *job
	addr   string
	ledger []entry
	spell  *atomic.Pointer[spell]

	mu                 sync.Mutex
	bucket             *rate.Limiter
	windowEnd          time.Time
	windowUsed         int
	backlogEnd         time.Time
	arrivals           int
	underWay, mostBusy int
}

// quotaWindow is the period of a quota that is published in headers.
const quotaWindow = 2 * time.Second

func (p *provider) listen(t *testing.T) {
	t.Helper()
	p.bucket = rate.NewLimiter(rate.Limit(p.job.speed), p.job.speed/4)
	s := httptest.NewUnstartedServer(p)
	s.Listener = mutingListener{s.Listener, p.spell}
	p.addr = s.Listener.Addr().String()
	if p.job.protocol == plainHTTP {
		s.Config.ErrorLog = log.New(io.Discard, "", 0)
		s.Start()
		t.Cleanup(s.Close)
		return
	}
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, p)
	go func() { _ = server.Serve(s.Listener) }() // it ends with Stop
	t.Cleanup(server.Stop)
}

// admit reports whether a call is within the provider's limit, and otherwise any wait that it hints at.
func (p *provider) admit(s *spell, header http.Header) (ok bool, wait time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.arrivals++
	now := time.Now()
	if s.condition == banning {
		end, _ := s.Deadline()
		return false, end.Sub(now)
	}
	switch p.job.limiter {
	case bareBucket:
		return p.bucket.Allow(), 0
	case hintingBucket:
		return p.bucket.Allow(), 100 * ms
	case publishedWindow:
		if !now.Before(p.windowEnd) {
			p.windowEnd, p.windowUsed = now.Truncate(quotaWindow).Add(quotaWindow), 0
		}
		p.windowUsed++
		size := p.job.speed * int(quotaWindow.Seconds())
		header.Set("X-RateLimit-Limit", strconv.Itoa(size))
		header.Set("X-RateLimit-Remaining", strconv.Itoa(max(0, size-p.windowUsed)))
		header.Set("X-RateLimit-Reset", strconv.FormatInt(p.windowEnd.Unix(), 10))
		return p.windowUsed <= size, 0
	default:
		return true, 0
	}
}

// serve deals with call id in any protocol. It calls begin once the answer is sure to be a
// success, and returns an HTTP status when the work is done.
func (p *provider) serve(ctx context.Context, id int, header http.Header, begin func()) (code int, wait time.Duration) {
	s := p.spell.Load()
	ok, wait := p.admit(s, header)
	if !ok {
		return http.StatusTooManyRequests, wait
	}
	p.ledger[id].acted.Add(1)
	p.addUnderWay(1)
	defer p.addUnderWay(-1)
	switch s.condition {
	case failing:
		return http.StatusServiceUnavailable, 0
	case hanging:
		select {
		case <-ctx.Done():
		case <-s.Done():
		}
		return http.StatusGatewayTimeout, 0
	case overloaded:
		sleep(s, p.joinBacklog())
	default:
	}
	time.Sleep(p.job.latency / 2)
	begin()
	time.Sleep(p.job.latency / 2)
	return http.StatusOK, 0
}

func (p *provider) addUnderWay(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.underWay += n
	p.mostBusy = max(p.mostBusy, p.underWay)
}

// joinBacklog returns how long a call waits at an overloaded provider.
func (p *provider) joinBacklog() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	wait := max(0, time.Until(p.backlogEnd))
	p.backlogEnd = time.Now().Add(wait + 4*time.Second/time.Duration(p.job.speed))
	return wait
}

// takeCounts returns the arrivals, and the most calls under way at once, since it was last called.
func (p *provider) takeCounts() (arrivals, mostBusy int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	arrivals, mostBusy = p.arrivals, p.mostBusy
	p.arrivals, p.mostBusy = 0, 0
	return arrivals, mostBusy
}

// ServeHTTP answers a call, whose query is its number.
func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id, _ := strconv.Atoi(r.URL.RawQuery)
	_, _ = io.Copy(io.Discard, r.Body) // only then does net/http notice a hang-up
	code, wait := p.serve(r.Context(), id, w.Header(), func() { _ = http.NewResponseController(w).Flush() })
	if code == http.StatusOK {
		fmt.Fprint(w, id)
		return
	}
	if wait > 0 {
		w.Header().Set("Retry-After", fmt.Sprint(math.Ceil(wait.Seconds())))
	}
	w.WriteHeader(code)
}

// UnaryCall answers a call, whose ResponseSize is its number.
func (p *provider) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{}, grpcError(p.serve(ctx, int(req.GetResponseSize()), http.Header{}, func() {}))
}

// StreamingOutputCall answers a call, whose first Size is its number.
func (p *provider) StreamingOutputCall(req *pb.StreamingOutputCallRequest, stream grpc.ServerStreamingServer[pb.StreamingOutputCallResponse]) error {
	begin := func() { _ = stream.Send(&pb.StreamingOutputCallResponse{}) } // the caller may have gone
	return grpcError(p.serve(stream.Context(), int(req.GetResponseParameters()[0].GetSize()), http.Header{}, begin))
}

func grpcError(code int, wait time.Duration) error {
	switch code {
	case http.StatusOK:
		return nil
	case http.StatusTooManyRequests:
		s, err := status.New(codes.ResourceExhausted, "slow down").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
		if err != nil {
			return err
		}
		return s.Err()
	default:
		return status.Error(codes.Unavailable, http.StatusText(code))
	}
}

// A mutingListener's connections close when they are written to while the providers are mute.
type mutingListener struct {
	net.Listener
	spell *atomic.Pointer[spell]
}

func (l mutingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return mutingConn{conn, l.spell}, nil
}

type mutingConn struct {
	net.Conn
	spell *atomic.Pointer[spell]
}

func (c mutingConn) Write(p []byte) (int, error) {
	if c.spell.Load().condition == mute {
		_ = c.Close() // the write then fails
	}
	return c.Conn.Write(p)
}

// sleep waits for d, or until ctx ends.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
