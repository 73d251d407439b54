package storetest_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// learnPace has a new process call a limited provider for so long, and returns the process.
func (r *rig) learnPace(provider *transporttest.Provider, lasts time.Duration) pod {
	p := r.pods(1, transport.Config{Base: provider})[0]
	r.job(r.now()+lasts, 40, p)
	r.workers.Wait()
	return p
}

func fivePerSecond() *transporttest.Provider {
	return transporttest.New(transporttest.Config{Limit: transporttest.SlidingWindow(5, sec), Latency: slowly})
}

// paceNote returns the store's note of a pace.
func (r *rig) paceNote() (found throttle.Note) {
	reply, err := r.store.Load().Spend(r.t.Context(), throttle.Request{Key: "api.example.com", Scopes: make([]throttle.Scope, 1)})
	require.NoError(r.t, err)
	for _, note := range reply.Notes {
		if strings.HasPrefix(note.Name, "pace/") {
			found = note
		}
	}
	return found
}

func TestAnOldPaceRefusesNoCallOnceItsLimitIsGone(t *testing.T) {
	for _, c := range []struct {
		processes, capacity int
		timeout             time.Duration
	}{{1, 0, 2 * sec}, {1, 0, 500 * ms}, {12, 0, 2 * sec}, {1, 20, time.Hour}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				r.learnPace(fivePerSecond(), 20*sec)
				time.Sleep(10 * time.Minute)
				pods := r.pods(c.processes, transport.Config{
					Base:  transporttest.New(transporttest.Config{Latency: slowly}),
					Hosts: map[string]transport.Host{"api.example.com": {Capacity: c.capacity}},
				})
				for i := range 400 {
					r.workers.Go(func() {
						ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
						defer cancel()
						assert.NoError(t, pods[i%len(pods)].get(ctx, "/v1/items/1000"))
					})
					time.Sleep(10 * ms)
				}
				lastCame := r.now()
				r.workers.Wait()
				assert.Less(t, r.now()-lastCame, sec, "The pace has caught up with 100 calls a second.")
			})
		})
	}
}

func TestAnOldPaceSparesAnHourlyJobMostOfItsThrottles(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := fivePerSecond()
		r.learnPace(provider, 30*sec)
		acceptedFirst, throttledFirst := served(provider)
		time.Sleep(time.Hour)
		r.learnPace(provider, 30*sec)
		accepted, throttled := served(provider)
		assert.Less(t, throttled-throttledFirst, throttledFirst/3)
		assert.Greater(t, accepted-acceptedFirst, 30*5*85/100)
	})
}

func TestAPaceThatLapsesIsNotRevivedByARestart(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := fivePerSecond()
		running := r.learnPace(provider, 20*sec)
		rateAfterRestart := func() float64 {
			restarted := r.pods(1, transport.Config{Base: provider})[0]
			require.NoError(t, restarted.get(t.Context(), "/v1/items/1000"))
			return restarted.Stats()["api.example.com"].LearnedRate
		}
		time.Sleep(2 * sec)
		assert.InDelta(t, 5, rateAfterRestart(), 1)
		for range 20 { // these are too few for the pace to hold any
			time.Sleep(30 * sec)
			require.NoError(t, running.get(t.Context(), "/v1/items/1000"))
		}
		assert.Zero(t, rateAfterRestart())
	})
}

// A process that joins would otherwise take it for an old one, and outrun the limit.
func TestThePaceOfABusyFleetNeverLooksOld(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setRTT(ms)
		provider := transporttest.New(transporttest.Config{Limit: transporttest.Bucket(1, sec, 5), Latency: slowly})
		r.job(5*time.Minute, 10, r.pods(2, transport.Config{Base: provider})...)
		for r.sleepUntil(time.Minute); r.now() < 5*time.Minute; time.Sleep(5 * sec) {
			note := r.paceNote()
			assert.NotEmpty(t, note.Value)
			assert.Less(t, note.Age, 20*sec)
		}
	})
}
