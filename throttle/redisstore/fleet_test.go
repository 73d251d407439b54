//go:build unix

package redisstore_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/redisstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const api = "https://api.example.com"

// patient keeps a busy machine from passing for an outage.
var patient = redisstore.Options{Timeout: time.Minute}

func newClient(t *testing.T, store throttle.Store, base http.RoundTripper, host transport.Host) *http.Client {
	t.Helper()
	tr, err := transport.New(transport.Config{Base: base, Store: store, Hosts: map[string]transport.Host{"*": host}})
	require.NoError(t, err)
	return &http.Client{Transport: tr}
}

func open() *transporttest.Provider { return transporttest.New(transporttest.Config{}) }

// get returns nil for a 200.
func get(ctx context.Context, client *http.Client, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return errors.New(resp.Status)
	}
	return nil
}

func refusal(t *testing.T, err error) *queue.Error {
	t.Helper()
	var refused *queue.Error
	require.ErrorAs(t, err, &refused)
	return refused
}

func TestClusterKeepsWhatIsSpentThroughAScriptFlush(t *testing.T) {
	t.Parallel()
	cluster := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{testserver.StartRedisCluster(t)[0].Addr}})
	defer func() { assert.NoError(t, cluster.Close()) }()
	store, provider := redisstore.New(cluster, patient), open()
	host := transport.Host{
		Limit:  throttle.Window(3, time.Hour),
		Routes: map[string]transport.Route{"GET /a/{id}": {Limit: throttle.Window(2, time.Hour)}},
	}
	keys := []string{"a}b{c", "}", "{}", "{a}", "SECRET", "b", "c", "d", "e", "f", "g", "h"}
	// Each round is a new process, so only Redis knows what was spent.
	round := func(path string, want error) {
		client := newClient(t, store, provider, host)
		for _, key := range keys {
			require.ErrorIs(t, get(transport.WithKey(t.Context(), key), client, api+path), want, key)

			q, err := queue.New(queue.Config{Name: key, Store: store, Limit: throttle.Window(2, time.Hour)})
			require.NoError(t, err)
			if path != "/" {
				require.ErrorIs(t, q.Do(t.Context(), func(context.Context) error { return nil }), want, key)
			}
		}
	}
	round("/a/1", nil)
	require.NoError(t, cluster.ScriptFlush(t.Context()).Err())
	round("/a/2", nil)
	round("/a/3", queue.ErrTooLate)
	round("/", nil)
	round("/", queue.ErrTooLate)
	assert.Len(t, provider.Arrivals(), 3*len(keys))

	assert.NoError(t, cluster.ForEachMaster(t.Context(), func(ctx context.Context, node *redis.Client) error {
		assert.NotEmpty(t, node.Keys(ctx, "*").Val(), "allowances spread over the nodes")
		assert.Empty(t, node.Keys(ctx, "*example*SECRET*").Val())
		return nil
	}))
}

func TestLastCallOfABurstWaitsOutTheWindow(t *testing.T) {
	t.Parallel()
	addr, provider, start := testserver.StartRedis(t).Addr, open(), time.Now()
	var wg sync.WaitGroup
	for _, calls := range []int{50, 51} {
		client := newClient(t, redisstore.New(connect(t, addr), patient), provider, transport.Host{Limit: throttle.Window(100, time.Second)})
		for range calls {
			wg.Go(func() { assert.NoError(t, get(t.Context(), client, api)) })
		}
	}
	wg.Wait()
	assert.GreaterOrEqual(t, provider.Arrivals()[100].Time.Sub(start), time.Second)
}

func TestRetryAfterPausesEveryProcess(t *testing.T) {
	t.Parallel()
	store := redisstore.New(connect(t, testserver.StartRedis(t).Addr), patient)
	provider := transporttest.New(transporttest.Config{RetryAfter: true})
	provider.Ban(5 * time.Minute)
	require.ErrorContains(t, get(t.Context(), newClient(t, store, provider, transport.Host{}), api), "429")

	refused := refusal(t, get(t.Context(), newClient(t, store, provider, transport.Host{}), api))
	assert.Equal(t, "pause", refused.HeldBy)
	assert.InDelta(t, 5*time.Minute, refused.RetryAfter, float64(time.Minute))
	assert.Len(t, provider.Arrivals(), 1)
}

// A share starts empty, so the first refusal of an outage names its interval.
func shareInterval(t *testing.T, client *http.Client) time.Duration {
	t.Helper()
	return refusal(t, get(queue.WithMaxWait(t.Context(), queue.NoWait), client, api)).RetryAfter
}

func TestEachKeepsToItsShareWhenRedisGoesSilent(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	var fleet []*http.Client
	for range 4 {
		store := redisstore.New(connect(t, server.Addr), redisstore.Options{Timeout: 2 * time.Second})
		fleet = append(fleet, newClient(t, store, open(), transport.Host{Limit: throttle.Token(100, time.Second, 100)}))
	}
	for i := range 8 {
		require.NoError(t, get(t.Context(), fleet[i%4], api))
	}
	server.Freeze()
	var wg sync.WaitGroup
	for _, client := range fleet {
		wg.Go(func() {
			start := time.Now()
			assert.Equal(t, 40*time.Millisecond, shareInterval(t, client))
			for range 10 {
				assert.NoError(t, get(t.Context(), client, api))
			}
			assert.GreaterOrEqual(t, time.Since(start), 2400*time.Millisecond)
		})
	}
	wg.Wait()
}

