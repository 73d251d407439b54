package header

// These bounds are far past what any provider sends. They keep the work on one
// header to a few passes over a short text for each of a few members.
const (
	// maxBytes bounds a header of an answer, over all its lines.
	maxBytes = 2 << 10
	// maxMembers bounds the members of a header's list.
	maxMembers = 32
	// maxCredentialBytes is larger, since a token may carry many claims.
	maxCredentialBytes = 16 << 10
	// maxNameBytes bounds how much of the end of a name is read. Go keeps a string
	// of this size on the stack.
	maxNameBytes = 32
)

// withinBounds reports whether a header of an answer is small enough to be read.
func withinBounds(lines []string) bool {
	size := 0
	for _, line := range lines {
		size += max(len(line), 1) // even an empty line takes time to skip
		if size > maxBytes {
			return false
		}
	}
	if size <= maxMembers { // each member takes at least a byte
		return true
	}
	n := 0
	for m := (members{lines: lines}); n <= maxMembers && m.next(); {
		n++
	}
	return n <= maxMembers
}

// firstLine returns the value of a header that has only one, or "" if it is absent
// or too long to read.
func firstLine(lines []string, most int) string {
	if len(lines) == 0 || len(lines[0]) > most {
		return ""
	}
	return lines[0]
}
