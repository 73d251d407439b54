package storetest_test

import (
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// A banner is a provider that can ban all calls for a time, which its Retry-After gives unless it is bare.
type banner struct {
	*transporttest.Provider
	from, until time.Time
	isBare      bool
}

func (b *banner) RoundTrip(req *http.Request) (*http.Response, error) {
	if now := time.Now(); now.Before(b.from) || !now.Before(b.until) {
		return b.Provider.RoundTrip(req)
	}
	w := httptest.NewRecorder()
	if !b.isBare {
		w.Header().Set("Retry-After", fmt.Sprint(math.Ceil(time.Until(b.until).Seconds())))
	}
	w.WriteHeader(http.StatusTooManyRequests)
	return w.Result(), nil
}

// None of these faults says anything of the provider's rate.
func TestALearnedPaceIsBackWithin30sOfAFault(t *testing.T) {
	const rate, lasts = 20, 12 * sec
	setLimit := func(r *rig, pods []pod, limit throttle.Limit) {
		for _, p := range pods {
			require.NoError(r.t, p.Update(transport.Config{Hosts: everyHost(transport.Host{Limit: limit})}))
		}
	}
	const ban, restart = "a ban", "the store restarts"
	faults := map[string]func(*rig, []pod){
		ban: func(*rig, []pod) { time.Sleep(lasts) },
		"a lull": func(r *rig, pods []pod) {
			setLimit(r, pods, throttle.Leaky(3, sec))
			time.Sleep(lasts)
			setLimit(r, pods, throttle.Limit{})
		},
		restart: func(r *rig, pods []pod) {
			fail(errRefused, pods[0].line, pods[1].line, pods[2].line)
			time.Sleep(lasts)
			r.Wipe()
			fail(nil, pods[0].line, pods[1].line, pods[2].line)
		},
	}
	for name, fault := range faults {
		for _, begins := range sample(2, []time.Duration{20 * sec, 29 * sec, 23 * sec, 26 * sec, 32 * sec, 35 * sec}) {
			t.Run(fmt.Sprint(name, " at ", begins), func(t *testing.T) {
				if name == restart && !*playAll {
					t.Skip("it runs with -all: about one run in 300 is slow")
				}
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					provider := &banner{Provider: transporttest.New(transporttest.Config{Limit: transporttest.Bucket(rate, sec, 2), Latency: slowly})}
					if name == ban {
						provider.from, provider.until = r.start.Add(begins), r.start.Add(begins+lasts)
					}
					pods := r.pods(3, transport.Config{Base: provider})
					r.job(begins+lasts+40*sec, 4, pods...)
					r.sleepUntil(begins)
					fault(r, pods)
					r.sleepUntil(begins + lasts + 30*sec)
					before, _ := served(provider.Provider)
					r.workers.Wait()
					after, _ := served(provider.Provider)
					assert.GreaterOrEqual(t, after-before, 10*rate*3/4)
				})
			})
		}
	}
}

// A throttle under a configured rate shows nothing of how much more the provider accepts. By the
// time that the new process starts, one that only copied the pace may have renewed it.
func TestAPaceThatALowerLimitCappedDoesNotHoldAProcessWithAHigherOne(t *testing.T) {
	const rate = 40
	routes := map[string]transport.Route{"/search": {Limit: throttle.Leaky(1, sec)}}
	for name, limit := range map[string]throttle.Limit{"raised": throttle.Leaky(rate, sec), "removed": {}} {
		for _, starts := range []time.Duration{10 * sec, 25 * sec} {
			t.Run(fmt.Sprint(name, " at ", starts), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.setRTT(ms)
					provider := &banner{Provider: transporttest.New(transporttest.Config{Limit: transporttest.Bucket(rate, sec, 10), Latency: slowly})}
					provider.from, provider.until, provider.isBare = r.start.Add(5*sec), r.start.Add(5*sec+340*ms), true
					under := func(limit throttle.Limit) transport.Config {
						return transport.Config{Base: provider, Hosts: everyHost(transport.Host{Limit: limit, Routes: routes})}
					}
					r.job(starts, 4, r.pods(3, under(throttle.Leaky(3, sec)))...)
					r.sleepUntil(starts)
					next := r.pods(1, under(limit))[0]
					require.NoError(t, next.get(t.Context(), "/search"))
					r.job(starts+20*sec, 8, next)
					r.workers.Wait()
					accepted, _ := served(provider.Provider)
					assert.Greater(t, accepted, 20*rate/2)
				})
			})
		}
	}
}

// The store forgets its count of a pace's calls meanwhile.
func TestALoneProcessFindsItsPaceAgainAfterALongLull(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		latency := func() time.Duration { return 40 * ms }
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(20, sec, 2), Latency: latency})
		pods := r.pods(1, transport.Config{Base: provider})
		r.job(time.Minute, 8, pods...)
		r.sleepUntil(3 * time.Minute)
		_, before := served(provider)
		failed := r.job(4*time.Minute, 8, pods...)
		r.workers.Wait()
		_, after := served(provider)
		assert.Less(t, after-before, 100)
		assert.Zero(t, failed.Load())
	})
}
