//go:build unix

package benchmarks

import (
	"bufio"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/transport/transporttest"
)

var (
	frozenName = flag.String("frozen", "", "internal: be the process that pace-freeze stops, running this contender")
	frozenRate = flag.Int("frozen-rate", 0, "internal: the rate for -frozen")
)

func init() {
	register("pace-freeze", "The process is frozen for 1 s with a backlog", freeze)
}

func freeze(t *testing.T, tab *table) {
	for _, rate := range []int{50, 200} {
		bound := 1 + rate*102/1000 // What a leaky limit promises for 100 ms.
		most := tab.row(fmt.Sprintf("%d/s: most calls in 100 ms", rate), count, atMost(float64(bound)))
		for _, at := range []time.Duration{200 * ms, 333 * ms} {
			for _, c := range everyone {
				most.add(c.name, fmt.Sprintf("frozen at %v", at), peakAroundFreeze(t, c, rate, at))
			}
		}
	}
}

// peakAroundFreeze runs TestFrozenProcess as a child, and stops it for a second.
func peakAroundFreeze(t *testing.T, c contender, rate int, at time.Duration) float64 {
	self, err := os.Executable()
	require.NoError(t, err)
	child := exec.CommandContext(t.Context(), self, "-test.run=^TestFrozenProcess$", "-frozen", c.name, "-frozen-rate", strconv.Itoa(rate))
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	lines := bufio.NewScanner(stdout)

	require.True(t, lines.Scan(), "the child never began")
	time.Sleep(at)
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	time.Sleep(time.Second)
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))

	require.True(t, lines.Scan(), "the child gave no result")
	most, err := strconv.ParseFloat(lines.Text(), 64)
	require.NoError(t, err)
	require.NoError(t, child.Wait())
	return most
}

// TestFrozenProcess prints a line as it starts on a backlog, then its peak.
func TestFrozenProcess(t *testing.T) {
	i := slices.IndexFunc(everyone, func(c contender) bool { return c.name == *frozenName })
	if i < 0 {
		t.Skip("a part of the pace-freeze scenario")
	}
	provider := transporttest.New(transporttest.Config{})
	rt, n := everyone[i].build(t, setup{base: provider, rate: *frozenRate}), *frozenRate*8/5
	fmt.Println("starting")
	require.Zero(t, batch(t.Context(), rt, providerURL, n, n))
	fmt.Println(peak(provider.Arrivals(), 100*ms))
}
