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
	// A process that knows of a pause keeps reading the store, and a bubble may not end during a read.
	r.t.Cleanup(func() { assert.NoError(r.t, s.Shutdown(context.Background())) })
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

func TestTheLaterOrderStands(t *testing.T) {
	hosts := payHost(transport.Host{})
	// play runs a timeline once with a Pause and then a Resume, and once the other way round.
	play := func(name string, timeline func(r *rig, first, second *server, earlier, later func(*server) error)) {
		for _, endsPaused := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", ending paused: ", endsPaused), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					earlier := func(s *server) error { return s.Pause(t.Context(), "pay.test", time.Hour) }
					later := func(s *server) error { return s.Resume(t.Context(), "pay.test") }
					if endsPaused {
						earlier, later = later, earlier
					}
					r.setRTT(40 * ms)
					first, second := r.server(hosts), r.server(hosts)
					timeline(r, first, second, earlier, later)
					time.Sleep(4 * sec)
					for _, s := range []*server{r.server(hosts), first, second} {
						err := s.get(t.Context(), "", payURL)
						assert.Equal(t, endsPaused, err != nil, "%v", err)
					}
				})
			})
		}
	}
	mendInTurn := func(first, second *server) {
		fail(nil, first.line)
		time.Sleep(3 * sec)
		fail(nil, second.line)
	}
	play("both are given in an outage", func(_ *rig, first, second *server, earlier, later func(*server) error) {
		fail(errRefused, first.line, second.line)
		assert.ErrorIs(t, earlier(first), queue.ErrStore)
		time.Sleep(sec)
		assert.ErrorIs(t, later(second), queue.ErrStore)
		mendInTurn(first, second)
	})
	play("the store comes back empty", func(r *rig, first, second *server, earlier, later func(*server) error) {
		assert.NoError(t, earlier(first))
		fail(errRefused, first.line, second.line)
		r.Wipe()
		time.Sleep(sec)
		assert.ErrorIs(t, later(second), queue.ErrStore)
		mendInTurn(first, second)
	})
	play("the earlier is given in a process that stays cut off", func(_ *rig, first, second *server, earlier, later func(*server) error) {
		fail(errRefused, first.line)
		assert.ErrorIs(t, earlier(first), queue.ErrStore)
		time.Sleep(sec)
		assert.NoError(t, later(second))
		time.Sleep(10 * time.Minute)
		fail(nil, first.line)
	})
	play("a replica that missed the later takes over", func(r *rig, first, second *server, earlier, later func(*server) error) {
		assert.NoError(t, earlier(first))
		reply, err := first.line.Spend(context.Background(), throttle.Request{Key: "#pauses", Scopes: make([]throttle.Scope, 1)})
		assert.NoError(t, err)
		assert.NoError(t, later(second))
		r.Wipe()
		_, err = first.line.Spend(context.Background(), throttle.Request{Key: "#pauses", Member: "m", Scopes: make([]throttle.Scope, 1), Notes: reply.Notes})
		assert.NoError(t, err)
	})
}

// A steppedStore is one Ledger whose clock can be set back.
type steppedStore struct {
	mu     sync.Mutex
	back   time.Duration
	ledger throttle.Ledger
}

func (*steppedStore) Policy() throttle.Policy { return throttle.Policy{} }

func (s *steppedStore) Spend(_ context.Context, req throttle.Request) (throttle.Reply, error) {
	time.Sleep(ms)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger.Apply(time.Now().Add(-s.back), req), nil
}

func TestAnOrderStandsThoughTheStoresClockWasSetBack(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *rig) {
		store := &steppedStore{}
		start := func() *transport.Transport {
			tr, err := transport.New(transport.Config{Store: store, Hosts: payHost(transport.Host{})})
			require.NoError(t, err)
			return tr
		}
		for _, paused := range []bool{true, false, true} {
			if paused {
				require.NoError(t, start().Pause(t.Context(), "pay.test", time.Hour))
			} else {
				require.NoError(t, start().Resume(t.Context(), "pay.test"))
			}
			_, err := start().Forecast(httptest.NewRequest(http.MethodGet, payURL, nil))
			assert.Equal(t, paused, err != nil, "%v", err)
			store.mu.Lock()
			store.back += time.Minute
			store.mu.Unlock()
		}
	})
}

