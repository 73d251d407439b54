package storetest_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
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

// A server is a process that has a Transport, and a provider to itself.
type server struct {
	*transport.Transport
	line     *process
	provider *transporttest.Provider

	mu     sync.Mutex
	events []queue.Event
}

func (r *rig) server(hosts map[string]transport.Host) *server {
	s := &server{line: &process{rig: r}, provider: transporttest.New(transporttest.Config{})}
	var err error
	s.Transport, err = transport.New(transport.Config{Hosts: hosts, Store: s.line, Base: s.provider, OnEvent: func(_ context.Context, e queue.Event) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events = append(s.events, e)
	}})
	require.NoError(r.t, err)
	return s
}

func (s *server) get(ctx context.Context, key, url string) error {
	req, err := http.NewRequestWithContext(transport.WithKey(ctx, key), http.MethodGet, url, nil)
	require.NoError(s.line.t, err)
	resp, err := s.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// left returns what remains of each allowance, by its host, key, route and rule.
func (s *server) left(ctx context.Context) map[string]int {
	all, err := s.Allowances(ctx)
	require.NoError(s.line.t, err)
	left := map[string]int{}
	for _, a := range all {
		left[fmt.Sprintf("%s|%s|%s|%s", a.Host, a.Key, a.Route, a.Rule)] = a.Remaining
	}
	return left
}

const payURL = "https://pay.test/v1/charges"

func payHost(h transport.Host) map[string]transport.Host {
	return map[string]transport.Host{"pay.test": h}
}

func assertPaused(t *testing.T, err error) {
	t.Helper()
	assert.Equal(t, queue.HeldByManualPause, refusal(t, err, queue.ErrTooLate).HeldBy)
}

func TestPauseAndResumeReachEveryKeyOfEveryProcessWithinTwoSeconds(t *testing.T) {
	for name, host := range map[string]transport.Host{
		"no limit":         {NoLearning: true},
		"a limit":          {Limit: throttle.Leaky(10, sec), MaxPause: sec},
		"an Overall limit": {Overall: throttle.Token(10, sec, 10)},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(40 * ms)
				host.MaxWait = queue.Forever
				operator, busy := r.server(payHost(host)), r.server(payHost(host))
				for _, key := range []string{"", "a", "b"} {
					r.workers.Go(func() {
						for r.now() < 40*sec {
							assert.NoError(t, busy.get(t.Context(), key, payURL))
							time.Sleep(100 * ms)
						}
					})
				}
				r.sleepUntil(5300 * ms)
				require.NoError(t, operator.Pause(t.Context(), "pay.test", time.Hour))
				r.sleepUntil(7300 * ms)
				sent := len(busy.provider.Arrivals())
				r.sleepUntil(30 * sec)
				assert.Len(t, busy.provider.Arrivals(), sent)
				assert.Equal(t, queue.HeldByManualPause, busy.Stats()["pay.test"].HeldBy)

				require.NoError(t, r.server(nil).Resume(t.Context(), "pay.test"), "a process with no settings can resume")
				r.sleepUntil(32 * sec)
				assert.GreaterOrEqual(t, len(busy.provider.Arrivals()), sent+3)
				r.workers.Wait()
				var heard []string
				for _, e := range busy.events {
					if e.Kind != queue.EventSent {
						heard = append(heard, e.Kind)
					}
				}
				assert.Equal(t, []string{queue.EventPaused, queue.EventResumed}, heard)
			})
		})
	}
}

func TestNewAndIdleProcessesSendAndSpendNothingDuringAPause(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(40 * ms)
		hosts := payHost(transport.Host{Limit: throttle.All(throttle.Monthly(100, time.UTC), throttle.Window(10, time.Hour))})
		operator, idle := r.server(hosts), r.server(hosts)
		require.NoError(t, idle.get(t.Context(), "", payURL))
		require.NoError(t, operator.Pause(t.Context(), "pay.test", time.Hour))
		time.Sleep(2 * sec)
		for _, s := range []*server{idle, r.server(hosts), r.server(hosts), r.server(hosts)} {
			ctx, receipt := queue.Track(t.Context())
			assertPaused(t, s.get(ctx, "", payURL))
			assert.False(t, receipt.MaybeSent())
			fail(errRefused, s.line) // the process exits at once
		}
		_, err := r.server(hosts).Forecast(httptest.NewRequest(http.MethodGet, payURL, nil))
		assertPaused(t, err)
		assert.Len(t, idle.provider.Arrivals(), 1)
		assert.Equal(t, map[string]int{"pay.test|||monthly 100 UTC": 99, "pay.test|||window 10/h": 9}, operator.left(t.Context()))
	})
}

