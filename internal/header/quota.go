package header

import (
	"math/bits"
	"net/http"
	"strings"
	"time"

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
