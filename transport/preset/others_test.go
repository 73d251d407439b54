package preset_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

const form = "Content-Type: application/x-www-form-urlencoded"

func TestSlackPauseHoldsOneMethodOfOneToken(t *testing.T) {
	long := "blocks=" + strings.Repeat("x", 20_000)
	for name, same := range map[string]call{
		"form":   ask("POST /api/chat.postMessage", long+"&token=xoxb%2Da", form),
		"header": ask("POST /api/chat.postMessage", "{}", "Authorization: Bearer xoxb-a"),
		"query":  ask("GET /api/chat.postMessage?token=xoxb-a", ""),
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, preset.Slack(), answer(429, "", "Retry-After: 30"))
			r.once(ask("POST /api/chat.postMessage", "token=xoxb-a&text=hi", form))
			assert.Zero(t, r.wait(ask("POST /api/users.info", "token=xoxb-a", form)))
			assert.Zero(t, r.wait(ask("POST /api/chat.postMessage", long+"&token=xoxb-b", form)))
			assert.Equal(t, 30*sec, r.wait(same))
		})
	}
}

func TestSlackPauseHoldsOneWebhook(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, preset.Slack(), answer(429, "", "Retry-After: 30"))
		r.once(ask("POST /services/T/B/one", "{}"))
		assert.Zero(t, r.wait(ask("POST /services/T/B/two", "{}")))
		assert.Equal(t, 30*sec, r.wait(ask("POST /services/T/B/one", "{}")))
	})
}

func TestSlackRepeatsOnlyReads(t *testing.T) {
	var exchanges []exchange
	for _, method := range []string{"conversations.history", "users.profile.get", "search.messages", "auth.test"} {
		exchanges = append(exchanges, exchange{name: method, call: ask("POST /api/"+method, "token=a", form), replies: []reply{answer(503, ""), ok}, attempts: at(0, pause)})
	}
	for _, path := range []string{"/api/chat.postMessage", "/api/files.getUploadURLExternal", "/api/slackLists.create", "/services/x.list"} {
		exchanges = append(exchanges, exchange{name: path, call: ask("POST "+path, "token=a", form), replies: []reply{answer(503, "")}, attempts: at(0)})
	}
	play(t, preset.Slack, exchanges)
}

var (
	orders  = ask("GET /admin/api/2026-01/orders.json", "")
	graphQL = ask("POST /admin/api/2026-01/graphql.json", "{}")
)

func TestShopifyBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, preset.Shopify())
		assert.Zero(t, r.burst(40, func(int) call { return orders }))
		assert.Zero(t, r.burst(100, func(int) call { return graphQL }))
		assert.Equal(t, 5*sec, r.burst(10, func(int) call { return orders }))
	})
}

func TestShopifyAnswers(t *testing.T) {
	const throttled = `"errors":[{"message":"Throttled","extensions":{"code":"THROTTLED"}}]`
	const cost = `"extensions":{"cost":{"requestedQueryCost":400,"throttleStatus":{"currentlyAvailable":300,"restoreRate":50.0}}}`
	play(t, preset.Shopify, []exchange{
		{name: "REST", call: orders, replies: []reply{answer(429, "", "Retry-After: 2.0"), ok}, attempts: at(0, 2*sec), slows: true},
		{name: "until the points are back", call: graphQL, replies: []reply{answer(200, "{"+throttled+","+cost+"}"), ok}, attempts: at(0, 2*sec), slows: true},
		{name: "with no figures", call: graphQL, replies: []reply{answer(200, "{"+throttled+"}"), ok}, attempts: at(0, sec), slows: true},
		{name: "a mutation that partly ran", call: graphQL, replies: []reply{answer(200, `{"data":{"a":1},`+throttled+"}")}, attempts: at(0)},
		{name: "another error", call: graphQL, replies: []reply{answer(200, `{"errors":[{"extensions":{"code":"MAX_COST_EXCEEDED"}}],`+cost+"}")}, attempts: at(0)},
	})
}

