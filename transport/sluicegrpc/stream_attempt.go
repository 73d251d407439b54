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
// has had a message or the headers, or when it has stayed open for quietAfter. If the client
// streams, it is accepted as soon as headers come, since the handler may by then be acting on
// some of the messages.

// quietAfter is well past the time in which a server turns a stream away. A watch or an upload
// may hear nothing for hours. Left unreported, it would count as a call that hangs, and one lost
// connection under many of them would look like an outage.
const quietAfter = 2 * time.Second

// endGrace is how long grpc-go has to report the end of an attempt whose context has ended. Its
// report comes after it has filled in the caller's options, and so is worth waiting for. None
// comes if a later interceptor has dropped the options.
const endGrace = 100 * time.Millisecond

var errStopped = status.Error(codes.Internal, "sluice: the stream's goroutine was stopped")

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
	c := &streamCall{call: call{request: &s.request}, stream: s}
	err := errStopped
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
	err := c.makeAttempts(s.client.engine, s.opts, c.try, c.drop)
	a := c.open
	if a == nil {
		return c.finalError(s.ctx, err)
	}
	var r result
	s.update(func() {
		s.await(a.isOver)
		r = a.result()
	})
	if r.err != nil && !s.hasHungUp() {
		c.Report(s.ctx, c.judge(&r), nil)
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
	a := &attempt{cancel: cancel, timeout: c.host().AttemptTimeout}
	unwatch := context.AfterFunc(ctx, func() {
		time.AfterFunc(endGrace, func() { s.update(func() { s.end(a, withStatus(ctx.Err())) }) })
	})
	c.cancel = func() {
		unwatch()
		cancel()
	}
	s.open(ctx, a)
	r, accepted := s.awaitVerdict(a)
	if accepted {
		c.open = a
	}
	return c.report(s.ctx, &r)
}

// open opens a, or sets a.bare if it cannot.
func (s *stream) open(ctx context.Context, a *attempt) {
	var trailer metadata.MD
	// OnFinish also tells of an end that the caller does not read, as when the connection is closed.
	onFinish := grpc.OnFinish(func(err error) {
		s.update(func() {
			a.finished, a.trailer = true, trailer
			s.end(a, err)
		})
	})
	s.update(func() { s.setClock(a) })
	cs, err := s.streamer(ctx, s.desc, s.conn.ClientConn, s.method, append(slices.Clip(s.opts), onFinish, grpc.Trailer(&trailer))...)
	s.update(func() {
		defer s.setClock(a)
		if err != nil {
			// A later interceptor may have failed after it had opened the stream and sent on it.
			a.bare = &result{err: err, trailer: a.trailer, unsent: a.finished && a.trailer == nil}
			return
		}
		a.ClientStream = cs
		s.latest, a.caughtUp = a, len(s.kept) == 0
		if !a.caughtUp {
			// The server may not read these until its answers are read, so they must not hold up the headers.
			go s.catchUp(a, s.kept)
		}
		go s.listen(a)
	})
}

// setClock starts or stops a's AttemptTimeout. That runs until the server's headers, but not
// while a streaming client has more to send: many servers say nothing before the end of an
// upload. It needs s.mu.
func (s *stream) setClock(a *attempt) {
	isSending := a.ClientStream != nil && s.desc.ClientStreams && !s.allSent
	runs := a.timeout > 0 && a.header == nil && a.bare == nil && !isSending
	switch {
	case runs && a.clock == nil:
		a.clock = time.AfterFunc(a.timeout, func() {
			s.update(func() {
				if a.clock != nil {
					a.timedOut = true
					a.cancel()
				}
			})
		})
	case !runs && a.clock != nil:
		a.clock.Stop()
		a.clock = nil
	}
}

// listen waits until the server has sent headers on a or a has ended, and records which.
func (s *stream) listen(a *attempt) {
	r := result{err: errStopped, aborted: true}
	defer func() {
		panicked := recover()
		s.update(func() {
			a.panicked = panicked
			if r.header == nil || a.timedOut {
				a.bare = &r
			} else {
				a.header = r.header
			}
			if a.header != nil && s.desc.ClientStreams {
				s.accept(a)
			}
			s.setClock(a)
		})
	}()
	r = readHeader(a)
}

// readHeader returns the server's headers, or else how the stream has ended.
func readHeader(cs grpc.ClientStream) result {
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
	if isEOF(err) {
		err = nil
	}
	return result{err: err, trailer: cs.Trailer()}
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

// awaitVerdict waits until a has been accepted or is over, and returns what there is to report.
func (s *stream) awaitVerdict(a *attempt) (r result, accepted bool) {
	quiet := time.AfterFunc(quietAfter, func() { s.update(func() { a.isQuiet = true }) })
	defer quiet.Stop()
	s.update(func() {
		// While AttemptTimeout runs, the user has said how long silence may last.
		s.await(func() bool { return a.accepted || a.isOver() || a.isQuiet && a.clock == nil })
		// To hang up on a stream that has had nothing to say is no failure of the server's.
		accepted = a.accepted || !a.isOver() || a.ClientStream != nil && s.hasHungUp()
		if accepted {
			s.commit()
			r = result{header: a.header}
		} else {
			r = a.result()
		}
	})
	return r, accepted
}

// hasHungUp reports whether the caller has cancelled the stream, or its deadline has come.
// The server has that deadline too, and may act on it before the context's timer does.
func (s *stream) hasHungUp() bool {
	deadline, ok := s.ctx.Deadline()
	return s.ctx.Err() != nil || ok && !time.Now().Before(deadline)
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
