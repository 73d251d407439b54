package quotatest

import (
	"fmt"
	"net/http"
	"strconv"
	"time"
)

// A State is a quota as one call left it.
type State struct {
	Now             time.Time // by the server's clock
	Size, Remaining int
	Period, Reset   time.Duration
}

// A Spelling is one way to write a State in headers.
type Spelling struct {
	Name  string
	Write func(http.Header, State)
}

// Spellings lists one of each kind. Resets are rounded up.
var Spellings = []Spelling{
	trio("draft 6", "RateLimit-%s", delay),
	{"draft 7", func(h http.Header, s State) {
		h.Set("RateLimit", fmt.Sprintf("limit=%d, remaining=%d, reset=%s", s.Size, s.Remaining, delay(s)))
		h.Set("RateLimit-Policy", fmt.Sprintf("%d;w=%d", s.Size, ceilSeconds(s.Period)))
	}},
	{"draft 8", func(h http.Header, s State) {
		h.Set("RateLimit", fmt.Sprintf(`"default";r=%d;t=%s`, s.Remaining, delay(s)))
	}},
	trio("GitHub", "X-RateLimit-%s", func(s State) string { return strconv.FormatInt(instant(s, time.Second).Unix(), 10) }),
	trio("Unix float", "X-RateLimit-%s", func(s State) string {
		return strconv.FormatFloat(float64(instant(s, time.Millisecond).UnixMilli())/1000, 'f', 3, 64)
	}),
	trio("OpenAI", "X-RateLimit-%s-Requests", func(s State) string {
		return (s.Reset + time.Millisecond - 1).Truncate(time.Millisecond).String()
	}),
	trio("Anthropic", "Anthropic-RateLimit-Requests-%s", func(s State) string { return instant(s, time.Second).Format(time.RFC3339) }),
	{"HubSpot", func(h http.Header, s State) {
		h.Set("X-HubSpot-RateLimit-Max", strconv.Itoa(s.Size))
		h.Set("X-HubSpot-RateLimit-Remaining", strconv.Itoa(s.Remaining))
		h.Set("X-HubSpot-RateLimit-Interval-Milliseconds", strconv.FormatInt(s.Period.Milliseconds(), 10))
	}},
	{"Shopify", func(h http.Header, s State) {
		h.Set("X-Shopify-Shop-Api-Call-Limit", fmt.Sprintf("%d/%d", s.Size-s.Remaining, s.Size))
	}},
	{"Azure", func(h http.Header, s State) {
		h.Set("X-Ms-RateLimit-Remaining-Subscription-Reads", strconv.Itoa(s.Remaining))
	}},
}

// Named returns the one of Spellings that has that name.
func Named(name string) Spelling {
	for _, s := range Spellings {
		if s.Name == name {
			return s
		}
	}
	panic("quotatest: no spelling is called " + name)
}

func trio(name, pattern string, reset func(State) string) Spelling {
	key := func(word string) string { return http.CanonicalHeaderKey(fmt.Sprintf(pattern, word)) }
	limitKey, remainingKey, resetKey := key("Limit"), key("Remaining"), key("Reset")
	return Spelling{name, func(h http.Header, s State) {
		h[limitKey] = []string{strconv.Itoa(s.Size)}
		h[remainingKey] = []string{strconv.Itoa(s.Remaining)}
		h[resetKey] = []string{reset(s)}
	}}
}

func ceilSeconds(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }

func delay(s State) string { return strconv.Itoa(ceilSeconds(s.Reset)) }

func instant(s State, grain time.Duration) time.Time {
	return s.Now.Add(s.Reset + grain - 1).Truncate(grain).UTC()
}
