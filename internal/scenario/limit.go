package scenario

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/transport/transporttest"
)

// An algorithm is a way to allow size calls in a period.
type algorithm func(size int, period time.Duration) transporttest.Limit

var (
	fixedWindow   algorithm = transporttest.FixedWindow
	slidingWindow algorithm = transporttest.SlidingWindow
)

func bucket(size int, period time.Duration) transporttest.Limit {
	return transporttest.Bucket(size, period, size)
}

// A limit is an allowance that a provider counts.
type limit struct {
	algorithm  algorithm
	size       int
	period     time.Duration
	per        func(*call) string // Calls with the same result share an allowance. Nil means that all do.
	spent      int                // by others, just before the first call
	hint       bool               // Its 429s carry Retry-After.
	headers    headers            // Nil means none.
	unenforced bool               // It is counted and published, but refuses nothing.
}

func perUser(c *call) string     { return strconv.Itoa(c.user) }
func perResource(c *call) string { return c.target }

// perEndpoint drops the id that withID added.
func perEndpoint(c *call) string { return strings.TrimRight(c.target, "/0123456789") }

func (l limit) allowanceOf(c *call) string {
	if l.per == nil {
		return ""
	}
	return l.per(c)
}

// rule returns a rule that counts calls against fresh allowances.
func (l limit) rule() rule {
	counters := map[string]*counter{}
	return func(c *call, a *answer) {
		name := l.allowanceOf(c)
		if counters[name] == nil {
			counters[name] = newCounter(l)
		}
		quota := counters[name].take()
		if l.headers != nil {
			l.headers(a.header, quotatest.State{Now: time.Now(), Size: l.size, Period: l.period, Remaining: quota.Remaining, Reset: quota.Reset})
		}
		switch {
		case quota.RetryAfter == 0 || l.unenforced:
		case l.hint:
			refuse(http.StatusTooManyRequests, quota.RetryAfter)(c, a)
		default:
			bare429(c, a)
		}
	}
}

// A counter is one allowance. It uses a transporttest.Provider for its
// arithmetic, and discards that provider's answers.
type counter struct {
	provider *transporttest.Provider
	quota    transporttest.Quota
}

func newCounter(l limit) *counter {
	c := &counter{}
	c.provider = transporttest.New(transporttest.Config{
		Limit:   l.algorithm(l.size, l.period),
		Headers: func(_ http.Header, q transporttest.Quota) { c.quota = q },
	})
	for range l.spent {
		c.take()
	}
	return c
}

func (c *counter) take() transporttest.Quota {
	c.provider.ServeHTTP(discard{}, &http.Request{URL: &url.URL{}})
	return c.quota
}

type discard http.Header

func (d discard) Header() http.Header       { return http.Header(d) }
func (discard) Write(p []byte) (int, error) { return len(p), nil }
func (discard) WriteHeader(int)             {}

// headers is a way to publish a quota.
type headers func(http.Header, quotatest.State)

var (
	gitHubHeaders headers = quotatest.Named("GitHub").Write
	draft6Headers headers = quotatest.Named("draft 6").Write
	draft7Headers headers = quotatest.Named("draft 7").Write
	openAIHeaders headers = quotatest.Named("OpenAI").Write
)

// resetIn writes the X-RateLimit trio, with the reset as a bare number of units from now.
func resetIn(unit time.Duration) headers {
	return func(h http.Header, s quotatest.State) {
		h.Set("X-RateLimit-Limit", strconv.Itoa(s.Size))
		h.Set("X-RateLimit-Remaining", strconv.Itoa(s.Remaining))
		h.Set("X-RateLimit-Reset", strconv.Itoa(int((s.Reset+unit-1)/unit)))
	}
}

// dockerHeaders give the window's length, and no reset.
func dockerHeaders(h http.Header, s quotatest.State) {
	window := ";w=" + strconv.Itoa(int(s.Period.Seconds()))
	h.Set("RateLimit-Limit", strconv.Itoa(s.Size)+window)
	h.Set("RateLimit-Remaining", strconv.Itoa(s.Remaining)+window)
}

// kongHeaders name a period of the calendar, such as "Hour", and give no reset.
func kongHeaders(period string) headers {
	return func(h http.Header, s quotatest.State) {
		h.Set("X-RateLimit-Limit-"+period, strconv.Itoa(s.Size))
		h.Set("X-RateLimit-Remaining-"+period, strconv.Itoa(s.Remaining))
	}
}

// alwaysSpent says that nothing is left for a whole period, whatever the count.
func alwaysSpent(write headers) headers {
	return func(h http.Header, s quotatest.State) {
		s.Remaining, s.Reset = 0, s.Period
		write(h, s)
	}
}
