package transporttest

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"time"
)

// A Rule is a limit on some of a [Provider]'s calls. Its funcs may be nil, and may run
// concurrently. Key and Cost may read the request's body: each of them, and then the
// Handler, gets all of it.
type Rule struct {
	Limit Limit

	// Route is the [http.ServeMux] pattern of the calls that the rule covers, such as
	// "POST /v1/charges" or "/search/". Empty means all calls.
	Route string

	// Key gives each of its results the whole Limit. For a limit on each credential,
	// use transport.KeyByHeader("Authorization").
	Key func(*http.Request) string
	// KeyLimit returns the limit of one key. The zero Limit means the rule's.
	KeyLimit func(key string) Limit

	// Cost returns how much of the limit a call takes, such as its tokens. Nil means 1.
	// A call that costs more than the whole limit is always refused. A negative cost panics.
	Cost func(*http.Request) int

	// Headers is as in [Config], for the calls that the rule covers, and given the rule's quota.
	Headers func(http.Header, Quota)
}

// A rule is a Rule with what has been spent under it.
type rule struct {
	Rule
	route      *http.ServeMux // nil if it covers all calls
	allowances map[string]*allowance
}

// covered marks a match. A ServeMux has handlers of its own for redirects and misses.
type covered struct{ http.Handler }

func newRule(r Rule) *rule {
	made := &rule{Rule: r, allowances: map[string]*allowance{}}
	if r.Route != "" {
		made.route = http.NewServeMux()
		made.route.Handle(r.Route, covered{})
	}
	return made
}

func (r *rule) covers(req *http.Request) bool {
	if r.route == nil {
		return true
	}
	handler, _ := r.route.Handler(req)
	_, matched := handler.(covered)
	return matched
}

// A claim is what one call asks of one allowance.
type claim struct {
	allowance *allowance
	cost      int
	headers   func(http.Header, Quota)
	quota     Quota // as the call's arrival left it
}

// claimsOf returns a call's claims on Config.Limit and on the rules that cover it.
func (p *Provider) claimsOf(req *http.Request) ([]claim, error) {
	claims := []claim{{allowance: &p.allowance, cost: 1, headers: p.cfg.Headers}}
	if len(p.rules) == 0 {
		return claims, nil
	}
	var body bytes.Buffer
	err := copyBody(&body, cmp.Or[io.Reader](req.Body, http.NoBody))
	if err != nil {
		return nil, err
	}
	rewound := func() *http.Request {
		req.Body = io.NopCloser(bytes.NewReader(body.Bytes()))
		return req
	}
	for _, r := range p.rules {
		if !r.covers(req) {
			continue
		}
		key, cost := "", 1
		if r.Key != nil {
			key = r.Key(rewound())
		}
		if r.Cost != nil {
			cost = r.Cost(rewound())
		}
		if cost < 0 {
			panic(fmt.Sprintf("transporttest: a Rule's Cost returned %d; it must not be negative", cost))
		}
		claims = append(claims, claim{allowance: p.allowanceOf(r, key), cost: cost, headers: r.Headers})
	}
	rewound()
	return claims, nil
}

// allowanceOf returns a key's allowance under a rule, which starts unspent.
func (p *Provider) allowanceOf(r *rule, key string) *allowance {
	limit := r.Limit
	if r.KeyLimit != nil {
		limit = cmp.Or(r.KeyLimit(key), limit)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.allowances[key] == nil {
		r.allowances[key] = new(allowance)
	}
	r.allowances[key].change(time.Now(), limit)
	return r.allowances[key]
}
