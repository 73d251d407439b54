// Package pattern tells which calls a route pattern covers, however it is spelt.
package pattern

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
)

// otherWildcard matches a segment that is a wildcard in providers' docs or in other routers.
var otherWildcard = regexp.MustCompile(`^(\*\*|\*\w*|:[A-Za-z_][\w-]*|<[A-Za-z_][\w:-]*>)$`)

// ForMux returns a pattern with ":id", "<id>" and "*" spelt as ServeMux's wildcards. ServeMux would
// take them literally, and the route's limits would apply to nothing. A last "*" is the rest of the path, like a trailing slash.
func ForMux(pattern string) string {
	if !strings.ContainsAny(pattern, ":<*") {
		return pattern
	}
	segments := strings.Split(pattern, "/")
	for i := 1; i < len(segments); i++ {
		switch {
		case !otherWildcard.MatchString(segments[i]):
		case segments[i][0] == '*' && i == len(segments)-1:
			segments[i] = ""
		default:
			segments[i] = fmt.Sprintf("{_%d}", i)
		}
	}
	return strings.Join(segments, "/")
}

// HasPartialWildcard reports whether a pattern seems to want a wildcard for part of a segment, as in
// "/orders/:id.json". ServeMux has none, and takes that literally.
func HasPartialWildcard(pattern string) bool {
	spelling := ForMux(pattern)
	return strings.Contains(spelling, "*") || strings.Contains(spelling, "/:") || strings.Contains(spelling, "/<")
}

// Canonical returns one spelling for all patterns that match the same
// requests. Wildcards lose their names, and spaces and escapes are made uniform.
func Canonical(pattern string) string {
	method, path, found := strings.Cut(ForMux(pattern), "/")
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
