package storetest_test

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func TestEachProcessTestsAProviderThatIsDown(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var failed, passed atomic.Int64
		provider := roundTripFunc(func(*http.Request) (*http.Response, error) {
			time.Sleep(20 * ms)
			if r.now() < 30*sec {
				failed.Add(1)
				return &http.Response{StatusCode: http.StatusBadGateway, Body: http.NoBody}, nil
			}
			passed.Add(1)
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		})
		r.setRTT(5 * ms)
		pods := r.pods(2, transport.Config{Base: provider, Hosts: map[string]transport.Host{"*": {Limit: throttle.Leaky(100, sec)}}})
		for i := range 200 {
			r.workers.Go(func() { assert.NoError(t, pods[i%2].get(t.Context(), fmt.Sprint("/orders/", i))) })
		}
		r.sleepUntil(37 * sec)
		assert.EqualValues(t, 200, passed.Load())
		assert.LessOrEqual(t, failed.Load(), int64(2*45), "twelve failures each, those in flight, and the tests")
	})
}
