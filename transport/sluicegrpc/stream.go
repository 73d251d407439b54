package sluicegrpc

import (
	"cmp"
	"context"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// This file is the caller's side of a stream. A stream's error arrives long after its
// interceptor has returned, so the attempt loop runs on a goroutine of its own, in
// stream_attempt.go. The caller's methods wait for an attempt that they can use.

const (
	// maxKept bounds the messages that a streaming client's stream keeps for another attempt.
	maxKept = 1 << 20
	// keptOverhead is roughly what keeping a message takes, apart from its contents.
	keptOverhead = 128
)

// A stream is a grpc.ClientStream over one attempt or more.
type stream struct {
	request
	client   *client
	desc     *grpc.StreamDesc
	streamer grpc.Streamer
	opts     []grpc.CallOption
	onFinish func(error)        // may be nil
	cancel   context.CancelFunc // ends the request's context, which lasts as long as the stream
	started  sync.Once

	mu      sync.Mutex
	changed sync.Cond // whenever a field below or of an attempt has
	latest  *attempt  // nil until one has been opened
	// kept holds what the caller has sent, until the stream is committed.
	kept      []func(grpc.ClientStream) error
	keptBytes int
	allSent   bool  // the caller has called CloseSend
	committed bool  // there will be no attempt after latest
	done      bool  // the last attempt has ended, and has been reported
	err       error // the stream's status, once it is done
	panicked  any   // what users' code panicked with on the stream's goroutine
}

// An attempt is one opening of a stream. stream.mu guards its fields, but for the first three.
type attempt struct {
	grpc.ClientStream
	cancel  context.CancelFunc
	timeout time.Duration // the host's AttemptTimeout

	clock    *time.Timer // set while timeout runs
	timedOut bool
	isQuiet  bool // it has been open for quietAfter

	caughtUp bool        // what earlier attempts sent has been sent on it
	header   metadata.MD // nil until the server has sent headers
	bare     *result     // set once it has ended with no headers for the caller
	accepted bool        // the caller has had a message or the headers
	ended    bool
	err      error       // its status, once it has ended
	finished bool        // grpc-go has reported its end
	trailer  metadata.MD // as of that report; nil if no stream was opened
	aborted  error       // why what earlier attempts sent could not be sent on it
	panicked any         // what a later interceptor's stream panicked with, as the headers were read
	dropped  bool        // another attempt is due
}

// isOver reports whether a's result is known. It needs stream.mu.
func (a *attempt) isOver() bool { return a.bare != nil || a.header != nil && a.ended }

// result returns what an attempt that is over came to, or passes on its panic. It needs stream.mu.
func (a *attempt) result() result {
	if a.panicked != nil {
		panic(a.panicked)
	}
	r := result{err: a.err, header: a.header, trailer: a.trailer}
	if a.bare != nil {
		r = *a.bare
	}
	switch {
	case a.aborted != nil:
		r.err, r.aborted = a.aborted, true
	case a.timedOut && (r.header != nil || status.Code(r.err) == codes.Canceled):
		r.err = attemptTimedOut(a.timeout)
	}
	return r
}

func (c *client) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &stream{request: request{conn: c.connOf(cc), method: method}, client: c, desc: desc, streamer: streamer}
	s.ctx, s.cancel = context.WithCancel(ctx)
	s.opts, s.onFinish = takeOnFinish(opts)
	s.changed.L = &s.mu
	if !desc.ClientStreams {
		// It queues once its one message is known, so that a Host's funcs can read that.
		if s.onFinish != nil {
			context.AfterFunc(s.ctx, func() { s.begin(nil) }) // onFinish is due even if no message comes
		}
		return s, nil
	}
	err := s.start(nil)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// begin sets off the attempt loop, unless that has begun.
func (s *stream) begin(message any) {
	s.started.Do(func() {
		s.message = message
		go s.run()
	})
}

// start calls begin, and waits until an attempt is open. If none can be, it returns the reason.
func (s *stream) start(message any) error {
	s.begin(message)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.await(func() bool { return s.latest != nil })
	if s.latest == nil {
		return s.err
	}
	return nil
}

// await blocks until ready is true or the stream is done. It needs s.mu. It passes on any
// panic from the stream's goroutine, where the caller could not recover from it.
func (s *stream) await(ready func() bool) {
	for !s.done && !ready() {
		s.changed.Wait()
	}
	if s.panicked != nil {
		panic(s.panicked)
	}
}

// awaitAttempt blocks until an attempt is ready, and returns it. It returns nil if the
// stream is done and its last attempt never was.
func (s *stream) awaitAttempt(ready func(*attempt) bool) *attempt {
	usable := func() bool { return s.latest != nil && !s.latest.dropped && ready(s.latest) }
	s.await(usable)
	if !usable() {
		return nil
	}
	return s.latest
}

// update makes a change under the lock, and wakes whoever waits for one.
func (s *stream) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.Broadcast()
}

// commit rules out another attempt. It needs s.mu.
func (s *stream) commit() { s.committed, s.kept = true, nil }

