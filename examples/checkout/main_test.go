package main

import (
	"context"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

// acted counts how often each path was acted on, at either provider.
func (n network) acted() map[string]int {
	times := map[string]int{}
	for _, p := range n {
		for _, a := range p.Arrivals() {
			if !a.Throttled {
				times[a.Path]++
			}
		}
	}
	return times
}

// assertSettled checks a tally against what the provider saw.
func assertSettled(t *testing.T, got tally, p network) {
	t.Helper()
	accepted := map[string]int{}
	for call, times := range p.acted() {
		assert.Equal(t, 1, times, call)
		accepted[path.Base(call)]++
	}
	assert.Equal(t, accepted["charges"], got.checkouts)
	assert.Equal(t, accepted["refunds"], got.refunded)
	assert.Equal(t, refunds, got.refunded+got.left)
}

func TestCheckoutGoesAheadOfTheBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newNetwork()
		got, err := run(t.Context(), io.Discard, p)
		require.NoError(t, err)
		assertSettled(t, got, p)
		assert.Equal(t, refunds, got.refunded)
		assert.Equal(t, 11, got.checkouts)
		assert.Less(t, got.longestCheckoutWait, time.Second/45)
		assert.Len(t, p[primary].Arrivals(), refunds+11, "no 429s")
	})
}

func TestChargesFailOverAndRefundsWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork()
		n.fail(time.Second, 20*time.Second)
		var out strings.Builder
		got, err := run(t.Context(), &out, n)
		require.NoError(t, err)
		assertSettled(t, got, n)
		assert.Equal(t, refunds, got.refunded)
		assert.GreaterOrEqual(t, got.failedOver, 55, "those of 18 s")
		assert.Len(t, n[backup].Arrivals(), got.failedOver)
		assert.NotContains(t, out.String(), "not charged")
	})
}

func TestChargesFailOverFromAProviderThatHasNeverAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork()
		n[primary].Outage(time.Minute, transporttest.Unreachable)
		got, err := run(t.Context(), io.Discard, n)
		require.NoError(t, err)
		assert.Positive(t, got.checkouts)
		assert.Equal(t, got.checkouts, got.failedOver)
	})
}

func TestNobodyIsChargedTwiceByAProviderThatActsAndThenFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork()
		start := time.Now()
		n[primary] = newProvider(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if at := time.Since(start); at > time.Second && at < time.Minute {
				w.WriteHeader(http.StatusBadGateway)
			}
		}))
		got, err := run(t.Context(), io.Discard, n)
		require.NoError(t, err)
		for call, times := range n.acted() {
			assert.Equal(t, 1, times, call)
		}
		assert.Len(t, n.acted(), got.checkouts+got.refunded+got.inDoubt)
		assert.GreaterOrEqual(t, got.failedOver, 150, "of about 190")
		assert.LessOrEqual(t, got.inDoubt, 60)
	})
}

func TestDrainGoesOnForItsGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stop, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		p := newNetwork()
		got, err := run(stop, io.Discard, p)
		require.NoError(t, err)
		assertSettled(t, got, p)
		assert.Equal(t, 68, got.checkouts+got.refunded, "45 a second for 1.5 s")
	})
}

// A terminator sends its process SIGTERM when it is first written to.
type terminator struct {
	strings.Builder
	once sync.Once
}

func (w *terminator) Write(p []byte) (n int, err error) {
	w.once.Do(func() {
		self, _ := os.FindProcess(os.Getpid())
		err = self.Signal(syscall.SIGTERM)
	})
	n, _ = w.Builder.Write(p)
	return n, err
}

func TestSIGTERMDrains(t *testing.T) {
	p, out := newNetwork(), new(terminator)
	got, err := untilSignal(out, p)
	require.NoError(t, err)
	assertSettled(t, got, p)
	assert.Positive(t, got.left)
	assert.Contains(t, out.String(), "left for the next run, 0 in doubt")
}
