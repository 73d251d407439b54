package preset_test

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

const (
	ms  = time.Millisecond
	sec = time.Second
	// pause is the backoff in these tests, which has no jitter.
	pause = 250 * ms
)

// A reply is what the provider answers. Status 0 drops the connection.
type reply struct {
	status  int
	body    string
	headers []string // "Name: value"
}

func answer(status int, body string, headers ...string) reply { return reply{status, body, headers} }

var (
	ok   = answer(200, "{}")
	lost = reply{}
)

// A call is a request: "POST /path", a body and headers.
type call struct {
	target, body string
	headers      []string
}

func ask(target, body string, headers ...string) call { return call{target, body, headers} }

func header(lines []string) http.Header {
	h := http.Header{}
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		h.Add(name, value)
	}
	return h
}

func (c call) request(ctx context.Context) *http.Request {
	method, path, _ := strings.Cut(c.target, " ")
	req, err := http.NewRequestWithContext(ctx, method, "https://provider.test"+path, strings.NewReader(c.body))
	if err != nil {
		panic(err)
	}
	req.Header = header(c.headers)
	return req
}

// A rig is a preset in front of an in-memory provider, which gives its replies in
// turn and then says 200.
type rig struct {
	*transport.Transport
	t     *testing.T
	start time.Time

	mu       sync.Mutex
	replies  []reply
	arrivals []time.Duration
	bodies   []string
}

func newRig(t *testing.T, h transport.Host, replies ...reply) *rig {
	r := &rig{t: t, start: time.Now(), replies: replies}
	h.Backoff = func() backoff.BackOff { return backoff.NewConstantBackOff(pause) }
	var err error
	r.Transport, err = transport.New(transport.Config{Base: base(r.serve), Hosts: map[string]transport.Host{"provider.test": h}})
	require.NoError(t, err)
	return r
}

type base func(*http.Request) (*http.Response, error)

func (b base) RoundTrip(req *http.Request) (*http.Response, error) { return b(req) }

func (r *rig) serve(req *http.Request) (*http.Response, error) {
	body, err := io.ReadAll(req.Body)
	assert.NoError(r.t, err)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.arrivals, r.bodies = append(r.arrivals, time.Since(r.start)), append(r.bodies, string(body))
	next := ok
	if len(r.replies) > 0 {
		next, r.replies = r.replies[0], r.replies[1:]
	}
	if next.status == 0 {
		return nil, io.ErrUnexpectedEOF
	}
	return &http.Response{StatusCode: next.status, Header: header(next.headers), Body: io.NopCloser(strings.NewReader(next.body))}, nil
}

// do makes a call. An error comes back as lost.
func (r *rig) do(ctx context.Context, c call) reply {
	resp, err := r.RoundTrip(c.request(ctx))
	if err != nil {
		return lost
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	assert.NoError(r.t, err)
	return answer(resp.StatusCode, string(body))
}

// wait makes a call that must succeed, and returns how long that took.
func (r *rig) wait(c call) time.Duration {
	began := time.Now()
	assert.Equal(r.t, 200, r.do(queue.WithMaxWait(r.t.Context(), queue.Forever), c).status, c.target)
	return time.Since(began)
}

// burst makes n calls at once, and returns how long they took.
func (r *rig) burst(n int, nth func(int) call) time.Duration {
	began := time.Now()
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { r.wait(nth(i)) })
	}
	wg.Wait()
	return time.Since(began)
}

// once makes a call that is not retried, so that others can meet what it leaves behind.
func (r *rig) once(c call) { r.do(queue.WithMaxWait(r.t.Context(), queue.NoWait), c) }

func (r *rig) stats() queue.Stats { return r.Stats()["provider.test"] }

// An exchange is one call, and all that becomes of it.
type exchange struct {
	name     string
	call     call
	replies  []reply         // the caller gets the last
	attempts []time.Duration // when each arrives
	unsent   bool            // MaybeSent is false
	slows    bool            // the queue is told to slow down
}

func at(times ...time.Duration) []time.Duration { return times }

// gzipped returns e as it goes for a caller who has set Accept-Encoding.
func (e exchange) gzipped(t *testing.T) exchange {
	e.name += ", gzipped"
	e.replies = slices.Clone(e.replies)
	for i, r := range e.replies {
		if r.status == 0 {
			continue
		}
		var body strings.Builder
		w := gzip.NewWriter(&body)
		_, err := io.WriteString(w, r.body)
		require.NoError(t, errors.Join(err, w.Close()))
		e.replies[i] = answer(r.status, body.String(), append(slices.Clone(r.headers), "Content-Encoding: gzip")...)
	}
	return e
}

