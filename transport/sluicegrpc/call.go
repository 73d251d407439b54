package sluicegrpc

import (
	"context"
	"errors"
	"net/http"
	"time"

	"google.golang.org/grpc"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// A call is what a unary call and a stream have in common: the way through the engine,
// and the error that the caller is to get.
type call struct {
	queue.Call
	request *request

	err    error        // of the attempt that tells the caller most
	result queue.Result // of that attempt
}

func (c *call) prepare(r *request) {
	c.To.Scheme, c.To.Host, c.Request, c.request = scheme, r.target.host, r, r
}

// host returns the settings for the attempt in hand.
func (c *call) host() *transport.Host {
	policy, _ := c.Policy()
	return policy.Protocol.(*transport.Host)
}

// report tells the engine what an attempt came to. If the attempt never began, report
// returns its error instead, so that the engine takes it as never made and as no sign of an outage.
func (c *call) report(ctx context.Context, r *result) error {
	if r.err != nil && r.neverBegan() {
		return r.err
	}
	var o queue.Outcome
	if r.err != nil || c.host().Classify != nil {
		o = c.judge(r)
	}
	var room [header.MaxQuotas]throttle.Quota
	quotas := header.Quotas(http.Header(r.trailer), time.Now, room[:0])
	if len(quotas) == 0 {
		quotas = header.Quotas(http.Header(r.header), time.Now, room[:0])
	}
	c.Report(ctx, o, quotas)
	if c.err == nil || rank(o.Result) >= rank(c.result) || r.err == nil {
		c.err, c.result = r.err, o.Result
	}
	return nil
}

func (c *call) judge(r *result) queue.Outcome {
	a, forbidden := r.read()
	a.Attempt = c.Attempts()
	policy, route := c.Policy()
	o := bridge.Judge(c.request, policy, route, &a)
	// A classifier may object to a success, but the caller has that reply already.
	o.Retry = o.Retry && !forbidden && r.err != nil
	return o
}

// rank orders results by how much they tell the caller. If an attempt may have been
// acted on, a later one that was turned away must not hide that.
func rank(r queue.Result) int {
	switch r {
	case queue.ResultNotSent:
		return 0
	case queue.ResultThrottled:
		return 1
	default:
		return 2
	}
}

// finalError returns the call's error, given the one from Engine.Run.
func (c *call) finalError(ctx context.Context, runErr error) error {
	refusal, refused := errors.AsType[*queue.Error](runErr)
	switch {
	case runErr == nil:
		return c.err
	case errors.Is(ctx.Err(), context.Canceled):
		runErr = ctx.Err()
	case c.err != nil && c.result != queue.ResultNotSent:
		return c.err
	case refused && refusal.Cause == nil && c.err != nil:
		withCause := *refusal // the event hook may still have the original
		withCause.Cause = c.err
		runErr = &withCause
	}
	return withStatus(runErr)
}

// takeOnFinish removes the caller's OnFinish options, and returns a func that runs them,
// or nil if there are none. gRPC promises to run each once, but would do so for every
// attempt, and not at all for a refusal.
func takeOnFinish(opts []grpc.CallOption) (rest []grpc.CallOption, onFinish func(error)) {
	for i, opt := range opts {
		own, ok := opt.(grpc.OnFinishCallOption)
		if !ok {
			continue
		}
		later, finishLater := takeOnFinish(opts[i+1:])
		return append(opts[:i:i], later...), func(err error) {
			own.OnFinish(err)
			if finishLater != nil {
				finishLater(err)
			}
		}
	}
	return opts, nil
}
