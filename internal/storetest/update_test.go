package storetest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// If each Update sent its process to the back of the store's line, no process's turn would ever come.
func TestUpdateKeepsEachProcessInLine(t *testing.T) {
	limit := throttle.Leaky(1, sec)
	for name, cfg := range map[string]transport.Config{
		"a host":        {Hosts: everyHost(transport.Host{Limit: limit})},
		"a route":       {Hosts: everyHost(transport.Host{Routes: map[string]transport.Route{"/v1/": {Limit: limit}}})},
		"Overall":       {Hosts: everyHost(transport.Host{Overall: limit})},
		"under a total": {Hosts: everyHost(transport.Host{Limit: limit}), Total: transport.Total{MaxInFlight: 10}},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.setRTT(ms)
				provider := transporttest.New(transporttest.Config{})
				cfg.Base = provider
				pods := r.pods(3, cfg)
				failed := r.job(20*sec, 2, pods...)
				for n := 0; r.now() < 20*sec; n++ {
					r.sleepUntil(r.now() + 170*ms)
					require.NoError(t, pods[n%3].Update(transport.Config{Hosts: cfg.Hosts, Total: cfg.Total}))
				}
				assert.Zero(t, failed.Load())
				assert.InDelta(t, 20, len(provider.Arrivals()), 1)
			})
		})
	}
}
