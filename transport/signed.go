package transport

import (
	"net/http"
	"slices"
	"strings"
)

// timedSchemes start an Authorization header whose signature covers the time.
var timedSchemes = [...]string{
	"AWS4-", "AWS ", "AWS3", "GOOG4-", "GOOG1 ", "SharedKey", // AWS, Google Cloud Storage, Azure Storage
	"OSS ", "OSS4-", "ACS3-", "TC3-", "SDK-HMAC-", // Alibaba, Tencent, Huawei
	"EG1-", "Hawk ", "HMAC", "Signature ", "DPoP ", // Akamai, and schemes of no one vendor
	"type%3Dmaster", // Cosmos DB
}

// signatureNames end the names of headers and query parameters that hold a signature.
// They cover presigned URLs, OAuth 1 in a query, HTTP message signatures and DPoP proofs.
var signatureNames = [...]string{"signature", "-sign", "dpop"}

// signedWithTime reports whether a request arrived with a signature that may expire
// while it waits. Which fields a signature covers cannot always be seen, so a signature
// of an unknown scheme counts. A bearer token does not, since it outlives many calls.
func signedWithTime(req *http.Request) bool {
	for name, values := range req.Header {
		if len(values) == 0 || values[0] == "" {
			continue
		}
		if namesSignature(name) || strings.EqualFold(name, "Authorization") && isTimedAuthorization(values[0]) {
			return true
		}
	}
	for pair := range strings.SplitSeq(req.URL.RawQuery, "&") {
		name, value, _ := strings.Cut(pair, "=")
		if value != "" && (name == "sig" || name == "sign" || namesSignature(name)) { // "sig" is Azure's
			return true
		}
	}
	return false
}

func isTimedAuthorization(value string) bool {
	starts := func(prefix string) bool {
		return len(value) >= len(prefix) && strings.EqualFold(value[:len(prefix)], prefix)
	}
	if starts("OAuth ") { // some providers send a plain OAuth 2 token under this name
		return strings.Contains(value, "oauth_timestamp=")
	}
	return slices.ContainsFunc(timedSchemes[:], starts)
}

func namesSignature(name string) bool {
	return slices.ContainsFunc(signatureNames[:], func(suffix string) bool {
		return len(name) >= len(suffix) && strings.EqualFold(name[len(name)-len(suffix):], suffix)
	})
}
