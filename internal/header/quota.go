package header

import (
	"math/bits"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/digest"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/throttle"
)

const (
	// MaxQuotas is the most quotas that one answer can report.
	MaxQuotas   = 8
	placeholder = -1 // as a Quota's Limit
)

// A sheet is the headers of one answer that bear on its quotas.
type sheet struct {
	at      [len(spellings)][roles]uint8 // indexes lines; zero for a header that is absent
	lines   [24][]string
	countAt [len(spellings)]uint8 // indexes fields, for each spelling's remaining count
	found   uint8                 // the last index of lines that is in use
	spelled uint32                // a bit for each spelling whose remaining count is there
	tooLong uint32                // a bit for each spelling that has a header past the bounds
	others  countNames            // remaining counts that no spelling has

	date, age []string
	fromCache bool
	hasHint   bool

	isIrregular bool // some spelling has not given exactly one quota
}

// Quotas appends to into what h says about quotas, at most 8 readings in all.
// It skips placeholders such as -1, and all of an answer that a cache served.
// It calls now only for an instant in an answer that has no Date.
func Quotas(h http.Header, now func() time.Time, into []throttle.Quota) []throttle.Quota {
	into, _, _ = Read(h, now, into)
	return into
}

// IsSilent reports whether h surely has no quota and no hint, as most answers do not.
// It is much quicker than [Read].
func IsSilent(h http.Header) bool {
	for key := range h {
		if hasNews[slot(key)] || mayBeCount(key) {
			return false
		}
	}
	return true
}

// Read is Quotas, and also returns their layout and whether h has a header that [RetryAfter]
// reads.
func Read(h http.Header, now func() time.Time, into []throttle.Quota) (quotas []throttle.Quota, layout Layout, hasHint bool) {
	var s sheet
	for key, lines := range h {
		first := firstField[slot(key)]
		isQuota := first != 0 && s.note(first, key, lines)
		if !isQuota && mayBeCount(key) {
			s.others.add(key)
		}
	}
	s.spelled &^= s.tooLong
	if s.spelled == 0 && s.others.n == 0 || cached(s.age, s.fromCache) {
		return into, 0, s.hasHint
	}
	quotas = s.read(h, now, into)
	return quotas, s.layout(len(h), len(quotas)-len(into)), s.hasHint
}

// note records a header as each field that it is, among those of the slot that starts at
// first. It reports whether the header is part of a spelling.
func (s *sheet) note(first uint8, key string, lines []string) (isQuota bool) {
	for i := first; i != 0; i = fields[i].next {
		f := &fields[i]
		switch {
		case key != f.name && !sameName(key, f.name):
		case f.use == forDate:
			s.date = lines
		case f.use == forAge:
			s.age = lines
		case f.use == forCacheMark:
			s.fromCache = lines != nil
		case f.use == forHint:
			s.hasHint = true
		case int(s.found)+1 < len(s.lines):
			isQuota = true
			s.found++
			s.at[f.spelling][f.role], s.lines[s.found] = s.found, lines
			if f.role == remaining {
				s.spelled |= 1 << f.spelling
				s.countAt[f.spelling] = i
			}
			if !withinBounds(lines) {
				s.tooLong |= 1 << f.spelling
			}
		}
	}
	return isQuota
}

// read appends the quotas on the sheet, which is that of h.
func (s *sheet) read(h http.Header, now func() time.Time, into []throttle.Quota) []throttle.Quota {
	r := reader{clock: clock{date: s.date, now: now}}
	for spelled := s.spelled; spelled != 0; spelled &= spelled - 1 {
		i := bits.TrailingZeros32(spelled)
		r.traits, r.id, r.before = spellings[i].traits, uint64(i)<<32, len(into)
		for role, at := range &s.at[i] {
			r.lines[role] = s.lines[at]
		}
		switch spellings[i].form {
		case apart:
			into = r.readApart(into)
		case structured:
			into = r.readStructured(into)
		case usedOfSize:
			into = r.readUsedOfSize(into)
		}
		s.isIrregular = s.isIrregular || len(into) != r.before+1
	}
	for _, key := range s.others.names[:s.others.n] {
		into = r.readByPattern(into, h, key)
	}
	return into
}

// sameName compares header names. A fake or a middleware may have written a
// name straight into the map, in any letter case.
func sameName(a, b string) bool {
	return len(a) == len(b) && (a == b || a[len(a)-1]|0x20 == b[len(b)-1]|0x20 && strings.EqualFold(a, b))
}

func cached(age []string, fromCache bool) bool {
	if len(age) > 0 {
		n, _ := count(firstLine(age, maxBytes))
		return n > 0
	}
	return fromCache
}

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
