package header

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestALayoutFindsTheCountsThatAFullReadDoes(t *testing.T) {
	var found []string
	for name, s := range samples {
		h := answer(s.lines...)
		quotas, layout, _ := Read(h, ourNow, nil)
		counts, ok := layout.Counts(h, nil)
		if !ok {
			continue
		}
		var want []int64
		for _, q := range quotas {
			want = append(want, q.Remaining)
		}
		assert.Equal(t, want, counts, name)
		found = append(found, name)
	}
	assert.Subset(t, found, []string{"GitHub", "OpenAI", "Anthropic"})
}

func TestALayoutFitsNoAnswerThatMaySayMore(t *testing.T) {
	const limit, left, other = "X-RateLimit-Limit: 900", "X-RateLimit-Remaining: 800", "ETag: 7"
	_, usual, _ := Read(answer(limit, left, other), ourNow, nil)
	for name, lines := range map[string][]string{
		"a header more":  {limit, left, other, "Retry-After: 5"},
		"no count":       {limit, other, "Vary: Accept"},
		"several counts": {limit, left + ", 0", other},
		"several lines":  {limit, left, left, other},
		"a placeholder":  {limit, "X-RateLimit-Remaining: -1", other},
	} {
		_, ok := usual.Counts(answer(lines...), nil)
		assert.False(t, ok, name)
	}
	for _, line := range []string{"Age: 0", "Retry-After: 0", "X-RateLimit-Remaining-Month: 9", "X-RateLimit-Remaining-Tokens: -1"} {
		_, layout, _ := Read(answer(limit, left, line), ourNow, nil)
		assert.Zero(t, layout, line)
	}
}
