package scenario

import (
	"fmt"
	"net/http"
)

// A credential writes into a request who is calling.
type credential func(*http.Request, *call)

// token returns the nth opaque value of a kind.
func token(kind string, n int) string {
	return fmt.Sprintf("%s_%016x", kind, uint64(n+1)*0x9e3779b97f4a7c15)
}

func bearer(req *http.Request, c *call) {
	req.Header.Set("Authorization", "Bearer "+token("sk", c.user))
}

func inHeader(name string) credential {
	return func(req *http.Request, c *call) { req.Header.Set(name, token("sk", c.user)) }
}

func inCookie(name string) credential {
	return func(req *http.Request, c *call) { req.AddCookie(&http.Cookie{Name: name, Value: token("sk", c.user)}) }
}

func inQuery(name string) credential {
	return func(req *http.Request, c *call) { addQuery(req, name, token("sk", c.user)) }
}

// cluttered adds values that look like credentials, but are new in each call.
func cluttered(sign credential) credential {
	return func(req *http.Request, c *call) {
		sign(req, c)
		fresh := token("n", c.id)
		for _, name := range []string{"Idempotency-Key", "X-Request-Id", "X-Csrf-Token", "X-Nonce", "X-Signature"} {
			req.Header.Set(name, fresh)
		}
		req.AddCookie(&http.Cookie{Name: "csrftoken", Value: fresh})
		addQuery(req, "page_token", fresh)
	}
}

func addQuery(req *http.Request, name, value string) {
	query := req.URL.Query()
	query.Set(name, value)
	req.URL.RawQuery = query.Encode()
}
