package storetest_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

type (
	hosts  = map[string]transport.Host
	routes = map[string]transport.Route
)

// A shop is a provider that bills each call that it answers with a 200.
type shop struct {
	billed atomic.Int64
	// divert may answer a request in another way. It returns 0 to have it billed,
	// and -1 to refuse the connection.
	divert func(*http.Request) (status int, location string)
}

func (s *shop) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{Header: http.Header{}, Body: http.NoBody}
	if s.divert != nil {
		var location string
		resp.StatusCode, location = s.divert(req)
		resp.Header.Set("Location", location)
	}
	switch resp.StatusCode {
	case -1:
		return nil, &net.OpError{Op: "dial", Err: errRefused}
	case 0:
		resp.StatusCode = http.StatusOK
		s.billed.Add(1)
	}
	return resp, nil
}

// open starts a process that calls the shop.
func (r *rig) open(s *shop, h hosts) pod { return r.pods(1, transport.Config{Base: s, Hosts: h})[0] }

// post makes n calls, one after the other, and returns how many got a 200.
func (p pod) post(ctx context.Context, n int, url string) (passed int) {
	for range n {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("order"))
		require.NoError(p.line.t, err)
		resp, err := (&http.Client{Transport: p}).Do(req)
		if err != nil {
			continue
		}
		_, _ = io.Copy(io.Discard, resp.Body)
		resp.Body.Close()
		if resp.StatusCode == http.StatusOK {
			passed++
		}
	}
	return passed
}

func monthly(n int) throttle.Limit { return throttle.Monthly(n, time.UTC) }

func cents(ctx context.Context, n int) context.Context { return queue.WithUnits(ctx, "cents", n) }

func redirecting(status int, hops map[string]string) *shop {
	return &shop{divert: func(req *http.Request) (int, string) {
		if to, ok := hops[req.URL.Host+req.URL.Path]; ok {
			return status, "https://" + to
		}
		return 0, ""
	}}
}

func TestUnitsAreChargedOnceToTheHopThatDoesTheWork(t *testing.T) {
	budget := transport.Host{Limit: monthly(1000).Of("cents")}
	estimated := func(h transport.Host) transport.Host {
		h.Estimate = func(*http.Request) map[string]int { return map[string]int{"cents": 100} }
		return h
	}
	hops := map[string]string{"a.test/": "b.test/", "b.test/": "b.test/done"}
	for _, tc := range []struct {
		name     string
		statuses []int
		hosts    hosts
		units    int
		free     string // a host whose budget must be left whole
	}{
		{"from a host with no limit", []int{301, 302, 303, 307, 308}, hosts{"b.test": budget}, 100, ""},
		{"by the first host's estimate", []int{302, 308}, hosts{"a.test": estimated(transport.Host{}), "b.test": budget}, 0, ""},
		{"by the last host's estimate", []int{302, 308}, hosts{"b.test": estimated(budget)}, 0, ""},
		{"when the work moves", []int{307, 308}, hosts{"a.test": budget, "b.test": budget}, 100, "a.test"},
		{"when the work is done first", []int{301, 302, 303}, hosts{"a.test": budget, "b.test": estimated(budget)}, 100, "b.test"},
	} {
		for _, status := range tc.statuses {
			t.Run(fmt.Sprint(tc.name, " ", status), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					p, ctx := r.open(redirecting(status, hops), tc.hosts), t.Context()
					if tc.units > 0 {
						ctx = cents(ctx, tc.units)
					}
					assert.Equal(t, 10, p.post(ctx, 100, "https://a.test/"))
					if tc.free != "" {
						assert.Equal(t, 10, p.post(cents(t.Context(), 100), 11, "https://"+tc.free+"/direct"))
					}
				})
			})
		}
	}
}

func TestHopThatMovesTheWorkLeavesACapOnCalls(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.open(redirecting(308, map[string]string{"a.test/": "a.test/v2"}), hosts{"a.test": {Limit: monthly(100)}})
		assert.Equal(t, 100, p.post(t.Context(), 200, "https://a.test/"))
	})
}

