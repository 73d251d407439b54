package transport

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
)

// Pause stops calls to a host, under all of its keys, for d or until [Transport.Resume].
// It replaces any earlier Pause of that host. MaxPause does not shorten it, and no call
// tests it. Calls that have left are not cancelled.
//
// The other calls wait if they have time to, and are otherwise refused with
// [queue.ErrTooLate] and [queue.HeldByManualPause]. They are not sent, and spend nothing.
//
// host is a name such as "api.example.com", which covers all its ports. With a port it
// covers only that port, if Stats lists the port apart. It is an error if no key of
// Config.Hosts matches the host, wildcards included, and no call has gone to it.
//
// With a Store, Pause returns once the store has the pause. Every process then obeys within
// two seconds, and a new one from its first call. If the error matches [queue.ErrStore],
// the host is paused in this process, which keeps trying to tell the store.
func (t *Transport) Pause(ctx context.Context, host string, d time.Duration) error {
	to, err := parseHost(host)
	if err != nil {
		return err
	}
	return t.engine.Pause(ctx, to, d)
}

// Resume ends a [Transport.Pause], whichever process made it, and reaches the other
// processes as Pause does. It does nothing to a host that is not paused, or to a pause that
// the host itself has asked for.
func (t *Transport) Resume(ctx context.Context, host string) error {
	to, err := parseHost(host)
	if err != nil {
		return err
	}
	return t.engine.Resume(ctx, to)
}

// parseHost returns the destination that a host's name, with or without a port, stands for.
func parseHost(host string) (queue.Destination, error) {
	name, port, err := parseKey(host)
	if err != nil || strings.HasPrefix(name, "*") {
		// The text is left out, since it may be a URL that holds a secret.
		return queue.Destination{}, errNotOneHost
	}
	to := queue.Destination{Host: address(name, port)}
	switch {
	case port == "80":
		to.Scheme = "http"
	case port == "" && strings.Contains(name, ":"):
		to.Host = "[" + name + "]"
	}
	return to, nil
}

var errNotOneHost = errors.New(`sluice: name one host, such as "api.example.com" or "api.example.com:8443", with no scheme, path or wildcard`)
