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
	Version int                       `json:"version"`
	Members map[string]meter.Time     `json:"members,omitempty"` // when each process stops counting as a member
	Shares  map[string]int            `json:"shares,omitempty"`  // the number of members that each was last told to divide by
	Settled map[string]settledRequest `json:"settled,omitempty"` // by member
	Scopes  map[string]*scopeState    `json:"scopes,omitempty"`  // by route
	Slots   map[string]*slotState     `json:"slots,omitempty"`   // by route, without its wildcards' names
	Notes   []storedNote              `json:"notes,omitempty"`   // oldest first
}

// A settledRequest is a member's latest request that carried settlements. It is kept so
// that a request which is sent again is not settled twice.
type settledRequest struct {
	Seq   uint64     `json:"seq"`
	Until meter.Time `json:"until"`
}

const (
	ledgerVersion = 1
	// memberLife is how long a process counts as a member after its last request or turn.
	memberLife = 10 * time.Second
	// settledLife is how long a settledRequest is kept. A client stops resending sooner.
	settledLife = 5 * time.Minute
)

// Apply answers req, and charges what it grants. now is the store's time, read
// while the Ledger is locked. If that clock is set back, the limits carry on from
// where they were: calls get no extra allowance, and wait no longer.
func (l *Ledger) Apply(now time.Time, req Request) Reply {
	now = time.UnixMicro(now.UnixMicro())
	wall := meter.Time(now.UnixNano())
	l.s.forget(wall)

	mustSettle := l.s.hasNewSettlements(req)
	if mustSettle {
		put(&l.s.Settled, req.Member, settledRequest{req.Seq, wall + settledLife})
	}
	restored := false
	scopes := make([]*openScope, len(req.Scopes))
	for i, s := range req.Scopes {
		scopes[i] = l.s.open(now, s, req)
		lost := scopes[i].merge(s.Seen)
		restored = restored || lost
		if mustSettle {
			for _, st := range s.Settlements {
				scopes[i].settle(st)
			}
			for _, sent := range s.Sent {
				scopes[i].record(sent)
			}
		}
	}

	reply := decide(scopes, req)
	reply.Now, reply.Restored = now, restored
	for i, o := range scopes {
		if len(o.caps) > 0 {
			put(&reply.Tallies, i, o.tallies())
		}
		reply.Paused = append(reply.Paused, o.paused())
		if o.counted {
			put(&reply.Counts, i, o.Count)
		}
		if req.Member == "" {
			reply.Usage = append(reply.Usage, o.usage())
		}
		o.close()
		if usage := o.windows(); usage != nil {
			put(&reply.Windows, i, usage)
		}
	}
	if req.Member != "" && slices.ContainsFunc(req.Scopes, func(s Scope) bool { return !meter.Unbox(s.Limit).IsZero() }) {
		// The time is rounded up to a second so that Redis, whose script must give the
		// same answers, need not write it on every request.
		until := (wall + reply.Turn).Truncate(time.Second) + time.Second + memberLife
		put(&l.s.Members, req.Member, max(l.s.Members[req.Member], until))
		reply.Members = len(l.s.Members)
		reply.NoShare = !l.s.giveShare(req.Member)
	}
	l.s.exchangeNotes(wall, req, &reply)
	l.s.forget(wall)
	return reply
}

// Expires returns the time from which l answers as the zero Ledger does, if no more
// requests are applied. A store may delete l from then on.
func (l *Ledger) Expires() time.Time {
	at := l.s.notesExpire()
	for _, until := range l.s.Members {
		at = max(at, until)
	}
	for _, m := range l.s.Settled {
		at = max(at, m.Until)
	}
	for _, state := range l.s.Slots {
		at = max(at, state.expires())
	}
	for _, state := range l.s.Scopes {
		at = max(at, state.expires())
	}
	return time.Unix(0, int64(at))
}

// MarshalJSON implements [json.Marshaler].
func (l Ledger) MarshalJSON() ([]byte, error) {
	l.s.Version = ledgerVersion
	return json.Marshal(l.s)
}

// UnmarshalJSON implements [json.Unmarshaler]. It returns an error, and leaves l
// unchanged, if the data is damaged or was written in a newer format.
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
	for route, state := range s.Scopes {
		if !state.valid() {
			return fmt.Errorf("sluice: the ledger is damaged in scope %q", route)
		}
	}
	l.s = s
	return nil
}

// forget drops everything that has expired.
func (s *ledgerState) forget(wall meter.Time) {
	if s.notesExpire() <= wall {
		s.Notes = nil
	}
	maps.DeleteFunc(s.Members, func(_ string, until meter.Time) bool { return until <= wall })
	maps.DeleteFunc(s.Shares, func(member string, _ int) bool { return s.Members[member] == 0 })
	maps.DeleteFunc(s.Settled, func(_ string, m settledRequest) bool { return m.Until <= wall })
	maps.DeleteFunc(s.Slots, func(_ string, state *slotState) bool { return state.expires() <= wall })
	maps.DeleteFunc(s.Scopes, func(_ string, state *scopeState) bool { return state.expires() <= wall })
}

// giveShare reports whether a member may take its share of the limits in an outage. Each
// divides by the number that it was last told, which may be out of date. So a newcomer
// gets no share if that could take the sum of all shares over five quarters.
func (s *ledgerState) giveShare(member string) bool {
	if s.Shares[member] == 0 {
		for _, told := range s.Shares {
			if 4*(len(s.Shares)+1) > 5*told {
				return false
			}
		}
	}
	put(&s.Shares, member, len(s.Members))
	return true
}

// hasNewSettlements reports whether req has settlements that have not been applied before.
func (s *ledgerState) hasNewSettlements(req Request) bool {
	last, seen := s.Settled[req.Member]
	if seen && req.Seq <= last.Seq {
		return false
	}
	return slices.ContainsFunc(req.Scopes, func(s Scope) bool { return len(s.Settlements)+len(s.Sent) > 0 })
}

// put sets a key in a map, and first makes the map if it is nil.
func put[K comparable, V any](m *map[K]V, key K, v V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = v
}
