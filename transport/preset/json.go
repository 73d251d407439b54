package preset

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math/bits"
	"strings"
	"sync"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	// maxDepth bounds the nesting that is followed, and so the memory that a walk takes.
	maxDepth = 1000
	// maxInnerScalar is how much is kept of a value below the top level, which is only
	// compared with a few short words.
	maxInnerScalar = 32
)

// A walk is one pass over a JSON object, which is written to it in pieces of any size. A
// body in memory is then read where it lies. The JSON libraries either hold each string
// whole, and one image can be tens of megabytes, or need all of the body at once.
type walk struct {
	summary
	room   int         // how many more bytes may be read
	open   []container // the outermost first
	key    keyword     // of the member being read
	wanted int         // the index of that member among the summary's names, or -1
	scalar []byte      // the start of the latest string, number or literal, as written
	size   int         // of that string's text
	part   *part       // the part of a prompt that is being read, if any

	inString bool
	escaped  bool // the last byte of the string was a backslash that starts an escape
	digits   int  // of a \u escape, that have yet to come
	code     rune // what its digits so far spell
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
	isInput  bool // it is part of a tool's input, where names are the tool's own and all is text
}

// A keyword is what a member's name means to an estimate.
type keyword uint8

const (
	keyOther keyword = iota
	keyType
	keyData
	keyResult
	keyCacheControl
	keyPrompt
	keyURL
	keyEncoded // its value is a file or ciphertext, whose length says little of its tokens
	// These are the parts of an Anthropic prompt in the order in which they are cached,
	// whatever their order in the body.
	keyTools
	keySystem
	keyMessages
)

func keywordOf(key []byte) keyword {
	switch string(key) {
	case `"type"`:
		return keyType
	case `"data"`:
		return keyData
	case `"result"`:
		return keyResult
	case `"cache_control"`:
		return keyCacheControl
	case `"input"`, `"prompt"`:
		return keyPrompt
	case `"url"`, `"image_url"`:
		return keyURL
	case `"file_data"`, `"encrypted_content"`, `"signature"`:
		return keyEncoded
	case `"tools"`:
		return keyTools
	case `"system"`:
		return keySystem
	case `"messages"`:
		return keyMessages
	}
	return keyOther
}

// A walker is a walk with a buffer, for a body that cannot write itself out as bytes.
type walker struct {
	walk
	buffer [16 << 10]byte
}

var walkers = sync.Pool{New: func() any { return new(walker) }}

var errWalkEnded = errors.New("the walk has ended")

// readJSON walks an object without holding it.
func (s *summary) readJSON(body io.Reader) {
	w := walkers.Get().(*walker)
	w.walk = walk{summary: *s, room: maxBody, open: w.open[:0], scalar: w.scalar[:0], wanted: -1}
	_, _ = io.CopyBuffer(w, body, w.buffer[:]) // a failure leaves the summary incomplete
	*s, w.summary = w.summary, summary{}
	walkers.Put(w)
}

// WriteString keeps a strings.Reader from copying all of its text at once.
func (w *walker) WriteString(s string) (n int, err error) {
	for n < len(s) && err == nil {
		copied := copy(w.buffer[:], s[n:])
		_, err = w.Write(w.buffer[:copied])
		n += copied
	}
	return n, err
}

// Write takes the next piece of the body.
func (w *walk) Write(piece []byte) (int, error) {
	p := piece[:min(len(piece), w.room)]
	w.room -= len(p)
	for len(p) > 0 {
		if w.inString {
			p = w.readString(p)
			continue
		}
		c := p[0]
		p = p[1:]
		switch {
		case c <= ' ':
		case len(w.open) == 0 && c != '{' || len(w.open) > maxDepth:
			w.room, p = 0, nil
		case c == '"':
			w.inString, w.scalar, w.size = true, append(w.scalar[:0], c), 0
		case c == ':':
			w.endKey()
		case c == ',':
			w.endValue()
		case c == '{' || c == '[':
			w.enter(c == '[')
		case c == '}' || c == ']':
			w.endValue()
			w.leave()
			if w.complete {
				w.room, p = 0, nil
			}
		case len(w.scalar) < maxField:
			w.scalar = append(w.scalar, c)
		}
	}
	if w.room == 0 {
		return len(piece), errWalkEnded
	}
	return len(piece), nil
}

// readString reads on in a string, and returns what follows its closing quote. It counts
// each escape as the bytes of text that it stands for.
func (w *walk) readString(p []byte) (rest []byte) {
	i, escapes, escaped := 0, 0, w.escaped
	for i < len(p) {
		if escaped {
			escapes++
			if p[i] == 'u' {
				w.digits, w.code = len("0000"), 0
			}
			i, escaped = i+1, false
		}
		for ; w.digits > 0 && i < len(p); i++ {
			escapes++
			w.size += w.readDigit(p[i])
		}
		i = skipText(p, i)
		if i == len(p) {
			break
		}
		i++
		if p[i-1] == '"' {
			w.inString = false
			break
		}
		escaped = true
	}
	w.size, w.escaped = w.size+i-escapes, escaped
	if !w.inString {
		w.size = max(w.size-len(`"`), 0)
	}
	most := maxInnerScalar
	if len(w.open) == 1 {
		most = maxField
	}
	w.scalar = append(w.scalar, p[:min(i, most-len(w.scalar))]...)
	return p[i:]
}