func (s *stream) SendMsg(m any) error {
	kept, size := s.copyToKeep(m)
	if !s.desc.ClientStreams {
		err := s.start(kept)
		if err != nil {
			return err
		}
	}
	var again func(grpc.ClientStream) error
	if kept != nil {
		again = func(cs grpc.ClientStream) error { return cs.SendMsg(kept) }
	}
	err := s.send(func(cs grpc.ClientStream) error { return cs.SendMsg(m) }, again, size)
	if isEOF(err) && !s.desc.ClientStreams {
		return nil // generated code leaves the status to RecvMsg
	}
	return err
}

// copyToKeep returns a copy of m and what that counts against maxKept, or nil if m is not to
// be kept. Callers often fill in one message again and again, so m itself would not do.
func (s *stream) copyToKeep(m any) (kept any, size int) {
	s.mu.Lock()
	committed, room := s.committed, maxKept-s.keptBytes
	s.mu.Unlock()
	message, ok := m.(proto.Message)
	if !ok || committed {
		return nil, 0
	}
	if s.desc.ClientStreams {
		size = proto.Size(message) + keptOverhead
	}
	if size > room {
		return nil, 0
	}
	return proto.Clone(message), size
}

func (s *stream) CloseSend() error {
	if s.start(nil) == nil {
		_ = s.send(grpc.ClientStream.CloseSend, grpc.ClientStream.CloseSend, 0)
		s.update(func() {
			s.allSent = true
			s.setClock(s.latest)
		})
	}
	return nil // as in grpc-go, the status is for RecvMsg to give
}

// send does op on the attempt in hand, and keeps again for any later one. If again is nil,
// there can be no later one.
func (s *stream) send(op, again func(grpc.ClientStream) error, size int) error {
	var a *attempt
	s.update(func() {
		a = s.awaitAttempt(func(a *attempt) bool { return a.caughtUp })
		if again == nil || s.committed {
			s.commit()
		} else {
			s.kept, s.keptBytes = append(s.kept, again), s.keptBytes+size
		}
	})
	if a == nil {
		return io.EOF
	}
	err := op(a)
	if err == nil {
		return nil
	}
	// The attempt has ended. A caller who is told so stops sending, so no other attempt may
	// follow that news: it would carry only some of the caller's messages.
	s.mu.Lock()
	defer s.mu.Unlock()
	if isEOF(err) {
		s.await(func() bool { return a.dropped || s.committed })
	}
	if a.dropped {
		return nil
	}
	s.commit()
	return err
}

func (s *stream) RecvMsg(m any) error {
	for {
		a, err := s.awaitHeader()
		if a == nil {
			return err
		}
		err = a.RecvMsg(m)
		again, err := s.received(a, err)
		if !again {
			return err
		}
	}
}

// awaitHeader returns the attempt in hand once the server has sent headers on it. If the
// stream ends without any, it returns what RecvMsg should.
func (s *stream) awaitHeader() (a *attempt, err error) {
	_ = s.start(nil) // its error is s.err
	s.mu.Lock()
	defer s.mu.Unlock()
	a = s.awaitAttempt(func(a *attempt) bool { return a.header != nil })
	return a, cmp.Or(s.err, io.EOF)
}

// received takes what an attempt's RecvMsg returned. It reports whether another attempt
// follows, and otherwise returns the error for the caller.
func (s *stream) received(a *attempt, err error) (again bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.dropped {
		return true, nil
	}
	if err == nil {
		s.accept(a)
	}
	if err == nil && s.desc.ServerStreams {
		return false, nil
	}
	s.end(a, err)
	// By the time that the caller hears of the end, the slot is free and any throttle is known.
	s.await(func() bool { return a.dropped })
	if a.dropped || a.aborted == nil && (a.accepted || isEOF(err)) {
		return a.dropped, err
	}
	return false, s.err
}

// accept records that the caller has had something from a, which is therefore the last
// attempt. It needs s.mu.
func (s *stream) accept(a *attempt) {
	if !a.accepted {
		a.accepted = true
		s.commit()
		s.changed.Broadcast()
	}
}

// end records a's status, unless it has one. It needs s.mu.
func (s *stream) end(a *attempt, err error) {
	if a.ended {
		return
	}
	a.ended = true
	if !isEOF(err) {
		a.err = err
	}
	s.changed.Broadcast()
}

func (s *stream) Header() (metadata.MD, error) {
	_ = s.start(nil) // as in grpc-go, the status is for RecvMsg to give
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.awaitAttempt(func(a *attempt) bool { return a.header != nil })
	if a == nil {
		return nil, nil
	}
	s.accept(a)
	return a.header.Copy(), nil
}

func (s *stream) Trailer() metadata.MD {
	s.mu.Lock()
	a, done := s.latest, s.done
	s.mu.Unlock()
	if a == nil || !done {
		return nil
	}
	return a.Trailer()
}

// Context returns the context of the last attempt, once it is known which that is. Until
// then it returns one that ends with the stream, since an attempt's ends with that attempt.
func (s *stream) Context() context.Context {
	s.mu.Lock()
	a, isLast := s.latest, s.committed || s.done
	s.mu.Unlock()
	if a == nil || !isLast {
		return s.ctx
	}
	return a.Context()
}

// isEOF reports whether err is the bare io.EOF with which gRPC marks the end of a stream.
func isEOF(err error) bool { return err == io.EOF } //nolint:errorlint // a status may wrap one
