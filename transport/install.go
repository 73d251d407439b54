package transport

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"net/url"
	"os"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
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
// A body of any length is repeated from the client's own copy. The Timeout of its HTTPClient
// comes to bound the whole call, with its waits; Host.AttemptTimeout bounds each attempt.
//
// Install moves these settings into Sluice, and sets RetryMax to 0. Do not change
// them afterwards.
func (t *Transport) Install(client *retryablehttp.Client) {
	var inner http.Client // a copy, as other code may share the original
	if client.HTTPClient != nil {
		inner = *client.HTTPClient
	}
	client.HTTPClient = &inner
	if earlier, ok := inner.Transport.(*installed); ok {
		inner.Transport = newInstalled(t.newSender(earlier.base), earlier.retrier)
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
	inner.Transport = newInstalled(t.over(inner.Transport), r)
	client.RetryMax, client.CheckRetry, client.ErrorHandler = 0, r.checkLast, r.giveUp
}

// A retryHook is asked about each attempt that Sluice would repeat. It is the one place
// at which an installed client has a say in a call.
type retryHook func(ctx context.Context, host *Host, attempts int, resp *http.Response, err error) retryPlan

// A retryPlan is a hook's answer. Its zero fields leave the host's settings in force.
type retryPlan struct {
	retry       bool
	maxAttempts int
	backoff     backoff.BackOff
	prepare     func(*http.Request) error // is given the next attempt's request
}

// installed is the transport of an installed client.
type installed struct {
	*sender
	retrier *retrier
	hook    retryHook
}

func newInstalled(s *sender, r *retrier) *installed { return &installed{s, r, r.plan} }

func (i *installed) RoundTrip(req *http.Request) (*http.Response, error) {
	c := call{sender: i.sender, original: req, hook: i.hook}
	// The client's GetBody for a file shares its offset with the body that the base may still be reading.
	if _, isFile := unwrapped(req.Body).(*os.File); hasBody(req) && req.GetBody == nil || isFile && isNopCloser(req.Body) {
		c.original = req.WithContext(req.Context())
		c.original.GetBody = ownCopy(req.Body)
	}
	resp, err := c.roundTrip()
	if resp != nil && resp.Request == c.original {
		resp.Request = req
	}
	if tries := c.Attempt().Number; tries > 1 {
		return markTries(resp, err, req, tries)
	}
	return resp, err
}

func (i *installed) CloseIdleConnections() {
	if !i.retrier.isOwnClose() {
		i.sender.CloseIdleConnections()
	}
}

// A retrier holds the retry settings of an installed client.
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

// plan is the client's retryHook.
func (r *retrier) plan(ctx context.Context, host *Host, attempts int, resp *http.Response, err error) retryPlan {
	plan := retryPlan{maxAttempts: min(r.attempts, cmp.Or(host.MaxAttempts, r.attempts)), prepare: r.prepareRetry}
	plan.retry = attempts < plan.maxAttempts && ctx.Err() == nil
	if plan.retry && r.narrows {
		if err != nil {
			err = &url.Error{Err: err} // as http.Client would have wrapped it
		}
		plan.retry, _ = r.check(ctx, resp, err)
	}
	if plan.retry && r.backoff != nil && host.Backoff == nil {
		plan.backoff = backoff.NewConstantBackOff(max(0, r.backoff(r.waitMin, r.waitMax, attempts-1, resp)))
	}
	return plan
}

// ownCopy returns a GetBody for a body that go-retryablehttp can rewind, or nil. The
// client hands on its copy, or the caller's seeker, at its start and in a NopCloser.
func ownCopy(body io.ReadCloser) func() (io.ReadCloser, error) {
	if !isNopCloser(body) {
		return nil
	}
	switch inner := unwrapped(body).(type) {
	case *bytes.Reader:
		start := *inner
		return func() (io.ReadCloser, error) {
			again := start
			return io.NopCloser(&again), nil
		}
	case io.ReadSeeker:
		start, err := inner.Seek(0, io.SeekCurrent)
		if err != nil {
			return nil
		}
		return func() (io.ReadCloser, error) {
			// The base may still be reading for the last attempt, so a shared offset is the last resort.
			if at, ok := inner.(io.ReaderAt); ok {
				return io.NopCloser(io.NewSectionReader(at, start, math.MaxInt64-start)), nil
			}
			_, err := inner.Seek(start, io.SeekStart)
			return body, err
		}
	}
	return nil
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

// isOwnClose reports whether a call to CloseIdleConnections is the client's own.
func (r *retrier) isOwnClose() bool {
	for {
		n := r.closes.Load()
		if n == 0 || r.closes.CompareAndSwap(n, n-1) {
			return n > 0
		}
	}
}

// markTries carries the number of attempts past the client, which saw only one,
// to its ErrorHandler.
func markTries(resp *http.Response, err error, req *http.Request, tries int) (*http.Response, error) {
	if err != nil {
		return nil, &triedError{err, tries}
	}
	req = cmp.Or(resp.Request, req) // whose context may hold the record of a redirect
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
