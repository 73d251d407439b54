package header

import "strings"

// A name is judged by how it ends, in lower case and without its punctuation, so
// that X-Api-Key, api_key and apiKey are one name. These lists decide the hashes
// that stores keep: a change makes what was learned about some credentials lapse.
var (
	// credentialNouns end the names of credentials, with or without "id" after them.
	credentialNouns = byLastLetter(
		"token", "key", "secret", "credential", "auth", "authorization", "session", "sess", "tenant", "account",
		"organization", "workspace", "stripecontext", "openaiproject", "userproject",
		"clientid", "appid", "orgid", "accessid", "keypairid", "accountsid", "connectsid",
	)
	// otherUses, just before such a noun, show that it does not say who is calling.
	otherUses = byLastLetter(
		// These are new in each call.
		"idempotency", "idempotence", "idempotent", "dedup", "dedupe", "deduplication", "request", "correlation", "trace",
		"nonce", "signature", "websocket", "verification", "authenticity", "forgery", "captcha", "lock", "upload",
		// These mark a place in a list.
		"page", "paging", "pagination", "next", "prev", "previous", "continuation", "continue", "cursor", "skip", "delta",
		"sync", "resume", "resumption", "scroll", "start", "starting", "end", "last", "after", "before",
		// These name data.
		"sort", "order", "group", "filter", "search", "partition", "row", "range", "hash", "primary", "foreign", "shard",
		"object", "file", "item", "issue", "cache", "surrogate", "routing", "encryption", "encryptioncustomer", "kms",
		// This is for another server.
		"proxy",
	)
)

// mayNameCredential is a quick test, by a name's last three letters, that rules out the usual headers.
func mayNameCredential(name string) bool {
	tail, ok := tailOf(name)
	return !ok || credentialTails[tail]
}

// credentialTails marks the tails of all that namesCredential accepts, and of the header for cookies.
var credentialTails = func() (tails [1 << 10]bool) {
	for _, nouns := range credentialNouns {
		for _, noun := range nouns {
			for _, name := range [...]string{noun, noun + "id", "sid", "cookie"} {
				tail, _ := tailOf(name)
				tails[tail] = true
			}
		}
	}
	return tails
}()

// tailOf returns a hash of a name's last three bytes, and false unless they are all letters.
func tailOf(name string) (tail uint, ok bool) {
	if len(name) < 3 {
		return 0, false
	}
	letter := func(fromEnd int) uint { return uint(name[len(name)-fromEnd]|0x20) - 'a' }
	x, y, z := letter(3), letter(2), letter(1)
	return (x*26*26 + y*26 + z) % (1 << 10), max(x, y, z) < 26
}

// namesCredential reports whether a plain name suggests a token, key, session, tenant or account.
func namesCredential(plain string) bool {
	stem, found := credentialNouns.cut(plain)
	if !found && strings.HasSuffix(plain, "id") {
		stem, found = credentialNouns.cut(plain[:len(plain)-len("id")])
	}
	if !found {
		return plain == "sid" // as an ending it would match "status_id"
	}
	_, otherUse := otherUses.cut(stem)
	// Cosmos DB's session token is a place in a log, and changes with each write.
	return !otherUse && !strings.Contains(stem, "srf") && plain != "xmssessiontoken" // "srf" is CSRF or XSRF
}

// appendPlain appends the letters and digits at the end of a name, in lower case.
func appendPlain(to []byte, name string) []byte {
	for i := max(len(name)-maxNameBytes, 0); i < len(name); i++ {
		if c := name[i]; isDigit(c) || (c|0x20)-'a' < 26 {
			to = append(to, c|0x20)
		}
	}
	return to
}

// endings holds words by their last letter, which rules out most at a glance.
type endings [32][]string

func byLastLetter(words ...string) (e endings) {
	for _, w := range words {
		i := w[len(w)-1] % 32
		e[i] = append(e[i], w)
	}
	return e
}

// cut returns s without the word that ends it, and whether there is one.
func (e *endings) cut(s string) (stem string, found bool) {
	if s == "" {
		return "", false
	}
	for _, w := range e[s[len(s)-1]%32] {
		if strings.HasSuffix(s, w) {
			return s[:len(s)-len(w)], true
		}
	}
	return s, false
}
