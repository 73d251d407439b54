package storeclient

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/throttle"
)

const (
	defaultTimeout = 500 * time.Millisecond
	// maxRequests bounds a process's requests under way, over all its queues. More would
	// only wait inside the store or its client, where that counts towards their timeout.
	maxRequests = 64
	// A store that answers within nearby is near: the protocol's own margins cover that.
	nearby = 2 * time.Millisecond
	// farthest bounds how far ahead a slow store is asked to grant.
	farthest = 250 * time.Millisecond
)

// A Link is a process's connection to a store. It is safe for concurrent use.
type Link struct {
	store      throttle.Store
	policy     throttle.Policy
	errTimeout error
	member     string
	seq        atomic.Uint64
	roundTrip  atomic.Int64 // a moving average
	health     health

	requests chan struct{} // has an element for each request under way
	answers  atomic.Uint64 // how many requests have ended in time

	mu      sync.Mutex
	silence chan struct{} // is closed, and replaced, when the store has answered nothing for a timeout
}

// NewLink returns a Link that counts as one process.
func NewLink(store throttle.Store) *Link {
	l := &Link{store: store, policy: store.Policy(), member: rand.Text()}
	l.requests, l.silence = make(chan struct{}, maxRequests), make(chan struct{})
	l.policy.Timeout = cmp.Or(max(l.policy.Timeout, 0), defaultTimeout)
	l.errTimeout = fmt.Errorf("no answer within %v", l.policy.Timeout)
	return l
}

// Timeout returns how long a request may take before that is an outage.
func (l *Link) Timeout() time.Duration { return l.policy.Timeout }

// RoundTrip returns how long requests have lately taken, or 0 if the store is near.
func (l *Link) RoundTrip() time.Duration {
	mean := time.Duration(l.roundTrip.Load())
	if mean <= nearby {
		return 0
	}
	return mean
}

// timeRoundTrip adds a request to the average. The average starts at zero, since the first
// request also has to connect. If two requests end at once, one of them may be left out.
func (l *Link) timeRoundTrip(took time.Duration) {
	const weight = 8
	mean := l.roundTrip.Load()
	l.roundTrip.Store(mean + (int64(min(took, farthest))-mean)/weight)
}

// Acquire waits until the process has fewer than maxRequests under way. Unless it returns
// an error, the caller must pass the Permit to [Request.Send].
//
// That wait is no outage for as long as the store answers other requests. Once it has
// answered none for a whole timeout, every request that waits fails too.
func (l *Link) Acquire() (Permit, error) {
	select {
	case l.requests <- struct{}{}:
		return Permit{l, l.answers.Load()}, nil
	default:
	}
	l.mu.Lock()
	silence := l.silence
	l.mu.Unlock()
	select {
	case l.requests <- struct{}{}:
		return Permit{l, l.answers.Load()}, nil
	case <-silence:
		return Permit{}, l.errTimeout
	}
}

// A Permit lets one request be sent.
type Permit struct {
	link    *Link
	answers uint64 // the link's, when the Permit was given
}

// release lets another request be sent. It does nothing for the zero Permit.
func (p Permit) release(timedOut bool) {
	l := p.link
	if l == nil {
		return
	}
	if !timedOut {
		l.answers.Add(1)
	} else if l.answers.Load() == p.answers {
		l.mu.Lock()
		close(l.silence)
		l.silence = make(chan struct{})
		l.mu.Unlock()
	}
	<-l.requests
}
