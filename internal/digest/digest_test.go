package digest

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestATailOfAnyLengthIsReadInOrder(t *testing.T) {
	const text, want = "\x81\x92\xa3\xb4\xc5\xd6\xe7", uint64(0x8192a3b4c5d6e7)
	for n := range len(text) + 1 {
		assert.Equal(t, want>>(8*(len(text)-n)), bigEndian(text[:n]), n)
	}
}