func TestRedirectToAHopWithNoCapLeavesTheCapOn(t *testing.T) {
	for unit, limit := range map[string]throttle.Limit{"cents": monthly(1000).Of("cents"), "calls": monthly(10)} {
		capped, route := transport.Host{Limit: limit}, routes{"POST /charges": {Limit: limit}}
		rate := transport.Host{Limit: throttle.Token(1e6, sec, 1e6).Of("cents")}
		for name, tc := range map[string]struct {
			to    string
			hosts hosts
		}{
			"another host":                {"b.test/", hosts{"a.test": capped}},
			"a host with only a rate":     {"b.test/", hosts{"a.test": capped, "b.test": rate}},
			"a path outside the route":    {"a.test/charges/", hosts{"a.test": {Routes: route}}},
			"a path under the host's cap": {"a.test/charges/", hosts{"a.test": {Routes: route, Limit: monthly(1e6).Of("cents")}}},
			"a host that moves it again":  {"b.test/on", hosts{"a.test": capped}},
		} {
			for _, status := range []int{307, 308} {
				inBubble(t, func(t *testing.T, r *rig) {
					p := r.open(redirecting(status, map[string]string{"a.test/charges": tc.to, "b.test/on": "c.test/"}), tc.hosts)
					assert.Equal(t, 10, p.post(cents(t.Context(), 100), 100, "https://a.test/charges"), "%s, %s", unit, name)
				})
			}
		}
	}
}

func TestChargeMovesPastAHopWithNoLimit(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		first := transport.Host{Limit: monthly(100).Of("cents"), Estimate: func(*http.Request) map[string]int { return map[string]int{"cents": 100} }}
		p := r.open(redirecting(307, map[string]string{"a.test/": "b.test/", "b.test/": "c.test/"}),
			hosts{"a.test": first, "c.test": {Limit: monthly(1000).Of("cents")}})
		assert.Equal(t, 10, p.post(t.Context(), 100, "https://a.test/"))
	})
}

func TestMovedCallThatNoHopActsOnCostsNothing(t *testing.T) {
	for status, left := range map[int]int{-1: 10, 429: 10, 502: 6} {
		inBubble(t, func(t *testing.T, r *rig) {
			s := &shop{divert: func(req *http.Request) (int, string) {
				if req.URL.Host == "a.test" {
					return 307, "https://b.test/"
				}
				return status, ""
			}}
			p := r.open(s, hosts{"a.test": {Limit: throttle.All(monthly(10), monthly(1000).Of("cents"))}, "b.test": {NoLearning: true}})
			require.Zero(t, p.post(cents(t.Context(), 100), 4, "https://a.test/"))
			s.divert = nil
			assert.Equal(t, left, p.post(cents(t.Context(), 100), 20, "https://a.test/"), "after %d", status)
		})
	}
}

func TestSettleReachesTheHopThatKeptAMovedCharge(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.open(redirecting(307, map[string]string{"a.test/": "b.test/"}), hosts{"a.test": {Limit: monthly(10).Of("cents")}})
		ctx, receipt := queue.Track(cents(t.Context(), 9))
		require.Equal(t, 1, p.post(ctx, 1, "https://a.test/"))
		receipt.Settle("cents", 4)
		assert.Equal(t, 6, p.post(cents(t.Context(), 1), 11, "https://a.test/"))
	})
}

func TestRefusedRedirectSaysWhetherTheCallMayHaveBeenActedOn(t *testing.T) {
	for status, acted := range map[int]bool{302: true, 303: true, 307: false} {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.open(redirecting(status, map[string]string{"a.test/": "b.test/"}), hosts{"b.test": {Limit: monthly(1)}})
			require.Equal(t, 1, p.post(t.Context(), 1, "https://b.test/"))
			_, err := (&http.Client{Transport: p}).Post("https://a.test/", "", nil) //nolint:bodyclose,noctx // it is refused
			assert.Equal(t, "b.test", refusal(t, err, queue.ErrTooLate).Host)
			assert.Equal(t, acted, strings.Contains(err.Error(), "may have been acted on"), err)
		})
	}
}

func TestRejectedRedirectIsRefundedOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		classify := func(a *transport.Answer, _ transport.Verdict) transport.Verdict {
			return transport.Verdict{Rejected: a.Response.StatusCode == http.StatusTemporaryRedirect}
		}
		p := r.open(redirecting(307, map[string]string{"a.test/busy": "b.test/"}),
			hosts{"a.test": {Limit: monthly(1000).Of("cents"), Classify: classify}})
		ctx, billed := cents(t.Context(), 100), 0
		for range 50 {
			billed += p.post(ctx, 1, "https://a.test/")
			p.post(ctx, 1, "https://a.test/busy")
		}
		assert.Equal(t, 10, billed)
	})
}

func TestTotalLimitDoesNotKeepUnitsFromTheNextHopsCap(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		cfg := transport.Config{
			Base:  redirecting(302, map[string]string{"a.test/": "b.test/"}),
			Hosts: hosts{"b.test": {Limit: monthly(1000).Of("cents")}},
		}
		cfg.Total.Limit = throttle.Token(1e6, time.Second, 1e6).Of("cents")
		assert.Equal(t, 10, r.pods(1, cfg)[0].post(cents(t.Context(), 100), 100, "https://a.test/"))
	})
}

func TestSettleGoesWhereEachUnitWent(t *testing.T) {
	for status, centsAt := range map[int]string{303: "a.test", 307: "b.test"} {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.open(redirecting(status, map[string]string{"a.test/": "b.test/"}), hosts{
				"a.test": {Limit: monthly(10).Of("cents")},
				"b.test": {Limit: throttle.All(monthly(10).Of("cents"), monthly(10).Of("tokens"))},
			})
			ctx, receipt := queue.Track(cents(t.Context(), 9)) // tokens have no estimate
			require.Equal(t, 1, p.post(ctx, 1, "https://a.test/"))
			receipt.Settle("cents", 4)
			receipt.Settle("tokens", 7)
			for _, host := range []string{"a.test", "b.test"} {
				left := map[bool]int{true: 6, false: 10}[host == centsAt]
				assert.Equal(t, left, p.post(cents(t.Context(), 1), 11, "https://"+host+"/direct"), "cents at %s after a %d", host, status)
			}
			assert.Equal(t, 3, p.post(tokens(t.Context(), 1), 11, "https://b.test/direct"))
		})
	}
}

func TestKeyMeantForAnotherHostDoesNotMultiplyACap(t *testing.T) {
	for name, tc := range map[string]struct {
		host transport.Host
		want int
	}{
		"on the host":   {transport.Host{Limit: monthly(10)}, 10},
		"on a route":    {transport.Host{Routes: routes{"/": {Limit: monthly(10)}}}, 10},
		"with Key":      {transport.Host{Limit: monthly(10), Key: transport.KeyByHeader("Account")}, 50},
		"with KeyLimit": {transport.Host{KeyLimit: func(string) throttle.Limit { return monthly(10) }}, 50},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			s := new(shop)
			p := r.open(s, hosts{"api.test": tc.host})
			for key := range 5 {
				p.post(transport.WithKey(t.Context(), fmt.Sprint(key)), 20, "https://api.test/")
			}
			assert.EqualValues(t, tc.want, s.billed.Load(), name)
		})
	}
}

func TestCapCountsOnlyCallsThatMayHaveBeenActedOn(t *testing.T) {
	for status, want := range map[int]int{-1: 100, 429: 100, 502: 40} {
		for name, h := range map[string]transport.Host{
			"host":  {Limit: monthly(100)},
			"route": {Routes: routes{"/": {Limit: monthly(200), Cost: 2}}},
		} {
			inBubble(t, func(t *testing.T, r *rig) {
				s := &shop{divert: func(*http.Request) (int, string) { return status, "" }}
				h.Billed, h.NoLearning = true, true
				p := r.open(s, hosts{"api.test": h})
				require.Zero(t, p.post(t.Context(), 60, "https://api.test/"))
				s.divert = nil
				assert.Equal(t, want, p.post(t.Context(), 200, "https://api.test/"), "%s, after %d", name, status)
			})
		}
	}
}

func TestThrottledCallLeavesTheCapButStillSpendsTheRate(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(2, queue.Config{Limit: throttle.All(monthly(1), throttle.Window(1, time.Minute)), NoLearning: true})
		err := fleet[0].Do(t.Context(), func(context.Context) error { return queue.Throttled(errRefused, 0) })
		require.ErrorIs(t, err, errRefused)
		require.NoError(t, fleet[1].call(t.Context()))
		assert.Equal(t, time.Minute, r.now())
	})
}

