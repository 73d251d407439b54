package sluicegrpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func (c *client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	opts, onFinish := takeOnFinish(opts)
	u := &unaryState{request: request{ctx: ctx, target: c.targetOf(cc), method: method, message: req}}
	var call call
	call.prepare(&u.request)
	defer call.Finish()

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

// A unaryState is the part of a unary call that has to be on the heap. It is never reused,
// since a later interceptor may keep the options that point into it.
type unaryState struct {
	request

	// grpc-go sets these for the attempt in hand, through call options.
	header, trailer metadata.MD
	finished        bool

	room [3]grpc.CallOption
}

// options begins an attempt. It returns the caller's options, and those that collect the
// result. grpc-go has to copy the headers, so they are asked for only if they will be read.
func (u *unaryState) options(opts []grpc.CallOption, wantsHeader bool) []grpc.CallOption {
	u.header, u.trailer, u.finished = nil, nil, false
	all := append(append(u.room[:0], opts...), grpc.Trailer(&u.trailer), grpc.OnFinish(func(error) { u.finished = true }))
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
