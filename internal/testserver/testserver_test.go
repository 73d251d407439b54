//go:build unix

package testserver

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func call(t *testing.T, n *Nginx, method string) string {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, n.URL+"/any/path", strings.NewReader("hello"))
	require.NoError(t, err)
	resp, err := n.Transport().RoundTrip(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return fmt.Sprintf("%s %d %s", resp.Proto, resp.StatusCode, body)
}

func TestNginxLimitsEveryMethod(t *testing.T) {
	t.Parallel()
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		n := StartNginx(t, NginxConfig{Rate: 1, Burst: 2, NoDelay: true, Status: http.StatusTooManyRequests})
		for range 3 {
			assert.Equal(t, "HTTP/1.1 200 ok\n", call(t, n, method))
		}
		assert.True(t, poll(func() bool { return strings.HasPrefix(call(t, n, method), "HTTP/1.1 429") }))
	}
}

func TestNginxProxiesHTTP2(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		fmt.Fprintf(w, "%s %s", r.URL.Path, body)
	}))
	defer upstream.Close()
	n := StartNginx(t, NginxConfig{TLS: true, Upstream: upstream.Listener.Addr().String()})
	assert.Equal(t, "HTTP/2.0 200 /any/path hello", call(t, n, http.MethodPost))
}

func TestHAProxyDeniesCallsPastItsLimit(t *testing.T) {
	t.Parallel()
	h := StartHAProxy(t, HAProxyConfig{Calls: 3, Period: time.Hour})
	client := &http.Client{Transport: h.Transport()}
	var statuses []int
	for range 5 {
		resp, err := client.Get(h.URL + "/any/path")
		require.NoError(t, err)
		resp.Body.Close()
		statuses = append(statuses, resp.StatusCode)
	}
	assert.Equal(t, []int{200, 200, 200, 429, 429}, statuses)
}

func TestRedisFreezesDiesAndRestartsEmpty(t *testing.T) {
	t.Parallel()
	r := StartRedis(t)
	r.must("SET k 1")

	r.Freeze()
	conn, err := net.Dial("tcp", r.Addr)
	require.NoError(t, err)
	defer func() { assert.NoError(t, conn.Close()) }()
	fmt.Fprint(conn, "PING\r\n")
	require.NoError(t, conn.SetDeadline(time.Now().Add(100*time.Millisecond)))
	_, err = conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	r.Thaw()
	assert.Equal(t, ":1\r\n", r.must("DBSIZE"))

	r.Kill()
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	rest, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, "+PONG\r\n", string(rest))

	r.Restart()
	assert.Equal(t, ":0\r\n", r.must("DBSIZE"))
}

func TestRedisClusterCoversEverySlot(t *testing.T) {
	t.Parallel()
	for _, node := range StartRedisCluster(t) {
		info := node.must("CLUSTER INFO")
		assert.Contains(t, info, "cluster_slots_ok:16384\r\n")
		assert.Contains(t, info, "cluster_size:3\r\n")
	}
}

func TestTakenPortIsTold(t *testing.T) {
	t.Parallel()
	first := StartRedis(t)
	second := &Redis{tb: t, program: first.program, dir: t.TempDir(), port: first.port}
	require.ErrorIs(t, second.launch(), errPortTaken)
}

// ending records how a test was ended.
type ending struct {
	testing.TB
	how string
}

func (e *ending) Skipf(format string, args ...any)  { e.end("skip: "+format, args) }
func (e *ending) Fatalf(format string, args ...any) { e.end("fail: "+format, args) }

func (e *ending) end(format string, args []any) {
	e.how = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestMissingServerSkipsUnlessRequired(t *testing.T) {
	for required, want := range map[string]string{"": "skip: no-such-server is not installed", "1": "fail: no-such-server is not installed"} {
		t.Setenv("SLUICE_REQUIRE_SERVERS", required)
		e := &ending{TB: t}
		var wg sync.WaitGroup
		wg.Go(func() { find(e, "no-such-server") })
		wg.Wait()
		assert.Contains(t, e.how, want)
	}
}
