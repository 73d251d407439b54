package transport

import (
	"context"
	"errors"
	"reflect"
)

// net/http ends a cancelled call with its context's cause. That is often another call's error, as under
// errgroup. Were it taken for this call's own, a failed dial elsewhere would show that this one was never sent.

// An endedError is the error of a context that was ended with a cause. It matches the cause
// in errors.Is, unless that is a refusal, and hides it from errors.As.
type endedError struct{ err, cause error }

func (e *endedError) Error() string { return e.err.Error() + ": " + e.cause.Error() }
func (e *endedError) Unwrap() error { return e.err }

func (e *endedError) Is(target error) bool { return !isRefusal(e.cause) && errors.Is(e.cause, target) }

// Timeout is for *url.Error, which asks only the error directly inside it.
func (e *endedError) Timeout() bool { return errors.Is(e.err, context.DeadlineExceeded) }

// sealCause returns an endedError in place of ctx's cause or its bare error, if ctx has a cause. It returns any other error as it is.
//
//nolint:errorlint // a wrapped context error says more than ctx does
func sealCause(ctx context.Context, err error) error {
	cause, ended := context.Cause(ctx), ctx.Err()
	if cause == nil || cause == ended {
		return err
	}
	// errors.Is misses a cause that is not comparable, such as a list of errors, or panics on it.
	if err == ended || !reflect.ValueOf(cause).Comparable() || errors.Is(err, cause) {
		return &endedError{ended, cause}
	}
	return err
}

// cancelled returns err if it shows that ctx was cancelled, and else ctx's error.
func cancelled(ctx context.Context, err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	return sealCause(ctx, ctx.Err())
}
