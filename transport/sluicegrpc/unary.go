package sluicegrpc

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func (c *client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	opts, onFinish := takeOnFinish(opts)
	u := unaryStates.Get().(*unaryState)
	u.ctx, u.target, u.method, u.message = ctx, c.targetOf(cc), method, req
	var call call
	call.prepare(&u.request)
	defer func() {
		call.Finish()
		// A receipt keeps the request, and a Host's func may have kept its HTTP form.
		if !call.Tracked() && u.http.Load() == nil {
			u.release()
		}
	}()

	err := c.engine.Run(ctx, &call.Call, func() error {
		host := call.host()
		wantsSuccess := call.Watched() || host.Classify != nil
		all := u.options(opts, wantsSuccess)
		err := within(ctx, host.AttemptTimeout, func(ctx context.Context) error { return invoke(ctx, method, req, reply, cc, all...) })
		if err == nil && !wantsSuccess {
			call.err = nil
			return nil
		}
		return call.report(ctx, u.result(err))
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

// A unaryState is the part of a unary call that has to be on the heap.
type unaryState struct {
	request

	// grpc-go sets these for the attempt in hand, through call options.
	header, trailer metadata.MD
	finished        bool

	onFinish grpc.CallOption
	room     [4]grpc.CallOption
}

// unaryStates are reused, since making one takes as long as the queue does for a call inside its limit.
var unaryStates = sync.Pool{New: func() any {
	u := new(unaryState)
	u.onFinish = grpc.OnFinish(func(error) { u.finished = true })
	return u
}}

// options begins an attempt. It returns the caller's options, and those that collect the
// result. grpc-go has to copy the headers, so they are asked for only if they will be read.
func (u *unaryState) options(opts []grpc.CallOption, wantsHeader bool) []grpc.CallOption {
	u.header, u.trailer, u.finished = nil, nil, false
	all := append(append(u.room[:0], opts...), grpc.Trailer(&u.trailer), u.onFinish)
	if wantsHeader {
		all = append(all, grpc.Header(&u.header))
	}
	return all
}

// result returns what an attempt came to. grpc-go sets the trailer, if only to an empty
// one, for every attempt that it opened a stream for.
func (u *unaryState) result(err error) *result {
	return &result{err: err, header: u.header, trailer: u.trailer, unsent: u.finished && u.trailer == nil}
}

func (u *unaryState) release() {
	*u = unaryState{onFinish: u.onFinish}
	unaryStates.Put(u)
}
