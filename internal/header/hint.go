// Package header reads what HTTP headers say about limits: when to try again,
// what is left of a quota, and whose quota a request spends.
//
// It reads whatever a server plausibly meant. What it cannot read it ignores,
// so nothing here returns an error.
//
// A header of an answer is ignored if it has over 2 KiB or 32 members, and so is
// the quota that it helps to describe. A credential, a query or a request's
// cookies are ignored if they have over 16 KiB, and only the first 32 parameters
// of Authorization are read. Past those bounds a header costs no more than a
// look at its name and length.
package header

import (
	"net/http"
	"time"
)

// hints lists the headers that ask for a wait, finest first, each with the unit
// of a bare number.
var hints = [...]struct {
	name string
	unit time.Duration
}{
	{"Retry-After-Ms", time.Millisecond},
	{"X-Ms-Retry-After-Ms", time.Millisecond},
	{"X-Amz-Retry-After", time.Millisecond},
	{"Retry-After", time.Second},
	{"X-Rate-Limit-Retry-After-Seconds", time.Second}, // as Bucket4j's guides have it
}

// RetryAfter returns how long an answer asks its client to wait: at least zero,
// and at most a century. An instant is measured against the answer's Date, or
// else now. Of several values the longest wins. A value that is unreadable,
// negative or gone by is no hint.
func RetryAfter(h http.Header, now func() time.Time) (time.Duration, bool) {
	c := clock{date: h["Date"], now: now}
	return c.hint(h)
}

// HasHint reports whether h has a header that [RetryAfter] reads, with its name in canonical form.
func HasHint(h http.Header) bool {
	for i := range hints {
		if h[hints[i].name] != nil {
			return true
		}
	}
	return false
}

// Wait reads a wait that an answer gives in its body, such as 64.57 or "45.8s".
// It returns zero for a value that is unreadable, negative or gone by.
func Wait(value string, h http.Header, now time.Time) time.Duration {
	c := clock{date: h["Date"], now: func() time.Time { return now }}
	t, _ := c.read(value, time.Second)
	return max(t.wait, 0)
}

func (c *clock) hint(h http.Header) (time.Duration, bool) {
	var waits [len(hints)]time.Duration
	finest := len(hints)
	for name, lines := range h {
		for i := range hints {
			if !sameName(name, hints[i].name) {
				continue
			}
			wait := c.longestWait(lines, hints[i].unit)
			if wait >= 0 {
				waits[i], finest = max(waits[i], wait), min(finest, i)
			}
		}
	}
	if finest == len(hints) {
		return 0, false
	}
	return waits[finest], true
}

// longestWait returns the longest of a hint's values. It is negative if none can be used.
func (c *clock) longestWait(lines []string, unit time.Duration) time.Duration {
	wait := time.Duration(-1)
	if !withinBounds(lines) {
		return wait
	}
	for m := (members{lines: lines}); m.next(); {
		t, ok := c.read(m.bare(), unit)
		if t.numeric && t.wait < -year {
			t.wait = longest // 999999999 means "for ever", not 2001
		}
		if ok {
			wait = max(wait, t.wait)
		}
	}
	return wait
}
