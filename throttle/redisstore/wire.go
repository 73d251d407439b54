package redisstore

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/pattern"
	"github.com/sluice/sluice/throttle"
)

// escape keeps users' text from opening or closing a cluster hash tag.
var escape = strings.NewReplacer("%", "%25", "{", "%7B", "}", "%7D").Replace

// firstScopeKey is the index of the first scope among the keys.
const firstScopeKey = 4

// keys returns the script's KEYS: the members, their shares, this member's last settled Seq,
// the notes, each scope, a pointer to the scope of each capped route, and the leases of
// each scope that has slots. The hash tag puts them in one slot, and holds the format's version.
func (s *Store) keys(req throttle.Request) []string {
	base := s.prefix + ":{v1:" + escape(req.Key) + "}:"
	keys := make([]string, 0, firstScopeKey+len(req.Scopes))
	keys = append(keys, base+"members", base+"shares", base+"settled:"+req.Member, base+"notes")
	for _, scope := range req.Scopes {
		keys = append(keys, base+"scope:"+scope.Route)
	}
	for _, scope := range req.Scopes {
		if isCappedRoute(scope) {
			keys = append(keys, base+"route:"+pattern.Canonical(scope.Route))
		}
	}
	for _, scope := range req.Scopes {
		if meter.Unbox(scope.Limit).Slots() > 0 {
			keys = append(keys, base+"slots:"+pattern.Canonical(scope.Route))
		}
	}
	return keys
}

func isCappedRoute(s throttle.Scope) bool { return s.Route != "" && meter.Unbox(s.Limit).HasCap() }

// encode returns the script's ARGV. A list starts with its length, and times are
// in microseconds, except for per, which is in nanoseconds.
//
//	member, seq, list of each scope's pointer as an index into KEYS, or 0
//	for each scope: pause, leave, counted, list of rules, slots, list of tallies, list of (at, unit, delta, caps only, late, cost),
//	    list of (ago, unit, amount)
//	    slots: 0, or else the bound, the index into KEYS, and how many the process holds
//	    a tally: rule, start, used, record, charged, list of (key, amount)
//	    a rule: id, unit, n, most, and then per, or a cap's start and end
//	the notes' version, list of (name, value, life), round trip
//	to the end, for each run of like calls: withins, scope, learned, stall, priority, list of (unit, amount)
//	    withins: a float64 for each call, which is read only if the call must wait
func encode(now time.Time, req throttle.Request) []any {
	args := make([]any, 0, 24)
	args = append(args, req.Member, fmt.Sprintf("%020d", req.Seq)) // compared as text: Lua has no uint64
	args = append(args, len(req.Scopes))
	lastKey := firstScopeKey + len(req.Scopes) // Lua counts from 1
	for _, s := range req.Scopes {
		pointer := 0
		if isCappedRoute(s) {
			lastKey++
			pointer = lastKey
		}
		args = append(args, pointer)
	}
	for _, s := range req.Scopes {
		limit := meter.Unbox(s.Limit)
		args = append(args, meter.Ticks(s.Pause).Microseconds(), s.Leave, s.Counted, nil)
		countAt, count := len(args)-1, 0
		for i, id := range limit.IDs() {
			r := limit.Rules()[i]
			if r.Kind == meter.InFlight {
				continue
			}
			count++
			args = append(args, id, r.Unit, r.N, r.Most())
			if r.IsCap() {
				start, end := r.Period(now)
				args = append(args, start.UnixMicro(), end.UnixMicro())
			} else {
				args = append(args, r.Per.Nanoseconds())
			}
		}
		args[countAt] = count
		args = append(args, limit.Slots())
		if limit.Slots() > 0 {
			lastKey++
			args = append(args, lastKey, max(0, s.Slots))
		}
		args = append(args, len(s.Seen))
		for _, t := range s.Seen {
			args = append(args, t.Rule, t.Start.UnixMicro(), t.Used, t.Record, t.Charged, len(t.Inherited))
			for key, amount := range t.Inherited {
				args = append(args, key, amount)
			}
		}
		args = append(args, len(s.Settlements))
		for _, st := range s.Settlements {
			args = append(args, st.At.UnixMicro(), st.Unit, st.Delta, st.CapsOnly, meter.Ticks(st.Late).Microseconds(), st.Cost)
		}
		args = append(args, len(s.Sent))
		for _, sent := range s.Sent {
			args = append(args, meter.Ticks(sent.Ago).Microseconds(), sent.Unit, sent.Amount)
		}
	}
	args = append(args, req.NotesVersion, len(req.Notes))
	for _, n := range req.Notes {
		args = append(args, n.Name, n.Value, meter.Ticks(n.Life).Microseconds())
	}
	args = append(args, meter.Ticks(req.RoundTrip).Microseconds())
	buf := make([]byte, 0, 8*len(req.Calls))
	for calls := req.Calls; len(calls) > 0; {
		c, withins := calls[0], buf[len(buf):]
		for ; len(calls) > 0 && alike(calls[0], c); calls = calls[1:] {
			withins = binary.BigEndian.AppendUint64(withins, math.Float64bits(float64(max(0, calls[0].Within.Microseconds()))))
		}
		buf = withins
		args = append(args, withins, c.Scope, c.Learned, c.Stall.Microseconds(), c.Priority, 1+len(c.Units))
		for unit, amount := range c.Units {
			args = append(args, unit, amount)
		}
		args = append(args, "", c.Cost)
	}
	return args
}

