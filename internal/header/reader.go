package header

import (
	"strings"
	"time"

	"github.com/sluice/sluice/internal/digest"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

// A reader reads one spelling at a time.
type reader struct {
	clock  clock
	lines  [roles][]string // the spelling's headers
	traits traits
	id     uint64 // tells the spelling's quotas from those of others
	before int    // how many readings came from earlier spellings
}

func (r *reader) members(of role) members { return members{lines: r.lines[of]} }

// readApart reads a spelling with a header for each figure. Several remaining
// counts are several quotas, listed in the same order in each header.
func (r *reader) readApart(into []throttle.Quota) []throttle.Quota {
	if q, ok := r.readPlain(); ok {
		return r.append(into, &q)
	}
	return r.readLists(into)
}

// readPlain is readApart for the usual answer, in which each header is one bare value. It
// reports false for any other. A test holds it to what readLists gives.
func (r *reader) readPlain() (q throttle.Quota, ok bool) {
	l := &r.lines
	if len(l[remaining]) != 1 || len(l[limit]) != 1 || len(l[reset]) != 1 || len(l[name]) > 1 ||
		l[resetAfter] != nil || l[policy] != nil || l[periodSeconds] != nil || l[periodMillis] != nil {
		return q, false
	}
	left, okLeft := integer(l[remaining][0])
	size, okSize := integer(l[limit][0])
	called := firstLine(l[name], maxBytes)
	if !okLeft || !okSize || size == 0 || !isPlain(l[reset][0]) || !isPlain(called) {
		return q, false
	}
	q.Name, q.Limit, q.Remaining = hash(called), min(size, meter.MaxAmount), min(left, meter.MaxAmount)
	r.readReset(&q, l[reset][0])
	return q, true
}

func (r *reader) readLists(into []throttle.Quota) []throttle.Quota {
	counts, limits, resets := r.members(remaining), r.members(limit), r.members(resetAfter)
	if resets.lines == nil {
		resets = r.members(reset)
	}
	called, period, periodUnit := r.members(name), r.members(periodSeconds), time.Second
	if period.lines == nil {
		period, periodUnit = r.members(periodMillis), time.Millisecond
	}
	called.next()
	period.next()
	for i := uint64(0); counts.next(); i++ {
		q := throttle.Quota{Name: hash(called.text) + i}
		if limits.next() {
			readLimit(&q, limits.bare())
		}
		// Resets that outnumber the counts all belong to the last.
		for last := counts.done(); resets.next(); {
			r.readReset(&q, resets.bare())
			if !last {
				break
			}
		}
		if period.text != "" {
			q.Period, _, _ = duration(period.text, periodUnit)
		}
		if w := counts.param("w"); w != "" {
			q.Period = seconds(w)
		}
		if q.Period == 0 && (i > 0 || !limits.plain) {
			q.Period = periodOf(q.Limit, r.members(limit))
		}
		if q.Period == 0 {
			q.Period = periodOf(q.Limit, r.members(policy))
		}
		into = r.add(into, &q, counts.bare())
	}
	return into
}

// periodOf finds a limit's window in policies such as "10;w=1, 50;w=60".
func periodOf(size int64, m members) time.Duration {
	for m.next() {
		if w := m.param("w"); w != "" {
			if n, _ := count(m.bare()); n == size {
				return seconds(w)
			}
		}
	}
	return 0
}

// readStructured reads a list of named quotas, or the dictionary of one.
func (r *reader) readStructured(into []throttle.Quota) []throttle.Quota {
	var whole throttle.Quota
	var wholeLeft string
	for m := r.members(remaining); m.next(); {
		label, rest := cut(m.text, ';')
		if _, value := cut(label, '='); value != "" {
			r.readPairs(&whole, &wholeLeft, m.text)
			continue
		}
		q, left := throttle.Quota{Name: hash(unquote(label))}, ""
		r.readPairs(&q, &left, rest)
		countsCalls := r.readPolicy(&q, unquote(label))
		if countsCalls {
			into = r.add(into, &q, left)
		}
	}
	if wholeLeft == "" {
		return into
	}
	whole.Period = periodOf(whole.Limit, r.members(policy))
	return r.add(into, &whole, wholeLeft)
}

func (r *reader) readPairs(q *throttle.Quota, left *string, pairs string) {
	// Draft 12 has "a" and "w" where earlier ones had "r" and "t". Beside an "r",
	// a "w" would be the length of the window.
	var available, window string
	for pairs != "" {
		var key, value string
		key, value, pairs = cutPair(pairs)
		switch key {
		case "r", "remaining":
			*left = value
		case "t", "reset", "resets":
			r.readReset(q, value)
		case "limit", "total":
			readLimit(q, value)
		case "a":
			available = value
		case "w":
			window = value
		}
	}
	if *left == "" && available != "" {
		*left = available
		r.readReset(q, window)
	}
}

// readPolicy adds what the named policy says, and reports whether it counts calls.
func (r *reader) readPolicy(q *throttle.Quota, label string) (calls bool) {
	calls = true
	for m := r.members(policy); m.next(); {
		if m.bare() != label {
			continue
		}
		for _, pairs := cut(m.text, ';'); pairs != ""; {
			var key, value string
			key, value, pairs = cutPair(pairs)
			switch key {
			case "q":
				readLimit(q, value)
			case "w":
				q.Period = seconds(value)
			case "qu":
				calls = strings.HasPrefix(value, "request")
			}
		}
		break
	}
	return calls
}

func (r *reader) readUsedOfSize(into []throttle.Quota) []throttle.Quota {
	m := r.members(remaining)
	m.next()
	left, right := cut(m.text, '/')
	used, ok := count(left)
	if size, okSize := count(right); ok && okSize && size > 0 {
		return r.append(into, &throttle.Quota{Limit: size, Remaining: max(size-used, 0)})
	}
	return into
}

// readLimit sets q's size. Some servers put the period in its place, as "1m".
// Anything else, such as 0 or -1, marks the whole reading as a placeholder.
func readLimit(q *throttle.Quota, s string) {
	n, ok := count(s)
	if !ok {
		q.Period = seconds(s)
		if q.Period > 0 {
			return
		}
	}
	q.Limit = n
	if !ok || n == 0 {
		q.Limit = placeholder
	}
}

// readReset sets q's reset, unless it has a later one.
func (r *reader) readReset(q *throttle.Quota, s string) {
	t, ok := r.clock.read(s, time.Second)
	if ok && (q.Grain == 0 || t.wait > q.Reset) {
		q.Reset, q.Grain, q.Clock = t.wait, t.grain, t.from
	}
}

// add appends q with the remaining count that left spells, if it spells one.
func (r *reader) add(into []throttle.Quota, q *throttle.Quota, left string) []throttle.Quota {
	var ok bool
	q.Remaining, ok = count(left)
	if !ok || q.Limit == placeholder {
		return into
	}
	return r.append(into, q)
}

func (r *reader) append(into []throttle.Quota, q *throttle.Quota) []throttle.Quota {
	if len(into) >= MaxQuotas {
		return into
	}
	sp := &r.traits
	q.Name += r.id
	q.Unit, q.Refills, q.Period = sp.unit, sp.refills, max(q.Period, sp.period)
	if q.Remaining > q.Limit {
		q.Limit = 0 // a limit below the remaining count belongs to some other quota
	}
	q.Remaining, q.Slack = sp.unround(q.Remaining)
	if q.Clock == 0 && q.Period > 0 && q.Reset > 10*q.Period {
		q.Reset, q.Grain = q.Reset/1000, max(q.Grain/1000, 1) // a reset of many periods must be in milliseconds
	}
	if sp.calendar && q.Grain == 0 {
		t := r.clock.untilNext(q.Period)
		q.Reset, q.Grain, q.Clock = t.wait, t.grain, t.from
	}
	for i := range into[:r.before] {
		if p := &into[i]; p.Unit == q.Unit && p.Remaining == q.Remaining && p.Limit == q.Limit {
			return into
		}
	}
	return append(into, *q)
}

func seconds(s string) time.Duration {
	d, _, _ := duration(s, time.Second)
	return d
}

func hash(s string) uint64 {
	if s == "" {
		return 0
	}
	return digest.Of(s)
}
