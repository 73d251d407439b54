package transport

import (
	"bytes"
	"cmp"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"
)

// A response is peeked at, or kept while its call is retried, within these bounds.
const (
	maxKept  = 64 << 10
	keepTime = time.Second
	// glanceTime is how long an ordinary error may be held up if its body is streamed.
	// A server writes a throttle's short body with its headers, and a stream may never end.
	glanceTime = 250 * time.Millisecond
)

var (
	errStalled = errors.New("sluice: the response body stalled, and was closed to make way for a retry")
	errTooLong = errors.New("sluice: the response body was cut at 64 KiB, to make way for a retry")
)

// Peek returns the start of the response body: all of it, or its first 64 KiB, or
// what arrives within a second. If the Content-Encoding is gzip or deflate, Peek
// decompresses that start, again to 64 KiB at most. The caller still gets the whole
// body, as it came. Do not peek at a stream, since that delays it.
func (a *Answer) Peek() []byte {
	if a.Response == nil || a.Response.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	return peek(a.Request.Context(), a.Response, keepTime)
}

// glance is the peek that Sluice takes unasked, to see if an error is a throttle.
func glance(ctx context.Context, resp *http.Response) []byte {
	if resp.ContentLength > 0 {
		return peek(ctx, resp, keepTime)
	}
	return peek(ctx, resp, glanceTime)
}

func peek(ctx context.Context, resp *http.Response, patience time.Duration) []byte {
	data, _ := readAhead(resp).start(ctx, patience)
	return decompress(data[:min(len(data), maxKept)], resp.Header.Get("Content-Encoding"))
}

// decompress returns up to maxKept bytes of what data holds. Data that is not in
// the named encoding, or is in one that the standard library lacks, comes back as it is.
func decompress(data []byte, encoding string) []byte {
	var (
		r   io.Reader
		err error
	)
	switch strings.ToLower(encoding) {
	case "gzip", "x-gzip":
		r, err = gzip.NewReader(bytes.NewReader(data))
	case "deflate":
		r, err = zlib.NewReader(bytes.NewReader(data))
		if err != nil { // some servers leave out the zlib wrapper
			r, err = flate.NewReader(bytes.NewReader(data)), nil
		}
	default:
		return data
	}
	if err != nil {
		return data
	}
	// The start of a long body breaks off with an error, but what came before is good.
	plain, err := io.ReadAll(io.LimitReader(r, maxKept))
	if _, corrupt := errors.AsType[flate.CorruptInputError](err); corrupt {
		return data
	}
	return plain
}

// A peekedBody is a response body whose start has been read ahead. A Read cannot
// be interrupted without losing the rest, so a goroutine makes them.
type peekedBody struct {
	body  io.ReadCloser
	began time.Time
	done  chan struct{} // closed when the goroutine has let go of body

	mu      sync.Mutex
	ahead   bytes.Buffer
	err     error // what ended the body, io.EOF included
	stopped bool  // the caller has begun to read
}

const chunkSize = 4 << 10

// chunks holds buffers for fill. GraphQL's presets peek at every answer.
var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// readAhead replaces resp's body with one whose start is being read, unless that is done.
func readAhead(resp *http.Response) *peekedBody {
	if b, ok := resp.Body.(*peekedBody); ok {
		return b
	}
	b := &peekedBody{body: resp.Body, began: time.Now(), done: make(chan struct{})}
	resp.Body = b
	go b.fill(resp.ContentLength)
	return b
}

// fill reads one byte past maxKept, which shows that there is more. length is the body's, or -1.
func (b *peekedBody) fill(length int64) {
	defer close(b.done)
	chunk := chunks.Get().(*[chunkSize]byte)
	defer chunks.Put(chunk)
	b.mu.Lock()
	b.ahead.Grow(int(min(max(length, 0), maxKept+1)))
	b.mu.Unlock()
	for room := maxKept + 1; room > 0; {
		n, err := b.body.Read(chunk[:min(room, len(chunk))])
		b.mu.Lock()
		b.ahead.Write(chunk[:n])
		b.err, room = err, room-n
		if err != nil || b.stopped {
			room = 0
		}
		b.mu.Unlock()
	}
}

// start returns a copy of what has been read ahead, and the error that followed it, if any yet.
// Its patience counts from when reading began, so several peeks wait no longer than one.
func (b *peekedBody) start(ctx context.Context, patience time.Duration) ([]byte, error) {
	timer := time.NewTimer(patience - time.Since(b.began))
	defer timer.Stop()
	select {
	case <-b.done:
	case <-timer.C:
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return bytes.Clone(b.ahead.Bytes()), b.err
}

func (b *peekedBody) Read(p []byte) (int, error) {
	if n := b.take(p); n > 0 || len(p) == 0 {
		return n, nil
	}
	<-b.done
	if n := b.take(p); n > 0 {
		return n, nil
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.body.Read(p)
}

func (b *peekedBody) take(p []byte) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stopped = true
	return copy(p, b.ahead.Next(len(p)))
}

func (b *peekedBody) Close() error { return b.body.Close() }

// detach copies the start of r's response into memory, and lets go of its connection.
// A copy that is not whole ends in an error, so that it cannot pass for the whole.
func (r *result) detach(ctx context.Context) {
	if r.resp == nil || r.resp.Body == http.NoBody {
		r.discard()
		return
	}
	data, err := readAhead(r.resp).start(ctx, keepTime)
	if len(data) > maxKept {
		data, err = data[:maxKept], errTooLong
	}
	r.discard()
	r.resp.Body = &keptBody{bytes.NewReader(data), cmp.Or(err, errStalled)}
}

// A keptBody ends as the body that it was copied from did.
type keptBody struct {
	data *bytes.Reader
	err  error
}

func (b *keptBody) Read(p []byte) (int, error) {
	if b.data.Len() == 0 {
		return 0, b.err
	}
	return b.data.Read(p)
}

func (*keptBody) Close() error { return nil }