func TestOtherHostsOrdersDoNotPushAPauseOutOfTheStore(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		s := r.server(map[string]transport.Host{"*": {}})
		require.NoError(t, s.Pause(t.Context(), "pay.test", queue.Forever))
		require.NoError(t, s.Pause(t.Context(), "sms.test", queue.Forever))
		ended := make([]throttle.Note, 254) // with the two pauses they fill the store
		for i := range ended {
			ended[i] = throttle.Note{Name: fmt.Sprint("host", i), Value: `{"id":"resumed","at":1,"for":0}`, Life: time.Hour}
		}
		_, err := s.line.Spend(t.Context(), throttle.Request{Key: "#pauses", Member: "m", Scopes: make([]throttle.Scope, 1), Notes: ended})
		require.NoError(t, err)
		time.Sleep(ms)
		require.NoError(t, s.Pause(t.Context(), "mail.test", time.Hour))
		fail(errRefused, s.line) // the process exits
		assertPaused(t, r.server(nil).get(t.Context(), "", payURL))
		assertPaused(t, r.server(nil).get(t.Context(), "", "https://sms.test"))
	})
}

func TestAnIdleProcessObeysAPauseThoughItsLastRequestFailed(t *testing.T) {
	for name, limit := range map[string]throttle.Limit{"no limit": {}, "a share of a limit": throttle.Token(10, sec, 10)} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(40 * ms)
				r.Outage.Processes = 2
				hosts := payHost(transport.Host{Limit: limit})
				idle := r.server(hosts)
				fail(errRefused, idle.line)
				require.NoError(t, idle.get(t.Context(), "", payURL))
				time.Sleep(time.Hour)
				fail(nil, idle.line)
				require.NoError(t, r.server(hosts).Pause(t.Context(), "pay.test", time.Hour))
				time.Sleep(2 * sec)
				assertPaused(t, idle.get(t.Context(), "", payURL))
			})
		})
	}
}

func TestABusyProcessDoesNotWaitForPausesInAnOutage(t *testing.T) {
	for _, keys := range []int{1, 100} {
		inBubble(t, func(t *testing.T, r *rig) {
			s := r.server(payHost(transport.Host{}))
			fail(errSilent, s.line)
			for i := range keys {
				r.workers.Go(func() { assert.NoError(t, s.get(t.Context(), fmt.Sprint(i), payURL)) })
			}
			r.workers.Wait()
			for i := range 200 {
				began := r.now()
				require.NoError(t, s.get(t.Context(), fmt.Sprint(i%keys), payURL))
				require.Equal(t, began, r.now())
				time.Sleep(100 * ms)
			}
		})
	}
}

func TestACallThatMayNotWaitObeysAPauseInANewProcess(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(40 * ms)
		require.NoError(t, r.server(payHost(transport.Host{})).Pause(t.Context(), "pay.test", time.Hour))
		assertPaused(t, r.server(nil).get(queue.WithMaxWait(t.Context(), queue.NoWait), "", payURL))
	})
}

func TestAnIdleProcessObeysAPauseThoughItsCallsCannotWaitForTheStore(t *testing.T) {
	for _, idle := range []time.Duration{2 * sec, time.Minute} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.setRTT(80 * ms)
			s := r.server(nil)
			call := func() error {
				ctx, cancel := context.WithTimeout(t.Context(), 60*ms)
				defer cancel()
				return s.get(ctx, "", payURL)
			}
			require.NoError(t, call())
			time.Sleep(idle)
			require.NoError(t, r.server(payHost(transport.Host{})).Pause(t.Context(), "pay.test", time.Hour))
			time.Sleep(2 * sec)
			assertPaused(t, call())
			assert.Len(t, s.provider.Arrivals(), 1)
		})
	}
}

func TestNothingWritesAPauseAfterShutdown(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		s := r.server(payHost(transport.Host{}))
		require.NoError(t, s.Pause(t.Context(), "pay.test", time.Hour))
		require.NoError(t, s.Shutdown(t.Context()))
		r.Wipe()
		time.Sleep(5 * sec)
		s.left(t.Context()) // as a last scrape does
		assert.Equal(t, int64(1), r.requests.Load()-r.reads.Load(), "the one write is that of Pause")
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