func TestCapFollowsWhatItCoversHoweverThatIsSpelt(t *testing.T) {
	onRoute := func(host, pattern string) hosts { return hosts{host: {Routes: routes{pattern: {Limit: monthly(10)}}}} }
	onHost := func(host string) hosts { return hosts{host: {Limit: monthly(10)}} }
	besidePlain := hosts{"api.test:443": {Limit: monthly(10)}, "api.test": {}}
	for name, spellings := range map[string][2]hosts{
		"a wildcard's name":      {onRoute("api.test", "/x/{id}"), onRoute("api.test", "/x/{item}")},
		"the rest of a path":     {onRoute("api.test", "POST /x/"), onRoute("api.test", "POST  /x/{rest...}")},
		"a default port":         {onHost("api.test:443"), onHost("api.test")},
		"a wildcard host":        {onHost("api.test:443"), onHost("*.test")},
		"port and route":         {onRoute("api.test:443", "/x/{id}"), onRoute("api.test", "/x/{item}")},
		"a second cap before it": {onHost("api.test"), {"api.test": {Limit: throttle.All(monthly(1000), monthly(10))}}},
		"other ports set apart":  {onHost("api.test:443"), besidePlain},
	} {
		for _, by := range []string{"Update", "restart"} {
			t.Run(name+", by "+by, func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					s := new(shop)
					p := r.open(s, spellings[0])
					for turn := 1; turn <= 5; turn++ { // there and back, three calls at a time
						p.post(t.Context(), 3, "https://api.test/x/1")
						assert.EqualValues(t, min(3*turn, 10), s.billed.Load())
						if by == "Update" {
							require.NoError(t, p.Update(transport.Config{Hosts: spellings[turn%2]}))
						} else {
							p = r.open(s, spellings[turn%2])
						}
					}
				})
			})
		}
	}
}

func TestCapFollowsTrafficOnAnotherPort(t *testing.T) {
	keys := []string{"api.test", "api.test:8443", "*.test", "*"}
	for name, h := range map[string]transport.Host{
		"host": {Limit: monthly(10)}, "route": {Routes: routes{"/": {Limit: monthly(10)}}},
		"key": {Limit: monthly(10), Key: func(*http.Request) string { return "account" }},
	} {
		for _, from := range keys {
			for _, to := range keys {
				for _, by := range []string{"Update", "restart"} {
					inBubble(t, func(t *testing.T, r *rig) {
						s, spellings := new(shop), [2]hosts{{from: h}, {to: h}}
						time.Sleep(31*24*time.Hour - 30*sec)
						p := r.open(s, spellings[0])
						p.post(t.Context(), 1, "https://api.test:8443/")
						time.Sleep(time.Minute) // each period has to note the port afresh
						for turn := 1; turn <= 5; turn++ {
							p.post(t.Context(), 3, "https://api.test:8443/")
							require.EqualValues(t, 1+min(3*turn, 10), s.billed.Load(), "%s, %s to %s by %s", name, from, to, by)
							if by == "Update" {
								require.NoError(t, p.Update(transport.Config{Hosts: spellings[turn%2]}))
							} else {
								p = r.open(s, spellings[turn%2])
							}
						}
						require.NoError(t, p.Shutdown(t.Context()))
					})
				}
			}
		}
	}
}

func TestPortsUnderAWildcardCountApart(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.open(new(shop), hosts{"*.test": {Limit: monthly(5)}})
		for _, url := range []string{"https://api.test", "https://api.test:8443", "https://api.test:9443"} {
			assert.Equal(t, 5, p.post(t.Context(), 9, url), url)
		}
	})
}

func TestPortsWithCapsOfTheirOwnCountApart(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		h := hosts{"api.test:443": {Limit: monthly(5)}, "api.test": {Limit: monthly(5)}, "api.test:8443": {Limit: monthly(5)}}
		for _, url := range []string{"https://api.test", "http://api.test", "https://api.test:8443"} {
			assert.Equal(t, 5, r.open(new(shop), h).post(t.Context(), 9, url), url)
		}
	})
}

