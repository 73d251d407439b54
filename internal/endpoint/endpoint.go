// Package endpoint tells which paths are the same kind of call, by blanking their ids.
//
// A segment of a path is an id if it is an e-mail address, has a character that
// no API puts in its own names, or has a word that looks generated. A word with
// a digit looks generated unless it is a version or a well-known term. A word of
// letters does if it is long, and is all hex or changes case at random.
// A plain name, such as a user's, cannot be told from a word and is kept.
package endpoint

import (
	"strings"

	"github.com/sluice/sluice/internal/digest"
)

// blank stands for an id. No segment can be equal to it.
const blank = "/"

// Hash returns the hash of a path whose ids are blanked, following a method whose hash is given.
// It is never zero.
//
// family is the same for paths that differ only in names, such as "/repos/alice/stats" and
// "/repos/bob/stats". It takes in their length, and their segments up to the first that says
// what they are about.
//
// parent is the hash of all the ids but the last, such as the account in "/accounts/17/items/4".
// It is zero if there are none.
func Hash(method uint64, path string) (endpoint, family, parent uint64) {
	endpoint, path = method, strings.Trim(path, "/")
	hasTopic, lastID := false, ""
	for slashes := uint64(0); ; slashes++ {
		segment, holds := firstSegment(path)
		name, verb := segment, ""
		if holds&colon != 0 {
			name, verb = cutVerb(segment)
		}
		// Most segments are a word in lower case or a number, and need no closer look.
		isWord := holds&^hexLetter == laterLetter
		isBlank := holds == digit || !isWord && isID(name)
		if isBlank && lastID != "" {
			parent = digest.Add(parent, lastID)
		}
		if isBlank {
			lastID, name = name, blank
		}
		endpoint = digest.Add(endpoint, name)
		if verb != "" {
			endpoint, isBlank = digest.Add(endpoint, verb), isID(segment)
		}
		if !hasTopic && !isBlank {
			family, hasTopic = digest.Add(family, segment), segment != "api" && !isVersion(segment)
		}
		if len(segment) == len(path) {
			return endpoint, family + slashes, parent
		}
		path = path[len(segment)+1:]
	}
}

// The kinds of byte, as bits.
const (
	hexLetter   = 1 << iota // a to f
	laterLetter             // g to z
	digit
	colon
	otherByte
)

var kindOf = func() (kinds [256]uint8) {
	for c := range kinds {
		switch {
		case isLower(byte(c)) && c <= 'f':
			kinds[c] = hexLetter
		case isLower(byte(c)):
			kinds[c] = laterLetter
		case isDigit(byte(c)):
			kinds[c] = digit
		case c == ':':
			kinds[c] = colon
		default:
			kinds[c] = otherByte
		}
	}
	return kinds
}()

// firstSegment returns path up to its first slash, and the kinds of byte that this holds.
func firstSegment(path string) (segment string, holds uint8) {
	end := 0
	for ; end < len(path) && path[end] != '/'; end++ {
		holds |= kindOf[path[end]]
	}
	return path[:end], holds
}

// cutVerb splits off a custom method, as in Google's "/operations/123:cancel".
func cutVerb(segment string) (name, verb string) {
	i := strings.LastIndexByte(segment, ':')
	if i < 0 || isID(segment[i:]) {
		return segment, ""
	}
	return segment[:i], segment[i:]
}

func isID(segment string) bool {
	if isVersion(segment) {
		return false
	}
	start := 0
	for i := range len(segment) {
		c := segment[i]
		if isLower(c) || isUpper(c) || isDigit(c) {
			continue
		}
		isAddress := c == '@' && i > 0 // but "@me" is a word
		if isAddress || c <= ' ' || c == '%' || c > '~' || isGenerated(segment, start, i) {
			return true
		}
		start = i + 1
	}
	return isGenerated(segment, start, len(segment))
}

// isGenerated reports whether the word segment[start:end] looks made by a machine.
func isGenerated(segment string, start, end int) bool {
	word := segment[start:end]
	humps, vowels, hex := 0, 0, true
	for i := range len(word) {
		c := word[i]
		if isDigit(c) {
			return !isTerm(word, i)
		}
		if i > 0 && isUpper(c) && !isUpper(word[i-1]) {
			humps++
		}
		switch c | 0x20 {
		case 'a', 'e', 'i', 'o', 'u':
			vowels++
		}
		hex = hex && c|0x20 <= 'f'
	}
	const shortest = 8 // a shorter run of letters may well be a word, such as "facade" or "getById"
	if len(word) < shortest {
		return false
	}
	// Camel case and random letters both have humps, but random letters have few vowels.
	// After a prefix such as "cus_" one hump is enough, since snake case has none.
	prefixed := start > 0 && segment[start-1] == '_'
	return hex || prefixed && humps > 0 || humps >= 3 && 4*vowels < len(word)
}

// isTerm reports whether a word, whose first digit is at the given index, is part
// of an API's vocabulary.
func isTerm(word string, firstDigit int) bool {
	switch word {
	case "oauth1", "oauth2", "OAuth2", "saml2", "s3", "ec2", "r2", "d1", "k8s", "route53", "2fa", "3ds", "3ds2", "3d",
		"i18n", "l10n", "b2b", "b2c", "p2p", "x509", "md5", "sha1", "sha256", "sha512", "base64", "utf8", "ipv4", "ipv6",
		"http2", "web3", "mp3", "mp4", "m3u8":
		return true
	}
	// A version may end a name, as in "listObjectsV2".
	endsName := firstDigit == len(word)-1 && firstDigit > 1 && word[firstDigit-1] == 'V' && !isID(word[:firstDigit-1])
	return endsName || isVersion(word)
}

// isVersion reports whether s is like v1, v2.1, v2beta or v1p1alpha2.
func isVersion(s string) bool {
	if len(s) < 2 || s[0]|0x20 != 'v' || !isDigit(s[1]) {
		return false
	}
	const longest = len("1p1.10")
	number, end := 1, len(s)
	for number < end && (isDigit(s[number]) || s[number] == '.' || s[number] == 'p') {
		number++
	}
	if number-1 > longest {
		return false
	}
	for end > number && isDigit(s[end-1]) {
		end--
	}
	switch s[number:end] {
	case "", "alpha", "beta", "rc":
		return true
	}
	return false
}

func isDigit(c byte) bool { return c-'0' <= 9 }
func isLower(c byte) bool { return c-'a' < 26 }
func isUpper(c byte) bool { return c-'A' < 26 }
