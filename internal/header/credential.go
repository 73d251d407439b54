package header

import (
	"net/http"
	"strings"
)

// credentialSuffixes end the names of headers that say whose allowance a call
// spends. "Key" and "Token" alone would match Idempotency-Key and X-Csrf-Token.
var credentialSuffixes = [...]string{
	"Api-Key", "Apikey", "Api-Token", "Access-Token", "Auth-Token", "Auth-Key", "Private-Token",
	"Subscription-Key", "Stripe-Account", "Stripe-Context", "Openai-Organization", "Openai-Project",
}

// signerParams name the signer in an Authorization header that is signed afresh
// for each call: AWS and Azure, OAuth 1, HTTP signatures, Digest, Hawk, Akamai.
var signerParams = [...]string{"Credential", "oauth_consumer_key", "oauth_token", "keyId", "username", "id", "client_token"}

// Credential returns a hash of the part of a request's credential that stays the
// same from call to call, or zero if it has none. The hash is seeded afresh in
// each process, and so gives nothing away.
func Credential(h http.Header) (sum uint64) {
	for key, lines := range h {
		value := firstLine(lines, maxCredentialBytes)
		if value == "" {
			continue
		}
		if sameName(key, "Authorization") {
			sum += signer(value)
			continue
		}
		for _, suffix := range credentialSuffixes {
			if n := len(key) - len(suffix); n >= 0 && sameName(key[n:], suffix) {
				sum += hash(value)
				break
			}
		}
	}
	return sum
}

func signer(authorization string) (sum uint64) {
	scheme, rest, _ := strings.Cut(authorization, " ")
	switch scheme {
	case "Bearer", "Basic", "token":
		return hash(rest)
	case "AWS", "SharedKey", "SharedKeyLite": // account:signature
		account, _, _ := strings.Cut(rest, ":")
		return hash(account)
	}
	for n := 0; rest != "" && n < maxMembers; n++ {
		var pair string
		pair, rest = cut(rest, ',')
		key, value, _ := cutPair(pair)
		if i := strings.IndexAny(value, "/&"); i >= 0 && key == "Credential" {
			value = value[:i] // the date and the region follow
		}
		for _, p := range signerParams {
			if key == p {
				sum += hash(value)
			}
		}
	}
	if sum == 0 {
		return hash(authorization)
	}
	return sum
}
