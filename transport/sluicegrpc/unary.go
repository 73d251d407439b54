package sluicegrpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func (c *client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	opts, onFinish := takeOnFinish(opts)
	r := requests.Get().(*request)
	r.ctx, r.conn, r.method, r.message = ctx, c.connOf(cc), method, req
	call := call{request: r}
	defer call.finishUnary()

	err := call.makeAttempts(c.engine, opts, func() error {
		admitted := call.Attempt()
		host := hostFor(admitted.Policy)
		call.isUntracked = !admitted.Tracked
		attempt := new(unaryAttempt)
		all := attempt.options(opts)
		err := within(ctx, host.AttemptTimeout, func(ctx context.Context) error { return invoke(ctx, method, req, reply, cc, all...) })
		if err == nil && !call.Watched() && host.Classify == nil {
			call.err = nil
			return nil
		}
		return call.report(ctx, attempt.result(err))
	}, nil)
	if err != nil || call.err != nil {
		err = call.finalError(ctx, err)
	}
	if onFinish != nil {
		onFinish(err)
	}
	return err
}

// within makes an attempt that lasts timeout at most, unless that is zero.
func within(ctx context.Context, timeout time.Duration, attempt func(context.Context) error) error {
	if timeout == 0 {
		return attempt(ctx)
	}
	end := time.Now().Add(timeout)
	ctx, cancel := context.WithDeadline(ctx, end)
	defer cancel()
	err := attempt(ctx)
	if status.Code(err) == codes.DeadlineExceeded && !time.Now().Before(end) {
		return attemptTimedOut(timeout)
	}
	return err
}

// requests holds blank requests for unary calls.
var requests = sync.Pool{New: func() any { return new(request) }}

// finishUnary finishes the call, and reuses its request unless something may still refer to that:
// a receipt, or the HTTP form that users' funcs have seen.
func (c *call) finishUnary() {
	c.Finish()
	if r := c.request; c.isUntracked && r.http.Load() == nil {
		r.ctx, r.conn, r.message = nil, nil, nil
		requests.Put(r)
	}
}

// A unaryAttempt collects an attempt's result, through call options. It is never reused,
// since a later interceptor may keep those options and call grpc-go after it has returned.
type unaryAttempt struct {
	header, trailer metadata.MD
	finished        atomic.Bool // grpc-go is done with header and trailer

	room [4]grpc.CallOption // generated code passes one option
}

// options returns the caller's options, and those that collect the result.
func (a *unaryAttempt) options(opts []grpc.CallOption) []grpc.CallOption {
	onFinish := grpc.OnFinish(func(error) { a.finished.Store(true) })
	return append(append(a.room[:0], opts...), grpc.Header(&a.header), grpc.Trailer(&a.trailer), onFinish)
}

// result returns what the attempt came to. grpc-go sets the trailer, if only to an empty
// one, for every attempt that it opened a stream for.
func (a *unaryAttempt) result(err error) *result {
	r := result{err: err}
	if a.finished.Load() {
		r.header, r.trailer, r.unsent = a.header, a.trailer, a.trailer == nil
	}
	return &r
}
