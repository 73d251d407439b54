package throttle

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

// A Ledger is the state of one Request.Key, with all the arithmetic that a
// [Store] needs. The zero Ledger has spent nothing. It is saved and loaded as
// JSON, which later releases will go on reading.
//
// A Ledger is not safe for concurrent use.
type Ledger struct{ s ledgerState }

// ledgerState and the types in it are a stored format. Times are since 1970.
type ledgerState struct {
	Version int                   `json:"version"`
	Members map[string]meter.Time `json:"members,omitempty"` // when each stops counting
	Settled map[string]mark       `json:"settled,omitempty"` // by member
	Scopes  map[string]*account   `json:"scopes,omitempty"`  // by route
}

// A mark remembers a member's latest request that settled anything.
type mark struct {
	Seq   uint64     `json:"seq"`
	Until meter.Time `json:"until"`
}

const (
	ledgerVersion = 1
	// memberLife is how long a process counts after its last request or turn.
	memberLife = 10 * time.Second
	// markLife outlasts a client's repeats of a request.
	markLife = 5 * time.Minute
)

// Apply answers req, and charges what it grants. now is the store's time, read
// while the Ledger is locked. A clock that is set back frees no allowance and
// stalls no rate.
func (l *Ledger) Apply(now time.Time, req Request) Reply {
	now = time.UnixMicro(now.UnixMicro())
	wall := meter.Time(now.UnixNano())
	l.s.forget(wall)

	fresh := l.s.admit(wall, req)
	restored := false
	books := make([]*book, len(req.Scopes))
	for i, s := range req.Scopes {
		books[i] = l.s.open(now, s, req)
		restored = books[i].merge(s.Seen) || restored
		for _, st := range s.Settlements {
			if fresh {
				books[i].settle(st)
			}
		}
	}

	reply := decide(books, req.Calls)
	reply.Now, reply.Restored = now, restored
	for i, b := range books {
		if len(b.caps) > 0 {
			put(&reply.Tallies, i, b.tallies())
		}
		reply.Paused = append(reply.Paused, b.paused())
		b.close()
	}
	if slices.ContainsFunc(req.Scopes, func(s Scope) bool { return !meter.Unbox(s.Limit).IsZero() }) {
		// Whole seconds spare Redis a write with each request.
		until := (wall + reply.Turn).Truncate(time.Second) + time.Second + memberLife
		put(&l.s.Members, req.Member, max(l.s.Members[req.Member], until))
		reply.Members = len(l.s.Members)
	}
	l.s.forget(wall)
	return reply
}

// Expires returns when l becomes as good as new if nothing more is applied. A
// store may delete it from then on.
func (l *Ledger) Expires() time.Time {
	var at meter.Time
	for _, until := range l.s.Members {
		at = max(at, until)
	}
	for _, m := range l.s.Settled {
		at = max(at, m.Until)
	}
	for _, a := range l.s.Scopes {
		at = max(at, a.expires())
	}
	return time.Unix(0, int64(at))
}

// MarshalJSON implements [json.Marshaler].
func (l Ledger) MarshalJSON() ([]byte, error) {
	l.s.Version = ledgerVersion
	return json.Marshal(l.s)
}

// UnmarshalJSON implements [json.Unmarshaler]. It rejects what is no ledger or
// comes from a newer release, and then leaves l as it was.
func (l *Ledger) UnmarshalJSON(data []byte) error {
	var s ledgerState
	err := json.Unmarshal(data, &s)
	switch {
	case s.Version > ledgerVersion:
		return fmt.Errorf("sluice: the ledger has version %d, and this release reads only %d; upgrade Sluice", s.Version, ledgerVersion)
	case err != nil:
		return fmt.Errorf("sluice: the ledger is damaged: %w", err)
	case s.Version != ledgerVersion:
		return fmt.Errorf("sluice: the ledger is damaged: its version is %d", s.Version)
	}
	for route, a := range s.Scopes {
		if !a.valid() {
			return fmt.Errorf("sluice: the ledger is damaged in scope %q", route)
		}
	}
	l.s = s
	return nil
}

func (s *ledgerState) forget(wall meter.Time) {
	maps.DeleteFunc(s.Members, func(_ string, until meter.Time) bool { return until <= wall })
	maps.DeleteFunc(s.Settled, func(_ string, m mark) bool { return m.Until <= wall })
	maps.DeleteFunc(s.Scopes, func(_ string, a *account) bool { return a.expires() <= wall })
}

// admit reports whether req has settlements that have not been applied before.
func (s *ledgerState) admit(wall meter.Time, req Request) bool {
	last, seen := s.Settled[req.Member]
	if seen && req.Seq <= last.Seq || !slices.ContainsFunc(req.Scopes, func(s Scope) bool { return len(s.Settlements) > 0 }) {
		return false
	}
	put(&s.Settled, req.Member, mark{req.Seq, wall + markLife})
	return true
}

func put[K comparable, V any](m *map[K]V, key K, v V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = v
}
