package header

import (
	"strings"
	"time"
)

// A clock turns the times in one answer into waits. It tells the time by the
// answer's Date, since the server's clock may be minutes from ours.
type clock struct {
	date []string // the answer's Date
	now  func() time.Time
	unix time.Duration // zero until it is needed
}

// A moment is a time that an answer names.
type moment struct {
	wait    time.Duration // negative if it has gone by
	grain   time.Duration // how finely it was written
	from    time.Duration // for an instant, the Unix time that wait counts from
	numeric bool          // an instant written as a number
}

// read reads a delay, a Unix time or a date. A bare delay counts in unit.
func (c *clock) read(s string, unit time.Duration) (moment, bool) {
	n, step, rest := cutNumber(s)
	if step > 0 && rest == "" && unit == time.Second {
		// Nobody means a delay of years, so a large number is a Unix time, in the
		// unit that puts it in this era.
		const earliest, latest = 1e8, 1e10
		for perUnit := float64(time.Second); perUnit >= 1 && n >= earliest; perUnit /= 1000 {
			if n*perUnit < latest*float64(time.Second) {
				return c.until(unixTime(n, perUnit), max(nanoseconds(step*perUnit), 1), true), true
			}
		}
	}
	if d, grain, ok := duration(s, unit); ok {
		return moment{wait: d, grain: grain}, true
	}
	if t, ok := date(s); ok {
		grain := time.Second
		if strings.IndexByte(s, '.') >= 0 {
			grain = time.Millisecond
		}
		return c.until(sinceEpoch(t), grain, false), true
	}
	return moment{}, false
}

// unixTime converts n units of perUnit nanoseconds. A float64 holds today's
// Unix time only to within a microsecond, so it rounds to one.
func unixTime(n, perUnit float64) time.Duration {
	return time.Duration(min(n*(perUnit/1e3)+0.5, float64(2*longest/time.Microsecond))) * time.Microsecond
}

func sinceEpoch(t time.Time) time.Duration {
	seconds := min(max(t.Unix(), 1), int64(2*longest/time.Second))
	return time.Duration(seconds)*time.Second + time.Duration(t.Nanosecond())
}

// tell returns the answer's Unix time.
func (c *clock) tell() time.Duration {
	if c.unix == 0 {
		t, ok := date(trim(firstLine(c.date, maxBytes)))
		if !ok {
			t = c.now()
		}
		c.unix = sinceEpoch(t)
	}
	return c.unix
}

func (c *clock) until(unix, grain time.Duration, numeric bool) moment {
	from := c.tell()
	return moment{wait: min(unix-from, longest), grain: grain, from: from, numeric: numeric}
}

// untilNext returns when the current second, minute, hour, day, week, month or year ends, in UTC.
func (c *clock) untilNext(period time.Duration) moment {
	now := time.Unix(0, int64(c.tell())).UTC()
	end := now.Truncate(period).Add(period)
	switch {
	case period > 31*day:
		end = time.Date(now.Year()+1, time.January, 1, 0, 0, 0, 0, time.UTC)
	case period > 7*day:
		end = time.Date(now.Year(), now.Month()+1, 1, 0, 0, 0, 0, time.UTC)
	}
	return c.until(sinceEpoch(end), time.Second, false)
}

// date reads an HTTP date or an ISO 8601 one. With no zone it is in UTC. The
// layout is picked by shape, because each failed try would allocate an error.
func date(s string) (time.Time, bool) {
	const shortest = len("2006-01-02T15:04")
	if len(s) < shortest {
		return time.Time{}, false
	}
	if t, ok := fixedDate(s); ok {
		return t, true
	}
	if len(s) == len("2006-01-02T15:04:05Z") && s[10] == 'T' && s[len(s)-1] == 'Z' {
		t, err := time.Parse(time.RFC3339, s) // Anthropic sends four on each answer, and only this layout is quick
		return t, err == nil
	}
	s, offset := cutZone(s)
	var layout string
	switch {
	case len(s) < shortest:
		return time.Time{}, false
	case s[4] == '-' && s[10] == ' ':
		layout = time.DateTime[:min(len(s), len(time.DateTime))]
	case s[4] == '-' && len(s) > shortest:
		layout = "2006-01-02T15:04:05"
	case s[4] == '-':
		layout = "2006-01-02T15:04"
	case s[3] == ' ':
		layout = time.ANSIC
	case strings.Contains(s, "-"):
		layout = "Monday, 02-Jan-06 15:04:05"
	default:
		layout = "Mon, _2 Jan 2006 15:04:05"
	}
	t, err := time.Parse(layout, s)
	return t.Add(-offset), err == nil
}

// cutZone takes GMT, UTC, Z or an offset such as +01:00 from the end of a date.
func cutZone(s string) (rest string, offset time.Duration) {
	for _, name := range [...]string{"GMT", "Z", "UTC"} {
		if rest, ok := strings.CutSuffix(s, name); ok {
			return trim(rest), 0
		}
	}
	for _, n := range [...]int{len("+0100"), len("+01:00")} {
		zone := s[len(s)-n:]
		hours, okHours := count(zone[1:3])
		minutes, okMinutes := count(zone[n-2:])
		offset = time.Duration(hours)*time.Hour + time.Duration(minutes)*time.Minute
		switch {
		case !okHours || !okMinutes:
		case zone[0] == '+':
			return trim(s[:len(s)-n]), offset
		case zone[0] == '-':
			return trim(s[:len(s)-n]), -offset
		}
	}
	return s, 0
}

// fixedDate reads the one form that servers should send. Every answer from some
// providers needs it, and time.Parse takes several times as long.
func fixedDate(s string) (time.Time, bool) {
	const months = "JanFebMarAprMayJunJulAugSepOctNovDec"
	if len(s) != len("Mon, 02 Jan 2006 15:04:05 GMT") || s[3:5] != ", " || s[25:] != " GMT" ||
		s[7] != ' ' || s[11] != ' ' || s[16] != ' ' || s[19] != ':' || s[22] != ':' {
		return time.Time{}, false
	}
	const notDigits = 100
	two := func(i int) int {
		if !isDigit(s[i]) || !isDigit(s[i+1]) {
			return notDigits
		}
		return int(s[i]-'0')*10 + int(s[i+1]-'0')
	}
	day, month, century, year := two(5), strings.Index(months, s[8:11]), two(12), two(14)
	hour, minute, second := two(17), two(20), two(23)
	ok := day >= 1 && day <= 31 && month%3 == 0 && max(century, year) < notDigits && hour < 24 && minute < 60 && second <= 60
	return time.Date(century*100+year, time.Month(month/3+1), day, hour, minute, second, 0, time.UTC), ok
}
