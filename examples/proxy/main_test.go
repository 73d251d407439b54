package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
	"github.com/sluice/sluice/transport/transporttest"
)

// inMemory returns a proxy with the example's settings, whose one upstream is a fake provider.
func inMemory(t *testing.T, provider *transporttest.Provider) (http.Handler, *transport.Transport) {
	t.Helper()
	cfg, err := configfile.Load("sluice.yaml")
	require.NoError(t, err)
	cfg.Base = provider
	sluice, err := transport.New(cfg)
	require.NoError(t, err)
	targets := upstreams{}
	require.NoError(t, targets.add("search=https://search.example.com"))
	return newProxy(sluice, targets), sluice
}

// post returns the status and the Retry-After of a POST.
func post(proxy http.Handler, target string) string {
	w := httptest.NewRecorder()
	proxy.ServeHTTP(w, httptest.NewRequest(http.MethodPost, target, strings.NewReader("{}")))
	return strings.TrimSpace(fmt.Sprint(w.Code, " ", w.Header().Get("Retry-After")))
}

func TestCallersShareTheLimitAndARefusalSaysWhenToComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider := transporttest.New(transporttest.Config{})
		proxy, sluice := inMemory(t, provider)
		assert.Equal(t, "200", post(proxy, "/search/v1"))
		var second sync.WaitGroup
		second.Go(func() { assert.Equal(t, "200", post(proxy, "/search/v1")) })
		synctest.Wait()
		assert.Regexp(t, `^429 [1-9]\d?$`, post(proxy, "/search/v1"))
		second.Wait()
		arrivals := provider.Arrivals()
		require.Len(t, arrivals, 2)
		assert.Equal(t, 6*time.Second, arrivals[1].Time.Sub(arrivals[0].Time))

		require.NoError(t, sluice.Shutdown(t.Context()))
		assert.Equal(t, "503 1", post(proxy, "/search/v1"))
	})
}

func TestALostAnswerInvitesNoRetry(t *testing.T) {
	provider := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })})
	proxy, _ := inMemory(t, provider)
	assert.Equal(t, "502", post(proxy, "/search/v1"))
	assert.Len(t, provider.Arrivals(), 1)
}

func TestACallerCannotChooseTheUpstream(t *testing.T) {
	provider := transporttest.New(transporttest.Config{})
	proxy, _ := inMemory(t, provider)
	assert.Equal(t, "404", post(proxy, "/other/v1"))
	assert.Equal(t, "200", post(proxy, "http://other.example.com/search/v1"))
	require.Len(t, provider.Arrivals(), 1)
	assert.Equal(t, "search.example.com", provider.Arrivals()[0].Host)
}

func TestAThrottledPostIsSentAgainOverRealConnections(t *testing.T) {
	var once sync.Once
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		once.Do(func() { w.WriteHeader(http.StatusTooManyRequests) })
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.URL, " ", string(body))
	}))
	defer upstream.Close()
	sluice, err := transport.New(transport.Config{})
	require.NoError(t, err)
	targets := upstreams{}
	require.NoError(t, targets.add("api="+upstream.URL+"/v1"))
	proxy := httptest.NewServer(newProxy(sluice, targets))
	defer proxy.Close()

	resp, err := http.Post(proxy.URL+"/api/items?q=pump", "text/plain", strings.NewReader("hello"))
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, resp.StatusCode)
	assert.Equal(t, "/v1/items?q=pump hello", string(body))
}

func TestPathsAndQueriesPassUnchangedAndRedirectsLeadBackThroughTheProxy(t *testing.T) {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Location"] = r.Header["To"]
		fmt.Fprint(w, r.RequestURI)
	}))
	defer upstream.Close()
	sluice, err := transport.New(transport.Config{})
	require.NoError(t, err)
	targets := upstreams{}
	require.NoError(t, targets.add("api="+upstream.URL+"/v1"))
	proxy := newProxy(sluice, targets)
	get := func(path, to string) *httptest.ResponseRecorder {
		w, req := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
		req.Header.Set("To", to)
		proxy.ServeHTTP(w, req)
		return w
	}

	for _, rest := range []string{"/q?a=1;b=2&c=3", "/q?a=100%&c=3", "/s3//key", "/x%2Fy"} {
		assert.Equal(t, "/v1"+rest, get("/api"+rest, "").Body.String())
	}
	assert.Equal(t, http.StatusBadRequest, get("/api/%2e%2e/admin", "").Code)
	for to, want := range map[string]string{
		"/v1/next?page=2#top":       "/api/next?page=2#top",
		"next":                      "/api/next",
		upstream.URL + "/v1/next":   "/api/next",
		"/v10/next":                 upstream.URL + "/v10/next",
		"https://cdn.example/v1/go": "https://cdn.example/v1/go",
	} {
		assert.Equal(t, want, get("/api/first", to).Header().Get("Location"))
	}
}

func TestProxiesWithOneStoreShareALimit(t *testing.T) {
	path, targets := filepath.Join(t.TempDir(), "store"), upstreams{}
	require.NoError(t, targets.add("search=https://search.example.com"))
	for _, want := range []string{"200", "429"} {
		store, err := openStore(path)
		require.NoError(t, err)
		sluice, err := transport.New(transport.Config{
			Base: transporttest.New(transporttest.Config{}), Store: store,
			Hosts: map[string]transport.Host{"*": {Limit: throttle.Leaky(1, time.Hour)}},
		})
		require.NoError(t, err)
		assert.Equal(t, want, post(newProxy(sluice, targets), "/search/v1")[:3])
		require.NoError(t, sluice.Shutdown(t.Context()))
	}
}

func TestBadSettingsAreExplained(t *testing.T) {
	targets := upstreams{}
	require.ErrorContains(t, run(targets, "", "", 0), "give -upstream")
	for _, bad := range []string{"", "https://a.example", "a=a.example", "a=ftp://a.example", "{a}=https://a.example"} {
		require.ErrorContains(t, targets.add(bad), "write it like", bad)
	}
	require.NoError(t, targets.add("a=https://a.example"))
	require.ErrorContains(t, targets.add("a=https://b.example"), "twice")
	require.ErrorContains(t, run(targets, "missing.yaml", "", 0), "missing.yaml")
	require.ErrorContains(t, run(targets, "", "http://127.0.0.1", 0), "-store")
}
