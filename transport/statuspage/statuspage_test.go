package statuspage_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/statuspage"
	"github.com/sluice/sluice/transport/transporttest"
)

type hosts = map[string]transport.Host

// A rig is a Transport whose calls are full of secrets. Those that still wait hang up when its test ends.
type rig struct {
	*transport.Transport
	t     *testing.T
	calls sync.WaitGroup
}

func newRig(t *testing.T, cfg transport.Config) *rig {
	t.Helper()
	if cfg.Base == nil {
		cfg.Base = transporttest.New(transporttest.Config{})
	}
	tr, err := transport.New(cfg)
	require.NoError(t, err)
	r := &rig{Transport: tr, t: t}
	t.Cleanup(r.calls.Wait)
	return r
}

func (r *rig) call(ctx context.Context, host, path string) {
	req := httptest.NewRequestWithContext(queue.WithTenant(ctx, "SECRET"), http.MethodGet, "https://host"+path+"/SECRET?token=SECRET", nil)
	req.URL.Host, req.Host = host, host
	req.Header.Set("Authorization", "Bearer SECRET")
	if resp, err := r.RoundTrip(req); err == nil {
		_ = resp.Body.Close()
	}
}

func (r *rig) start(n int, host, path string) {
	for range n {
		r.calls.Go(func() { r.call(r.t.Context(), host, path) })
	}
}

func (r *rig) serve(req *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	statuspage.Handler(r.Transport).ServeHTTP(w, req)
	assert.NotRegexp(r.t, "(?i)secret", w.Body.String())
	return w
}

func (r *rig) get(target string) string {
	w := r.serve(httptest.NewRequest(http.MethodGet, target, nil))
	require.Equal(r.t, http.StatusOK, w.Code, w.Body.String())
	return w.Body.String()
}

type summary struct {
	StoreFailed bool `json:"store_failed"`
	MoreHosts   int  `json:"more_hosts"`
	Hosts       []struct {
		Host, State, Scope, Advice string
		HeldBy                     string `json:"held_by"`
	}
}

func (r *rig) summary(query string) (s summary) {
	require.NoError(r.t, json.Unmarshal([]byte(r.get("/?format=json&"+query)), &s))
	return s
}

func TestJSONHasEveryFigure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transport.Config{Store: memstore.New(), Total: transport.Total{MaxInFlight: 9}, Hosts: hosts{
			"pay.test": {Limit: throttle.All(throttle.Monthly(10, time.UTC), throttle.Window(1, 10*time.Second)), Key: transport.KeyByHeader("Authorization")},
		}})
		r.start(3, "pay.test", "")
		synctest.Wait()
		req := httptest.NewRequest(http.MethodGet, "/", nil)
		req.Header.Set("Accept", "application/json")
		w := r.serve(req)
		assert.Equal(t, "application/json", w.Header().Get("Content-Type"))
		assert.JSONEq(t, `{
			"time": "2000-01-01T00:00:00Z", "store_failed": false, "more_hosts": 0,
			"total": [{"kind": "in flight", "setting": "Total.MaxInFlight", "rule": "9 in flight", "size": 9, "remaining": 9, "spent": 0, "learned": false, "shared": false}],
			"hosts": [{
				"host": "pay.test", "pattern": "pay.test", "state": "waiting", "held_by": "Limit",
				"advice": "Calls come faster than the limit. Raise Limit if the provider allows, or put urgent calls first with WithPriority.",
				"queues": 1, "waiting": 2, "in_flight": 0, "expected_wait_seconds": 30, "paused_seconds": 0, "down_seconds": 0,
				"latency_seconds": 0, "store_down": false, "learned_rate": 0, "learned_concurrency": 0,
				"sent": 1, "throttled": 0, "failed": 0, "refused": 0,
				"allowances": [
					{"key": "62af2c7b", "kind": "cap", "setting": "Limit", "rule": "monthly 10 UTC", "size": 10, "remaining": 9, "spent": 0.1,
						"reset": "2000-02-01T00:00:00Z", "learned": false, "shared": true},
					{"key": "62af2c7b", "kind": "rate", "setting": "Limit", "rule": "window 1/10s", "size": 1, "remaining": 0, "spent": 1,
						"reset": "2000-01-01T00:00:10Z", "learned": false, "shared": true}
				]
			}]
		}`, w.Body.String())
	})
}

