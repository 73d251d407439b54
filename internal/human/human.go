// Package human reads numbers and durations as people type them. Where a
// spelling could mean two things, it returns an error and does not guess.
package human

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"strings"
	"time"
	"unicode"
)

// longestNumber keeps exact arithmetic cheap, whatever the input.
const longestNumber = 40

// CutNumber reads the number that s starts with, such as 25, 2.5, 1,000, 1_000
// or 10k, and returns what follows it. If there is none, n is nil.
func CutNumber(s string) (n *big.Rat, rest string, err error) {
	end := digits(s)
	if grouped := end > 0 && end <= 3 && s[0] != '0'; grouped {
		for end < len(s) && (s[end] == ',' || s[end] == '_') && digits(s[end+1:]) == 3 {
			end += 4
		}
	}
	if fraction, ok := strings.CutPrefix(s[end:], "."); ok && digits(fraction) > 0 {
		if digits(fraction) == 3 && end > 0 && end <= 3 && s[0] != '0' {
			return nil, s, fmt.Errorf("the dot in %s could mark thousands or a fraction; write it without the dot, or with more or fewer decimals", s[:end+4])
		}
		end += 1 + digits(fraction)
	}
	switch {
	case end == 0:
		return nil, s, nil
	case end > longestNumber:
		return nil, s, errors.New("the number is too long")
	}
	n, _ = new(big.Rat).SetString(strings.ReplaceAll(strings.ReplaceAll(s[:end], ",", ""), "_", ""))
	if word, after := CutWord(s[end:]); word == "k" {
		return n.Mul(n, big.NewRat(1000, 1)), after, nil
	}
	return n, s[end:], nil
}

func digits(s string) int { return len(s) - len(strings.TrimLeft(s, "0123456789")) }

// CutWord returns the letters that s starts with, in lower case, and what follows them.
func CutWord(s string) (word, rest string) {
	rest = strings.TrimLeftFunc(s, unicode.IsLetter)
	return strings.ToLower(s[:len(s)-len(rest)]), rest
}

// Int returns n if it is a whole number that an int can hold.
func Int(n *big.Rat) (int, error) {
	switch {
	case !n.IsInt():
		return 0, errors.New("the number must be whole")
	case !n.Num().IsInt64() || n.Num().Int64() > math.MaxInt:
		return 0, errors.New("the number is too large")
	}
	return int(n.Num().Int64()), nil
}

// CutDuration reads the duration that s starts with, such as 2s, 1.5 hours or
// 1m30s, and returns what follows it.
func CutDuration(s string) (d time.Duration, rest string, err error) {
	sum, parts := new(big.Rat), 0
	for ; ; parts++ {
		n, after, err := CutNumber(strings.TrimSpace(s))
		if err != nil {
			return 0, s, err
		}
		if n == nil {
			break
		}
		word, after := CutWord(strings.TrimSpace(after))
		switch {
		case word == "":
			return 0, s, errors.New("the duration has no unit; add one of ms, s, min, h or day")
		case Unit(word) == 0:
			return 0, s, fmt.Errorf("%q is not a unit of time; use ms, s, min, h or day", word)
		}
		sum.Add(sum, n.Mul(n, big.NewRat(int64(Unit(word)), 1)))
		s = after
	}
	switch {
	case parts == 0:
		return 0, s, errors.New("expected a positive duration, such as 500ms or 2s")
	case !sum.IsInt():
		return 0, s, errors.New("the duration is finer than a nanosecond")
	case !sum.Num().IsInt64():
		return 0, s, errors.New("the duration is too long")
	}
	return time.Duration(sum.Num().Int64()), s, nil
}

// Unit returns the length of a unit of time named in lower case, or 0.
func Unit(word string) time.Duration {
	switch word {
	case "ns", "nanosecond", "nanoseconds":
		return time.Nanosecond
	case "us", "µs", "μs", "microsecond", "microseconds":
		return time.Microsecond
	case "ms", "msec", "millisecond", "milliseconds":
		return time.Millisecond
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return 24 * time.Hour
	case "w", "week", "weeks":
		return 7 * 24 * time.Hour
	}
	return 0
}
