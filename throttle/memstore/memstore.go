// Package memstore is a [throttle.Store] in memory, for tests. Give one Store to several
// transports or queues, and they act as the processes of a fleet do. It also lets a test
// use a Daily or Monthly cap with no file or server.
//
// A Store has no goroutine or timer, so it works under [testing/synctest]. It forgets
// everything when the program ends: in production, use redisstore or filestore.
package memstore

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/sluice/sluice/throttle"
)

// A Store is a [throttle.Store] in memory. It is safe for concurrent use.
type Store struct {
	mu      sync.Mutex
	ledgers map[string]*throttle.Ledger
	sweepAt int // the number of ledgers at which to drop those that have expired
}

// New returns an empty Store.
func New() *Store { return &Store{ledgers: map[string]*throttle.Ledger{}} }

// Policy implements [throttle.Store]. It is the zero Policy, since the Store never fails.
func (s *Store) Policy() throttle.Policy { return throttle.Policy{} }

// Spend implements [throttle.Store].
func (s *Store) Spend(_ context.Context, req throttle.Request) (throttle.Reply, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if s.ledgers[req.Key] == nil {
		s.sweep(now)
		s.ledgers[req.Key] = new(throttle.Ledger)
	}
	return s.ledgers[req.Key].Apply(now, req), nil
}

// sweep drops expired ledgers whenever their number has doubled, so a new key costs constant time.
func (s *Store) sweep(now time.Time) {
	if len(s.ledgers) < s.sweepAt {
		return
	}
	maps.DeleteFunc(s.ledgers, func(_ string, l *throttle.Ledger) bool { return !l.Expires().After(now) })
	s.sweepAt = 2*len(s.ledgers) + 1
}
