package telemetry_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

func TestAnIdleProcessReportsTheFleetsMostSpentBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := transport.Config{Base: transporttest.New(transporttest.Config{}), Store: memstore.New(), Hosts: map[string]transport.Host{
			"sms.example": {Limit: throttle.All(throttle.Monthly(100, time.UTC), throttle.Daily(800, time.UTC)), Key: transport.KeyByHeader("Account")},
		}}
		busy, err := transport.New(cfg)
		require.NoError(t, err)
		for key, cost := range map[string]int{"a": 10, "b": 80, "c": 30} {
			get(queue.WithCost(transport.WithKey(t.Context(), key), cost), busy, "https://sms.example")
		}
		require.NoError(t, busy.Shutdown(t.Context()))

		idle, err := transport.New(cfg)
		require.NoError(t, err)
		r := newRig(t, nil)
		r.Watch(idle)
		labels := func(period string) string {
			return `{sluice_allowance_kind="cap",sluice_allowance_period="` + period + `",sluice_host_pattern="sms.example",sluice_setting="Limit"}`
		}
		assert.Subset(t, r.scrape(), map[string]float64{
			"sluice_allowance_size" + labels("monthly"):          100,
			"sluice_allowance_remaining" + labels("monthly"):     20,
			"sluice_allowance_spent_ratio" + labels("monthly"):   0.8,
			"sluice_allowance_reset_seconds" + labels("monthly"): 31 * 24 * 60 * 60,
			"sluice_allowance_spent_ratio" + labels("daily"):     0.1,
		})
	})
}
