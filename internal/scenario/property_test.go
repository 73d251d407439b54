package scenario

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/quotatest"
	"github.com/sluice/sluice/transport"
)

var seeds = flag.Uint64("seeds", 12, "how many providers to make up")

// To replay a seed, make sure that -seeds reaches it: go test -run 'MadeUp/^seed=731$' -seeds 1000.
func TestMadeUpProvidersCostNoCallThatAPlainClientGetsThrough(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprintf("seed=%d", seed), func(t *testing.T) { costsNoCall(t, seed) })
	}
}

func TestRareMadeUpProvidersCostNoCall(t *testing.T) {
	for name, seed := range map[string]uint64{
		"each of 20 users has one call an hour":                  658,
		"noise comes amid a run of hints":                        5362,
		"one endpoint is spent, and noise strikes the rest":      4575,
		"each resource has a quota of one call, with no reset":   6688,
		"noise strikes the test of a quota that others spent":    10360,
		"noise strikes the tests of a quota that is not applied": 7866,
	} {
		t.Run(name, func(t *testing.T) { costsNoCall(t, seed) })
	}
}

func costsNoCall(t *testing.T, seed uint64) {
	t.Helper()
	w := drawWorld(seed)
	owed, lost := w.compare(t, unconfigured)
	t.Logf("seed %d: %v; %d calls are owed", seed, w, owed)
	if len(lost) > 0 {
		t.Errorf("%d of them were lost. The first: %v", len(lost), lost[0])
	}
}

// This shows that the property can be met, by a client whose retries are timed unlike the plain one's.
func TestMadeUpProvidersPassAClientThatGuessesNothing(t *testing.T) {
	for seed := range *seeds {
		w := drawWorld(seed)
		_, lost := w.compare(t, func(t *testing.T) Client {
			return sluice(t, transport.Host{NoLearning: true, Classify: slowNobody})
		})
		assert.Empty(t, lost, "seed %d: %v", seed, w)
	}
}

func TestMadeUpProvidersCatchAClientThatTakesOne429ForABan(t *testing.T) {
	timid := func(*testing.T) Client {
		return func(base http.RoundTripper) http.RoundTripper {
			var banned atomic.Bool
			return roundTripFunc(func(req *http.Request) (*http.Response, error) {
				if banned.Load() {
					return nil, errors.New("banned")
				}
				resp, err := base.RoundTrip(req)
				if err == nil && resp.StatusCode == http.StatusTooManyRequests {
					banned.Store(true)
				}
				return resp, err
			})
		}
	}
	caught := 0
	for seed := range uint64(6) {
		_, lost := drawWorld(seed).compare(t, timid)
		caught += min(len(lost), 1)
	}
	assert.GreaterOrEqual(t, caught, 3)
}

// A world is a made-up provider and its load.
type world struct {
	Conditions
	limits     []drawnLimit
	noise      float64
	credential named[credential]

	method                string
	users, endpoints, ids int
	hotShare              float64 // of the calls, which go to the first user, endpoint and id
	perSecond             int
}

// A drawnLimit is a limit on the calls that it covers.
type drawnLimit struct {
	limit
	covers      func(*call) bool
	description string
}

