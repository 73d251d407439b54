package header

import (
	"net/http"

	"github.com/sluice/sluice/internal/meter"
)

// A Layout says where one answer had its remaining counts, so that those of the next can be
// looked up without a pass over every header. Its lowest byte is the number of headers. The
// bytes above index fields, in the order of the quotas. Zero means that there is no such short cut.
type Layout uint64

const (
	maxLayoutHeaders = 255
	maxLayoutCounts  = 7
)

// Counts appends the remaining counts of an answer. It reports false unless the answer has as
// many headers as l's had, and a bare number in each of l's places.
func (l Layout) Counts(h http.Header, into []int64) (_ []int64, ok bool) {
	if l == 0 || len(h) != int(uint8(l)) {
		return into, false
	}
	for l >>= 8; l != 0; l >>= 8 {
		f := &fields[uint8(l)]
		lines := h[f.name]
		if len(lines) != 1 {
			return into, false
		}
		left, isBare := integer(lines[0])
		if !isBare {
			return into, false
		}
		left, _ = spellings[f.spelling].unround(min(left, meter.MaxAmount))
		into = append(into, left)
	}
	return into, true
}

// layout returns the Layout of the sheet's answer, which had so many headers and quotas. There is
// none if some count was not read as one quota, or if a header's value could change what the
// counts mean.
func (s *sheet) layout(headers, quotas int) Layout {
	if headers > maxLayoutHeaders || quotas > maxLayoutCounts || s.isIrregular || s.others.n > 0 || s.tooLong != 0 ||
		s.age != nil || s.hasHint {
		return 0
	}
	l, shift := Layout(uint8(headers)), 8
	for _, field := range &s.countAt {
		if field != 0 {
			l |= Layout(field) << shift
			shift += 8
		}
	}
	return l
}
