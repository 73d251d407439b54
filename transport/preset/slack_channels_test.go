package preset_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

func postTo(channel any) call {
	return ask("POST /api/chat.postMessage", fmt.Sprint("token=a&channel=", channel), form)
}

// slackRig puts the preset in front of a Slack that takes one post a second to each
// channel, and answers any more with the given hint.
func slackRig(t *testing.T, hint time.Duration) *rig {
	var mu sync.Mutex
	opens := map[string]time.Time{}
	slack := base(func(req *http.Request) (*http.Response, error) {
		mu.Lock()
		defer mu.Unlock()
		channel := req.FormValue("channel")
		if time.Now().Before(opens[channel]) {
			return &http.Response{StatusCode: http.StatusTooManyRequests, Header: header([]string{fmt.Sprint("Retry-After: ", hint.Seconds())}), Body: http.NoBody}, nil
		}
		opens[channel] = time.Now().Add(sec)
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})
	tr, err := transport.New(transport.Config{Base: slack, Hosts: map[string]transport.Host{"provider.test": preset.Slack()}})
	require.NoError(t, err)
	return &rig{Transport: tr, t: t}
}

func TestSlackBusyChannelHoldsNoOther(t *testing.T) {
	for _, hint := range []time.Duration{sec, 30 * sec} {
		bubble(t, hint.String(), func(t *testing.T) {
			r := slackRig(t, hint)
			busy := make(chan time.Duration)
			go func() { busy <- r.burst(30, func(int) call { return postTo("busy") }) }()
			for quiet := range 20 {
				time.Sleep(700 * ms)
				assert.Zero(t, r.wait(postTo(quiet)))
			}
			assert.Equal(t, hint+28*1100*ms, <-busy)
			assert.EqualValues(t, 29, r.stats().Retries, "each throttled post is sent again once")
		})
	}
}

func TestSlackWorkersOnOneChannelAllFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, began := slackRig(t, sec), time.Now()
		var wg sync.WaitGroup
		for range 10 {
			wg.Go(func() {
				for range 20 {
					r.wait(postTo("busy"))
				}
			})
		}
		wg.Wait()
		assert.Less(t, time.Since(began), 230*sec)
	})
}

func TestSlackPostsThatGaveUpDelayNoLaterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slackRig(t, sec)
		for range 500 {
			r.once(postTo("busy"))
		}
		time.Sleep(10 * sec)
		assert.Equal(t, sec, r.burst(2, func(int) call { return postTo("busy") }))
	})
}

func TestSlackThrottlesInThreeChannelsPauseTheMethod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ban := answer(429, "", "Retry-After: 30")
		r := newRig(t, preset.Slack(), ban, ban, ban)
		for channel := range 100 {
			r.once(postTo(channel))
		}
		assert.Len(t, r.arrivals, 3)
		assert.Equal(t, 30*sec, r.wait(postTo("another")))
	})
}

func TestSlackFloodIntoALongHintPausesTheMethod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slackRig(t, 30*sec)
		for range 1000 {
			r.once(postTo("busy"))
		}
		assert.LessOrEqual(t, r.stats().Sent, int64(60))
		assert.Equal(t, 30*sec, r.wait(postTo("quiet")))
	})
}

func TestSlackSteadyOverloadOfOneChannelHoldsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slackRig(t, sec)
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() { r.do(t.Context(), postTo("busy")) })
			time.Sleep(230 * ms)
			assert.Zero(t, r.wait(postTo(i%20)))
		}
		wg.Wait()
	})
}

func TestSlackLimitCoversAllChannelsTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := preset.Slack()
		h.KeyLimit = preset.KeyLimits(map[string]throttle.Limit{"chat.postMessage": throttle.Window(5, time.Hour)})
		r := newRig(t, h)
		for channel := range 20 {
			r.do(queue.WithMaxWait(t.Context(), time.Minute), postTo(channel))
		}
		assert.Len(t, r.arrivals, 5)
	})
}
