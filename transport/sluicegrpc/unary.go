package sluicegrpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// A unaryCall is the part of a unary call that has to be on the heap, in one allocation.
type unaryCall struct {
	request
	header, trailer metadata.MD // of the attempt in hand
	finished        bool        // grpc-go has seen that attempt's options, and ended it
	room            [4]grpc.CallOption
}

func (c *client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	opts, onFinish := takeOnFinish(opts)
	u := &unaryCall{request: request{ctx: ctx, method: method, message: req}}
	var call call
	call.prepare(c.destination(cc), &u.request)
	defer call.Finish()

	err := c.engine.Run(ctx, &call.Call, func() error {
		wantsSuccess := call.wantsSuccess()
		r := u.attempt(call.host().AttemptTimeout, func(ctx context.Context) error {
			return invoke(ctx, method, req, reply, cc, u.options(opts, wantsSuccess)...)
		})
		if r.err == nil && !wantsSuccess {
			call.err = nil
			return nil
		}
		return call.report(ctx, &r)
	}, nil)
	if err != nil || call.err != nil {
		err = call.finalError(ctx, err)
	}
	if onFinish != nil {
		onFinish(err)
	}
	return err
}

// options returns the caller's options, and those that collect an attempt's result.
// grpc-go has to copy the headers, so they are asked for only if they will be read.
func (u *unaryCall) options(opts []grpc.CallOption, wantsHeader bool) []grpc.CallOption {
	all := append(append(u.room[:0], opts...), grpc.Trailer(&u.trailer), grpc.OnFinish(u.finish))
	if wantsHeader {
		all = append(all, grpc.Header(&u.header))
	}
	return all
}

func (u *unaryCall) finish(error) { u.finished = true }

// attempt calls invoke once, within timeout unless that is zero.
func (u *unaryCall) attempt(timeout time.Duration, invoke func(context.Context) error) result {
	u.header, u.trailer, u.finished = nil, nil, false
	ctx := u.ctx
	var end time.Time
	if timeout > 0 {
		end = time.Now().Add(timeout)
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, end)
		defer cancel()
	}
	err := invoke(ctx)
	if timeout > 0 && status.Code(err) == codes.DeadlineExceeded && !time.Now().Before(end) {
		err = attemptTimedOut(timeout)
	}
	// grpc-go sets the trailer, if only to an empty one, for every call that it opened a stream for.
	return result{err: err, header: u.header, trailer: u.trailer, unsent: u.finished && u.trailer == nil}
}
