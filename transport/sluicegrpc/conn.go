package sluicegrpc

import (
	"context"
	"net"
	"net/url"
	"strings"
	"sync/atomic"
	"unicode"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"
)

// scheme is that of every call, since gRPC's default port is 443 with or without TLS.
const scheme = "https"

// A conn is a connection, with what its calls need to know of it.
type conn struct {
	*grpc.ClientConn
	host    string
	failing atomic.Bool   // its state is TransientFailure, which is costly to ask for on every call
	closed  chan struct{} // closed once the connection is
}

func (c *client) connOf(cc *grpc.ClientConn) *conn {
	if latest := c.latest.Load(); latest != nil && latest.ClientConn == cc {
		return latest
	}
	found, ok := c.conns.Load(cc)
	if !ok {
		found, ok = c.conns.LoadOrStore(cc, &conn{ClientConn: cc, host: hostOf(cc.CanonicalTarget()), closed: make(chan struct{})})
	}
	if !ok {
		go c.follow(found.(*conn))
	}
	c.latest.Store(found.(*conn))
	return found.(*conn)
}

// follow keeps cc up to date until it is closed.
func (c *client) follow(cc *conn) {
	for state := cc.GetState(); state != connectivity.Shutdown; state = cc.GetState() {
		cc.failing.Store(state == connectivity.TransientFailure)
		cc.WaitForStateChange(context.Background(), state)
	}
	close(cc.closed)
	c.conns.Delete(cc.ClientConn)
}

// awaitRecovery waits while the connection is failing, if the call has asked for WaitForReady.
// It reports whether it has waited.
func (cc *conn) awaitRecovery(ctx context.Context, method string, opts []grpc.CallOption) bool {
	if !cc.failing.Load() {
		return false
	}
	byDefault := cc.GetMethodConfig(method).WaitForReady
	waits := byDefault != nil && *byDefault
	for _, opt := range opts {
		if own, ok := opt.(grpc.FailFastCallOption); ok {
			waits = !own.FailFast
		}
	}
	return waits && cc.WaitForStateChange(ctx, connectivity.TransientFailure)
}

// hostOf returns the host that a canonical target names. A bare port is on localhost.
func hostOf(canonical string) string {
	u, err := url.Parse(canonical)
	if err != nil {
		_, endpoint, _ := strings.Cut(canonical, ":///") // it has a percent sign, as before an IPv6 zone
		return endpoint
	}
	endpoint := resolver.Target{URL: *u}.Endpoint()
	host, port, err := net.SplitHostPort(endpoint)
	switch {
	case u.Scheme == "unix" || u.Scheme == "unix-abstract":
		return socketHost(endpoint, u.Scheme)
	case err == nil && host == "":
		return "localhost:" + port
	}
	return endpoint
}

// socketHost returns a name for a Unix socket that Config.Hosts accepts, such as "run.till.sock.unix".
// Each socket is a server of its own, whose trouble must not hold the calls to another.
func socketHost(path, scheme string) string {
	labels := strings.FieldsFunc(path, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '-' && r != '_' })
	return strings.Join(append(labels, scheme), ".")
}
