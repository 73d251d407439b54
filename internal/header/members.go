package header

import "strings"

// members walks a comma-separated list that may span several header lines. It
// reads structured fields (RFC 9651) and their sloppier relatives alike, and
// unlike a full parser it allocates nothing.
type members struct {
	lines []string
	rest  string // of the current line
	text  string // the current member
	plain bool   // the current member has no parameters or quotes
}

// next moves to the next member that is not empty, and reports whether there is one.
func (m *members) next() bool {
	m.text = ""
	for m.text == "" {
		if m.rest == "" {
			if len(m.lines) == 0 {
				return false
			}
			m.rest, m.lines = m.lines[0], m.lines[1:]
		}
		m.plain = isPlain(m.rest)
		if m.plain {
			m.text, m.rest = m.rest, ""
			continue
		}
		s := m.rest
		m.text, m.rest = cut(s, ',')
		if m.rest != "" && isWeekday(m.text) {
			// The comma after an HTTP date's weekday does not separate members.
			_, after := cut(m.rest, ',')
			m.text, m.rest = strings.Trim(s[:len(s)-len(after)], " \t,"), after
		}
	}
	return true
}

// done reports whether the current member is the last.
func (m *members) done() bool { return m.rest == "" && len(m.lines) == 0 }

// bare returns the current member without its parameters or quotes.
func (m *members) bare() string {
	if m.plain {
		return m.text
	}
	s, _ := cut(m.text, ';')
	return unquote(s)
}

// param returns the value of the current member's last parameter of that name.
func (m *members) param(key string) (value string) {
	if m.plain {
		return ""
	}
	for _, rest := cut(m.text, ';'); rest != ""; {
		var k, v string
		k, v, rest = cutPair(rest)
		if k == key {
			value = v
		}
	}
	return value
}

// cutPair takes one key=value from a list that semicolons separate.
func cutPair(s string) (key, value, rest string) {
	pair, rest := cut(s, ';')
	key, value = cut(pair, '=')
	return key, unquote(value), rest
}

// cut splits s at the first sep outside quotes, and trims both parts.
func cut(s string, sep byte) (before, after string) {
	quoted := false
	for i := 0; i < len(s); i++ {
		switch c := s[i]; {
		case c == sep && !quoted:
			return trim(s[:i]), trim(s[i+1:])
		case c == '"':
			quoted = !quoted
		case c == '\\' && quoted:
			i++
		}
	}
	return trim(s), ""
}

// isPlain reports whether s has no space, quote, comma or semicolon, as is usual.
func isPlain(s string) bool {
	for i := range len(s) {
		if c := s[i]; c <= ',' || c == ';' {
			return false
		}
	}
	return true
}

func trim(s string) string {
	for s != "" && s[0] <= ' ' {
		s = s[1:]
	}
	for s != "" && s[len(s)-1] <= ' ' {
		s = s[:len(s)-1]
	}
	return s
}

func unquote(s string) string {
	if len(s) >= 2 && s[0] == '"' && s[len(s)-1] == '"' {
		return s[1 : len(s)-1]
	}
	return s
}

func isWeekday(s string) bool {
	switch s {
	case "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun":
		return true
	}
	return len(s) >= len("Monday") && strings.HasSuffix(s, "day") && isWeekday(s[:3])
}
