//go:build unix

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// A kind is a kind of call. An unsafe one must never be acted on twice.
type kind struct {
	method, path, header string
	body                 bodyKind
	unsafe               bool
}

type bodyKind int

const (
	rewindable bodyKind = iota // it has GetBody; a GET has no body at all
	sized                      // it has a length, and no GetBody
	streamed                   // it has neither
	bodiless
)

var kinds = []kind{
	{method: http.MethodGet, path: "/"},
	{method: http.MethodGet, path: "/slow"},
	{method: http.MethodPut, path: "/"},
	{method: http.MethodPost, path: "/", header: "Idempotency-Key"},
	{method: http.MethodPost, path: "/", unsafe: true},
	{method: http.MethodPut, path: "/", body: streamed, unsafe: true},
	{method: http.MethodPut, path: "/", body: sized},
	{method: http.MethodPost, path: "/", body: sized, unsafe: true},
	{method: http.MethodPost, path: "/", body: bodiless, unsafe: true},
	{method: http.MethodPut, path: "/", header: "If-Match", unsafe: true},
	{method: http.MethodGet, path: "/billed", unsafe: true},
	{method: http.MethodPost, path: "/billed", header: "Idempotency-Key", unsafe: true},
}

// A target is one server, reached through one Transport and one protocol.
type target struct {
	name, url string
	stored    bool // its Transport has a store, and so may call the paid host
	client    *http.Client
}

// A caller makes random calls, one at a time.
type caller struct {
	*rand.Rand
	origin  *origin
	targets []target

	outcomes map[string]int
	wrong    []string
	longest  time.Duration
}

// think returns the least time between a caller's calls, which bounds the ledger. A quick run
// has to hurry to meet every outcome.
func think() time.Duration {
	if timed() {
		return 300 * ms
	}
	return 40 * ms
}

// run makes the calls with numbers in [first, end), until it is refused by Shutdown.
func (c *caller) run(first, end int) {
	for id := first; id < end; id++ {
		start := time.Now()
		outcome := c.call(id)
		c.outcomes[outcome]++
		if c.longest = max(c.longest, time.Since(start)); outcome == closed {
			return
		}
		time.Sleep(think())
	}
}

func pick[T any](r *rand.Rand, from []T) T { return from[r.IntN(len(from))] }

func (c *caller) oneIn(n int) bool { return c.IntN(n) == 0 }

// context returns random settings for a call. Most have no deadline, so a lost wake-up would hang.
func (c *caller) context(id int) (context.Context, context.CancelFunc) {
	ctx := queue.WithPriority(context.Background(), pick(c.Rand, []queue.Priority{queue.Low, queue.Normal, queue.High}))
	ctx = queue.WithUnits(ctx, "cents", cents(id))
	ctx = queue.WithUnits(queue.WithTenant(ctx, strconv.Itoa(id%1000)), "tokens", c.IntN(20))
	if c.oneIn(10) {
		ctx = transport.WithKey(ctx, strconv.Itoa(id)) // never seen again, so its queue must go
	}
	soon := time.Duration(c.IntN(30_000)) * time.Microsecond
	switch c.IntN(12) {
	case 0:
		return context.WithTimeout(ctx, soon)
	case 1:
		ctx, cancel := context.WithCancel(ctx)
		time.AfterFunc(soon, cancel)
		return ctx, cancel
	case 2:
		ctx = queue.WithMaxWait(ctx, queue.NoWait)
	}
	return context.WithCancel(ctx)
}

func (k kind) request(ctx context.Context, url, id string) *http.Request {
	var body io.Reader
	if k.method != http.MethodGet && k.body != bodiless {
		body = strings.NewReader(id)
	}
	req, err := http.NewRequestWithContext(ctx, k.method, url+k.path+"?"+id, body)
	if err != nil {
		panic(err)
	}
	switch k.body {
	case sized:
		req.GetBody = nil
	case streamed:
		req.GetBody, req.ContentLength = nil, -1
	default:
	}
	if k.header != "" {
		req.Header.Set(k.header, id)
	}
	return req
}

// The outcomes of a call, other than a success, which is named for its target.
const (
	closed    = "refused: shut down"
	capSpent  = "refused: cap spent"
	refused   = "refused"
	hungUp    = "hung up"
	failed    = "failed"
	broken    = "body broke off"
	abandoned = "body left unread"
	badStatus = "bad status"
)

// aimAt turns a call into one that spends b: at once, or after a redirect from a host with no cap.
func (c *caller) aimAt(b *budget, k kind, to target) (kind, target) {
	if k.path == "/billed" {
		k.unsafe = false // the paid host has no such route
	}
	k.path = b.path
	if c.oneIn(2) {
		to.name, to.url = "paid", c.origin.paid.url
		return k, to
	}
	status := pick(c.Rand, []int{http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect})
	if status < http.StatusTemporaryRedirect {
		k.unsafe = false // the hop that does the work is a GET
	}
	k.path = movedPath + strconv.Itoa(status) + b.path
	return k, to
}

// call makes one call, enters it in the ledger, and returns its outcome.
func (c *caller) call(id int) string {
	ctx, cancel := c.context(id)
	defer cancel()
	k, to, e := pick(c.Rand, kinds), pick(c.Rand, c.targets), &c.origin.ledger[id]
	var paidFrom *budget
	if paid := c.origin.paid; to.stored && c.oneIn(2) && paid.open.TryRLock() {
		defer paid.open.RUnlock()
		paidFrom = pick(c.Rand, paid.budgets)
		k, to = c.aimAt(paidFrom, k, to)
	}
	e.unsafe = k.unsafe
	if !c.oneIn(3) { // untracked calls take another path
		var receipt *queue.Receipt
		ctx, receipt = queue.Track(ctx)
		defer func() {
			e.notSent = !receipt.MaybeSent()
			receipt.Settle("tokens", c.IntN(20))
		}()
	}

	resp, err := to.client.Do(k.request(ctx, to.url, strconv.Itoa(id)))
	switch {
	case errors.Is(err, queue.ErrClosed):
		return closed
	case isSpentCap(err):
		paidFrom.refusals.Add(1)
		return capSpent
	case errors.As(err, new(*queue.Error)):
		return refused
	case err != nil && ctx.Err() != nil:
		return hungUp
	case err != nil:
		return failed
	}
	if e.received = resp.StatusCode == http.StatusOK; c.oneIn(20) {
		return abandoned // the end of its context must free its slot and connection
	}
	defer resp.Body.Close()
	switch body, err := io.ReadAll(resp.Body); {
	case err != nil:
		return broken
	case !e.received:
		return badStatus
	case string(body) != strconv.Itoa(id):
		c.wrong = append(c.wrong, fmt.Sprintf("call %d to %s got %q", id, to.name, body))
	}
	return to.name + " " + resp.Proto
}
