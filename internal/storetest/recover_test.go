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
		for _, begins := range []time.Duration{20 * sec, 23 * sec, 26 * sec, 29 * sec, 32 * sec, 35 * sec} {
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

// A throttle under a configured rate shows nothing of how much more the provider accepts.
func TestAPaceThatALowerLimitCappedDoesNotHoldAProcessWithAHigherOne(t *testing.T) {
	const rate = 40
	for name, limit := range map[string]throttle.Limit{"raised": throttle.Leaky(rate, sec), "removed": {}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				provider := &banner{Provider: transporttest.New(transporttest.Config{Limit: transporttest.Bucket(rate, sec, 10), Latency: slowly})}
				provider.from, provider.until, provider.isBare = r.start.Add(5*sec), r.start.Add(5*sec+340*ms), true
				old := r.pods(1, transport.Config{Base: provider, Hosts: everyHost(transport.Host{Limit: throttle.Leaky(3, sec)})})
				r.job(10*sec, 4, old...)
				r.sleepUntil(10 * sec)
				r.job(30*sec, 8, r.pods(1, transport.Config{Base: provider, Hosts: everyHost(transport.Host{Limit: limit})})...)
				r.workers.Wait()
				accepted, _ := served(provider.Provider)
				assert.Greater(t, accepted, 20*rate*2/3)
			})
		})
	}
}
