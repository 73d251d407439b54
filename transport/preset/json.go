package preset

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"slices"
)

// readJSON walks an object without holding it. A json.Decoder would hold each
// string whole, and one image can be tens of megabytes.
func (s *summary) readJSON(r *bufio.Reader, names []string) {
	var (
		depth  int
		key    []byte // of the member being read, as written
		scalar []byte // the start of the latest string, number or literal, as written
		size   int    // of that string's text
	)
	for {
		c, err := r.ReadByte()
		if err != nil {
			return
		}
		switch {
		case c <= ' ':
		case depth == 0 && c != '{':
			return
		case c == '{' || c == '[':
			if depth++; depth == 2 {
				s.keep(key, nil, names)
			}
			s.cached = s.cached || string(key) == `"cache_control"`
			key = key[:0]
		case c == '"':
			scalar, size = readString(r, scalar[:0])
		case c == ':':
			key, scalar = append(key[:0], scalar...), scalar[:0]
			s.text, size = s.text+size, 0
		case c == ',' || c == '}' || c == ']':
			if depth == 1 {
				s.keep(key, scalar, names)
			}
			if !isEncoded(key, scalar) {
				s.text += size
			}
			key, scalar, size = key[:0], scalar[:0], 0
			if c != ',' {
				if depth--; depth == 0 {
					return
				}
			}
		case len(scalar) < maxField:
			scalar = append(scalar, c)
		}
	}
}

// readString reads up to a string's closing quote. It appends the start of the
// string to start, with quotes and escapes, and counts each escape as one byte.
func readString(r *bufio.Reader, start []byte) (_ []byte, size int) {
	start = append(start, '"')
	for escaped := false; ; {
		chunk, err := r.ReadSlice('"')
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return start[:0], 0
		}
		start = append(start, chunk[:min(len(chunk), maxField-len(start))]...)
		for size += len(chunk); len(chunk) > 0; {
			if escaped {
				if size--; chunk[0] == 'u' {
					size -= len("0000")
				}
				chunk, escaped = chunk[1:], false
			} else if _, chunk, escaped = bytes.Cut(chunk, []byte(`\`)); !escaped && err == nil {
				return start, max(size-len(`"`), 0)
			}
		}
	}
}

// keep notes a member of the outermost object, if it is a wanted string or number.
func (s *summary) keep(key, scalar []byte, names []string) {
	var name string
	if json.Unmarshal(key, &name) != nil || !slices.Contains(names, name) {
		return
	}
	var text string
	var number json.Number
	if json.Unmarshal(scalar, &text) != nil && json.Unmarshal(scalar, &number) == nil {
		text = number.String()
	}
	s.fields[name] = text
}

// isEncoded reports whether a string holds a file or ciphertext, whose length
// says little of its tokens.
func isEncoded(key, scalar []byte) bool {
	switch string(key) {
	case `"data"`, `"file_data"`, `"encrypted_content"`, `"signature"`:
		return true
	case `"url"`, `"image_url"`:
		return bytes.HasPrefix(scalar, []byte(`"data:`))
	}
	return false
}
