package benchmarks

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// An everydayCall is a call as programs really make it. Each request differs from the last,
// each answer has seven headers or more, and its body is read to the end.
type everydayCall struct {
	name   string
	speed  float64 // the target, as a multiple of the fastest peer's speed; zero sets none
	isFree bool    // it may not allocate
	host   transport.Host

	target  string // a method and a path, in which {id} stands for an id
	body    string
	keyed   bool // it has an Idempotency-Key
	tracked bool // it has a receipt of its own
	// direct puts net/http's Transport between the stack and the base, for peers too. Sluice
	// takes more care to keep a write from being replayed if its base is anything else.
	direct bool

	headers   func() http.Header // of the answer, besides the usual ones
	countdown string             // the header among them that counts the calls left
}

const chargeForm = "amount=2000&currency=usd&customer=cus_NffrFeUfNV2Hib&description=Order+6735"

var (
	limited = transport.Host{Limit: ampleToken}

	everydayCalls = []everydayCall{
		{name: "GET", speed: 3, isFree: true, host: limited, target: "GET /v1/charges/{id}"},
		{name: "Quota headers", speed: 2, target: "GET /v1/charges/{id}", headers: quotaHeaders, countdown: "X-Ratelimit-Remaining"},
		{name: "POST", speed: 2, host: limited, target: "POST /v1/charges", body: chargeForm, direct: true},
		{name: "POST tracked", speed: 2, host: limited, target: "POST /v1/charges", body: chargeForm, direct: true, tracked: true},
		{name: "POST Billed", speed: 2, host: transport.Host{Limit: ampleToken, Billed: true}, target: "POST /v1/charges", body: chargeForm, direct: true},
		{name: "POST over a wrapped base", host: limited, target: "POST /v1/charges", body: chargeForm},
		{name: "Stripe", speed: 1.2, host: lifted(preset.Stripe(), ampleToken), target: "POST /v1/charges", body: chargeForm, keyed: true},
		{
			name: "GitHub", speed: 1, host: lifted(preset.GitHub(), windowLimit), target: "GET /repos/golang/go/issues/{id}",
			headers: gitHubHeaders, countdown: "X-Ratelimit-Remaining",
		},
		chat("OpenAI 1 KB", 0.5, 1<<10),
		chat("OpenAI 200 KB", 0.33, 200<<10),
		{name: "Anthropic 1 KB", host: preset.Anthropic(), target: "POST /v1/messages", body: chat("", 0, 1<<10).body, direct: true},
		{name: "Slack", host: preset.Slack(), target: "POST /api/chat.postMessage", body: "channel=C0123456&text=Deployed", direct: true},
		{
			name: "Square", host: preset.Square(), target: "POST /v2/payments", direct: true,
			body: `{"amount_money":{"amount":2000,"currency":"USD"},"idempotency_key":"5f1d7a52-93c4","source_id":"cnon:card"}`,
		},
		{name: "Shopify", host: lifted(preset.Shopify(), ampleToken), target: "GET /admin/api/2025-01/orders/{id}.json"},
		{
			name: "GitHub GraphQL", host: lifted(preset.GitHub(), windowLimit), target: "POST /graphql", direct: true,
			body:    `{"query":"query{repository(owner:\"golang\",name:\"go\"){issues(first:10){nodes{title}}}}"}`,
			headers: gitHubHeaders, countdown: "X-Ratelimit-Remaining",
		},
	}
)

// noStack is the part of a direct POST's time that every stack pays alike.
var noStack = entry{
	"Of each direct POST, net/http's Transport and the base alone",
	everydayCall{target: "POST /v1/charges", body: chargeForm, direct: true}.through(
		func(_ testing.TB, base http.RoundTripper) http.RoundTripper { return base }),
}

func init() {
	register("speed-everyday", "Everyday calls inside their limits, beside the peers' plain stacks", func(t *testing.T, tab *table) {
		for _, c := range everydayCalls {
			c.race().report(t, tab)
		}
		tab.row(noStack.name, seconds, lowerIsBetter).add(sluice, "", timeEach(t, loads[0], []entry{noStack})[0].seconds)
	})
}

