//go:build unix

package soak

import (
	"crypto/tls"
	"encoding/binary"
	"net"
	"net/http"
	"sync/atomic"
)

// net/http's server resets an HTTP/2 stream only with INTERNAL_ERROR. To send the
// other codes, the origin ends TLS itself and rewrites frames on their way out.

const (
	headersFrame, rstStreamFrame = 1, 3
	frameHeaderLen               = 9

	protocolError, internalError, refusedStream = 1, 2, 7
	errorCodes                                  = 14 // RFC 9113 defines 0 to 13

	bare304 = "\x8b" // in HPACK. It changes no table, so it can be left out
)

// A resetter is a TLS listener whose connections reset streams with each code in turn.
type resetter struct {
	net.Listener
	turn atomic.Uint32
	sent [errorCodes]atomic.Int64
}

func (l *resetter) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &resettingConn{Conn: conn, listener: l}, nil
}

// nextCode skips REFUSED_STREAM, which would be a lie about a call that was acted on.
// Every other code is PROTOCOL_ERROR, after which net/http would replay the call.
func (l *resetter) nextCode() uint32 {
	turn := l.turn.Add(1)
	if turn%2 == 0 {
		return protocolError
	}
	code := turn / 2 % (errorCodes - 1)
	if code >= refusedStream {
		code++
	}
	return code
}

func (l *resetter) sentEveryCode() bool {
	for code := range l.sent {
		if l.sent[code].Load() == 0 {
			return false
		}
	}
	return true
}

// refuse turns a call away: with REFUSED_STREAM on HTTP/2, for which a bare 304 is the signal.
func refuse(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor != 2 {
		w.WriteHeader(http.StatusTooManyRequests)
		return
	}
	w.Header()["Date"] = nil
	w.WriteHeader(http.StatusNotModified)
}

type resettingConn struct {
	net.Conn
	listener *resetter
	partial  []byte // the start of a frame
}

func (c *resettingConn) Write(p []byte) (int, error) {
	if c.Conn.(*tls.Conn).ConnectionState().NegotiatedProtocol != "h2" {
		return c.Conn.Write(p)
	}
	var out []byte
	c.partial = append(c.partial, p...)
	for len(c.partial) >= frameHeaderLen {
		size := frameHeaderLen + int(binary.BigEndian.Uint32(c.partial)>>8)
		if len(c.partial) < size {
			break
		}
		out = append(out, c.rewrite(c.partial[:size])...)
		c.partial = c.partial[size:]
	}
	_, err := c.Conn.Write(out)
	return len(p), err
}

func (c *resettingConn) rewrite(frame []byte) []byte {
	var code uint32
	switch kind, payload := frame[3], frame[frameHeaderLen:]; {
	case kind == rstStreamFrame && binary.BigEndian.Uint32(payload) == internalError:
		code = c.listener.nextCode()
	case kind == headersFrame && string(payload) == bare304:
		code = refusedStream
	default:
		return frame
	}
	c.listener.sent[code].Add(1)
	stream := frame[5:frameHeaderLen]
	return binary.BigEndian.AppendUint32(append([]byte{0, 0, 4, rstStreamFrame, 0}, stream...), code)
}