func TestHostsInTroubleComeFirstAndSayWhy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider, store := transporttest.New(transporttest.Config{RetryAfter: true}), memstore.New()
		cfg := transport.Config{Base: provider, Store: store, Hosts: hosts{
			"idle.test": {Limit: throttle.Daily(5, time.UTC)}, "low.test": {Limit: throttle.Daily(5, time.UTC)}, "paused.test": {},
			"spent.test": {Limit: throttle.Daily(1, time.UTC)}, "slow.test": {Limit: throttle.Leaky(1, 10*time.Second)},
		}}
		r, other := newRig(t, cfg), newRig(t, cfg)
		for i := range 300 {
			r.call(t.Context(), fmt.Sprint("site", i), "")
		}
		other.call(queue.WithCost(t.Context(), 4), "low.test", "")
		other.call(t.Context(), "spent.test", "")
		require.NoError(t, other.Pause(t.Context(), "paused.test", time.Hour))
		r.start(3, "slow.test", "")
		synctest.Wait()
		provider.Ban(time.Minute)
		r.start(1, "banned.test", "")
		time.Sleep(2 * time.Second)

		s := r.summary("")
		var lines []string
		for _, h := range s.Hosts[:6] {
			lines = append(lines, fmt.Sprint(h.Host, ": ", h.State, ", ", h.HeldBy))
			assert.Equal(t, h.State != "ok", h.Advice != "", h.Host)
		}
		assert.Equal(t, []string{
			"banned.test: stopped, pause", "paused.test: stopped, manual pause", "spent.test: stopped, spent cap",
			"slow.test: waiting, Limit", "low.test: low, ", "idle.test: ok, ",
		}, lines)
		assert.Equal(t, []int{100, 206}, []int{len(s.Hosts), s.MoreHosts})
		assert.Len(t, r.summary("host=SITE29").Hosts, 11)
		assert.Contains(t, r.get("/"), "206 more hosts")
		assert.Contains(t, r.get("/?host=<b>"), "No host's name contains “&lt;b&gt;”")
	})
}

func TestOneKeysSpentCapDoesNotHideWhatHoldsTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{RetryAfter: true})
		r := newRig(t, transport.Config{Base: provider, Store: memstore.New(), Hosts: hosts{
			"pay.test": {Limit: throttle.Daily(5, time.UTC), Key: transport.KeyByHeader("Authorization")},
		}})
		r.call(queue.WithCost(transport.WithKey(t.Context(), "spent"), 5), "pay.test", "")
		provider.Ban(time.Minute)
		r.start(1, "pay.test", "")
		time.Sleep(2 * time.Second)
		assert.Equal(t, queue.HeldByPause, r.summary("").Hosts[0].HeldBy)
	})
}

func TestAHostWithManyKeysShowsTheMostSpent(t *testing.T) {
	r := newRig(t, transport.Config{Hosts: hosts{"*": {Limit: throttle.Window(2000, time.Hour)}}})
	r.call(t.Context(), "other.test", "")
	for i := range 20 {
		r.call(queue.WithCost(transport.WithKey(t.Context(), fmt.Sprint("SECRET", i)), 1+i), "api.test", "")
	}
	page := r.get("/")
	assert.Contains(t, page, "<strong>1,980</strong> of 2,000 left")
	assert.NotContains(t, page, "1,988")
	assert.Contains(t, page, `<a href="?host=api.test">12 more</a>`)
	assert.Contains(t, r.get("/?host=api.test"), "1,988")
}

type brokenStore struct{}

func (brokenStore) Policy() throttle.Policy { return throttle.Policy{} }

func (brokenStore) Spend(context.Context, throttle.Request) (throttle.Reply, error) {
	return throttle.Reply{}, errors.New("cannot reach postgres://user:SECRET@db")
}

func TestAFailedStoreIsShownWithoutItsError(t *testing.T) {
	r := newRig(t, transport.Config{Store: brokenStore{}, Hosts: hosts{"pay.test": {Limit: throttle.Daily(5, time.UTC)}}})
	r.call(t.Context(), "pay.test", "")
	assert.True(t, r.summary("").StoreFailed)
	assert.Regexp(t, `(?s)The store did not answer.*pay.test.*The store is down`, r.get("/"))
}

func TestThePageIsReadOnly(t *testing.T) {
	r := newRig(t, transport.Config{})
	assert.Equal(t, http.StatusMethodNotAllowed, r.serve(httptest.NewRequest(http.MethodPost, "/", nil)).Code)
	assert.Equal(t, http.StatusBadRequest, r.serve(httptest.NewRequest(http.MethodGet, "/?format=xml", nil)).Code)
	assert.Contains(t, r.get("/"), "no call has been made")
}

func TestEveryHoldHasAdviceOnThePageAndInTheManual(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return string(text)
	}
	holds := regexp.MustCompile(`(?m)^\t(HeldBy\w+) += "(.+?)"`).FindAllStringSubmatch(read("../../queue/names.go"), -1)
	require.NotEmpty(t, holds)
	advice, manual := read("advice.go"), read("../../docs/operations.md")
	for _, hold := range holds {
		assert.Regexp(t, `queue\.`+hold[1]+`:`, advice)
		assert.Regexp(t, "(?m)^\\| [^|]*`"+regexp.QuoteMeta(hold[2])+"`", manual)
	}
}