// play runs each exchange twice: with plain answers, and with compressed ones.
func play(t *testing.T, host func() transport.Host, plain []exchange) {
	var exchanges []exchange
	for _, e := range plain {
		exchanges = append(exchanges, e, e.gzipped(t))
	}
	for _, e := range exchanges {
		bubble(t, e.name, func(t *testing.T) {
			h := host()
			h.NoLearning = true // so that only the preset decides the times
			r := newRig(t, h, e.replies...)
			ctx, receipt := queue.Track(t.Context())
			last := e.replies[len(e.replies)-1]
			assert.Equal(t, answer(last.status, last.body), r.do(ctx, e.call))
			assert.Equal(t, e.attempts, r.arrivals)
			assert.Equal(t, !e.unsent, receipt.MaybeSent(), "MaybeSent")
			assert.Equal(t, e.slows, r.stats().Throttled > 0, "slowed")
			for _, body := range r.bodies {
				assert.Equal(t, e.call.body, body)
			}
		})
	}
}

func bubble(t *testing.T, name string, f func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

var presets = map[string]func() transport.Host{
	"Stripe": preset.Stripe, "StripeSandbox": preset.StripeSandbox, "PayPal": preset.PayPal, "Adyen": preset.Adyen,
	"Square": preset.Square, "GitHub": preset.GitHub, "OpenAI": preset.OpenAI, "Anthropic": preset.Anthropic,
	"Slack": preset.Slack, "Shopify": preset.Shopify, "Nginx": preset.Nginx,
}

func TestEveryPresetKeepsTheDefaultRules(t *testing.T) {
	read, write := ask("GET /things", ""), ask("POST /things", `{"a":1}`)
	for name, host := range presets {
		t.Run(name, func(t *testing.T) {
			play(t, host, []exchange{
				{name: "a hint is obeyed", call: write, replies: []reply{answer(429, "<html>", "Retry-After: 7"), ok}, attempts: at(0, 7*sec), slows: true},
				{name: "a read is repeated", call: read, replies: []reply{lost, answer(502, "[]"), ok}, attempts: at(0, pause, 2*pause)},
				{name: "a lost write is not", call: write, replies: []reply{lost}, attempts: at(0)},
				{name: "nor a failed one", call: write, replies: []reply{answer(500, `{"error":7}`)}, attempts: at(0)},
				{name: "a plain 403 is final", call: read, replies: []reply{answer(403, `{"message":"Forbidden"}`)}, attempts: at(0)},
			})
		})
	}
}

func TestAmendingAPresetLeavesTheNextAlone(t *testing.T) {
	for name, host := range presets {
		if routes := host().Routes; routes != nil {
			clear(routes)
			assert.NotEmpty(t, host().Routes, name)
		}
	}
}

func TestKeysHoldNoSecret(t *testing.T) {
	headers := []string{"Authorization: Bearer SECRET", "X-Api-Key: SECRET", "X-Shopify-Access-Token: SECRET", "Stripe-Account: SECRET"}
	for name, host := range presets {
		if key := host().Key; key != nil {
			assert.NotContains(t, key(ask("POST /services/SECRET?token=SECRET", `{"token":"SECRET"}`, headers...).request(t.Context())), "SECRET", name)
		}
	}
}

func TestEachCredentialHasItsOwnPause(t *testing.T) {
	for _, c := range []struct{ preset, one, same, other string }{
		{"Stripe", "Authorization: Bearer sk_a", "Authorization: Basic c2tfYTo=", "Authorization: Bearer sk_b"},
		{"Stripe", "Stripe-Account: acct_a", "Stripe-Context: acct_a", "Stripe-Account: acct_b"},
		{"StripeSandbox", "Stripe-Account: acct_a", "Stripe-Account: acct_a", "Accept: */*"},
		{"Square", "Authorization: Bearer a", "Authorization: Bearer a", "Authorization: Bearer b"},
		{"GitHub", "Authorization: Bearer a", "Authorization: token a", "Authorization: Bearer b"},
		{"OpenAI", "Authorization: Bearer a", "Authorization: Bearer a", "Authorization: Bearer b"},
		{"OpenAI", "OpenAI-Project: a", "OpenAI-Project: a", "OpenAI-Project: b"},
		{"Anthropic", "X-Api-Key: a", "Authorization: Bearer a", "X-Api-Key: b"},
		{"Anthropic", "Anthropic-Workspace-Id: a", "Anthropic-Workspace-Id: a", "Anthropic-Workspace-Id: b"},
		{"Anthropic", "Anthropic-Workspace-Id: a", "Anthropic-Workspace-Id: a", "Accept: */*"},
		{"Slack", "Authorization: Bearer a", "Authorization: Bearer a", "Authorization: Bearer b"},
		{"Shopify", "X-Shopify-Access-Token: a", "X-Shopify-Access-Token: a", "X-Shopify-Access-Token: b"},
	} {
		bubble(t, c.preset+" "+c.one, func(t *testing.T) {
			r := newRig(t, presets[c.preset](), answer(429, "", "Retry-After: 30"))
			r.once(ask("GET /api/things", "", c.one))
			assert.Zero(t, r.wait(ask("GET /api/things", "", c.other)))
			assert.Equal(t, 30*sec, r.wait(ask("GET /api/things", "", c.same)))
		})
	}
}

func TestKeyLimitsGoByName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := preset.OpenAI()
		h.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"big": throttle.Leaky(1, sec)})
		r := newRig(t, h)
		assert.Equal(t, 2*sec, r.burst(3, func(int) call { return ask("POST /v1/responses", `{"model":"big"}`) }))
		assert.Zero(t, r.burst(3, func(int) call { return ask("POST /v1/responses", `{"model":"bigger"}`) }))
		assert.Equal(t, throttle.Leaky(1, sec), h.KeyLimit("big"), "a key from WithKey")
	})
}

