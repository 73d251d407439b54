//go:build unix

package storetest_test

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const firstRelease = "cee94217628d0d20f7ebb5b07636309986e745b5"

// buildReleased builds testdata/released against the first release, and returns the program's path.
func buildReleased(t *testing.T) string {
	t.Helper()
	if exec.CommandContext(t.Context(), "git", "cat-file", "-e", firstRelease).Run() != nil {
		t.Skip("this checkout lacks the first release; fetch it with git fetch origin " + firstRelease)
	}
	dir := t.TempDir()
	run := func(in string, command ...string) {
		cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
		cmd.Dir = in
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	run("../..", "git", "archive", "-o", filepath.Join(dir, "release.tar"), firstRelease)
	run(dir, "tar", "-xf", "release.tar")
	require.NoError(t, os.CopyFS(filepath.Join(dir, "program"), os.DirFS("testdata/released")))
	run(dir, "go", "build", "-o", "released", "./program")
	return filepath.Join(dir, "released")
}

// A deployment runs processes of either release against one store and one provider.
type deployment struct {
	t            *testing.T
	program      string
	store        throttle.Store
	storeFlag    string
	limit, route throttle.Limit
	provider     *transporttest.Provider
	url          string
}

// old starts a process of the first release. The func that it returns has the process
// make its calls, and returns how many were served.
func (d *deployment) old(path string, calls int) func() int {
	d.t.Helper()
	cmd := exec.CommandContext(d.t.Context(), d.program, d.storeFlag, "-url="+d.url+path, fmt.Sprint("-calls=", calls),
		"-limit="+d.limit.String(), "-route="+d.route.String())
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(d.t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(d.t, err)
	require.NoError(d.t, cmd.Start())
	out := bufio.NewReader(stdout)
	_, err = out.ReadString('\n')
	require.NoError(d.t, err)
	return func() (served int) {
		assert.NoError(d.t, stdin.Close())
		_, err := fmt.Fscan(out, &served)
		assert.NoError(d.t, err)
		assert.NoError(d.t, cmd.Wait())
		return served
	}
}

// current returns a process of this release. It uses what the first release knows nothing of.
func (d *deployment) current() pod {
	d.t.Helper()
	tr, err := transport.New(transport.Config{Store: d.store, Hosts: everyHost(transport.Host{
		Limit: throttle.All(throttle.InFlight(50), d.limit), MaxAttempts: 1, Routes: map[string]transport.Route{"/orders/{id}": {Limit: d.route}},
	})})
	require.NoError(d.t, err)
	// A last report would otherwise write the file while its directory is being removed.
	d.t.Cleanup(func() { assert.NoError(d.t, tr.Shutdown(context.Background())) })
	return pod{Transport: tr}
}

// calls makes so many calls at once in a new process of this release, and returns how many were served.
func (d *deployment) calls(ctx context.Context, path string, n int) int {
	var served atomic.Int64
	var wg sync.WaitGroup
	p := d.current()
	for range n {
		wg.Go(func() {
			if p.getURL(ctx, d.url+path) == nil {
				served.Add(1)
			}
		})
	}
	wg.Wait()
	return int(served.Load())
}

func TestUpgradeFromTheFirstRelease(t *testing.T) {
	t.Parallel()
	program := buildReleased(t)
	deploy := func(t *testing.T, inFile bool) *deployment {
		t.Helper()
		d := &deployment{t: t, program: program, provider: transporttest.New(transporttest.Config{RetryAfter: true})}
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			d.provider.ServeHTTP(w, req)
			_, _ = w.Write([]byte("a body, which holds a slot until it is closed"))
		}))
		t.Cleanup(server.Close)
		d.url = server.URL
		if inFile {
			path := filepath.Join(t.TempDir(), "allowance")
			store, err := filestore.Open(path)
			require.NoError(t, err)
			d.store, d.storeFlag = store, "-file="+path
			return d
		}
		addr := testserver.StartRedis(t).Addr
		d.store, d.storeFlag = onRedis(t, addr), "-redis="+addr
		return d
	}
	atNoon := time.FixedZone("", (12-time.Now().UTC().Hour())*3600) // so that no day ends during the test

	for name, inFile := range map[string]bool{"a file": true, "Redis": false} {
		t.Run("each release carries on from what the other left in "+name, func(t *testing.T) {
			d := deploy(t, inFile)
			d.limit, d.route = throttle.All(throttle.Daily(12, atNoon), throttle.Token(1, time.Hour, 50)), throttle.Window(5, time.Hour)
			require.Equal(t, 3, d.old("/orders/1", 3)())
			assert.Equal(t, 2, d.calls(t.Context(), "/orders/2", 9), "the route's window")
			assert.Equal(t, 0, d.old("/orders/3", 9)())
			assert.Equal(t, 4, d.calls(t.Context(), "/", 4))
			assert.Equal(t, 3, d.old("/", 9)(), "the cap")
			assert.Equal(t, 0, d.calls(t.Context(), "/", 9))
		})
	}

	t.Run("both releases together keep to one rate and one cap", func(t *testing.T) {
		d := deploy(t, false)
		d.limit = throttle.All(throttle.Leaky(100, sec), throttle.Daily(120, atNoon))
		olds := []func() int{d.old("/", 50), d.old("/", 50)}
		start := time.Now()
		var wg sync.WaitGroup
		for i, priority := range []queue.Priority{queue.Normal, queue.Low} {
			wg.Go(func() { olds[i]() })
			wg.Go(func() { d.calls(queue.WithPriority(t.Context(), priority), "/", 50) })
		}
		wg.Wait()
		arrivals := d.provider.Arrivals()
		assert.LessOrEqual(t, len(arrivals), 120)
		assert.Greater(t, len(arrivals), 100)
		for i, a := range arrivals {
			require.GreaterOrEqual(t, a.Time.Sub(start), time.Duration(i-1)*10*ms, "call %d", i)
		}
	})

	// The first release serves a line in order. An interval of 50 ms is too long for it to pass a turn.
	t.Run("a Low batch and the first release do not wait for each other", func(t *testing.T) {
		d := deploy(t, false)
		d.limit = throttle.Leaky(20, sec)
		old := d.old("/", 5)
		var wg sync.WaitGroup
		wg.Go(func() { assert.Equal(t, 10, d.calls(queue.WithPriority(t.Context(), queue.Low), "/", 10)) })
		require.Eventually(t, func() bool { return len(d.provider.Arrivals()) > 1 }, time.Minute, ms)
		assert.Equal(t, 5, old())
		wg.Wait()
	})

	t.Run("a process that waits for a slot does not hold up the first release", func(t *testing.T) {
		d := deploy(t, false)
		d.limit = throttle.Leaky(20, sec)
		old := d.old("/", 3)
		d.limit = throttle.All(d.limit, throttle.InFlight(1))
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, d.url+"/stream", nil)
		require.NoError(t, err)
		stream, err := d.current().RoundTrip(req)
		require.NoError(t, err)
		var wg sync.WaitGroup
		wg.Go(func() { assert.Equal(t, 1, d.calls(queue.WithMaxWait(t.Context(), queue.Forever), "/", 1)) })
		time.Sleep(100 * ms) // for that call to join the line; if it is late, the test only proves less
		assert.Equal(t, 3, old())
		assert.Len(t, d.provider.Arrivals(), 4)
		assert.NoError(t, stream.Body.Close())
		wg.Wait()
	})

	t.Run("a ban that this release confirms pauses the first", func(t *testing.T) {
		d := deploy(t, false)
		d.provider.Ban(5 * time.Minute)
		p := d.current()
		for user, path := range []string{"/a", "/b", "/c"} {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, d.url+path, nil)
			require.NoError(t, err)
			req.Header.Set("Authorization", fmt.Sprint("Bearer ", user))
			resp, err := p.RoundTrip(req)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
		}
		assert.Zero(t, d.old("/d", 5)())
		assert.Len(t, d.provider.Arrivals(), 3)
	})
}

// onRedis returns a store with a connection of its own. A busy machine does not pass for an outage.
func onRedis(t *testing.T, addr string) throttle.Store {
	t.Helper()
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return redisstore.New(client, redisstore.Options{Timeout: time.Minute})
}
