package scenario

import (
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// An answer is what the provider is about to say. It starts as a plain 200.
type answer struct {
	status  int
	header  http.Header
	latency time.Duration
	err     error // if set, it is returned in place of the answer
}

// A rule is one thing that a provider does with an attempt as it arrives.
type rule func(*call, *answer)

// A provider answers by its run's rules, in order, until one of them refuses.
type provider struct{ *run }

func (p provider) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	a := p.arrive(callOf(req))
	timer := time.NewTimer(a.latency)
	defer timer.Stop()
	select {
	case <-timer.C:
		if a.err != nil {
			return nil, a.err
		}
		return &http.Response{StatusCode: a.status, Header: a.header, Body: http.NoBody, Request: req}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p provider) arrive(c *call) *answer {
	p.mu.Lock()
	defer p.mu.Unlock()
	a := &answer{
		status:  http.StatusOK,
		header:  http.Header{"Date": {time.Now().UTC().Format(http.TimeFormat)}},
		latency: time.Duration(float64(p.Latency) * (0.8 + 0.4*p.latencies.Float64())),
	}
	for _, apply := range p.rules {
		apply(c, a)
		if a.status != http.StatusOK {
			break
		}
	}
	c.attempts = append(c.attempts, attempt{sent: p.now(), answered: p.now() + a.latency, status: a.status})
	return a
}

// provide sets the provider's rules. With none, it accepts every call.
func (r *run) provide(rules ...rule) { r.rules = rules }

// only applies a rule to the calls that match.
func only(match func(*call) bool, apply rule) rule {
	return func(c *call, a *answer) {
		if match(c) {
			apply(c, a)
		}
	}
}

func under(prefix string) func(*call) bool {
	return func(c *call) bool { return strings.HasPrefix(c.target, prefix) }
}

func usersBelow(n int) func(*call) bool { return func(c *call) bool { return c.user < n } }

func isDoomed(c *call) bool { return c.role == doomed }

// refuse answers every call with a status. A hint of zero sends no Retry-After.
func refuse(status int, hint time.Duration) rule {
	return func(_ *call, a *answer) {
		a.status = status
		if hint > 0 {
			a.header.Set("Retry-After", strconv.Itoa(int((hint+time.Second-1)/time.Second)))
		}
	}
}

var bare429 = refuse(http.StatusTooManyRequests, 0)

// during applies a rule from one time in the run until another.
func (r *run) during(from, until time.Duration, apply rule) rule {
	return only(func(*call) bool { return from <= r.now() && r.now() < until }, apply)
}

// ban answers 429 from one time until another, with what is left as its Retry-After.
func (r *run) ban(from, until time.Duration) rule {
	return r.during(from, until, func(c *call, a *answer) { refuse(http.StatusTooManyRequests, until-r.now())(c, a) })
}

// noise answers a share of attempts with a bare 429.
func (r *run) noise(share float64) rule {
	return only(func(c *call) bool { return r.unlucky(c, len(c.attempts), share) }, bare429)
}

// unlucky reports whether noise strikes a call's nth attempt. That does not
// depend on when the attempt is made, so every client has the same luck.
func (r *run) unlucky(c *call, n int, share float64) bool {
	return rand.New(rand.NewPCG(r.Seed<<8|uint64(n), uint64(c.id))).Float64() < share
}