type named[T any] struct {
	name  string
	value T
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func drawWorld(seed uint64) world {
	random := rand.New(rand.NewPCG(seed, 1<<32))
	w := world{
		Conditions: Conditions{Seed: seed, Latency: time.Duration(pick(random, 5, 50, 50, 200, 1000)) * time.Millisecond},
		noise:      pick(random, 0, 0, 0.01, 0.05, 0.1),
		credential: pick(random,
			named[credential]{"bearer token", bearer},
			named[credential]{"X-Api-Key", inHeader("X-Api-Key")},
			named[credential]{"cookie", inCookie("session_id")},
			named[credential]{"query", inQuery("key")},
			named[credential]{"cluttered bearer token", cluttered(bearer)},
		),
		method:    pick(random, http.MethodGet, http.MethodPost),
		users:     pick(random, 1, 3, 20, 200),
		endpoints: pick(random, 1, 3, 12),
		ids:       pick(random, 1, 10, 1000),
		hotShare:  pick(random, 0, 0.1, 0.5),
		perSecond: pick(random, 1, 5, 20, 50),
	}
	for range pick(random, 1, 1, 2) {
		w.limits = append(w.limits, drawLimit(random))
	}
	return w
}

func drawLimit(random *rand.Rand) drawnLimit {
	type key = func(*call) string
	per := pick(random,
		named[key]{"host", nil},
		named[key]{"credential", perUser},
		named[key]{"endpoint", perEndpoint},
		named[key]{"resource", perResource},
		named[key]{"credential and endpoint", func(c *call) string { return perUser(c) + perEndpoint(c) }},
	)
	type match = func(*call) bool
	covers := pick(random,
		named[match]{"all calls", func(*call) bool { return true }},
		named[match]{"all calls", func(*call) bool { return true }},
		named[match]{"one user", usersBelow(1)},
		named[match]{"one endpoint", func(c *call) bool { return strings.Contains(c.target, collections[0]) }},
	)
	counted := pick(random, named[algorithm]{"fixed window", fixedWindow}, named[algorithm]{"sliding window", slidingWindow}, named[algorithm]{"bucket", bucket})
	spelling := pick(random, quotatest.Spellings...)
	published := pick(random,
		named[headers]{"no", nil},
		named[headers]{"no", nil},
		named[headers]{"honest " + spelling.Name, spelling.Write},
		named[headers]{"honest " + spelling.Name, spelling.Write},
		named[headers]{"always spent " + spelling.Name, alwaysSpent(spelling.Write)},
		named[headers]{"understated " + spelling.Name, understated(spelling.Write)},
		named[headers]{"millisecond", resetIn(time.Millisecond)},
	)
	l := limit{
		algorithm: counted.value, per: per.value, headers: published.value,
		size:       pick(random, 1, 5, 20, 100, 1000),
		period:     pick(random, time.Second, 10*time.Second, time.Minute, time.Hour),
		hint:       pick(random, false, true),
		unenforced: published.value != nil && random.IntN(5) == 0,
	}
	l.spent = pick(random, 0, 0, l.size/2, l.size-1)
	return drawnLimit{l, covers.value, fmt.Sprintf("%s of %d in %v per %s, on %s, %d spent, %s headers, Retry-After %t, enforced %t",
		counted.name, l.size, l.period, per.name, covers.name, l.spent, published.name, l.hint, !l.unenforced)}
}

// understated shows half the quota that there is, so the count reaches zero early.
func understated(write headers) headers {
	return func(h http.Header, s quotatest.State) {
		hidden := s.Size / 2
		s.Size, s.Remaining = s.Size-hidden, max(s.Remaining-hidden, 0)
		write(h, s)
	}
}

func (w world) String() string {
	var b strings.Builder
	for _, l := range w.limits {
		fmt.Fprintf(&b, "%s; ", l.description)
	}
	fmt.Fprintf(&b, "noise %v, latency %v; %d %ss a second, %d users by %s, %d endpoints, %d ids, hot share %v",
		w.noise, w.Latency, w.perSecond, w.method, w.users, w.credential.name, w.endpoints, w.ids, w.hotShare)
	return b.String()
}

// play makes the same 600 calls, at the same moments, whatever the client.
func (w world) play(t *testing.T, client func(*testing.T) Client) (r *run) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r = newRun(client(t), w.Conditions)
		r.credential = w.credential.value
		rules := []rule{r.noise(w.noise)}
		for _, l := range w.limits {
			rules = append(rules, only(l.covers, l.rule()))
		}
		r.provide(rules...)

		random := rand.New(rand.NewPCG(w.Seed, 2<<32))
		r.stream(600, time.Second/time.Duration(w.perSecond), func(int) request {
			user, endpoint, id := random.IntN(w.users), random.IntN(w.endpoints), random.IntN(w.ids)
			if random.Float64() < w.hotShare {
				user, endpoint, id = 0, 0, 0
			}
			return request{target: withID(w.method+" /v1/"+collections[endpoint], id), user: user}
		})
		r.wait()
	})
	return r
}

// allowances names those that a call spends.
func (w world) allowances(c *call) []string {
	var names []string
	for i, l := range w.limits {
		if l.covers(c) && !l.unenforced {
			names = append(names, fmt.Sprint(i, " ", l.allowanceOf(c)))
		}
	}
	return names
}

// compare plays the world through go-retryablehttp and through a client. It
// returns how many calls the client owed, and those of them that it lost.
//
// Once an allowance is too small for its calls, which of them get through is
// luck. So a call is owed if the plain client served it within half a minute,
// and had until then done the same for every call that shares an allowance with
// it. An owed call must not end in an error. If no allowance of its ever ran
// out, it must succeed.
func (w world) compare(t *testing.T, client func(*testing.T) Client) (owed int, lost []*call) {
	t.Helper()
	reference := w.play(t, plain)
	ranOut := map[string]bool{}
	overrunAt := map[string]time.Duration{} // when the first call began that did not get through
	for _, c := range slices.Backward(reference.calls) {
		for _, name := range w.allowances(c) {
			for n, a := range c.attempts {
				if a.throttled() && !reference.unlucky(c, n, w.noise) {
					ranOut[name] = true
				}
			}
			if !gotThrough(c) {
				overrunAt[name] = c.start
			}
		}
	}

	for i, c := range w.play(t, client).calls {
		theirs, names := reference.calls[i], w.allowances(c)
		lucky := slices.ContainsFunc(names, func(name string) bool {
			at, overrun := overrunAt[name]
			return overrun && at <= theirs.end
		})
		if !gotThrough(theirs) || lucky {
			continue
		}
		owed++
		contended := slices.ContainsFunc(names, func(name string) bool { return ranOut[name] })
		if c.err != nil || !contended && !c.served() {
			lost = append(lost, c)
		}
	}
	return owed, lost
}

func gotThrough(c *call) bool { return c.served() && c.end-c.start <= 30*time.Second }