func BenchmarkEveryday(b *testing.B) {
	for _, c := range everydayCalls {
		b.Run(c.name, c.race().benchmark)
	}
	b.Run("POST with no stack", race{rivals: []entry{noStack}}.benchmark)
}

// lifted replaces each of a preset's limits with one that no machine reaches.
func lifted(h transport.Host, limit throttle.Limit) transport.Host {
	isSet := func(l throttle.Limit) bool { return l.String() != throttle.Limit{}.String() }
	if isSet(h.Limit) {
		h.Limit = limit
	}
	for pattern, route := range h.Routes {
		if isSet(route.Limit) {
			route.Limit = limit
			h.Routes[pattern] = route
		}
	}
	return h
}

// chat is a completion whose messages have about so many bytes.
func chat(name string, speed float64, size int) everydayCall {
	text := strings.Repeat(`She said, \"the tide turns at noon\", and shut the gate.\n`, 8)
	message := `{"role":"user","content":"` + text + `"},`
	messages := strings.TrimSuffix(strings.Repeat(message, size/len(message)), ",")
	return everydayCall{
		name: name, speed: speed, host: preset.OpenAI(), target: "POST /v1/chat/completions", direct: true,
		body:    `{"messages":[` + messages + `],"model":"gpt-4o","max_completion_tokens":256}`,
		headers: openAIHeaders, countdown: "X-Ratelimit-Remaining-Requests",
	}
}

func quotaHeaders() http.Header {
	return http.Header{
		"X-Ratelimit-Limit":     {strconv.Itoa(ample)},
		"X-Ratelimit-Remaining": {""},
		"X-Ratelimit-Reset":     {strconv.FormatInt(time.Now().Add(time.Hour).Unix(), 10)},
	}
}

func gitHubHeaders() http.Header {
	h := quotaHeaders()
	maps.Copy(h, http.Header{
		"X-Ratelimit-Resource": {"core"},
		"X-Ratelimit-Used":     {"1"},
		"X-Github-Media-Type":  {"github.v3; format=json"},
		"X-Github-Request-Id":  {"C0DE:1F2E:3D4C5B:6A7988:65A1B2C3"},
		"X-Oauth-Scopes":       {"repo"},
	})
	return h
}

func openAIHeaders() http.Header {
	return http.Header{
		"Openai-Processing-Ms":           {"412"},
		"Openai-Version":                 {"2020-10-01"},
		"X-Ratelimit-Limit-Requests":     {strconv.Itoa(ample)},
		"X-Ratelimit-Limit-Tokens":       {strconv.Itoa(ample)},
		"X-Ratelimit-Remaining-Requests": {""},
		"X-Ratelimit-Remaining-Tokens":   {strconv.Itoa(ample - 1000)},
		"X-Ratelimit-Reset-Requests":     {"6ms"},
		"X-Ratelimit-Reset-Tokens":       {"1ms"},
	}
}

func (c everydayCall) race() race {
	r := race{time: versusBest, allocs: lowerIsBetter, allocsRow: c.name + ", allocations"}
	if c.speed > 0 {
		r.time = atMost(1 / c.speed).timesBestPeer()
	}
	if c.isFree {
		r.allocs = atMost(0)
	}
	plain := c
	plain.tracked = false // the peers have no receipts to pay for
	r.rivals = rivals(func(peer contender) workload {
		return plain.through(func(tb testing.TB, base http.RoundTripper) http.RoundTripper {
			return peer.build(tb, setup{base: base, rate: ample, burst: ample})
		})
	})
	r.entries = []entry{{c.name, c.through(func(tb testing.TB, base http.RoundTripper) http.RoundTripper {
		return newTransport(tb, transport.Config{Base: base, Hosts: everyHost(c.host)})
	})}}
	return r
}

