package header

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/digest"
	"github.com/sluice/sluice/throttle"
)

// A header that has "Limit" and "Remaining" in its name is a quota's count, whatever
// comes before and after. The quota's other headers have the same name, with another
// word in place of "Remaining". So Fastly-RateLimit-Remaining goes with
// Fastly-RateLimit-Reset, and X-RateLimit-Remaining-Month with X-RateLimit-Limit-Month.

const (
	countWord = "remaining"
	// These bound the name of such a header.
	minPatternBytes = len("Limit-Remaining")
	maxPatternBytes = 80
)

// partners are the words that may stand in place of "Remaining".
var partners = [...]struct {
	word string
	role role
}{{"Limit", limit}, {"Reset", reset}, {"Reset-After", resetAfter}, {"Period", periodSeconds}, {"Policy", policy}}

// notQuotas, anywhere in a name, show that it counts calls under way, data or time.
// HubSpot still sends a "Secondly" count that it has ceased to enforce.
var notQuotas = [...]string{"concurren", "flight", "parallel", "connections", "byte", "size", "-time-", "-seconds-", "-secondly-"}

// periodWords name a quota's period. A month and a year are given their greatest length.
var periodWords = [...]struct {
	word   string
	period time.Duration
}{
	{"-second-", time.Second}, {"-minute-", time.Minute}, {"-hour", time.Hour}, {"-day-", day}, {"-daily-", day},
	{"-week", 7 * day}, {"-month", 31 * day}, {"-year", 366 * day},
	{"-minlimit-", time.Minute}, {"-appminlimit-", time.Minute}, {"-daylimit-", day}, // Xero
}

// mayBeCount is a quick test that rules out nearly every other header.
func mayBeCount(key string) bool { return len(key) >= minPatternBytes && hasCountWord(key) }

func hasCountWord(key string) bool {
	// Few names have a "g", and a byte is much quicker to find than a word.
	return len(key) <= maxPatternBytes && strings.IndexByte(key, 'g') >= 0 && strings.Contains(key, countWord[1:])
}

// countNames holds the first few names in alphabetical order, so that what is read
// does not depend on the order of a map.
type countNames struct {
	names [MaxQuotas]string
	n     int
}

func (c *countNames) add(key string) {
	i, _ := slices.BinarySearch(c.names[:c.n], key)
	if i == len(c.names) {
		return
	}
	copy(c.names[i+1:], c.names[i:])
	c.names[i] = key
	c.n = min(c.n+1, len(c.names))
}

// readByPattern reads the quota whose count is the header named key, if it is one.
func (r *reader) readByPattern(into []throttle.Quota, h http.Header, key string) []throttle.Quota {
	count := countNamed(key)
	if !count.isQuota {
		return into
	}
	at := count.wordAt
	r.traits, r.id, r.before = count.traits, count.id, len(into)
	r.lines = [roles][]string{remaining: h[key]}
	prefix, suffix := key[:at], key[at+len(countWord):]
	for other, lines := range h {
		end := len(other) - len(suffix)
		if end <= at || !sameName(other[:at], prefix) || !sameName(other[end:], suffix) {
			continue
		}
		for _, p := range partners {
			if sameName(other[at:end], p.word) {
				r.lines[p.role] = lines
			}
		}
	}
	for _, lines := range r.lines {
		if !withinBounds(lines) {
			return into
		}
	}
	return r.readApart(into)
}

// A countName is what the name of a remaining count implies.
type countName struct {
	key     string
	isQuota bool
	traits  traits
	id      uint64
	wordAt  int // where "Remaining" starts in key
}

// knownNames saves searching a name for twenty words, on each answer that a provider sends.
// The first name to come keeps a slot, since two that took turns would allocate on every answer.
var knownNames [256]atomic.Pointer[countName]

func countNamed(key string) countName {
	id := digest.Of(key)
	slot := &knownNames[id%uint64(len(knownNames))]
	known := slot.Load()
	if known != nil && known.key == key {
		return *known
	}
	// The name is put in lower case between two hyphens, so that every word has one on each side.
	var room [maxPatternBytes + 2]byte
	lower := append(room[:0], '-')
	for i := range len(key) {
		lower = append(lower, key[i]|0x20)
	}
	lower = append(lower, '-')

	c := countName{key: key, id: id, wordAt: indexWord(lower, countWord) - 1}
	c.traits, c.isQuota = traitsOf(lower)
	c.isQuota = c.isQuota && c.wordAt >= 0
	if known == nil {
		slot.Store(new(c))
	}
	return c
}

// traitsOf returns what a name implies, and whether it is a quota's at all.
func traitsOf(lower []byte) (t traits, isQuota bool) {
	has := func(word string) bool { return indexWord(lower, word) >= 0 }
	if !has("limit") || slices.ContainsFunc(notQuotas[:], has) {
		return t, false
	}
	for _, p := range periodWords {
		if has(p.word) {
			t.period = p.period
		}
	}
	for _, unit := range [...]string{"tokens", "input-tokens", "output-tokens"} {
		if has(unit) {
			t.unit = unit
		}
	}
	t.calendar = t.period > 0 && indexWord(lower, "-x-ratelimit-remaining-") == 0 // as Kong spells it
	t.refills = has("-x-ms-")                                                     // Azure counts with buckets
	return t, true
}

func indexWord(lower []byte, word string) int { return bytes.Index(lower, []byte(word)) }