// readDigit takes a digit of a \u escape. After the last, it returns how many bytes more than one its character has.
func (w *walk) readDigit(digit byte) int {
	const lowerCase = 0x20
	w.code = w.code<<4 | rune(max(strings.IndexByte("0123456789abcdef", digit|lowerCase), 0))
	w.digits--
	switch {
	case w.digits > 0:
		return 0
	case utf16.IsSurrogate(w.code): // half of four bytes
		return 1
	}
	return utf8.RuneLen(w.code) - 1
}

// skipText returns the index of the first quote or backslash from i on, or len(p). It looks
// at eight bytes at a time. Prompts have an escape on every line or oftener, and at such
// distances that is quicker than two calls of bytes.IndexByte.
func skipText(p []byte, i int) int {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	const quotes, backslashes = '"' * ones, '\\' * ones
	for ; i+8 <= len(p); i += 8 {
		word := binary.LittleEndian.Uint64(p[i : i+8])
		// XOR turns a matching byte to zero, and only a zero borrows into its own high bit.
		found := (((word ^ quotes) - ones) | ((word ^ backslashes) - ones)) &^ word & highs
		if found != 0 {
			return i + bits.TrailingZeros64(found)/8
		}
	}
	for i < len(p) && p[i] != '"' && p[i] != '\\' {
		i++
	}
	return i
}

// endKey notes that the string that has just been read names a member.
func (w *walk) endKey() {
	w.key, w.wanted = keywordOf(w.scalar), -1
	if w.open[len(w.open)-1].isInput {
		w.key = keyOther
	}
	if len(w.open) == 1 {
		w.wanted = w.indexOf(decode(w.scalar))
	}
	w.text += w.size
	w.scalar, w.size = w.scalar[:0], 0
}

// enter notes the start of an object or an array.
func (w *walk) enter(array bool) {
	inner := container{start: w.text}
	if depth := len(w.open); depth > 0 {
		outer := &w.open[depth-1]
		outer.cached = outer.cached || w.key == keyCacheControl
		inner.tokenIDs = array && outer.tokenIDs
		inner.isInput = outer.isInput || depth > 1 && w.key == keyPrompt && !array
		if depth == 1 {
			w.set(w.wanted, "")
			w.part = w.partNamed(w.key)
			inner.tokenIDs = array && w.key == keyPrompt
		}
	}
	w.open = append(w.open, inner)
	w.key, w.wanted = keyOther, -1
}

// endValue counts the string, number or literal that has just been read, if any.
func (w *walk) endValue() {
	in := &w.open[len(w.open)-1]
	if w.wanted >= 0 {
		w.set(w.wanted, string(decode(w.scalar)))
	}
	if p := w.partNamed(w.key); p != nil && len(w.open) == 1 { // a system prompt may be a plain string
		p.text += w.size
	}
	switch {
	case in.tokenIDs && len(w.scalar) > 0 && isDigit(w.scalar[0]):
		w.tokenIDs++
	case w.key == keyData:
		in.data += w.size
	case w.key == keyResult:
		in.result += w.size
	case w.key == keyType:
		in.isText = string(w.scalar) == `"text"`
		in.isImage = string(w.scalar) == `"image_generation_call"`
		w.text += w.size
	case w.key == keyEncoded, w.key == keyURL && bytes.HasPrefix(w.scalar, []byte(`"data:`)):
	default:
		w.text += w.size
	}
	w.key, w.wanted, w.scalar, w.size = keyOther, -1, w.scalar[:0], 0
}

// leave notes the end of an object or an array.
func (w *walk) leave() {
	closed := &w.open[len(w.open)-1]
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

// decode returns the text of a string or a number, and nothing for any other scalar.
func decode(scalar []byte) []byte {
	digits, plain := true, true
	for _, c := range scalar {
		digits = digits && isDigit(c)
		plain = plain && c >= ' ' && c <= '~' && c != '\\'
	}
	switch last := len(scalar) - 1; {
	case digits:
		return scalar
	case plain && last > 0 && scalar[0] == '"' && scalar[last] == '"':
		return scalar[1:last]
	}
	var text string
	var number json.Number
	if json.Unmarshal(scalar, &text) != nil && json.Unmarshal(scalar, &number) == nil {
		text = number.String()
	}
	return []byte(text)
}

func isDigit(c byte) bool { return c-'0' <= 9 }
