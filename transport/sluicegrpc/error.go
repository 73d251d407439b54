package sluicegrpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/queue"
)

var errConnClosed = status.Error(codes.Canceled, "sluice: the connection was closed while the call waited")

// A statusError gives one of Sluice's errors a gRPC code.
//
// It carries no RetryInfo. A handler may return it after doing some work, and that
// handler's client would take the detail for proof that nothing was done.
type statusError struct {
	error
	code codes.Code
}

func (e *statusError) Unwrap() error              { return e.error }
func (e *statusError) GRPCStatus() *status.Status { return status.New(e.code, e.Error()) }

// withStatus returns err with a gRPC code.
func withStatus(err error) error {
	refusal, refused := errors.AsType[*queue.Error](err)
	if refused {
		return &statusError{err, refusalCode(refusal)}
	}
	if _, hasStatus := status.FromError(err); hasStatus {
		return err
	}
	return &statusError{err, status.FromContextError(err).Code()}
}

func refusalCode(e *queue.Error) codes.Code {
	switch {
	case errors.Is(e, queue.ErrDown), errors.Is(e, queue.ErrStore), errors.Is(e, queue.ErrClosed):
		return codes.Unavailable
	case e.Timeout():
		return codes.DeadlineExceeded
	case errors.Is(e, queue.ErrCost):
		return codes.InvalidArgument
	}
	return codes.ResourceExhausted
}

// attemptTimedOut returns the error of an attempt that AttemptTimeout has ended.
func attemptTimedOut(d time.Duration) error {
	return withStatus(fmt.Errorf("sluice: no answer within AttemptTimeout (%v): %w", d, context.DeadlineExceeded))
}