func TestRunningProcessesRestoreACapThatTheStoreHasLost(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		time.Sleep(31*24*time.Hour - time.Hour) // a whole month of reading tallies is slow to play
		var events []string
		fleet := r.fleet(3, queue.Config{Limit: monthly(100), OnEvent: func(_ context.Context, e queue.Event) {
			events = append(events, e.Kind)
		}})
		spend := func(p *process, n int) {
			for range n {
				if err := p.call(t.Context()); err != nil {
					assert.Equal(t, "spent cap", refusal(t, err, queue.ErrTooLate).HeldBy)
				}
			}
		}
		spend(fleet[0], 20)
		spend(fleet[1], 30)
		assert.NotContains(t, events, queue.EventCapRestored)
		r.Wipe()
		spend(fleet[2], 5)  // new, so it knows nothing
		spend(fleet[0], 5)  // it saw 20
		spend(fleet[1], 10) // it saw 50
		r.Wipe()
		spend(fleet[1], 100)
		spend(fleet[0], 100)
		r.Wipe()
		spend(fleet[0], 1)
		assert.Len(t, r.departures(), 100)
		assert.Len(t, slices.DeleteFunc(events, func(kind string) bool { return kind != queue.EventCapRestored }), 4)

		r.Wipe()
		time.Sleep(31 * 24 * time.Hour)
		spend(fleet[0], 200)
		assert.Len(t, r.departures(), 200, "the last period's tally does not count in this one")
	})
}

func TestCapIsExactWhoeverIsFirstAfterALoss(t *testing.T) {
	// A step is a process's letter and how many calls it tries, "lose", "wait" or "stop-b".
	for name, steps := range map[string]string{
		"a quiet process":                      "a1 b45 lose a45 b3",
		"long after the busy one's last call":  "a1 b30 wait lose a45",
		"after the busy one has shut down":     "a1 b30 lose stop-b a45",
		"after the busy one had shut down":     "a1 b30 stop-b wait lose a45",
		"a new process, after an idle one":     "b30 lose wait c45",
		"after two losses":                     "a1 b10 lose a10 lose b5 a5 b45 a45",
		"after two losses, and a new process":  "a1 b10 lose c10 lose b2 c2 a2 b45 c45",
		"after losses that only new ones meet": "a10 lose b10 lose c10 lose a1 b1 c45",
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				fleet := r.fleet(3, queue.Config{Limit: monthly(40)})
				for step := range strings.FieldsSeq(steps) {
					switch step {
					case "lose":
						r.Wipe()
					case "wait":
						time.Sleep(50 * time.Minute)
					case "stop-b":
						require.NoError(t, fleet[1].Shutdown(t.Context()))
					default:
						n, err := strconv.Atoi(step[1:])
						require.NoError(t, err)
						for range n {
							_ = fleet[step[0]-'a'].call(t.Context())
						}
					}
				}
				assert.Len(t, r.departures(), 40)
				runtime.KeepAlive(fleet)
			})
		})
	}
}

func TestIdleProcessRestoresEveryKeyYetReadsFewWhileNoneIsLost(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		time.Sleep(31*24*time.Hour - time.Hour) // a whole month of reading tallies is slow to play
		const keys = 100
		h := hosts{"api.test": {Routes: routes{"/": {Limit: monthly(2)}}, Key: transport.KeyByHeader("Account")}}
		spend := func(p pod) (passed int) {
			for key := range keys {
				passed += p.post(transport.WithKey(t.Context(), fmt.Sprint(key)), 2, "https://api.test/")
			}
			return passed
		}
		idle := r.open(new(shop), h)
		require.Equal(t, 2*keys, spend(idle))
		before := r.requests.Load()
		time.Sleep(21 * sec)
		assert.EqualValues(t, 80, r.requests.Load()-before, "8 reads every 2 s")
		r.Wipe()
		time.Sleep(2 * sec)
		fresh := r.open(new(shop), h)
		assert.Zero(t, spend(fresh))

		require.NoError(t, fresh.Shutdown(t.Context()))
		time.Sleep(33 * 24 * time.Hour)
		before = r.requests.Load()
		time.Sleep(24 * time.Hour)
		assert.Equal(t, before, r.requests.Load(), "the period is over, so there is nothing to guard")
		runtime.KeepAlive(idle)
	})
}

