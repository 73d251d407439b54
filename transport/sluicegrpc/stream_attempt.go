package sluicegrpc

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// This file makes a stream's attempts, on the stream's own goroutine.
//
// An attempt is reported once it has ended or been accepted. It is accepted when the caller
// has had a message or the headers. If the client streams, it is accepted as soon as headers
// come, since the handler may by then be acting on some of the messages.

// endGrace is how long grpc-go has to report the end of an attempt whose context has ended. Its
// report comes after it has filled in the caller's options, and so is worth waiting for. None
// comes if a later interceptor has dropped the options.
const endGrace = 100 * time.Millisecond

var errHiddenHeader = status.Error(codes.Internal,
	"sluice: an interceptor's stream gave a message but no headers; chain it before sluicegrpc.DialOptions")

// A streamCall is a stream's way through the engine.
type streamCall struct {
	call
	stream *stream
	cancel context.CancelFunc // ends the attempt in hand; nil before the first
	open   *attempt           // set if an attempt was reported before it had ended
}

// run lasts as long as the stream.
func (s *stream) run() {
	c := &streamCall{stream: s}
	c.prepare(&s.request)
	err := status.Error(codes.Internal, "sluice: the stream's goroutine was stopped")
	defer func() {
		panicked := recover()
		s.update(func() { s.done, s.err, s.panicked, s.kept = true, err, panicked, nil })
		s.cancel()
	}()
	err = c.run()
	if s.onFinish != nil {
		s.onFinish(err)
	}
}

// run makes the attempts, waits for the last to end, and returns the stream's status.
func (c *streamCall) run() error {
	s := c.stream
	defer c.Finish()
	defer c.endAttempt()
	err := s.client.engine.Run(s.ctx, &c.Call, c.try, c.drop)
	a := c.open
	if a == nil {
		return c.finalError(s.ctx, err)
	}
	var r result
	s.update(func() {
		s.await(func() bool { return a.ended })
		r = a.result()
	})
	if r.err != nil {
		c.ReportLate(s.ctx, c.judge(&r))
	}
	return r.err
}

func (c *streamCall) endAttempt() {
	if c.cancel != nil {
		c.cancel()
	}
}

// try opens the stream, and reports the attempt once it has ended or been accepted.
func (c *streamCall) try() error {
	s := c.stream
	c.endAttempt()
	ctx, cancel := context.WithCancel(s.ctx)
	a := &attempt{cancel: cancel}
	unwatch := context.AfterFunc(ctx, func() {
		time.AfterFunc(endGrace, func() { s.update(func() { s.end(a, withStatus(ctx.Err())) }) })
	})
	c.cancel = func() {
		unwatch()
		cancel()
	}
	timedOut := func() bool { return false }
	timeout := c.host().AttemptTimeout
	if timeout > 0 {
		timer := time.AfterFunc(timeout, cancel)
		timedOut = func() bool { return !timer.Stop() }
	}

	r := s.open(ctx, a)
	switch {
	case timedOut() && (r.header != nil || status.Code(r.err) == codes.Canceled):
		r.err = attemptTimedOut(timeout)
	case r.header != nil:
		c.awaitFirstMessage(a, &r)
	}
	return c.report(s.ctx, &r)
}

// open opens a, and waits until the server has sent headers or a has ended.
func (s *stream) open(ctx context.Context, a *attempt) result {
	var trailer metadata.MD
	// OnFinish also tells of an end that the caller does not read, as when the connection is closed.
	onFinish := grpc.OnFinish(func(err error) {
		s.update(func() {
			a.finished, a.trailer = true, trailer
			s.end(a, err)
		})
	})
	cs, err := s.streamer(ctx, s.desc, s.cc, s.method, append(slices.Clip(s.opts), onFinish, grpc.Trailer(&trailer))...)
	if err != nil {
		r := result{err: err}
		// A later interceptor may have failed after it had opened the stream and sent on it.
		s.update(func() { r.trailer, r.unsent = a.trailer, a.finished && a.trailer == nil })
		return r
	}
	a.ClientStream = cs
	s.update(func() {
		s.latest, a.caughtUp = a, len(s.kept) == 0
		if !a.caughtUp {
			// The server may not read these until its answers are read, so they must not hold up the headers.
			go s.catchUp(a, s.kept)
		}
	})

	header, err := cs.Header()
	if header != nil {
		return result{header: header}
	}
	if err == nil {
		err = cs.RecvMsg(new(emptypb.Empty)) // with no headers there is only a status to read
	}
	if err == nil {
		return result{err: errHiddenHeader, aborted: true}
	}
	r := result{trailer: cs.Trailer()}
	if !isEOF(err) {
		r.err = err
	}
	s.update(func() {
		if a.aborted != nil {
			r = a.result()
		}
	})
	return r
}

// catchUp sends on a what the caller sent on earlier attempts.
func (s *stream) catchUp(a *attempt, kept []func(grpc.ClientStream) error) {
	for _, op := range kept {
		err := op(a)
		if isEOF(err) {
			break // the attempt has ended, and its status tells why
		}
		if err != nil {
			// A later interceptor may have left the stream open. The caller has been told that
			// this message was sent, so the server must not get the rest without it.
			s.update(func() { a.aborted = withStatus(err) })
			a.cancel()
			return
		}
	}
	s.update(func() { a.caughtUp = true })
}

// awaitFirstMessage lets the caller read from an attempt that has headers, and waits until
// it has been accepted or has ended. A limiter that sets headers can still turn it away.
func (c *streamCall) awaitFirstMessage(a *attempt, r *result) {
	s := c.stream
	s.update(func() {
		a.header = r.header
		if s.desc.ClientStreams {
			s.accept(a)
		}
		s.changed.Broadcast()
		s.await(func() bool { return a.accepted || a.ended })
		// To hang up on a stream that has had nothing to say is no failure of the server's.
		if a.accepted || s.ctx.Err() != nil {
			c.open = a
		} else {
			*r = a.result()
		}
	})
}

// drop makes way for a retry, unless the stream is committed.
func (c *streamCall) drop() (ok bool) {
	s := c.stream
	s.update(func() {
		ok = !s.committed
		if ok && s.latest != nil {
			s.latest.dropped = true
		}
	})
	return ok
}