func alike(a, b throttle.Call) bool {
	return a.Scope == b.Scope && a.Learned == b.Learned && a.Stall == b.Stall && a.Priority == b.Priority &&
		a.Cost == b.Cost && maps.Equal(a.Units, b.Units)
}

// The script's outcomes for a call. Any other is a plain refusal.
const granted, capped, noSlot = 0, 2, 3

// decode reads the script's reply. That is a list of tallies, after these numbers:
//
//	now, members, turn, the turn's scope, restored, no share, no slot, moved or 0, next move, each scope's pause
//	to the end, for each run of like decisions: count, outcome, wait, scope
func decode(v []int64, tallies [][]any, req throttle.Request) throttle.Reply {
	reply := throttle.Reply{Now: time.UnixMicro(v[0]), Members: int(v[1]), Turn: micros(v[2]), TurnScope: int(v[3])}
	reply.Restored, reply.NoShare, reply.NoSlot = v[4] == 1, v[5] == 1, v[6] == 1
	if v[7] != 0 {
		reply.Moved = time.UnixMicro(v[7])
	}
	reply.NextMove = micros(v[8])
	if len(tallies) > 0 {
		reply.Tallies = map[int][]throttle.Tally{}
	}
	for _, fields := range tallies {
		scope := int(fields[0].(int64))
		reply.Tallies[scope] = append(reply.Tallies[scope], decodeTally(fields[1:]))
	}
	pauses, runs := v[9:9+len(req.Scopes)], v[9+len(req.Scopes):]
	for _, pause := range pauses {
		reply.Paused = append(reply.Paused, micros(pause))
	}
	if len(runs) > 0 {
		reply.Decisions = make([]throttle.Decision, 0, len(req.Calls))
	}
	for run := range slices.Chunk(runs, 4) {
		d := throttle.Decision{Granted: run[1] == granted, Capped: run[1] == capped, NoSlot: run[1] == noSlot, Wait: micros(run[2]), Scope: int(run[3])}
		for range run[0] {
			reply.Decisions = append(reply.Decisions, d)
		}
	}
	return reply
}

// decodeTally reads rule, start, used, record and charged, and then pairs of key and amount.
func decodeTally(v []any) throttle.Tally {
	t := throttle.Tally{
		Rule: v[0].(string), Start: time.UnixMicro(v[1].(int64)), Used: v[2].(int64),
		Record: v[3].(string), Charged: v[4].(int64),
	}
	if len(v) > 5 {
		t.Inherited = map[string]int64{}
	}
	for pair := range slices.Chunk(v[5:], 2) {
		t.Inherited[pair[0].(string)] = pair[1].(int64)
	}
	return t
}

// decodeWindows reads each window as a list of scope, rule, used and rest.
func decodeWindows(reply *throttle.Reply, windows []any) {
	if len(windows) > 0 {
		reply.Windows = map[int][]throttle.Usage{}
	}
	for _, w := range listOf[[]any](windows) {
		scope := int(w[0].(int64))
		reply.Windows[scope] = append(reply.Windows[scope], throttle.Usage{Rule: w[1].(string), Used: w[2].(int64), Rest: micros(w[3].(int64))})
	}
}

// decodeUsage reads each scope as a list of the slots taken, and then used and rest for each rate.
func decodeUsage(scopes [][]any, req throttle.Request) (all [][]throttle.Usage) {
	for i, scope := range scopes {
		numbers, limit := listOf[int64](scope), meter.Unbox(req.Scopes[i].Limit)
		slots, rates := numbers[0], numbers[1:]
		var usage []throttle.Usage
		for j, id := range limit.IDs() {
			switch rule := limit.Rules()[j]; {
			case rule.IsRate():
				usage, rates = append(usage, throttle.Usage{Rule: id, Used: rates[0], Rest: micros(rates[1])}), rates[2:]
			case rule.Kind == meter.InFlight:
				usage = append(usage, throttle.Usage{Rule: id, Used: slots})
			}
		}
		all = append(all, usage)
	}
	return all
}

// decodeCounts reads the count of each counted scope, in order.
func decodeCounts(reply *throttle.Reply, counts []any, req throttle.Request) {
	if len(counts) > 0 {
		reply.Counts = map[int]int64{}
	}
	for i, s := range req.Scopes {
		if s.Counted {
			reply.Counts[i] = counts[len(reply.Counts)].(int64)
		}
	}
}

// decodeNotes reads a version, and then each note as a list of name, value, life and age.
func decodeNotes(v []any) (version int64, notes []throttle.Note) {
	for _, n := range listOf[[]any](v[1:]) {
		notes = append(notes, throttle.Note{Name: n[0].(string), Value: n[1].(string), Life: micros(n[2].(int64)), Age: micros(n[3].(int64))})
	}
	return v[0].(int64), notes
}

// listOf converts one of the script's lists.
func listOf[T any](list any) []T {
	items := list.([]any)
	typed := make([]T, len(items))
	for i, item := range items {
		typed[i] = item.(T)
	}
	return typed
}

func micros(n int64) time.Duration { return time.Duration(n) * time.Microsecond }
