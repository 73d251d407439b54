package queue

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

// The reasons for a refusal, for [errors.Is]. If several apply, the Error has the
// one that is listed first.
var (
	// ErrClosed means that Shutdown has been called.
	ErrClosed = errors.New("shut down")
	// ErrCost means that the call's cost or units are negative, or more than a
	// limit could ever pass, or that it misspells the unit of a cap.
	ErrCost = errors.New("cost can never fit")
	// ErrFull means that there was no room to wait, or that the call lost its
	// place to a call of higher priority, or of a tenant, route or scope with fewer calls waiting.
	ErrFull = errors.New("queue full")
	// ErrTooLate means that the call could not leave within MaxWait, or in time
	// to be answered before its deadline, or that a cap is spent.
	ErrTooLate = errors.New("cannot leave in time")
	// ErrStore means that the Store failed, and the call may not go without it.
	ErrStore = errors.New("store unavailable")
)

// ErrDown matches a refusal whose call waited in vain for an outage to end, if no attempt
// of it can have been acted on. It is then safe to try another provider. The refusal's
// Reason is [ErrTooLate], which it matches too.
var ErrDown = errors.New("downstream is down")

// ErrCapSpent matches a refusal because a Daily or Monthly cap has too little left for the
// call. The refusal's RetryAfter is the time until the cap reopens. Its Reason is
// [ErrTooLate], which it matches too.
var ErrCapSpent = errors.New("cap is spent")

// An Error is a refusal: Sluice did not send this attempt. To learn whether an
// earlier attempt or redirect hop was sent, use [Track]. An Error holds no
// URL, header value or key.
type Error struct {
	// Reason is one of this package's Err values.
	Reason error
	// Host is the host, or a Queue's Name. Route is the route's pattern, if any.
	Host, Route string
	// Setting names the setting that caused the refusal. It is one of the Setting constants,
	// such as [SettingMaxWait]. Value is its value, where that helps.
	Setting string
	Value   string
	// HeldBy says what the call would have waited for. It is one of the HeldBy constants,
	// such as [HeldByLimit], or empty.
	HeldBy string
	// Scope says how wide that hold is, if it was learned. See [Event].Scope.
	Scope string
	// RetryAfter is how long to wait before another try may succeed. It is zero if
	// waiting cannot help. It follows a downstream's hint or reset past MaxPause, up to a day.
	RetryAfter time.Duration
	// Cause is the store's error, or that of an earlier attempt that never left.
	Cause error

	down   bool   // it matches ErrDown
	detail string // what is wrong with the call, or what it waited for, for the text
}

func (e *Error) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "sluice: %s: not sent: %v", strings.TrimSpace(e.Host+" "+e.Route), e.Reason)
	if e.Setting != "" {
		fmt.Fprintf(&b, " (%s)", strings.TrimSpace(e.Setting+" "+e.Value))
	}
	if e.detail != "" {
		fmt.Fprintf(&b, "; %s", e.detail)
	}
	if e.HeldBy != "" {
		fmt.Fprintf(&b, "; held by %s", describeHold(e.HeldBy, e.Scope))
	}
	if e.RetryAfter > 0 {
		fmt.Fprintf(&b, "; try again in %s", describeWait(e.RetryAfter))
	}
	if e.Cause != nil {
		fmt.Fprintf(&b, ": %v", e.Cause)
	}
	return b.String()
}

// describeHold names a hold, with its scope if it has one.
func describeHold(heldBy, scope string) string {
	if scope == "" {
		return heldBy
	}
	return heldBy + " on this " + scope
}

// describeWait gives a wait to the precision that a person can use. It rounds a long one up, so that the advice is not early.
func describeWait(d time.Duration) string {
	const day = 24 * time.Hour
	count := func(unit time.Duration) int64 { return int64((d-1)/unit) + 1 }
	switch {
	case d < time.Minute:
		return max(d.Round(time.Millisecond), time.Millisecond).String()
	case d < time.Hour:
		return (time.Duration(count(time.Second)) * time.Second).String()
	case d < 2*day:
		minutes := count(time.Minute)
		return fmt.Sprintf("%dh%dm", minutes/60, minutes%60)
	}
	hours := count(time.Hour)
	return fmt.Sprintf("%d days %dh", hours/24, hours%24)
}

// Is matches the Reason, [ErrDown] or [ErrCapSpent] where that applies and, if
// [Error.Timeout] is true, [context.DeadlineExceeded].
func (e *Error) Is(target error) bool {
	return errors.Is(e.Reason, target) ||
		target == ErrDown && e.down ||
		target == ErrCapSpent && e.HeldBy == HeldByCap ||
		target == context.DeadlineExceeded && e.Timeout()
}

// Unwrap returns the Cause.
func (e *Error) Unwrap() error { return e.Cause }

// Timeout reports whether the context's deadline caused the refusal.
func (e *Error) Timeout() bool { return e.Setting == SettingDeadline }

// RetryableError returns false, which stops the AWS SDK from retrying.
func (e *Error) RetryableError() bool { return false }

// NonRetriable stops the Azure SDK from retrying.
func (e *Error) NonRetriable() {}
