package scenario

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
)

// measured waits for the run to end, and logs its figures.
func measured(t *testing.T, r *run) Figures {
	t.Helper()
	f := r.figures()
	t.Log(f)
	return f
}

// untouched checks that every healthy call succeeded, and that none waited 300 ms.
func untouched(t *testing.T, f Figures) {
	t.Helper()
	atLeast(t, "share of healthy calls that succeeded", f.Succeeded, 1)
	atLeast(t, "share of healthy calls that waited under 300 ms", f.Prompt, 1)
}

func isLimited(c *call) bool { return c.role == limited }

func TestAHoldReachesAsFarAsTheEvidence(t *testing.T) {
	for name, banned := range map[string]func(int) request{
		"one user, on every endpoint": mixed(limited, 1, 6),
		"one endpoint, for every user": func(i int) request {
			return request{role: limited, target: withID("POST /v1/exports", i), user: 1 + i%10}
		},
		"one resource, for every user": func(i int) request {
			return request{role: limited, target: "GET /v1/orders/7", user: 1 + i%10}
		},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.provide(only(isLimited, r.ban(0, time.Minute)))
			r.steady(5, time.Minute, banned)
			r.steady(10, time.Minute, func(i int) request { return request{target: withID(nthEndpoint(i, 6), i), user: 1 + i%10} })

			f := measured(t, r)
			unharmed(t, f)
			atMost(t, "calls sent into the ban, besides those in flight", f.IntoBan, 10)
			atMost(t, "calls that failed", f.Failed, 0)
		})
	}
}

func TestACallThatPassesClearsEveryScopeItIsIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The host asks for ten minutes, but relents after five seconds.
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.during(0, 5*time.Second, refuse(http.StatusTooManyRequests, 10*time.Minute)))
		r.steady(10, 5*time.Second, mixed(doomed, 1, 1))

		// Tests are a minute apart at most, so one has passed by the time these start.
		r.sleepUntil(5 * time.Second)
		r.steady(1, 65*time.Second, func(i int) request { return request{role: limited, target: withID("GET /v1/orders", 100+i)} })
		r.sleepUntil(70 * time.Second)
		for i := range 10 {
			r.start(request{target: withID("GET /v1/orders", 200+i)})
			r.start(request{target: withID(nthEndpoint(i, 12), 300+i), user: i})
		}

		untouched(t, measured(t, r))
	})
}

func TestAStatedScopeIsHeldWholeAndNotTested(t *testing.T) {
	slow := func(whom transport.Scope) func(*transport.Answer, transport.Verdict) transport.Verdict {
		return func(a *transport.Answer, v transport.Verdict) transport.Verdict {
			if a.Response != nil && a.Response.StatusCode == http.StatusBadRequest {
				return transport.Verdict{Retry: true, Rejected: true, Slow: whom, After: 30 * time.Second}
			}
			return v
		}
	}
	for name, tc := range map[string]struct {
		host   transport.Host
		status int
		others role // of the calls that are not for orders
	}{
		"by a route's own limit": {
			transport.Host{Routes: map[string]transport.Route{"GET /v1/orders/{id}": {Limit: throttle.Token(100, time.Second, 100)}}},
			http.StatusTooManyRequests, healthy,
		},
		"by a classifier, for a route": {
			transport.Host{Routes: map[string]transport.Route{"GET /v1/orders/{id}": {}}, Classify: slow(transport.SlowRoute)},
			http.StatusBadRequest, healthy,
		},
		"by a classifier, for the host": {transport.Host{Classify: slow(transport.SlowQueue)}, http.StatusBadRequest, limited},
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(sluice(t, tc.host), Conditions{})
			r.provide(only(isLimited, r.during(0, 30*time.Second, refuse(tc.status, 30*time.Second))))
			r.start(request{role: limited, target: "GET /v1/orders/7"})
			r.sleepUntil(time.Second)
			r.steady(2, 40*time.Second, mixed(limited, 5, 1))
			r.steady(2, 40*time.Second, func(i int) request { return request{role: tc.others, target: "GET /v1/events", user: i % 5} })

			f := measured(t, r)
			assert.Equal(t, 1, f.Throttled, "Only the first call should meet the ban.")
			atMost(t, "calls that failed", f.Failed, 0)
			if tc.others == healthy {
				untouched(t, f)
			}
		})
	}
}

func slowNobody(_ *transport.Answer, v transport.Verdict) transport.Verdict {
	v.Slow = transport.SlowNobody
	return v
}

func TestAClassifierThatSlowsNobodyHoldsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(sluice(t, transport.Host{Classify: slowNobody}), Conditions{})
		r.provide(only(isLimited, r.ban(0, 30*time.Second)))
		r.start(request{role: limited, target: "GET /v1/orders/7"})
		r.sleepUntil(time.Second)
		r.steady(5, 20*time.Second, same(request{target: "GET /v1/orders/7"}))

		untouched(t, measured(t, r))
	})
}