func TestProcessesThatHaveGoneTakeNoShare(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	conn := connect(t, server.Addr)
	spend, limit := clocked(t, conn), throttle.Token(1, time.Minute, 100)
	store := redisstore.New(conn, patient)
	var now time.Time
	store.UseClock(&now)
	host := transport.Host{Limit: limit}
	live := []*http.Client{newClient(t, store, open(), host), newClient(t, store, open(), host)}

	// One comes through the script, and the rest are copies of it.
	const members = "sluice:{v1:api.example.com}:members"
	_, err := spend(storetest.Sample, request(limit, 0))
	require.NoError(t, err)
	gone := make([]redis.Z, 16_999)
	for i, score := 0, conn.ZScore(t.Context(), members, "a").Val(); i < len(gone); i++ {
		gone[i] = redis.Z{Score: score, Member: i}
	}
	require.NoError(t, conn.ZAdd(t.Context(), members, gone...).Err())

	for i, want := range []int{17_002, 17_002, 2} {
		now = storetest.Sample.Add(time.Duration(i) * 6 * time.Second)
		for _, client := range live {
			require.NoError(t, get(t.Context(), client, api))
		}
		assert.EqualValues(t, want, conn.ZCard(t.Context(), members).Val())
	}
	require.NoError(t, conn.Close())
	for _, client := range live {
		assert.Equal(t, 2*time.Minute, shareInterval(t, client))
	}
}

// Alone, each process would stay inside nginx's limit. Together they do only by sharing.
func TestProcessesShareARateAtNginx(t *testing.T) {
	t.Parallel()
	addr := testserver.StartRedis(t).Addr
	nginx := testserver.StartNginx(t, testserver.NginxConfig{Rate: 40, Burst: 8, NoDelay: true, Status: http.StatusTooManyRequests})
	self, err := os.Executable()
	require.NoError(t, err)
	var starts []io.Closer
	var wg sync.WaitGroup
	for range 3 {
		child := exec.CommandContext(t.Context(), self, "-test.run=^TestOneProcess$")
		child.Env = append(os.Environ(), "FLEET_REDIS="+addr, "FLEET_URL="+nginx.URL, "GORACE=atexit_sleep_ms=0")
		stdin, err := child.StdinPipe()
		require.NoError(t, err)
		stdout, err := child.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, child.Start())
		out := bufio.NewReader(stdout)
		_, err = out.ReadString('\n')
		require.NoError(t, err)
		starts = append(starts, stdin)
		wg.Go(func() {
			report, _ := io.ReadAll(out)
			assert.NoError(t, child.Wait(), "%s", report)
		})
	}
	for _, stdin := range starts {
		require.NoError(t, stdin.Close())
	}
	wg.Wait()
}

func TestOneProcess(t *testing.T) {
	addr := os.Getenv("FLEET_REDIS")
	if addr == "" {
		t.Skip("a part of TestProcessesShareARateAtNginx")
	}
	host := transport.Host{Limit: throttle.Leaky(40, time.Second), MaxAttempts: 1, NoLearning: true}
	client := newClient(t, redisstore.New(connect(t, addr), patient), nil, host)
	fmt.Println("ready")
	_, err := io.ReadAll(os.Stdin)
	require.NoError(t, err)
	var wg sync.WaitGroup
	for range 2 {
		wg.Go(func() {
			for range 10 {
				assert.NoError(t, get(t.Context(), client, os.Getenv("FLEET_URL")))
			}
		})
	}
	wg.Wait()
}

func TestHighCallsOvertakeTheBacklogsOfOtherProcesses(t *testing.T) {
	t.Parallel()
	addr, provider := testserver.StartRedis(t).Addr, open()
	host := transport.Host{Limit: throttle.Leaky(50, time.Second)}
	batch, stop := context.WithCancel(queue.WithPriority(t.Context(), queue.Low))
	var background, urgent sync.WaitGroup
	for range 8 {
		client := newClient(t, redisstore.New(connect(t, addr), patient), provider, host)
		for range 100 {
			background.Go(func() { _ = get(batch, client, api+"/batch") })
		}
	}
	checkout := newClient(t, redisstore.New(connect(t, addr), patient), provider, host)
	for range 40 {
		urgent.Go(func() { assert.NoError(t, get(queue.WithPriority(t.Context(), queue.High), checkout, api+"/pay")) })
	}
	urgent.Wait()
	stop()
	background.Wait()
	// Equal turns would make 360. A stall of the machine can give the batch a few.
	assert.Less(t, len(provider.Arrivals()), 160)
}

func TestProcessesShareSlotsOverAllKeys(t *testing.T) {
	t.Parallel()
	addr := testserver.StartRedis(t).Addr
	var inFlight atomic.Int64
	provider := transporttest.New(transporttest.Config{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		assert.LessOrEqual(t, inFlight.Add(1), int64(5))
		defer inFlight.Add(-1)
		time.Sleep(20 * time.Millisecond)
	})})
	var wg sync.WaitGroup
	for range 4 {
		host := transport.Host{Limit: throttle.Window(4, time.Hour), Overall: throttle.InFlight(5)}
		client := newClient(t, redisstore.New(connect(t, addr), patient), provider, host)
		for key := range 25 {
			wg.Go(func() { assert.NoError(t, get(transport.WithKey(t.Context(), fmt.Sprint(key)), client, api)) })
		}
	}
	wg.Wait()
}
