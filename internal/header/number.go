package header

import (
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/meter"
)

const (
	day     = 24 * time.Hour
	year    = 365 * day
	longest = 100 * year // far enough from overflow that a few can be added up
)

func isDigit(c byte) bool { return c-'0' <= 9 }

// cutNumber takes a decimal number, never negative, from the front of s. step is
// the worth of its last digit, or zero if s starts with no number.
func cutNumber(s string) (n, step float64, rest string) {
	i, whole := 0, uint64(0)
	for ; i < len(s) && isDigit(s[i]); i++ {
		whole = whole*10 + uint64(s[i]-'0')
	}
	const exactDigits = 19 // as many as always fit in 64 bits
	n = float64(whole)
	if i > exactDigits {
		n, _ = strconv.ParseFloat(s[:i], 64) // too many digits give +Inf, which is right
	}
	point, scale := i, 1.0
	if i < len(s) && s[i] == '.' {
		fraction := 0.0
		for i++; i < len(s) && isDigit(s[i]); i++ {
			if scale < 1e15 {
				fraction, scale = fraction*10+float64(s[i]-'0'), scale*10
			}
		}
		n += fraction / scale
	}
	if point == 0 && scale == 1 {
		return 0, 0, s
	}
	if i < len(s) && s[i]|0x20 == 'e' { // as %v and %g print large and small floats
		if e, err := strconv.ParseInt(s[i+1:], 10, 8); err == nil {
			return n * math.Pow10(int(e)), math.Pow10(int(e)) / scale, ""
		}
	}
	return n, 1 / scale, s[i:]
}

// integer reads a number that is only digits, as most are, and that a float64 holds exactly.
func integer(s string) (n int64, ok bool) {
	const mostDigits = 15
	if s == "" || len(s) > mostDigits {
		return 0, false
	}
	for i := range len(s) {
		if !isDigit(s[i]) {
			return 0, false
		}
		n = n*10 + int64(s[i]-'0')
	}
	return n, true
}

// count reads a whole amount, rounding down.
func count(s string) (int64, bool) {
	if n, ok := integer(s); ok {
		return min(n, meter.MaxAmount), true
	}
	n, step, rest := cutNumber(s)
	return int64(min(n, float64(meter.MaxAmount))), step > 0 && rest == ""
}

// duration reads a length of time such as "7", "59.997", "6m0s" or "2 minutes".
// A bare number counts in unit. grain is the worth of the last digit.
func duration(s string, unit time.Duration) (d, grain time.Duration, ok bool) {
	var ns float64
	for first := true; first || s != ""; first = false {
		n, step, rest := cutNumber(s)
		if step == 0 {
			return 0, 0, false
		}
		s = rest
		if s != "" || !first {
			unit, s = cutUnit(s)
			if unit == 0 {
				return 0, 0, false
			}
		}
		ns += n * float64(unit)
		grain = max(nanoseconds(step*float64(unit)), 1)
	}
	return nanoseconds(ns), grain, true
}

func nanoseconds(ns float64) time.Duration { return time.Duration(min(ns+0.5, float64(longest))) }

var units = [...]struct {
	name, short string
	length      time.Duration
}{
	{"seconds", "secs", time.Second},
	{"minutes", "mins", time.Minute},
	{"milliseconds", "msecs", time.Millisecond},
	{"hours", "hrs", time.Hour},
	{"days", "d", day},
	{"microseconds", "usecs", time.Microsecond},
	{"µs", "μs", time.Microsecond}, // the micro sign, and the Greek letter
	{"nanoseconds", "nsecs", time.Nanosecond},
	{"weeks", "wks", 7 * day},
}

// cutUnit takes a unit of time, or the start of one, from the front of s.
func cutUnit(s string) (unit time.Duration, rest string) {
	switch s { // as OpenAI ends the resets on each of its answers
	case "s":
		return time.Second, ""
	case "ms":
		return time.Millisecond, ""
	}
	s = trim(s)
	n := 0
	for n < len(s) && s[n] >= 'A' {
		n++
	}
	for i := range units {
		if u := &units[i]; n > 0 && (hasPrefixFold(u.name, s[:n]) || hasPrefixFold(u.short, s[:n])) {
			return u.length, trim(s[n:])
		}
	}
	return 0, s
}

func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}
