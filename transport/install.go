package transport

import (
	"context"
	"errors"
	"math"
	"net/http"
	"net/url"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-retryablehttp"
)

// Install fits t into a go-retryablehttp client, before that is first used, and
// leaves one layer that retries: Sluice's.
//
// The client's base transport, RetryMax, Backoff, PrepareRetry and ErrorHandler
// go on applying. So does its CheckRetry, which can narrow what is retried but
// never widen it: a POST with no idempotency key stops being repeated after a
// failure. With no ErrorHandler, the last response is returned, unless CheckRetry
// gives an error for it. The client's log hooks see each call once; use Config.OnEvent to see attempts.
// A body of any length is repeated from the client's own copy.
//
// Install moves these settings into Sluice, and sets RetryMax to 0. Do not change
// them afterwards.
func (t *Transport) Install(client *retryablehttp.Client) {
	var inner http.Client // a copy, as other code may share the original
	if client.HTTPClient != nil {
		inner = *client.HTTPClient
	}
	client.HTTPClient = &inner
	if s, ok := inner.Transport.(*sender); ok && s.retrier != nil {
		inner.Transport = &sender{t: t, base: s.base, retrier: s.retrier}
		return
	}
	r := &retrier{
		attempts: min(max(client.RetryMax, 0), math.MaxInt-1) + 1, check: client.CheckRetry, onError: client.ErrorHandler,
		backoff: client.Backoff, waitMin: client.RetryWaitMin, waitMax: client.RetryWaitMax, prepareRetry: client.PrepareRetry,
	}
	if r.check == nil {
		r.check = retryablehttp.DefaultRetryPolicy
	}
	// The stock policy is nobody's choice, and would veto what it does not know of,
	// such as a 403 with Retry-After.
	r.narrows = reflect.ValueOf(r.check).Pointer() != reflect.ValueOf(retryablehttp.DefaultRetryPolicy).Pointer()
	s := t.over(inner.Transport)
	s.retrier, inner.Transport = r, s
	client.RetryMax, client.CheckRetry, client.ErrorHandler = 0, r.checkLast, r.giveUp
}

// A retrier holds the retry settings of an installed client. A nil one has no opinions.
type retrier struct {
	attempts         int
	check            retryablehttp.CheckRetry
	narrows          bool // whether check has a say in each retry
	backoff          retryablehttp.Backoff
	waitMin, waitMax time.Duration
	prepareRetry     retryablehttp.PrepareRetry
	onError          retryablehttp.ErrorHandler
	// closes counts the calls to CloseIdleConnections that the client is about to
	// make. It makes one after each failure, so a storm of refusals would cost the
	// calls that do go their connections.
	closes atomic.Int64
}

func (r *retrier) allows(ctx context.Context, o *outcome) bool {
	if r == nil || !r.narrows {
		return true
	}
	err := o.err
	if err != nil {
		err = &url.Error{Err: err} // as http.Client would have wrapped it
	}
	retry, _ := r.check(ctx, o.resp, err)
	return retry
}

func (r *retrier) prepare(req *http.Request) error {
	if r == nil || r.prepareRetry == nil {
		return nil
	}
	return r.prepareRetry(req)
}

// checkLast is the client's CheckRetry. It sees only what Sluice has settled on,
// and decides only whether the ErrorHandler gets that.
func (r *retrier) checkLast(ctx context.Context, resp *http.Response, err error) (bool, error) {
	failed, checkErr := r.check(ctx, resp, err)
	if ended := ctx.Err(); ended != nil && errors.Is(checkErr, ended) {
		checkErr = nil // it must not hide an answer, or a refusal's type
	}
	return failed, checkErr
}

// giveUp is the client's ErrorHandler.
func (r *retrier) giveUp(resp *http.Response, err error, tries int) (*http.Response, error) {
	r.closes.Add(1)
	if r.onError == nil {
		if err != nil && resp != nil {
			_ = resp.Body.Close()
			resp = nil
		}
		return resp, err
	}
	if marked, ok := errors.AsType[*triedError](err); ok {
		tries = marked.tries
	} else if resp != nil && resp.Request != nil {
		n, _ := resp.Request.Context().Value(triesKey{}).(int)
		tries = max(tries, n)
	}
	return r.onError(resp, err, tries)
}

// spares reports whether a call to CloseIdleConnections is the client's own.
func (r *retrier) spares() bool {
	for r != nil {
		n := r.closes.Load()
		if n == 0 || r.closes.CompareAndSwap(n, n-1) {
			return n > 0
		}
	}
	return false
}

// markTries carries the number of attempts past the client, which saw only one,
// to its ErrorHandler.
func markTries(resp *http.Response, err error, req *http.Request, tries int) (*http.Response, error) {
	if err != nil {
		return nil, &triedError{err, tries}
	}
	resp.Request = req.WithContext(context.WithValue(req.Context(), triesKey{}, tries))
	return resp, nil
}

type triesKey struct{}

type triedError struct {
	error
	tries int
}

func (e *triedError) Unwrap() error { return e.error }

// Timeout is for *url.Error, which asks only the error directly inside it.
func (e *triedError) Timeout() bool { return (&url.Error{Err: e.error}).Timeout() }
