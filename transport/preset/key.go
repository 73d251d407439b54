package preset

import (
	"crypto/sha256"
	"encoding/hex"
	"hash/maphash"
	"net/http"
	"strings"
	"sync/atomic"
)

// keyOf returns the key for a named allowance of the given credentials. Users'
// KeyLimit funcs see keys, so the credentials are hashed. The hash has no seed, since
// every process that shares a Store must arrive at the same key.
func keyOf(name string, credentials ...string) string {
	low, high := uint64(len(credentials)), uint64(len(credentials))
	for _, c := range credentials {
		const shift = 31 // any odd factor makes their order count
		low, high = low*shift, high*shift
		if c != "" { // an account or a workspace is usually absent
			low, high = low+maphash.String(seeds[0], c), high+maphash.String(seeds[1], c)
		}
	}
	mark := fingerprint{low, high}
	slot := &recentKeys[(mark.low^maphash.String(seeds[0], name))%uint64(len(recentKeys))]
	recent := slot.Load()
	if recent != nil && recent.mark == mark && recent.key[:len(recent.key)-keySuffix] == name {
		return recent.key
	}
	sum := sha256.Sum256([]byte(strings.Join(credentials, "\n")))
	var digits [2 * digestBytes]byte
	hex.Encode(digits[:], sum[:digestBytes])
	key := name + " " + string(digits[:])
	if len(name) <= maxField {
		slot.Store(&recentKey{mark, key})
	}
	return key
}

const (
	digestBytes = 12
	keySuffix   = len(" ") + 2*digestBytes
)

// recentKeys spares most calls SHA-256 and an allocation. It knows credentials by a quick
// hash, so that it holds no secret.
var (
	recentKeys [1024]atomic.Pointer[recentKey]
	seeds      = [...]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
)

type recentKey struct {
	mark fingerprint
	key  string
}

// A fingerprint is wider than the digest in a key, so the cache confuses no more credentials than keys do.
type fingerprint struct{ low, high uint64 }

// headerOf is Header.Get for a name that is in canonical form, which Get takes time to check.
func headerOf(req *http.Request, name string) string {
	if values := req.Header[name]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// token returns the Authorization header less its scheme, which clients spell
// differently for one credential.
func token(req *http.Request) string {
	_, secret := authorization(req)
	return secret
}

// authorization splits the Authorization header after its first space.
func authorization(req *http.Request) (scheme, secret string) {
	value := headerOf(req, "Authorization")
	i := strings.IndexByte(value, ' ') + 1
	return value[:i], value[i:]
}
