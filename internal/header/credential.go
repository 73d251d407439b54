package header

import (
	"net/http"
	"strings"

	"github.com/sluice/sluice/internal/digest"
)

// signerParams name the signer in an Authorization header that is signed afresh
// for each call: AWS and Azure, OAuth 1, HTTP signatures, Digest, Hawk, Akamai.
var signerParams = [...]string{"Credential", "oauth_consumer_key", "oauth_token", "keyId", "username", "id", "client_token"}

// Credential returns a hash of what says who sends a request, or zero if nothing
// does. That is the part of Authorization that stays the same from call to call,
// and the headers, cookies and query parameters that are named like credentials.
// Their order does not count. The hash is the same in every process and release.
func Credential(h http.Header, rawQuery string) (sum uint64) {
	for key, lines := range h {
		switch {
		case !mayNameCredential(key):
		case sameName(key, "Cookie"):
			sum += credentialPairs(lines, ";")
		default:
			sum += credentialPart(key, firstLine(lines, maxCredentialBytes))
		}
	}
	if rawQuery == "" {
		return sum
	}
	return sum + credentialPairs([]string{rawQuery}, "&")
}

// credentialPairs sums the credentials in lists of name=value.
func credentialPairs(lines []string, separator string) (sum uint64) {
	room := maxCredentialBytes
	for _, line := range lines {
		room -= max(len(line), 1)
		if room < 0 {
			return 0
		}
		for line != "" {
			var pair string
			pair, line, _ = strings.Cut(line, separator)
			key, value, _ := strings.Cut(pair, "=")
			if mayNameCredential(key) {
				sum += credentialPart(key, value)
			}
		}
	}
	return sum
}

// credentialPart returns the hash of a named value, or zero if it is no credential.
// The name counts too, or account 1 of tenant 2 would be account 2 of tenant 1.
func credentialPart(key, value string) uint64 {
	if value == "" {
		return 0
	}
	if sameName(key, "Authorization") {
		return signer(value)
	}
	var room [maxNameBytes]byte
	plain := string(appendPlain(room[:0], key))
	switch {
	case !namesCredential(plain):
		return 0
	case strings.HasSuffix(plain, "authorization"):
		return digest.Add(signer(value), plain)
	case strings.HasSuffix(plain, "credential"):
		value = keyID(value)
	}
	return digest.Add(digest.Of(plain), value)
}

// keyID drops the date and the region that follow the key in a SigV4 credential.
// A presigned URL has the slash between them escaped.
func keyID(credential string) string {
	if i := strings.IndexAny(credential, "/&%"); i >= 0 {
		return credential[:i]
	}
	return credential
}

func signer(authorization string) (sum uint64) {
	scheme, rest, _ := strings.Cut(authorization, " ")
	switch scheme {
	case "Bearer", "Basic", "token":
		return digest.Of(rest)
	case "AWS", "SharedKey", "SharedKeyLite": // account:signature
		account, _, _ := strings.Cut(rest, ":")
		return digest.Of(account)
	}
	for n := 0; rest != "" && n < maxMembers; n++ {
		var pair string
		pair, rest = cut(rest, ',')
		key, value, _ := cutPair(pair)
		if key == "Credential" {
			value = keyID(value)
		}
		for _, p := range signerParams {
			if key == p {
				sum += digest.Of(value)
			}
		}
	}
	if sum == 0 {
		return digest.Of(authorization)
	}
	return sum
}
