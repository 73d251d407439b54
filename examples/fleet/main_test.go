package main

import (
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

// TestMain lets the test's own program stand in for the fleet's processes.
func TestMain(m *testing.M) {
	if os.Getenv("FLEET_ROLE") != "" {
		main()
		return
	}
	m.Run()
}

func TestProcessesShareTheAllowanceWithNo429(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, testserver.StartRedis(t).Addr))
	t.Log("\n" + out.String())
	assert.Regexp(t, `\d s  #+\.*\n`, out.String())
	assert.Contains(t, out.String(), "checkout: 45 calls, batch: 135 calls, 0 got 429\n")
}

func TestTheBatchWaitsOutARushAtCheckoutInAnotherProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, provider := memstore.New(), transporttest.New(transporttest.Config{})
		process := func(role string, calls int, gap time.Duration) error {
			sluice, err := transport.New(transport.Config{
				Base: provider, Store: store,
				Hosts: map[string]transport.Host{"*": {Limit: throttle.Leaky(1, time.Second)}},
			})
			if err != nil {
				return err
			}
			return send(withRole(t.Context(), role), &http.Client{Transport: sluice}, "http://api.example.com/"+role, calls, gap)
		}
		batch := make(chan error)
		go func() { batch <- process("batch", 10, 0) }()

		// Checkout wants the whole rate for two minutes, which is longer than the default wait.
		time.Sleep(2500 * time.Millisecond)
		assert.NoError(t, process("checkout", 120, time.Second))
		require.NoError(t, <-batch)

		var order strings.Builder
		for _, a := range provider.Arrivals() {
			order.WriteByte(a.Path[1])
		}
		// Until checkout has a backlog, the batch can win a turn for which both ask at the same moment.
		assert.Regexp(t, `^bbb[bc]*c{100}b+$`, order.String())
	})
}