// behindNginx returns a client with the preset, and the URL of app behind a real nginx.
func behindNginx(t *testing.T, cfg testserver.NginxConfig, h transport.Host, app http.HandlerFunc) (*http.Client, string) {
	upstream := httptest.NewServer(app)
	t.Cleanup(upstream.Close)
	cfg.Upstream = upstream.Listener.Addr().String()
	nginx := testserver.StartNginx(t, cfg)
	tr, err := transport.New(transport.Config{Base: nginx.Transport(), Hosts: map[string]transport.Host{"127.0.0.1": h}})
	require.NoError(t, err)
	return &http.Client{Transport: tr}, nginx.URL
}

func TestNginxSendsAgainWhatItsLimitTurnedAway(t *testing.T) {
	t.Parallel()
	for method, status := range map[string]int{http.MethodPut: 503, http.MethodPost: 429} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			var handled atomic.Int32
			h := preset.Nginx()
			h.MaxAttempts = 50 // how many it takes depends on the machine's load
			client, url := behindNginx(t, testserver.NginxConfig{Rate: 10, Status: status}, h, func(http.ResponseWriter, *http.Request) { handled.Add(1) })
			var wg sync.WaitGroup
			const n = 4
			for range n {
				wg.Go(func() {
					status, _, _ := send(t, client, method, url)
					assert.Equal(t, http.StatusOK, status)
				})
			}
			wg.Wait()
			assert.EqualValues(t, n, handled.Load())
			assert.Positive(t, client.Transport.(*transport.Transport).Stats()["127.0.0.1"].Throttled)
		})
	}
}

// send makes a call that must be answered.
func send(t *testing.T, client *http.Client, method, url string) (status int, body string, _ *queue.Receipt) {
	ctx, receipt := queue.Track(t.Context())
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader("charge"))
	assert.NoError(t, err)
	resp, err := client.Do(req)
	if !assert.NoError(t, err) {
		return 0, "", receipt
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	assert.NoError(t, err)
	return resp.StatusCode, string(data), receipt
}

func TestNginxOwn503PageIsNoProofThatNothingWasDone(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*http.Request){
		"the application times out": func(req *http.Request) { <-req.Context().Done() },
		"the application dies":      func(*http.Request) { panic(http.ErrAbortHandler) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ran := make(chan struct{}, 10)
			client, url := behindNginx(t, testserver.NginxConfig{DownAfter: 200 * ms}, preset.Nginx(), func(_ http.ResponseWriter, req *http.Request) {
				_, _ = io.Copy(io.Discard, req.Body)
				ran <- struct{}{}
				fail(req)
			})
			status, page, receipt := send(t, client, http.MethodPost, url)
			assert.Equal(t, http.StatusServiceUnavailable, status)
			assert.Contains(t, page, "<title>503 Service Temporarily Unavailable</title>")
			assert.True(t, receipt.MaybeSent())
			assert.Equal(t, 1, receipt.Attempts())
			<-ran
			assert.Empty(t, ran, "the application ran again")
		})
	}
}

func TestNginxPassedOn503IsNotRepeated(t *testing.T) {
	t.Parallel()
	var handled atomic.Int32
	client, url := behindNginx(t, testserver.NginxConfig{}, preset.Nginx(), func(w http.ResponseWriter, _ *http.Request) {
		handled.Add(1)
		http.Error(w, "charged, then failed", http.StatusServiceUnavailable)
	})
	_, body, receipt := send(t, client, http.MethodPost, url)
	assert.Equal(t, "charged, then failed\n", body)
	assert.EqualValues(t, 1, handled.Load())
	assert.True(t, receipt.MaybeSent())
}

func TestNginxCustom503(t *testing.T) {
	play(t, preset.Nginx, []exchange{
		{name: "a read", call: ask("GET /", ""), replies: []reply{answer(503, "Busy", "Retry-After: 2"), ok}, attempts: at(0, 2*sec), slows: true},
		{name: "a write", call: ask("POST /", "x"), replies: []reply{answer(503, "Busy")}, attempts: at(0), slows: true},
	})
}