func TestPausesAndAllowancesGoThroughRealStores(t *testing.T) {
	for name, open := range map[string]func(*testing.T) throttle.Store{
		"Redis": func(t *testing.T) throttle.Store {
			client := redis.NewClient(&redis.Options{Addr: testserver.StartRedis(t).Addr})
			t.Cleanup(func() { assert.NoError(t, client.Close()) })
			return redisstore.New(client, redisstore.Options{Timeout: time.Minute})
		},
		"a file": func(t *testing.T) throttle.Store {
			store, err := filestore.Open(filepath.Join(t.TempDir(), "allowance"))
			require.NoError(t, err)
			return store
		},
	} {
		t.Run(name, func(t *testing.T) {
			store := open(t)
			// run is one short life of a program.
			run := func(work func(*server)) {
				s := &server{line: &process{rig: &rig{t: t}}}
				var err error
				s.Transport, err = transport.New(transport.Config{Store: store, Base: transporttest.New(transporttest.Config{}), Hosts: payHost(transport.Host{
					Limit: throttle.Window(10, time.Hour), Key: transport.KeyByHeader("Account"),
				})})
				require.NoError(t, err)
				work(s)
				require.NoError(t, s.Shutdown(t.Context()))
			}
			run(func(s *server) { assert.NoError(t, s.get(t.Context(), "a", payURL)) })
			run(func(s *server) { assert.NoError(t, s.Pause(t.Context(), "pay.test", queue.Forever)) })
			run(func(s *server) { assertPaused(t, s.get(t.Context(), "a", payURL)) })
			run(func(s *server) { assert.NoError(t, s.Resume(t.Context(), "pay.test")) })
			run(func(s *server) { assert.NoError(t, s.get(t.Context(), "a", payURL)) })
			run(func(s *server) {
				assert.Equal(t, map[string]int{"pay.test|ca978112||window 10/h": 8}, s.left(t.Context()))
			})
		})
	}
}

func TestOperatorsAndCallersMayAllActAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(4 * ms)
		hosts := payHost(transport.Host{Limit: throttle.Token(50, sec, 5), Overall: throttle.Monthly(1000, time.UTC), MaxWait: queue.Forever})
		fleet := []*server{r.server(hosts), r.server(hosts)}
		for _, s := range fleet {
			for _, act := range []func(i int) error{
				func(i int) error { return s.get(t.Context(), fmt.Sprint(i%3), payURL) },
				func(int) error { return s.Pause(t.Context(), "pay.test", 300*ms) },
				func(int) error { return s.Resume(t.Context(), "pay.test") },
				func(int) error { return s.Update(transport.Config{Hosts: hosts}) },
				func(int) error { _, err := s.Allowances(t.Context()); return err },
			} {
				r.workers.Go(func() {
					for i := range 10 {
						assert.NoError(t, act(i))
						time.Sleep(20 * ms)
					}
				})
			}
		}
		r.workers.Wait()
		time.Sleep(sec)
		assert.Equal(t, 980, fleet[0].left(t.Context())["pay.test|||monthly 1000 UTC"])
	})
}

func TestAProcessThatWasCutOffHearsOfAShorterPause(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		hosts := payHost(transport.Host{})
		cutOff := r.server(hosts)
		require.NoError(t, cutOff.Pause(t.Context(), "pay.test", queue.Forever))
		fail(errRefused, cutOff.line)
		require.NoError(t, r.server(hosts).Pause(t.Context(), "pay.test", sec))
		time.Sleep(5 * time.Minute)
		assertPaused(t, cutOff.get(t.Context(), "", payURL))
		fail(nil, cutOff.line)
		time.Sleep(2 * sec)
		assert.NoError(t, cutOff.get(t.Context(), "", payURL))
	})
}

func TestAPauseOutlivesTheStoresTroubles(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		hosts := payHost(transport.Host{})
		operator := r.server(hosts)
		require.NoError(t, r.server(hosts).Resume(t.Context(), "pay.test"), "an older order must not undo the pause")
		time.Sleep(sec)
		fail(errSilent, operator.line)
		require.ErrorIs(t, operator.Pause(t.Context(), "pay.test", time.Hour), queue.ErrStore)
		assertPaused(t, operator.get(t.Context(), "", payURL))

		fail(nil, operator.line)
		time.Sleep(2 * sec)
		assertPaused(t, r.server(hosts).get(t.Context(), "", payURL))
		r.Wipe()
		time.Sleep(2 * sec)
		assertPaused(t, r.server(hosts).get(t.Context(), "", payURL))
	})
}

func TestAStoreHoldsABoundedNumberOfPauses(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		s := r.server(map[string]transport.Host{"*": {}})
		for i := range 128 {
			require.NoError(t, s.Pause(t.Context(), fmt.Sprint("host", i), 10*sec))
		}
		require.ErrorContains(t, s.Pause(t.Context(), "pay.test", 10*sec), "128 hosts are paused already")
		require.NoError(t, s.Resume(t.Context(), "host0"))
		time.Sleep(2 * sec)
		assertPaused(t, r.server(nil).get(queue.WithMaxWait(t.Context(), sec), "", payURL))
	})
}

func TestOnlyBusyProcessesReadPausesAndOnceASecond(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		s := r.server(nil)
		for r.now() < 10*sec {
			require.NoError(t, s.get(t.Context(), "", payURL))
			time.Sleep(50 * ms)
		}
		time.Sleep(time.Hour)
		assert.EqualValues(t, 10, r.reads.Load())
	})
}