func TestUnreadCallsGetTheTightestLimitOnEachUnit(t *testing.T) {
	type limits = map[string]throttle.Limit
	tokens := func(n, burst int) throttle.Limit { return throttle.Token(n, time.Minute, burst).Of("tokens") }
	calls, cents := throttle.Leaky(1, sec), throttle.Daily(5, time.UTC).Of("cents")
	for name, c := range map[string]struct {
		byName limits
		want   throttle.Limit
	}{
		"of one kind":           {limits{"a": tokens(10, 90), "b": tokens(20, 30)}, tokens(10, 30)},
		"of each unit":          {limits{"a": throttle.All(calls, tokens(10, 10)), "b": cents}, throttle.All(tokens(10, 10), cents)},
		"with the unnamed's":    {limits{"": calls, "a": cents}, throttle.All(calls, cents)},
		"unless they are named": {limits{"(unread)": calls, "a": cents}, calls},
		"or none is on units":   {limits{"a": calls}, throttle.Limit{}},
		"or there is none":      {nil, throttle.Limit{}},
	} {
		assert.Equal(t, c.want.String(), preset.KeyLimits(c.byName)("(unread) abc").String(), name)
	}
}

func TestAProxysErrorPageIsNeverProofThatNothingWasDone(t *testing.T) {
	const page = "<html><head><title>503 Service Temporarily Unavailable</title></head><body><center>nginx</center></body></html>"
	for name, host := range presets {
		for _, status := range []int{500, 502, 503, 504, 529} {
			for _, hint := range []string{"Retry-After: 1", "Server: nginx"} {
				bubble(t, fmt.Sprint(name, status, hint), func(t *testing.T) {
					r := newRig(t, host(), answer(status, page, hint))
					ctx, receipt := queue.Track(t.Context())
					assert.Equal(t, status, r.do(ctx, chat("m", "hi")).status)
					assert.Len(t, r.arrivals, 1)
					assert.True(t, receipt.MaybeSent())
				})
			}
		}
	}
}

// A store holds a cap under its key, so a key that changed would start the cap afresh.
func TestKeysStayAsStoresHaveThem(t *testing.T) {
	const auth = "Authorization: Bearer a"
	for _, c := range []struct {
		preset string
		call   call
		want   string
	}{
		{"Anthropic", ask("POST /v1/messages", `{"model":"m"}`, auth), "m ca978112ca1bbdcafac231b3"},
		{"Anthropic", ask("POST /v1/messages", `{"model":"m","speed":"standard"}`, auth), "m ca978112ca1bbdcafac231b3"},
		{"Anthropic", ask("GET /v1/models", "", auth), " ca978112ca1bbdcafac231b3"},
		{"Anthropic", ask("POST /v1/messages/batches", "unreadable", auth), " ca978112ca1bbdcafac231b3"},
		{"Anthropic", ask("POST /v1/messages", `{"x":1}`, auth), " ca978112ca1bbdcafac231b3"},
		{"Anthropic", ask("POST /v1/messages", "unreadable", auth), "(unread) ca978112ca1bbdcafac231b3"},
		{"OpenAI", ask("POST /v1/responses", `{"model":"m"}`, auth), "m a7da489976d0047490617adb"},
		{"Slack", ask("POST /api/chat.postMessage", `{"channel":"C1"}`, auth), "chat.postMessage ca978112ca1bbdcafac231b3"},
		{"GitHub", ask("POST /repos/o/r/issues", "{}", auth), "token ca978112ca1bbdcafac231b3"},
	} {
		assert.Equal(t, c.want, presets[c.preset]().Key(c.call.request(t.Context())), "%s %v", c.preset, c.call)
	}
}
