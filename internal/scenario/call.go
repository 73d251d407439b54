package scenario

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// A role says what a call is owed.
type role int

const (
	healthy role = iota // It should succeed, and should not wait.
	limited             // It meets a real limit or ban. It should succeed, and may wait.
	doomed              // The provider may never accept it. It is owed nothing.
)

// A request is what a caller asks for.
type request struct {
	role   role
	target string // a method and a path, as in "GET /orders/17"
	user   int
	key    bool // It has an Idempotency-Key.
}

// same returns a source of calls that are all alike.
func same(req request) func(int) request { return func(int) request { return req } }

// withID appends the ith id to a target.
func withID(target string, i int) string { return target + "/" + strconv.Itoa(1000+i) }

// collections are the names of a dozen endpoints.
var collections = []string{
	"orders", "customers", "invoices", "products", "refunds", "payouts",
	"events", "files", "prices", "coupons", "disputes", "transfers",
}

// nthEndpoint returns a target for one of the first n collections, taking them in turn.
func nthEndpoint(i, n int) string { return "GET /v1/" + collections[i%n] }

// callKey finds a call in its request's context, which every client passes on.
type callKey struct{}

func callOf(req *http.Request) *call { return req.Context().Value(callKey{}).(*call) }

// A call is a request and what became of it.
type call struct {
	request
	id         int
	start, end time.Duration
	attempts   []attempt
	status     int // zero if it ended with err
	err        error
}

// An attempt is one arrival at the provider.
type attempt struct {
	sent, answered time.Duration
	status         int
}

func (a attempt) throttled() bool { return a.status != http.StatusOK }

func (c *call) build(ctx context.Context, sign credential) *http.Request {
	method, path, _ := strings.Cut(c.target, " ")
	req, err := http.NewRequestWithContext(ctx, method, "https://api.example.com"+path, nil)
	if err != nil {
		panic(err) // The scenario is wrong.
	}
	if c.key {
		req.Header.Set("Idempotency-Key", token("idem", c.id))
	}
	sign(req, c)
	return req
}

func (c *call) served() bool { return c.status == http.StatusOK }

// forever is the wait of a call that was never sent.
const forever = time.Duration(math.MaxInt64)

func (c *call) wait() time.Duration {
	if len(c.attempts) == 0 {
		return forever
	}
	return c.attempts[0].sent - c.start
}

func (c *call) String() string {
	outcome := strconv.Itoa(c.status)
	if c.err != nil {
		outcome = c.err.Error()
	}
	return fmt.Sprintf("%s by user %d at %v, %d attempts in %v: %s",
		c.target, c.user, c.start.Round(time.Millisecond), len(c.attempts), (c.end - c.start).Round(time.Millisecond), outcome)
}
