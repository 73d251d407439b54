package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

var errBodyStalled = errors.New("sluice: the request body is not coming")

// A bodyCopy is a request body that a goroutine copies into memory, since a Read cannot
// be interrupted. The goroutine starts when the body is first wanted. Any number of
// readers can follow the copy while it is being made.
type bodyCopy struct {
	ctx    context.Context // the request's
	cancel <-chan struct{}
	source io.ReadCloser
	size   int

	mu      sync.Mutex
	state   copyState
	users   int // the call, and each open reader
	started bool
	stalled bool // openWhole has given up once, and does not wait again
}

// A copyState is all that has been copied so far, and the error that ended the copy.
type copyState struct {
	data    []byte
	err     error         // io.EOF if the body was whole
	changed chan struct{} // closed when there is a newer state
}

// newBodyCopy returns a copy that the caller must release.
func newBodyCopy(ctx context.Context, req *http.Request, size int) *bodyCopy {
	return &bodyCopy{
		ctx: ctx, cancel: req.Cancel, //nolint:staticcheck // it is all that some callers set
		source: &onceCloser{ReadCloser: req.Body}, size: size, users: 1, state: copyState{changed: make(chan struct{})},
	}
}

// latest returns the state of the copy, and starts the copy if need be.
func (b *bodyCopy) latest() copyState {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.started {
		b.started = true
		go b.fill()
	}
	return b.state
}

func (b *bodyCopy) fill() {
	buf := make([]byte, b.size+1) // the extra byte shows a body that is too long
	for filled := 0; ; {
		n, err := b.source.Read(buf[filled:])
		filled += n
		ended := err == io.EOF //nolint:errorlint // an EOF inside a wrapper is a failure
		switch {
		case filled > b.size:
			err = fmt.Errorf("sluice: the request body is longer than its ContentLength of %d", b.size)
		case ended && filled < b.size:
			err = fmt.Errorf("sluice: the request body has %d bytes, but its ContentLength is %d", filled, b.size)
		case err != nil && !ended:
			err = fmt.Errorf("sluice: reading the request body: %w", err)
		}
		if err != nil {
			_ = b.source.Close()
		}
		b.mu.Lock()
		goOn := b.publishLocked(buf[:min(filled, b.size)], err)
		b.mu.Unlock()
		if !goOn {
			return
		}
	}
}

// publishLocked sets a new state unless the copy has ended, and reports whether the copy goes on.
func (b *bodyCopy) publishLocked(data []byte, err error) bool {
	if b.state.err == nil {
		close(b.state.changed)
		b.state = copyState{data, err, make(chan struct{})}
	}
	return b.state.err == nil
}

// failure returns the error that has ended the copy, if the body was bad.
func (b *bodyCopy) failure() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state.err == io.EOF { //nolint:errorlint // an EOF inside a wrapper is a failure
		return nil
	}
	return b.state.err
}

// await returns the whole body, or errBodyStalled once its patience has run out. With
// renew, each new byte renews its patience.
func (b *bodyCopy) await(patience time.Duration, renew bool) ([]byte, error) {
	state := b.latest()
	if deadline, ok := b.ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/4) // most of the time is for the call itself
	}
	timer := time.NewTimer(patience)
	defer timer.Stop()
	for state.err == nil {
		select {
		case <-state.changed:
		case <-timer.C:
			return nil, errBodyStalled
		case <-b.ctx.Done():
			return nil, b.ctx.Err()
		case <-b.cancel:
			return nil, context.Canceled
		}
		had := len(state.data)
		state = b.latest()
		if renew && len(state.data) > had {
			timer.Reset(patience)
		}
	}
	return state.data, b.failure()
}

// openWhole is the GetBody that a Host's funcs see. Its reader never blocks.
func (b *bodyCopy) openWhole() (io.ReadCloser, error) {
	b.mu.Lock()
	stalled := b.stalled && b.state.err == nil
	b.mu.Unlock()
	if stalled {
		return nil, errBodyStalled
	}
	data, err := b.await(bodyStall, true)
	if err != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.stalled = true
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

// openStream is the GetBody for sending. Its reader gives the body as it comes.
func (b *bodyCopy) openStream() (io.ReadCloser, error) { return b.open(), nil }

func (b *bodyCopy) open() io.ReadCloser {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.users++
	return &onceCloser{ReadCloser: &copyReader{copy: b, closed: make(chan struct{})}}
}

// release ends an unfinished copy once it has no user left. It does not wait for a Read
// that is under way. Some bodies, such as those that a server gives its handlers,
// cannot be closed until that returns.
func (b *bodyCopy) release() {
	b.mu.Lock()
	b.users--
	abandoned, reading := b.users == 0 && b.state.err == nil, b.started
	if abandoned {
		b.started = true
		b.publishLocked(b.state.data, http.ErrBodyReadAfterClose)
	}
	b.mu.Unlock()
	switch {
	case abandoned && reading:
		go b.source.Close()
	case abandoned:
		_ = b.source.Close()
	}
}

// A copyReader follows a bodyCopy from its start.
type copyReader struct {
	copy   *bodyCopy
	read   int
	closed chan struct{}
}

func (r *copyReader) Read(p []byte) (int, error) {
	state := r.copy.latest()
	for r.read == len(state.data) && state.err == nil {
		select {
		case <-state.changed:
			state = r.copy.latest()
		case <-r.closed:
			return 0, http.ErrBodyReadAfterClose
		case <-r.copy.ctx.Done():
			return 0, r.copy.ctx.Err()
		}
	}
	n := copy(p, state.data[r.read:])
	r.read += n
	if r.read < len(state.data) {
		return n, nil
	}
	return n, state.err
}

func (r *copyReader) Close() error {
	close(r.closed)
	r.copy.release()
	return nil
}

// A onceCloser passes on only the first Close.
type onceCloser struct {
	io.ReadCloser
	closed atomic.Bool
}

func (c *onceCloser) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return c.ReadCloser.Close()
}
