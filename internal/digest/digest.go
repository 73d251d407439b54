// Package digest hashes text to 64 bits, with the same result in every process
// and every release. Stores keep these hashes, so the method must never change.
//
// The standard library has no such hash for a string of a kilobyte on every
// call: maphash is seeded afresh in each process, and FNV takes one byte at a
// time. This one is not cryptographic.
package digest

import (
	"encoding/binary"
	"math/bits"
)

// Any large odd numbers with well-mixed bits would do.
const (
	offset     = 0x9e3779b97f4a7c15
	multiplier = 0xd6e8feb86659fd93
)

// Of returns the hash of s, which is never zero.
func Of(s string) uint64 { return Add(0, s) }

// Add returns the hash of s following the texts whose hash is sum. It is never
// zero. The order of the texts counts, and so does where each one ends.
func Add(sum uint64, s string) uint64 {
	sum = mix(sum + uint64(len(s)))
	for ; len(s) >= 8; s = s[8:] {
		sum = mix(sum ^ binary.LittleEndian.Uint64([]byte(s[:8])))
	}
	return max(mix(sum^bigEndian(s)), 1)
}

// bigEndian returns up to seven bytes as one number. It reads parts of s that overlap,
// since a loop over the bytes would take longer than the rest of a short text's hash.
func bigEndian(s string) uint64 {
	switch n := len(s); {
	case n >= 4:
		head, tail := binary.BigEndian.Uint32([]byte(s[:4])), binary.BigEndian.Uint32([]byte(s[n-4:]))
		return uint64(head)<<(8*uint(n-4)) | uint64(tail)
	case n >= 2:
		head, tail := binary.BigEndian.Uint16([]byte(s[:2])), binary.BigEndian.Uint16([]byte(s[n-2:]))
		return uint64(head)<<(8*uint(n-2)) | uint64(tail)
	case n == 1:
		return uint64(s[0])
	}
	return 0
}

// mix folds the two halves of a 128-bit product together.
func mix(x uint64) uint64 {
	high, low := bits.Mul64(x^offset, multiplier)
	return high ^ low
}