func TestRefundThatIsSentAgainAfterALossCountsOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		fleet := r.fleet(2, queue.Config{Limit: monthly(100).Of("cents")})
		ctx, receipt := queue.Track(cents(t.Context(), 10))
		require.NoError(t, fleet[0].call(ctx))
		fail(errLost, fleet[0])
		receipt.Settle("cents", 0) // the store has this, but the process cannot know
		require.NoError(t, fleet[1].call(cents(t.Context(), 80)))
		time.Sleep(ms)
		r.Wipe()
		require.NoError(t, fleet[1].call(cents(t.Context(), 20)))
		fail(nil, fleet[0])
		time.Sleep(sec)
		assert.ErrorIs(t, fleet[1].call(cents(t.Context(), 1)), queue.ErrTooLate)
	})
}

func TestUpdateCannotAddAStore(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		q, err := queue.New(queue.Config{})
		require.NoError(t, err)
		assert.ErrorContains(t, q.Update(queue.Config{Store: r.store.Load()}), "Store cannot be added")
	})
}

func TestANewCapWorksWithAStoreThatTakesMostOfItsTimeout(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(490 * ms)
		s := new(shop)
		r.open(s, hosts{"api.test": {Limit: monthly(3)}}).post(t.Context(), 5, "https://api.test/")
		assert.EqualValues(t, 3, s.billed.Load())
	})
}

// spendAsFirstRelease asks for so many calls under a key of Hosts, where the first release stores a host. It returns how many were granted.
func (r *rig) spendAsFirstRelease(key string, limit throttle.Limit, calls int) (granted int) {
	reply, err := r.store.Load().Spend(r.t.Context(), throttle.Request{
		Key: key, Member: "old", Scopes: []throttle.Scope{{Limit: limit}}, Calls: slices.Repeat([]throttle.Call{{Cost: 1}}, calls),
	})
	require.NoError(r.t, err)
	return len(slices.DeleteFunc(reply.Decisions, func(d throttle.Decision) bool { return !d.Granted }))
}

func TestACappedHostWithADefaultPortSharesItsAllowanceWithTheFirstRelease(t *testing.T) {
	for key, url := range map[string]string{"api.test:443": "https://api.test/", "api.test:80": "http://api.test/"} {
		for _, limit := range []throttle.Limit{monthly(10), throttle.All(throttle.Token(1, time.Hour, 10), monthly(99))} {
			inBubble(t, func(t *testing.T, r *rig) {
				s, h := new(shop), hosts{key: {Limit: limit}}
				require.Equal(t, 2, r.spendAsFirstRelease(key, limit, 2))
				r.open(s, h).post(t.Context(), 1, url)
				require.Equal(t, 2, r.spendAsFirstRelease(key, limit, 2))
				r.open(s, h).post(t.Context(), 2, url)
				assert.Contains(t, slices.Collect(maps.Values(r.server(h).left(t.Context()))), 3)
				assert.Equal(t, 3, r.spendAsFirstRelease(key, limit, 9), "%s, %s", key, limit)
				r.open(s, h).post(t.Context(), 2, url)
				assert.EqualValues(t, 3, s.billed.Load(), "%s, %s", key, limit)
			})
		}
	}
}

func TestAProcessJoinsTheFirstReleaseOnceThatSpendsAndLeavesItWithThePeriod(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		const key, url = "api.test:443", "https://api.test/"
		s, limit := new(shop), throttle.Daily(10, time.UTC)
		p := r.open(s, hosts{key: {Limit: limit}})
		p.post(t.Context(), 3, url)
		require.Equal(t, 2, r.spendAsFirstRelease(key, limit, 2))
		time.Sleep(10 * sec)
		p.post(t.Context(), 1, url)
		assert.Equal(t, 4, r.spendAsFirstRelease(key, limit, 9))

		r.sleepUntil(25 * time.Hour)
		bare := r.open(s, hosts{"api.test": {Limit: limit}})
		for range 3 {
			bare.post(t.Context(), 3, url)
			p.post(t.Context(), 3, url)
		}
		assert.EqualValues(t, 4+10, s.billed.Load())
	})
}
