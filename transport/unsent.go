package transport

import (
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
)

// A miss is a way in which a request that had a connection provably went unprocessed.
type miss uint8

const (
	noMiss        miss = iota // the request may have been acted on
	staleConn                 // an HTTP/1 connection died before a byte was written
	retiredConn               // an HTTP/2 server sent GOAWAY, as it routinely does
	refusedStream             // an HTTP/2 server sent REFUSED_STREAM
	brokenConn                // a new HTTP/2 connection failed, after which net/http gives up too
)

// cannotRetry begins the error that HTTP/2 returns in place of a replay.
const cannotRetry = "http2: Transport: cannot retry err ["

// missOf reads net/http's errors, which have no exported types. It matches each
// from its start, since a server can put any text further on.
func missOf(err error) miss {
	for ; err != nil; err = errors.Unwrap(err) {
		text := err.Error()
		reason := replayReason(text)
		switch {
		case strings.HasSuffix(reason, "graceful shutdown GOAWAY"),
			text == "net/http: cannot rewind body after connection loss",
			text == errBodyClosed.Error():
			return retiredConn
		case strings.Contains(reason, "REFUSED_STREAM"):
			return refusedStream
		case text == "http: server closed idle connection",
			strings.HasPrefix(text, "readLoopPeekFailLocked: "),
			isNothingWritten(err) && !startsWithAny(text, unwritableRequests):
			return staleConn
		case text == "http2: client conn could not be established",
			strings.HasPrefix(text, "http2: Transport received GOAWAY from server ErrCode:"):
			return brokenConn
		}
	}
	return noMiss
}

func isNothingWritten(err error) bool {
	return reflect.TypeOf(err).String() == "http.nothingWrittenError"
}

func startsWithAny(text string, starts []string) bool {
	return slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(text, start) })
}

// replayReason returns why HTTP/2 wanted to replay a request, or "" for any other error.
func replayReason(text string) string {
	rest, ok := strings.CutPrefix(text, cannotRetry)
	if !ok {
		return ""
	}
	reason, _, _ := strings.Cut(rest, "]")
	return reason
}

// withoutAdvice rewords the error in which HTTP/2 asks for the GetBody that Sluice withheld.
func withoutAdvice(err error) error {
	if reason := replayReason(err.Error()); reason != "" {
		return fmt.Errorf("%w: %s", errNoReplay, reason)
	}
	return err
}

// resendAfter says whether and when to send a request again that has already been
// resent n times for this kind of miss. It is as patient as net/http, except that
// net/http never gives up while there is another connection to try.
func (m miss) resendAfter(n int) (time.Duration, bool) {
	switch m {
	case staleConn:
		return 0, n < 100
	case retiredConn:
		return 0, n < 1000 // under load, one request can lose the race for many connections
	case refusedStream:
		return (1 << n >> 1) * time.Second, n < 7 // 0, 1, 2, 4 s and so on
	default:
		return 0, false
	}
}

// invalidRequests begin the errors with which net/http's Transport turns down a request
// before it looks for a connection.
var invalidRequests = []string{
	"net/http: invalid header field ", "net/http: invalid trailer field ", "net/http: invalid method ",
	"unsupported protocol scheme ", "http: no Host in request URL", "http: nil Request.Header",
}

// unwritableRequests begin the errors for faults that net/http finds only as it writes a request.
var unwritableRequests = []string{
	"http: ContentLength=", "http: Request.ContentLength=", "http: invalid Host header", "invalid Trailer key",
	"net/http: can't write control character",
}

// isInvalid reports whether net/http turned the request down unsent.
func isInvalid(err error) bool {
	if _, ok := errors.AsType[*url.Error](err); ok {
		return false // a client in the base may have followed a redirect, and this is about a later hop
	}
	for ; err != nil; err = errors.Unwrap(err) {
		text := err.Error()
		if startsWithAny(text, invalidRequests) || isNothingWritten(err) && startsWithAny(text, unwritableRequests) {
			return true
		}
	}
	return false
}

// isRefusal reports whether a base's error comes from another queue inside it.
func isRefusal(err error) bool {
	_, ok := errors.AsType[*queue.Error](err)
	return ok
}

// followsWork reports whether a refusal was of a redirect, whose earlier hop may have done the work.
func followsWork(err error) bool {
	_, ok := errors.AsType[*laterHopError](err)
	return ok
}
