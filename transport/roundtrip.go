package transport

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/cenkalti/backoff/v4"

	"github.com/sluice/sluice/internal/sched"
	"github.com/sluice/sluice/queue"
)

// A sender is a Transport's queues over one base.
type sender struct {
	t       *Transport
	base    http.RoundTripper
	retrier *retrier // set by Install
}

// A call is one RoundTrip. It stays on the stack.
type call struct {
	sched.Call
	sender   *sender
	original *http.Request // the caller's
	req      *http.Request // original, or a copy whose body Sluice keeps
	copied   int64         // the bytes that the call has reserved for that body
	host     *host
	body     io.ReadCloser // a request body that the base has yet to take
	schedule backoff.BackOff
	last     outcome // the attempt in hand, until it is delivered or kept
	kept     outcome // the earlier attempt to return if no later one is better
}

// An outcome is what one attempt came to: a response or an error.
type outcome struct {
	resp *http.Response
	err  error
	// acted is whether the downstream may have acted on it.
	acted bool
	// replayed is whether net/http sent it more than once, so that even a 429 is no
	// proof that nothing was done.
	replayed bool
	// end releases the attempt's context, if it has one of its own.
	end context.CancelFunc
}

func (s *sender) RoundTrip(req *http.Request) (*http.Response, error) {
	c := call{sender: s, original: req, req: req, body: req.Body}
	defer c.cleanUp()
	ctx := req.Context()
	if err := c.keepBody(ctx); err != nil {
		return nil, err
	}
	if err := c.findQueue(ctx); err != nil {
		return nil, err
	}
	for {
		if err := c.Admit(ctx); err != nil {
			return c.giveUp(err)
		}
		attempt, err := c.prepare()
		if err != nil {
			c.Return()
			return c.giveUp(err)
		}
		o := &c.last
		c.send(ctx, attempt, o)
		if c.plainSuccess(o) {
			c.Succeeded()
			return c.deliver(ctx, o)
		}
		if verdict := c.judge(ctx, o); !c.retry(ctx, o, verdict) {
			return c.deliver(ctx, o)
		}
	}
}

func (s *sender) CloseIdleConnections() {
	if base, ok := s.base.(interface{ CloseIdleConnections() }); ok && !s.retrier.spares() {
		base.CloseIdleConnections()
	}
}

// cleanUp covers every way out of RoundTrip, a panic in users' code too.
func (c *call) cleanUp() {
	c.last.discard()
	c.Finish()
	if c.copied > 0 {
		c.sender.t.copied.Add(-c.copied)
	}
	if c.body != nil {
		_ = c.body.Close()
	}
}

// findQueue works out the request's host, key, route and units.
func (c *call) findQueue(ctx context.Context) (err error) {
	req, t := c.req, c.sender.t
	if req.URL == nil {
		return errors.New("sluice: the request has no URL")
	}
	hosts := t.hosts.Load()
	to := hosts.shortcutFor(req.URL)
	if to == nil {
		to = new(shortcut) // on the stack
		to.name, to.host = hosts.find(placeOf(req.URL))
	}
	h := to.host
	c.host, c.Policy, c.Subject, c.Options = h, &h.policy, req, sched.OptionsOf(ctx)
	c.Abort = req.Cancel //nolint:staticcheck // deprecated, but it is all that some callers set
	if h.policy.Match != nil {
		c.Route = h.policy.Match(req)
	}
	if h.Estimate != nil {
		c.estimate()
	}
	if req.Response != nil {
		c.Follow(earlierHops(req))
	}
	key := h.keyOf(req, c.Options)
	if c.Queue = to.queue; c.Queue != nil && key == to.key {
		return nil
	}
	if c.Queue = t.set.Find(to.name, key); c.Queue == nil {
		c.Queue, err = t.set.Open(ctx, placeOf(req.URL), key)
	}
	if err == nil && to.queue == nil {
		hosts.remember(req.URL, key, c.Queue)
	}
	return err
}

// estimate adds the host's estimate to the context's units.
func (c *call) estimate() {
	opts := *c.Options
	opts.Charge = opts.Charge.WithDefaults(c.host.Estimate(c.req))
	c.Options = &opts
}

func (c *call) plainSuccess(o *outcome) bool {
	return o.err == nil && o.resp.StatusCode < http.StatusBadRequest && c.host.Classify == nil && !c.Watched()
}

// deliver returns the better of this attempt and the one that was kept.
func (c *call) deliver(ctx context.Context, o *outcome) (*http.Response, error) {
	if o.err != nil && errors.Is(ctx.Err(), context.Canceled) {
		return nil, cancelled(ctx, o.err)
	}
	if !o.outranks(&c.kept) {
		return c.answer(c.kept.resp, c.kept.err)
	}
	if o.err != nil {
		return c.answer(nil, o.err)
	}
	if o.end != nil || c.HoldsSlot() {
		c.watchBody(ctx, o)
	}
	resp := o.resp
	o.resp, o.end = nil, nil
	return c.answer(resp, nil)
}

// cancelled returns err if it shows that ctx was cancelled, and else ctx's error.
func cancelled(ctx context.Context, err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	return ctx.Err()
}

// outranks reports whether o tells a caller at least as much as an earlier outcome.
func (o *outcome) outranks(earlier *outcome) bool {
	return o.acted || !earlier.acted && (o.resp != nil || earlier.resp == nil)
}

func (o *outcome) discard() {
	if o.resp != nil {
		_ = o.resp.Body.Close()
	}
	if o.end != nil {
		o.end()
	}
}

// giveUp returns what there is when no further attempt can leave.
func (c *call) giveUp(err error) (*http.Response, error) {
	refusal, refused := errors.AsType[*queue.Error](err)
	switch {
	case !refused && errors.Is(err, context.Canceled):
	case c.kept.acted || c.kept.resp != nil:
		return c.answer(c.kept.resp, c.kept.err)
	case refused && refusal.Cause == nil && c.kept.err != nil:
		withCause := *refusal // the event hook may still have the original
		withCause.Cause = c.kept.err
		err = &withCause
	}
	return c.answer(nil, err)
}

// answer is the last step of every call that reached a queue.
func (c *call) answer(resp *http.Response, err error) (*http.Response, error) {
	if c.Attempts > 1 && c.sender.retrier != nil {
		resp, err = markTries(resp, err, c.original, c.Attempts)
	}
	if resp != nil && isRedirect(resp) {
		resp.Request = c.handOn(resp)
	}
	return resp, err
}
