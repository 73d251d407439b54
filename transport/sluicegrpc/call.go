package sluicegrpc

import (
	"context"
	"errors"
	"net/http"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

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

	isUntracked bool // a unary attempt has left, and no receipt records it
}

// makeAttempts is Engine.Run for the call. As with a plain client, WaitForReady outlasts any
// outage of the connection. Such a call waits outside the queue, where it spends no allowance.
func (c *call) makeAttempts(e *queue.Engine, opts []grpc.CallOption, send func() error, keep func() bool) error {
	r := c.request
	r.conn.awaitRecovery(r.ctx, r.method, opts)
	for {
		c.To.Scheme, c.To.Host, c.Request, c.Closed = scheme, r.conn.host, r, r.conn.closed
		err := e.Run(r.ctx, &c.Call, send, keep)
		// ErrDown means that no attempt can have been acted on, so the call may begin afresh.
		if err == nil || !errors.Is(err, queue.ErrDown) || r.conn.GetState() != connectivity.TransientFailure || !r.conn.awaitRecovery(r.ctx, r.method, opts) {
			return err
		}
		c.Finish()
		c.Call = queue.Call{}
	}
}

// host returns the settings for the attempt in hand.
func (c *call) host() *transport.Host { return hostFor(c.Attempt().Policy) }

func hostFor(p *queue.Policy) *transport.Host { return p.Protocol.(*transport.Host) }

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
	attempt := c.Attempt()
	a.Attempt = attempt.Number
	// Unknown is what any error of a handler becomes, so it shows a server that is up.
	isFailure := a.Transient && status.Code(r.err) != codes.Unknown
	declared := c.declaredAttempts(r)
	if declared > 0 {
		a.Transient, a.Safe = true, true
	}
	o := bridge.Judge(c.request, attempt.Policy, attempt.Route, &a)
	if a.Transient && !isFailure && o.Result == queue.ResultFailed && o.Err == nil && !o.Slow {
		o.Result = queue.ResultDone
	}
	if attempt.Policy.MaxAttempts == 0 && !a.Rejected {
		o.MaxAttempts = declared
	}
	// A classifier may object to a success, but the caller has that reply already.
	o.Retry = o.Retry && !forbidden && r.err != nil
	return o
}

// declaredAttempts returns how many attempts the service config allows a call that has come to
// r, or zero if its retry policy does not cover that. As in gRPC, it covers nothing after headers.
func (c *call) declaredAttempts(r *result) int {
	policy := c.request.conn.GetMethodConfig(c.request.method).RetryPolicy
	if policy == nil || r.header != nil || r.isOwnFault() || !policy.RetryableStatusCodes[status.Code(r.err)] {
		return 0
	}
	return policy.MaxAttempts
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
	case errors.Is(runErr, context.Canceled):
		runErr = errConnClosed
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
