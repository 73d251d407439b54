package preset

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"slices"
)

// maxDepth bounds the nesting that is followed, and so the memory that a walk takes.
const maxDepth = 1000

// A walk is the state of one pass over a JSON object.
type walk struct {
	*summary
	names  []string
	open   []container // the outermost first
	key    []byte      // of the member being read, as written
	scalar []byte      // the start of the latest string, number or literal, as written
	size   int         // of that string's text
	part   *part       // the part of a prompt that is being read, if any
}

// A container is an object or array that has yet to close. An object's members come
// in any order, so what depends on more than one of them is settled at its end.
type container struct {
	start    int  // the summary's text when it opened
	data     int  // the size of its "data", which is text only in a plain-text document
	result   int  // the size of its "result", which is text unless it is an image
	isText   bool // its type is "text"
	isImage  bool // its type is "image_generation_call"
	cached   bool // it has a cache_control
	tokenIDs bool // it is an array whose numbers are a prompt's tokens
}

// readJSON walks an object without holding it. A json.Decoder would hold each
// string whole, and one image can be tens of megabytes.
func (s *summary) readJSON(r *bufio.Reader, names []string) {
	w := walk{summary: s, names: names}
	for !s.complete && len(w.open) <= maxDepth {
		c, err := r.ReadByte()
		if err != nil {
			return
		}
		switch {
		case c <= ' ':
		case len(w.open) == 0 && c != '{':
			return
		case c == '{' || c == '[':
			w.enter(c == '[')
		case c == '"':
			w.scalar, w.size = readString(r, w.scalar[:0])
		case c == ':':
			w.key, w.scalar = append(w.key[:0], w.scalar...), w.scalar[:0]
			s.text, w.size = s.text+w.size, 0
		case c == ',':
			w.endValue()
		case c == '}' || c == ']':
			w.endValue()
			w.leave()
		case len(w.scalar) < maxField:
			w.scalar = append(w.scalar, c)
		}
	}
}

// enter notes the start of an object or an array.
func (w *walk) enter(array bool) {
	inner := container{start: w.text}
	if depth := len(w.open); depth > 0 {
		outer := &w.open[depth-1]
		outer.cached = outer.cached || string(w.key) == `"cache_control"`
		inner.tokenIDs = array && outer.tokenIDs
		if depth == 1 {
			w.keep(w.key, nil, w.names)
			w.part = w.partNamed(w.key)
			inner.tokenIDs = array && (string(w.key) == `"input"` || string(w.key) == `"prompt"`)
		}
	}
	w.open = append(w.open, inner)
	w.key = w.key[:0]
}

// endValue counts the string, number or literal that has just been read, if any.
func (w *walk) endValue() {
	in := &w.open[len(w.open)-1]
	if len(w.open) == 1 {
		w.keep(w.key, w.scalar, w.names)
		if p := w.partNamed(w.key); p != nil { // a system prompt may be a plain string
			p.text += w.size
		}
	}
	switch {
	case in.tokenIDs && len(w.scalar) > 0 && w.scalar[0] >= '0' && w.scalar[0] <= '9':
		w.tokenIDs++
	case string(w.key) == `"data"`:
		in.data += w.size
	case string(w.key) == `"result"`:
		in.result += w.size
	case string(w.key) == `"type"`:
		in.isText = string(w.scalar) == `"text"`
		in.isImage = string(w.scalar) == `"image_generation_call"`
		w.text += w.size
	case !isEncoded(w.key, w.scalar):
		w.text += w.size
	}
	w.key, w.scalar, w.size = w.key[:0], w.scalar[:0], 0
}

// leave notes the end of an object or an array.
func (w *walk) leave() {
	closed := w.open[len(w.open)-1]
	w.open = w.open[:len(w.open)-1]
	if closed.isText {
		w.text += closed.data
	}
	if !closed.isImage {
		w.text += closed.result
	}
	switch depth := len(w.open); {
	case depth == 0:
		w.complete, w.autoCached = true, closed.cached
	case w.part == nil:
	case depth == 1:
		w.part.text = w.text - closed.start
	case closed.cached:
		w.part.cached = w.text - w.open[1].start
	case depth == 2:
		w.part.last = w.text - closed.start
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
		size += len(chunk)
		for len(chunk) > 0 {
			if escaped {
				size--
				if chunk[0] == 'u' {
					size -= len("0000")
				}
				chunk, escaped = chunk[1:], false
				continue
			}
			_, chunk, escaped = bytes.Cut(chunk, []byte(`\`))
			if !escaped && err == nil { // the chunk ended in a quote that is not escaped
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
	case `"file_data"`, `"encrypted_content"`, `"signature"`:
		return true
	case `"url"`, `"image_url"`:
		return bytes.HasPrefix(scalar, []byte(`"data:`))
	}
	return false
}
