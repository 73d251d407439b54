package queue_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

func TestEngineSendsNothingUnderAPolicyThatItCannotEnforce(t *testing.T) {
	plain, capped := new(queue.Policy), &queue.Policy{Limit: throttle.Monthly(1, time.UTC)}
	unprepared := &queue.Policy{Limit: capped.Limit}
	require.NoError(t, plain.Prepare(false))
	require.NoError(t, capped.Prepare(true))
	config := func(host, total *queue.Policy) queue.EngineConfig {
		return queue.EngineConfig{Resolve: func(queue.Destination) (string, *queue.Policy) { return "host", host }, Total: total}
	}
	run := func(e *queue.Engine) (sent bool, err error) {
		var c queue.Call
		defer c.Finish()
		err = e.Run(t.Context(), &c, func() error { sent = true; return nil }, nil)
		return sent, err
	}
	for _, tc := range []struct {
		config queue.EngineConfig
		want   string
	}{
		{config(unprepared, nil), "call its Prepare"},
		{config(plain, unprepared), "call its Prepare"},
		{config(capped, nil), "needs EngineConfig.Store"},
		{config(plain, capped), "cannot be in Total"},
	} {
		sent, err := run(queue.NewEngine(tc.config))
		assert.ErrorContains(t, err, tc.want)
		assert.False(t, sent)

		running := queue.NewEngine(config(plain, nil))
		_, err = run(running)
		require.NoError(t, err)
		assert.ErrorContains(t, running.Update(tc.config), tc.want)
	}
}
