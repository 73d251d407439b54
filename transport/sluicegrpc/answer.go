package sluicegrpc

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/internal/answer"
	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/internal/header"
	"github.com/sluice/sluice/queue"
)

// This file reads what an attempt came to, by the rules of gRPC.

const pushbackTrailer = "grpc-retry-pushback-ms"

// A result is what grpc-go returned for one attempt.
type result struct {
	err             error
	header, trailer metadata.MD
	unsent          bool // no stream was opened
	aborted         bool // this side ended the attempt, for err
}

// isRefusal reports whether the error is from a queue in a later interceptor.
func (r *result) isRefusal() bool {
	_, refused := errors.AsType[*queue.Error](r.err)
	return refused
}

// neverBegan reports whether this program kept the attempt from leaving, as with a closed
// connection or bad metadata.
func (r *result) neverBegan() bool {
	if r.isRefusal() {
		return r.header == nil && r.trailer == nil
	}
	code := status.Code(r.err)
	return r.unsent && code != codes.Unavailable && code != codes.DeadlineExceeded
}

// isOwnFault reports whether this side ended the attempt.
func (r *result) isOwnFault() bool {
	return r.aborted || r.isRefusal() || isAboutEncoding(status.Convert(r.err))
}

// isAboutEncoding reports whether s is grpc-go's error for a message that its codec turned
// down, such as one with a string that is not UTF-8.
func isAboutEncoding(s *status.Status) bool {
	return s.Code() == codes.Internal &&
		(strings.HasPrefix(s.Message(), "grpc: error while marshaling") || strings.HasPrefix(s.Message(), "grpc: failed to unmarshal"))
}

// read returns what r says. It also reports whether the server has forbidden a retry.
func (r *result) read() (a bridge.Answer, forbidden bool) {
	if r.unsent {
		return bridge.Answer{Err: r.err, Transient: true, Rejected: true}, false
	}
	s := status.Convert(r.err)
	a.Err, a.Status, a.Metadata = r.err, http.StatusOK, headerOf(r.header, r.trailer)
	if r.err == nil {
		return a, false
	}
	if r.isOwnFault() {
		// This says nothing of the server's health, and another attempt would fare no better.
		a.Status = http.StatusBadRequest
		return a, false
	}
	a.After, _ = header.RetryAfter(a.Metadata, time.Now)
	hasRetryAfter := a.After > 0
	wait, hasPushback, forbidden := pushback(r.trailer)
	delay, hasDetail := readDetails(s)
	a.After = max(a.After, wait, delay)

	switch s.Code() {
	case codes.ResourceExhausted:
		// grpc-go also gives this code to a reply that is too large, after the handler has run.
		a.Status, a.Throttled = http.StatusTooManyRequests, !answer.IsAboutSize(s.Message())
		// Headers show that the handler has begun, and gRPC's own retries stop at them too.
		a.Transient, a.Rejected = a.Throttled, a.Throttled && (hasPushback || hasDetail || hasRetryAfter) && r.header == nil
	case codes.Unavailable:
		// It also stands for a lost connection, and for a proxy's 502 or 504, so it proves nothing.
		a.Status, a.Transient, a.Throttled = http.StatusServiceUnavailable, true, a.After > 0
	case codes.DeadlineExceeded:
		a.Status, a.Transient = http.StatusGatewayTimeout, true
	case codes.Internal, codes.Unknown, codes.DataLoss:
		a.Status, a.Transient = http.StatusInternalServerError, true
	default:
		a.Status = http.StatusBadRequest // the server has dealt with the call, and said no
	}
	isLocal := len(r.trailer) == 0 && (s.Code() == codes.DeadlineExceeded || s.Code() == codes.Canceled)
	if isLocal {
		a.Metadata = nil
	}
	return a, forbidden
}

// pushback reads the trailer that gives a wait. As in gRPC's own retries, one that is
// negative, malformed or repeated forbids another attempt.
func pushback(trailer metadata.MD) (wait time.Duration, ok, forbidden bool) {
	values := trailer[pushbackTrailer]
	if len(values) == 0 {
		return 0, false, false
	}
	ms, err := strconv.ParseInt(values[0], 10, 64)
	if err != nil || ms < 0 || len(values) > 1 {
		return 0, false, true
	}
	return time.Duration(min(ms, math.MaxInt64/int64(time.Millisecond))) * time.Millisecond, true, false
}

// readDetails returns the wait in any RetryInfo, and whether s has a detail that a limiter adds.
func readDetails(s *status.Status) (wait time.Duration, fromLimiter bool) {
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			wait, fromLimiter = max(wait, detail.GetRetryDelay().AsDuration()), true
		case *errdetails.QuotaFailure:
			fromLimiter = true
		}
	}
	return wait, fromLimiter
}