// through is the call's traffic through the stack that build returns. Requests are made
// beforehand and taken in turn, so that the figures are the stack's alone.
func (c everydayCall) through(build func(testing.TB, http.RoundTripper) http.RoundTripper) workload {
	return func(tb testing.TB) func(int) func() bool {
		rt := build(tb, c.newBase())
		return func(caller int) func() bool {
			ctx := withDeadline(tb)
			requests := c.newRequests(ctx, caller)
			state := &struct {
				turn int
				buf  [512]byte
			}{}
			return func() bool {
				state.turn++
				req := requests[state.turn%len(requests)].rewind()
				if c.tracked {
					track(req)
				}
				resp, err := rt.RoundTrip(req)
				for err == nil {
					_, err = resp.Body.Read(state.buf[:])
				}
				return err == io.EOF && succeeded(resp, nil) //nolint:errorlint // Read returns it bare
			}
		}
	}
}

// track gives req a receipt. It is a func of its own so that the copy of req stays on the stack.
//
//go:noinline
func track(req *http.Request) {
	ctx, _ := queue.Track(req.Context())
	*req = *req.WithContext(ctx)
}

// A reusedRequest can be sent again as if it were new.
type reusedRequest struct {
	fresh, sent http.Request
	data        []byte
	body        bytes.Reader
}

func (r *reusedRequest) rewind() *http.Request {
	r.sent = r.fresh
	r.body.Reset(r.data)
	return &r.sent
}

func (c everydayCall) newRequests(ctx context.Context, caller int) []reusedRequest {
	requests := make([]reusedRequest, 64)
	data := []byte(c.body)
	method, path, _ := strings.Cut(c.target, " ")
	for i := range requests {
		r, id := &requests[i], strconv.Itoa(4200+64*caller+i)
		var body io.Reader
		if c.body != "" {
			r.data, body = data, &r.body
			r.body.Reset(r.data)
		}
		req := newRequest(ctx, method, providerURL+strings.ReplaceAll(path, "{id}", id), body)
		if c.body != "" {
			req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		}
		if strings.HasPrefix(c.body, "{") {
			req.Header.Set("Content-Type", "application/json")
		}
		if c.keyed {
			req.Header.Set("Idempotency-Key", fmt.Sprintf("5f1d7a52-93c4-4e0b-8a6d-%012s", id))
		}
		req.ProtoMinor = caller // as for canned
		r.fresh = *req
	}
	return requests
}

// callsLeft are the values that a quota's count runs through.
var callsLeft = sync.OnceValue(func() []string {
	values := make([]string, 1<<16)
	for i := range values {
		values[i] = strconv.Itoa(ample - 1 - i)
	}
	return values
})

// A reusedAnswer is one caller's response, which costs no allocation.
type reusedAnswer struct {
	resp  http.Response
	body  answerBody
	left  []string // the countdown header's values, if there is one
	calls int
}

type answerBody struct{ strings.Reader }

func (*answerBody) Close() error { return nil }

func (c everydayCall) newBase() http.RoundTripper {
	answers, counts := make([]reusedAnswer, runtime.GOMAXPROCS(0)), callsLeft()
	for i := range answers {
		h := answerHeaders.Clone()
		h.Set("Date", time.Now().UTC().Format(http.TimeFormat))
		h.Set("Strict-Transport-Security", "max-age=31536000")
		if c.headers != nil {
			maps.Copy(h, c.headers())
		}
		answers[i].resp, answers[i].left = http.Response{StatusCode: http.StatusOK, ContentLength: -1, Header: h}, h[c.countdown]
	}
	base := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if req.Body != nil {
			_, _ = io.Copy(io.Discard, req.Body)
			_ = req.Body.Close()
		}
		a := &answers[req.ProtoMinor]
		if a.left != nil {
			a.calls++
			a.left[0] = counts[a.calls*len(answers)%len(counts)]
		}
		a.body.Reset(`{"id":"ch_3MmlLrLkdIwHu7ix0snN0B15","object":"charge","amount":2000,"paid":true}`)
		a.resp.Body, a.resp.Request = &a.body, req
		return &a.resp, nil
	})
	if !c.direct {
		return base
	}
	direct := &http.Transport{Protocols: new(http.Protocols)}
	direct.Protocols.SetHTTP1(true) // or HTTP/2 would claim the scheme
	direct.RegisterProtocol(newRequest(context.Background(), http.MethodGet, providerURL, nil).URL.Scheme, base)
	return direct
}
