package queue

import (
	"errors"
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/meter"
)

// A Result is what an attempt came to, whatever its protocol.
type Result uint8

const (
	// ResultDone means that the downstream dealt with the call, even if it said no.
	ResultDone Result = iota
	// ResultThrottled means that the downstream turned the call away, and did nothing with it.
	ResultThrottled
	// ResultFailed means that the downstream or the connection failed. The call may have been acted on.
	ResultFailed
	// ResultNotSent means that the call provably never reached the downstream.
	ResultNotSent
)

// An Outcome is a protocol's report on one attempt. The zero Outcome is a plain success.
type Outcome struct {
	Result Result
	// Retry asks for another attempt. Set it only if the call is safe to repeat.
	Retry bool
	// Slow says to pause other calls for After or, if that is zero, to slow them down.
	// Which calls is worked out from the evidence, unless the downstream or the user has
	// said that they are those of the call's route, or of its whole queue.
	Slow, OnRoute, OnQueue bool
	// Busy marks a failure that some downstreams also use for going too fast, such as a
	// 503. If those come and go with the rate, calls are paced.
	Busy bool
	// After is the downstream's hint. This call is never sent again sooner.
	After time.Duration
	// Status is the protocol's code for the answer, for events. Err is set if no answer came.
	Status int
	Err    error

	// Layout is the protocol's own note of where the answer had the remaining counts of its
	// quotas. It may be zero. See [Attempt].Layout.
	Layout uint64

	// These replace the Policy's for the retry, if they are set.
	MaxAttempts int
	Backoff     backoff.BackOff

	quotaWait time.Duration // until the reset, if a spent quota explains Slow
	movesLine bool          // the throttle is a race lost to other clients, and so no sign of a stall
	lastTry   meter.Time    // when the call's last attempt is due, if that is later than backoff would have it
	spent     int           // see hold.Finding.Spent

	coversResource bool // the throttle is about every call of the resource, whatever its fingerprint
}

var errNoAnswer = errors.New("no answer")

func (o *Outcome) acted() bool { return o.Result == ResultDone || o.Result == ResultFailed }

// plainErr returns the part of Err that an Event may hold. Any error but a net.OpError may quote the URL.
func (o *Outcome) plainErr() error {
	if op, ok := errors.AsType[*net.OpError](o.Err); ok {
		return op
	}
	return nil
}

// isBareThrottle reports whether the downstream said to slow down, and gave no word of when to come back.
func (o *Outcome) isBareThrottle() bool {
	return o.Slow && o.After == 0 && o.quotaWait == 0
}
