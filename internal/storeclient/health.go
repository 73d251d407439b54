package storeclient

import (
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// Each Client finds outages for itself, since in a cluster one key can fail alone. But a
// queue that is new or idle knows nothing recent, so it goes by what the other queues have found.

// newsLife is how long the outcome of a request says anything about the next.
const newsLife = 5 * time.Second

// health is what all of a Link's requests have shown of the store.
type health struct {
	successes atomic.Uint64 // of any request, even one that only reads
	// These are of the last request that a Client made.
	took, endedAt atomic.Int64
}

// note records how long a Client's request took, which is meter.Never if it failed.
func (h *health) note(now meter.Time, took time.Duration) {
	h.took.Store(int64(took))
	h.endedAt.Store(int64(now))
}

// SlowerThan reports whether a request made now is likely to fail, or to take longer than d.
func (l *Link) SlowerThan(now meter.Time, d time.Duration) bool {
	return time.Duration(l.health.took.Load()) > d && now < meter.Time(l.health.endedAt.Load())+newsLife
}

// SeemsDown reports whether the Client's last request failed, unless that is old news and the
// store has answered another request since.
func (c *Client) SeemsDown(now meter.Time) bool {
	o := &c.outage
	return o.err != nil && (now < o.retryAt+newsLife || c.link.health.successes.Load() == o.successes)
}
