// Package preset describes known providers as plain [transport.Host] values:
//
//	transport.Config{Hosts: map[string]transport.Host{"api.stripe.com": preset.Stripe()}}
//
// A preset knows how its provider says "slow down", whose allowance a call
// spends, and which calls are safe to repeat. It sets only the limits that the
// provider publishes for every account, and leaves the rest to be learned. Each
// call returns a fresh value, which is yours to amend.
//
// Presets that split a host by credential must see the credential, so add it to
// a request before Sluice, not in Config.Base. Their keys hold only a digest of
// it. Where several credentials share one allowance, or one is rotated often,
// name the allowance with [transport.WithKey].
//
// Some presets read the request's body. They do so through GetBody, in bounded
// memory and no further than 64 MiB. If a request has no GetBody, they can read its
// body only if the transport keeps a copy, as it does for a known length of up to
// 1 MiB. A body that they cannot read is given a cautious estimate of its units.
package preset

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/transport"
)

// keyOf returns the key for a named allowance of the given credentials. Users'
// KeyLimit funcs see keys, so the credentials are hashed. The hash has no seed, since
// every process that shares a Store must arrive at the same key.
func keyOf(name string, credentials ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(credentials, "\n")))
	return name + " " + hex.EncodeToString(sum[:12])
}

// token returns the Authorization header less its scheme, which clients spell
// differently for one credential.
func token(req *http.Request) string {
	value := req.Header.Get("Authorization")
	return value[strings.IndexByte(value, ' ')+1:]
}

// status returns the answer's status, or 0 if the attempt got none.
func status(a *transport.Answer) int {
	if a.Response == nil {
		return 0
	}
	return a.Response.StatusCode
}

// peekJSON returns as much of the answer's body as fits T. A body that is not
// JSON, or is too long to peek at, gives the zero T, and so the default verdict.
func peekJSON[T any](a *transport.Answer) (body T) {
	_ = json.Unmarshal(a.Peek(), &body)
	return body
}

// turnedAway is the verdict on a call that the provider did nothing with, and
// will take later.
func turnedAway(slow transport.Scope, after time.Duration) transport.Verdict {
	return transport.Verdict{Retry: true, Rejected: true, Slow: slow, After: after}
}
