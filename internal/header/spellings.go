package header

import (
	"net/http"
	"strings"
	"time"
)

// A role is what one header says about a quota.
type role uint8

const (
	remaining role = iota // or, if the spelling has a form of its own, everything
	limit
	reset
	resetAfter // a delay, which wins over reset since it needs no clock
	name
	policy
	periodSeconds
	periodMillis
	roles
)

// A form is how a spelling lays its figures out.
type form uint8

const (
	apart      form = iota // one header for each
	structured             // limit=100, remaining=50, reset=5; or "default";r=50;t=30
	usedOfSize             // 32/40
)

// A spelling is one way to write a quota in headers.
type spelling struct {
	headers [roles][]string // any of these names will do
	form    form
	traits
}

// traits is what the names of a quota's headers imply.
type traits struct {
	unit     string
	period   time.Duration
	calendar bool // with no reset, a window ends when that period of the calendar does
	refills  bool
	nearest  int64 // remaining is rounded to the nearest multiple of this
}

// unround returns the least that a remaining count may stand for, and how much more it may be.
func (t *traits) unround(left int64) (least, slack int64) {
	if n := t.nearest; n > 0 && left%n == 0 {
		return max(left-n/2, 0), n
	}
	return left, 0
}

// spellings lists the commonest, and those that say more than their names show.
// The rest are read by their pattern. Where an answer spells one quota twice,
// the earlier one is read.
var spellings = [...]spelling{
	{form: structured, headers: [roles][]string{remaining: {"RateLimit"}, policy: {"RateLimit-Policy"}}},
	{headers: [roles][]string{
		remaining: {"RateLimit-Remaining", "Rate-Limit-Remaining"},
		limit:     {"RateLimit-Limit", "Rate-Limit-Limit", "Rate-Limit-Total"},
		reset:     {"RateLimit-Reset", "Rate-Limit-Reset"},
		policy:    {"RateLimit-Policy"},
	}},
	{headers: [roles][]string{
		remaining:     {"X-RateLimit-Remaining", "X-Rate-Limit-Remaining"},
		limit:         {"X-RateLimit-Limit", "X-Rate-Limit-Limit", "X-Rate-Limit"},
		reset:         {"X-RateLimit-Reset", "X-Rate-Limit-Reset"},
		resetAfter:    {"X-RateLimit-Reset-After"},
		name:          {"X-RateLimit-Resource", "X-RateLimit-Bucket", "X-RateLimit-Name"},
		periodSeconds: {"X-RateLimit-Period"},
		policy:        {"X-RateLimit-Policy"},
	}},

	bucket("X-RateLimit-*-Requests", "", 0), // OpenAI
	bucket("X-RateLimit-*-Tokens", "tokens", 0),
	bucket("X-RateLimit-*-Project-Tokens", "tokens", 0),
	bucket("Anthropic-RateLimit-Requests-*", "", 0),
	bucket("Anthropic-RateLimit-Tokens-*", "tokens", 1000),
	bucket("Anthropic-RateLimit-Input-Tokens-*", "input-tokens", 1000),
	bucket("Anthropic-RateLimit-Output-Tokens-*", "output-tokens", 1000),
	bucket("Anthropic-Fast-Input-Tokens-*", "input-tokens", 0),
	bucket("Anthropic-Fast-Output-Tokens-*", "output-tokens", 0),

	{headers: [roles][]string{
		remaining:    {"X-HubSpot-RateLimit-Remaining"},
		limit:        {"X-HubSpot-RateLimit-Max"},
		periodMillis: {"X-HubSpot-RateLimit-Interval-Milliseconds"},
	}},
	{traits: traits{period: day}, headers: [roles][]string{
		remaining: {"X-HubSpot-RateLimit-Daily-Remaining"},
		limit:     {"X-HubSpot-RateLimit-Daily"},
	}},
	{form: structured, headers: [roles][]string{remaining: {"Zendesk-RateLimit-Tickets-Index"}}},
	{form: usedOfSize, traits: traits{refills: true}, headers: [roles][]string{remaining: {"X-Shopify-Shop-Api-Call-Limit"}}},
}

// trio returns the names that a pattern stands for.
func trio(pattern string) [roles][]string {
	with := func(word string) []string { return []string{strings.Replace(pattern, "*", word, 1)} }
	return [roles][]string{remaining: with("Remaining"), limit: with("Limit"), reset: with("Reset")}
}

func bucket(pattern string, unit string, nearest int64) spelling {
	return spelling{headers: trio(pattern), traits: traits{unit: unit, refills: true, nearest: nearest}}
}

// A field is a header that Read looks for.
type field struct {
	name     string // in canonical form
	use      use
	spelling uint8 // for a header of a quota, as is role
	role     role
	next     uint8 // indexes the next field in the same slot; zero for none
}

// A use is what Read does with a header.
type use uint8

const (
	forQuota use = iota
	forHint
	forDate
	forAge
	forCacheMark
)

// fields lists them from index 1, and firstField has the first in each slot. Nearly every field
// has a slot to itself, and nearly every other header falls in an empty one.
var fields, firstField = func() (list []field, first [1 << slotBits]uint8) {
	list = []field{
		{}, {name: "Date", use: forDate}, {name: "Age", use: forAge},
		{name: "X-From-Cache", use: forCacheMark}, // as caching RoundTrippers mark their answers
	}
	for _, hint := range hints {
		list = append(list, field{name: hint.name, use: forHint})
	}
	for i := range spellings {
		for r, names := range spellings[i].headers {
			for _, n := range names {
				list = append(list, field{name: http.CanonicalHeaderKey(n), spelling: uint8(i), role: role(r)})
			}
		}
	}
	for i := 1; i < len(list); i++ {
		at := slot(list[i].name)
		list[i].next, first[at] = first[at], uint8(i)
	}
	return list, first
}()

// hasNews marks the slots of hints and remaining counts. The other fields mean nothing by themselves.
var hasNews = func() (slots [1 << slotBits]bool) {
	for _, f := range fields[1:] {
		if f.use == forHint || f.use == forQuota && f.role == remaining {
			slots[slot(f.name)] = true
		}
	}
	return slots
}()

const slotBits = 11

// slot hashes a name's length and three of its letters, in either case. The letters are
// those that tell a Limit from a Reset, whether that word is at the end or in the middle.
func slot(name string) uint32 {
	n := len(name)
	if n < 2 {
		return 0
	}
	const lowerCase, spread = 0x202020, 0x9e3779b1 // Fibonacci hashing
	letters := uint32(name[n/2])<<16 | uint32(name[n-2])<<8 | uint32(name[n-1]) | lowerCase
	return (uint32(n)<<24 | letters) * spread >> (32 - slotBits)
}
