package transport

import (
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/internal/sched"
)

// A shortcut leads from a URL's scheme and host, as written, to its settings and
// to the queue of one key. Most programs call a few hosts, and are spared parsing
// and hashing them.
type shortcut struct {
	scheme, written string
	name            string
	host            *host
	key             string
	queue           *sched.Queue
}

func (d *directory) slotFor(written string) *atomic.Pointer[shortcut] {
	n := len(written)
	if n > 0 {
		n += int(written[0]) + 3*int(written[n/2]) + 5*int(written[n-1])
	}
	return &d.shortcuts[n%len(d.shortcuts)]
}

// shortcutFor returns nil if there is none.
func (d *directory) shortcutFor(u *url.URL) *shortcut {
	if s := d.slotFor(u.Host).Load(); s != nil && s.written == u.Host && s.scheme == u.Scheme && !s.queue.Gone() {
		return s
	}
	return nil
}

// remember makes a shortcut if its slot is free. The first host to come keeps a
// slot, since hosts that took turns in one would allocate on every call.
func (d *directory) remember(u *url.URL, key string, q *sched.Queue) {
	slot := d.slotFor(u.Host)
	if old := slot.Load(); old != nil && !old.queue.Gone() {
		return
	}
	own := url.URL{Scheme: strings.Clone(u.Scheme), Host: strings.Clone(u.Host)} // not slices of a long URL
	name, h := d.find(placeOf(&own))
	slot.Store(&shortcut{own.Scheme, own.Host, name, h, strings.Clone(key), q})
}