func TestAHintIsNotTestedForItsOwnCredentialAndResource(t *testing.T) {
	for name, sign := range map[string]credential{
		"a bearer token": bearer,
		"a bearer token among values that change":   cluttered(bearer),
		"a session cookie among values that change": cluttered(inCookie("session_id")),
	} {
		inBubble(t, name, func(t *testing.T) {
			r := newRun(unconfigured(t), Conditions{})
			r.credential = sign
			r.provide(only(isLimited, r.ban(0, time.Minute)))
			r.stream(70, time.Second, same(request{role: limited, target: "GET /v1/orders/7"}))
			// These pass, which clears every wider scope.
			r.stream(70, time.Second, func(i int) request { return request{target: withID("GET /v1/orders", i)} })
			r.stream(70, time.Second, same(request{target: "GET /v1/orders/7", user: 1}))

			f := measured(t, r)
			assert.Equal(t, 1, f.Throttled, "Only the first call should meet the ban.")
			atMost(t, "calls that failed", f.Failed, 0)
			unharmed(t, f)
		})
	}
}

func TestALongHintRefusesCallsUntilMaxPauseEndsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(sluice(t, transport.Host{MaxPause: 5 * time.Minute}), Conditions{})
		r.provide(r.during(0, time.Second, refuse(http.StatusTooManyRequests, time.Hour)))
		report := request{target: "GET /v1/report"}
		r.do(report)

		for _, at := range []time.Duration{2 * time.Second, time.Minute, 3 * time.Minute} {
			r.sleepUntil(at)
			c := r.do(report)
			assert.Empty(t, c.attempts, "%v", c)
		}

		r.sleepUntil(5*time.Minute + time.Second)
		c := r.do(report)
		assert.True(t, c.served(), "%v", c)
	})
}

func TestAHintIsSharedThroughTheStore(t *testing.T) {
	// twoProcesses sends the run's first call through one process, and the rest through another.
	twoProcesses := func(t *testing.T) *run {
		t.Helper()
		process := sluiceWith(t, transport.Config{
			Store: memstore.New(),
			Hosts: map[string]transport.Host{"*": {Limit: throttle.Leaky(100, time.Second)}},
		})
		r := newRun(func(base http.RoundTripper) http.RoundTripper {
			first, second := process(base), process(base)
			return roundTripFunc(func(req *http.Request) (*http.Response, error) {
				if callOf(req).id == 0 {
					return first.RoundTrip(req)
				}
				return second.RoundTrip(req)
			})
		}, Conditions{})
		r.provide(only(isLimited, r.ban(0, 30*time.Second)))
		r.start(request{role: limited, target: "GET /v1/orders/7"})
		r.sleepUntil(100 * time.Millisecond)
		return r
	}

	inBubble(t, "the same call waits in another process", func(t *testing.T) {
		r := twoProcesses(t)
		r.stream(20, time.Second, same(request{role: limited, target: "GET /v1/orders/7"}))

		f := measured(t, r)
		assert.Equal(t, 1, f.Throttled, "Only the first call should meet the ban.")
		atMost(t, "calls that failed", f.Failed, 0)
	})
	inBubble(t, "other calls there do not", func(t *testing.T) {
		r := twoProcesses(t)
		r.stream(20, time.Second, mixed(healthy, 5, 12))

		untouched(t, measured(t, r))
	})
}

func TestWiderTestsGoOneAtATimeAndEverFurtherApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.ban(0, 80*time.Second))
		r.steady(20, 80*time.Second, mixed(limited, 1, 1))

		atMost(t, "calls that failed", measured(t, r).Failed, 0)
		tests := informed(r.wait())
		var gaps []time.Duration
		for i := 1; i < len(tests); i++ {
			gaps = append(gaps, tests[i].sent-tests[i-1].answered)
		}
		t.Log("from each test's answer to the next test:", gaps)
		require.GreaterOrEqual(t, len(gaps), 2, "A ban that may be narrower than the host should be tested.")
		for i, gap := range gaps {
			assert.GreaterOrEqual(t, gap, time.Duration(0), "Two tests were in flight together.")
			if i > 0 {
				// A test has to wait for a call to arrive, which blurs the shortest gaps.
				assert.GreaterOrEqual(t, gap, gaps[i-1]-100*time.Millisecond, "The tests drew closer together.")
			}
		}
		assert.Greater(t, gaps[len(gaps)-1], 4*gaps[0])
	})
}

func TestTheTestIsASafeCallIfOneWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(unconfigured(t), Conditions{})
		r.provide(r.ban(0, time.Minute))
		// The calls differ only in their ids and keys. Those without a key are first in line.
		for i := range 40 {
			r.start(request{role: limited, target: withID("POST /v1/orders", i), key: i >= 20})
			time.Sleep(100 * time.Millisecond)
		}

		atMost(t, "calls that failed", measured(t, r).Failed, 0)
		tested := 0
		for _, test := range informed(r.wait()) {
			if test.sent >= 4*time.Second {
				tested++
				assert.True(t, test.call.key, "This was the test at %v: %v", test.sent, test.call)
			}
		}
		atLeast(t, "tests while safe calls waited", tested, 1)
	})
}
