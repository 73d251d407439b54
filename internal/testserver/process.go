// Package testserver runs real nginx, HAProxy and Redis servers, and Chromium, for tests and benchmarks.
//
// Each server listens on loopback, keeps its files in a temporary directory,
// needs no privileges, and ends with the test that started it. If its program
// is not installed the test is skipped, or fails when SLUICE_REQUIRE_SERVERS=1.
package testserver

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	loopback = "127.0.0.1"

	// patience bounds each wait for a server. It is long because a loaded
	// machine must not fail a test.
	patience = time.Minute

	// launches is how many times a server is started, if other processes take its ports first.
	launches = 5
)

var errPortTaken = errors.New("port taken")

// find returns the path of a server's program, or ends the test.
func find(tb testing.TB, name string) string {
	tb.Helper()
	// Debian puts nginx in /usr/sbin, which is not on an ordinary user's PATH.
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	if os.Getenv("SLUICE_REQUIRE_SERVERS") == "1" {
		tb.Fatalf("%s is not installed, and SLUICE_REQUIRE_SERVERS=1", name)
	}
	tb.Skipf("%s is not installed; `make test` installs it", name)
	return ""
}

// freePorts returns n different ports that were free a moment ago.
func freePorts(tb testing.TB, n int) []int {
	tb.Helper()
	ports := make([]int, n)
	for i := range ports {
		l, err := net.Listen("tcp", loopback+":0")
		require.NoError(tb, err)
		defer func() { require.NoError(tb, l.Close()) }() // Held until all are chosen, or one could repeat.
		ports[i] = l.Addr().(*net.TCPAddr).Port
	}
	return ports
}

// untilBound repeats launch while another process takes its ports first.
func untilBound(tb testing.TB, launch func() error) {
	tb.Helper()
	err := launch()
	for try := 1; try < launches && errors.Is(err, errPortTaken); try++ {
		err = launch()
	}
	require.NoError(tb, err)
}

// process is one run of a server.
type process struct {
	*os.Process
	exited chan struct{}
}

// start runs a server until ready says that it listens. A dial would not prove
// that, since it could reach whoever took the port. A server that fails leaves
// its output in the error.
func start(dir string, ready func(output string) bool, cmd *exec.Cmd) (*process, error) {
	log, err := os.Create(filepath.Join(dir, "output"))
	if err != nil {
		return nil, err
	}
	defer log.Close() //nolint:errcheck // The server writes to its own copy.
	output := func() string {
		text, _ := os.ReadFile(log.Name()) // Unreadable is the same as silent.
		return string(text)
	}

	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = dieWithParent()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{Process: cmd.Process, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Being killed is the usual end.
		close(p.exited)
	}()

	if poll(func() bool { return p.gone() || ready(output()) }) && !p.gone() {
		return p, nil
	}
	p.kill()
	if strings.Contains(output(), "in use") {
		return nil, fmt.Errorf("%s: %w:\n%s", cmd.Path, errPortTaken, output())
	}
	return nil, fmt.Errorf("%s did not start:\n%s", cmd.Path, output())
}

func (p *process) gone() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// kill ends the process, frozen or not, and waits until it has gone.
func (p *process) kill() {
	_ = p.Kill() // It may have gone already.
	<-p.exited
}

// poll reports whether done became true in time.
func poll(done func() bool) bool {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if done() {
			return true
		}
	}
	return false
}
