// Package pattern tells when two route patterns cover the same calls.
package pattern

import (
	"net/url"
	"strings"
)

// Canonical returns one spelling for all ServeMux patterns that match the same
// requests. Wildcards lose their names, and spaces and escapes are made uniform.
func Canonical(pattern string) string {
	method, path, found := strings.Cut(pattern, "/")
	if !found {
		return pattern
	}
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		segments[i] = canonicalSegment(segment)
	}
	return strings.TrimSpace(strings.TrimSpace(method) + " /" + strings.Join(segments, "/"))
}

func canonicalSegment(segment string) string {
	switch {
	case segment == "{$}":
		return segment
	case strings.HasSuffix(segment, "...}"):
		return "" // a trailing slash matches the rest of a path too
	case strings.HasPrefix(segment, "{"):
		return "{}"
	}
	literal, err := url.PathUnescape(segment)
	if err != nil {
		literal = segment // as ServeMux takes it
	}
	return url.PathEscape(literal)
}
