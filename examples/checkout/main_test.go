package main

import (
	"context"
	"io"
	"os"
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

// assertSettled checks a tally against what the provider saw.
func assertSettled(t *testing.T, got tally, p *transporttest.Provider) {
	t.Helper()
	accepted := map[string]int{}
	for _, a := range p.Arrivals() {
		if !a.Throttled {
			accepted[a.Path]++
		}
	}
	assert.Equal(t, accepted["/v1/charges"], got.checkouts)
	assert.Equal(t, accepted["/v1/refunds"], got.refunded)
	assert.Equal(t, refunds, got.refunded+got.left)
}

func TestCheckoutGoesAheadOfTheBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider()
		got, err := run(t.Context(), io.Discard, p)
		require.NoError(t, err)
		assertSettled(t, got, p)
		assert.Equal(t, refunds, got.refunded)
		assert.Equal(t, 11, got.checkouts)
		assert.Less(t, got.longestCheckoutWait, time.Second/45)
		assert.Len(t, p.Arrivals(), refunds+11, "no 429s")
	})
}

func TestDrainGoesOnForItsGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stop, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		p := newProvider()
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
	p, out := newProvider(), new(terminator)
	got, err := untilSignal(out, p)
	require.NoError(t, err)
	assertSettled(t, got, p)
	assert.Positive(t, got.left)
	assert.Contains(t, out.String(), "left for the next run, 0 in doubt")
}
