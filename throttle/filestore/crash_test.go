//go:build unix

package filestore_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

const dailyCap, callers = 400, 2

// daily returns a cap whose day will not end during the test.
func daily() throttle.Limit {
	return throttle.Daily(dailyCap, time.FixedZone("", (12-time.Now().UTC().Hour())*60*60))
}

// job returns a process that spends the cap at path.
func job(t *testing.T, path string, env ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, "-test.run=^TestJob$")
	cmd.Env = append(append(os.Environ(), "JOB_FILE="+path, "GORACE=atexit_sleep_ms=0"), env...)
	return cmd
}

// TestJob prints a line for each call that leaves, until one is refused.
func TestJob(t *testing.T) {
	path := os.Getenv("JOB_FILE")
	if path == "" {
		t.Skip("a part of the tests that start processes")
	}
	if os.Getenv("JOB_DISK_FULL") != "" { // a write stops part of the way, as on a full disk
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 40, Max: 40}))
	}
	q, err := queue.New(queue.Config{Limit: daily(), Store: open(t, path)})
	require.NoError(t, err)
	call := func(context.Context) error { _, err := fmt.Println("call"); return err }
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			var err error
			for err == nil {
				err = q.Do(t.Context(), call)
			}
			fmt.Println(err)
		})
	}
	wg.Wait()
}

func TestKilledProcessesNeverOverspendOrBreakTheFile(t *testing.T) {
	path := tempPath(t)
	var calls, kills atomic.Int64
	var wg sync.WaitGroup
	for i := range 3 {
		random := rand.New(rand.NewPCG(uint64(i), 0))
		wg.Go(func() {
			for spent := false; !spent && !t.Failed(); {
				cmd := job(t, path)
				stdout, err := cmd.StdoutPipe()
				if !assert.NoError(t, errors.Join(err, cmd.Start())) {
					return
				}
				var output bytes.Buffer
				for lines, left := bufio.NewScanner(io.TeeReader(stdout, &output)), 1+random.IntN(20); lines.Scan(); left-- {
					if left == 1 {
						time.Sleep(time.Duration(random.IntN(1000)) * time.Microsecond)
						_ = cmd.Process.Kill()
					}
				}
				_ = cmd.Wait()
				if !cmd.ProcessState.Exited() {
					kills.Add(1)
				}
				calls.Add(int64(bytes.Count(output.Bytes(), []byte("call\n"))))
				spent = bytes.Contains(output.Bytes(), []byte("spent cap"))
				assert.True(t, spent || !cmd.ProcessState.Exited(), "%s", &output)
				_, err = filestore.Open(path)
				assert.NoError(t, err)
			}
		})
	}
	wg.Wait()
	assert.Positive(t, kills.Load())
	assert.LessOrEqual(t, calls.Load(), int64(dailyCap))
	assert.GreaterOrEqual(t, calls.Load(), dailyCap-callers*kills.Load(), "a kill loses only the calls that were about to leave")
}

func TestFullDiskSendsNothingAndLeavesTheFile(t *testing.T) {
	path := tempPath(t)
	require.True(t, granted(t, open(t, path)))
	before := contents(t, path)

	output, _ := job(t, path, "JOB_DISK_FULL=1").Output()
	assert.NotContains(t, string(output), "call\n")
	assert.Regexp(t, "not sent: store unavailable.*"+syscall.EFBIG.Error(), string(output))
	assert.Equal(t, before, contents(t, path))
	assert.NoFileExists(t, path+".tmp")
}

func TestBadFileSendsNothingAndIsLeftAsItWas(t *testing.T) {
	golden := contents(t, "testdata/v1.golden")
	for name, c := range map[string]struct {
		data []byte
		want string
	}{
		"empty":     {[]byte{}, "damaged: it is empty"},
		"truncated": {golden[:len(golden)/2], "damaged: its checksum"},
		"edited":    {bytes.Replace(golden, []byte(`"used":2`), []byte(`"used":0`), 1), "damaged: its checksum"},
		"zeroed":    {make([]byte, 1<<20), "damaged: it does not start as a store does"},
		"foreign":   {[]byte("hosts:\n  example.com: {}\n"), "damaged: it does not start as a store does"},
		"newer":     {[]byte("sluice-filestore 2 something else"), "has version 2"},
	} {
		t.Run(name, func(t *testing.T) {
			path, provider := tempPath(t), transporttest.New(transporttest.Config{})
			tr, err := transport.New(transport.Config{Base: provider, Store: open(t, path), Hosts: map[string]transport.Host{
				"rate.example.com": {Limit: throttle.Leaky(100, time.Second)},
				"cap.example.com":  {Limit: daily()},
			}})
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(path, c.data, 0o600))

			for _, url := range []string{"https://rate.example.com", "https://cap.example.com"} {
				_, err := (&http.Client{Transport: tr}).Get(url) //nolint:bodyclose // There is no response.
				assert.ErrorIs(t, err, queue.ErrStore)
				assert.ErrorContains(t, err, c.want)
				assert.ErrorContains(t, err, path)
			}
			_, err = filestore.Open(path)
			assert.ErrorContains(t, err, c.want)
			require.NoError(t, tr.Shutdown(t.Context())) // or a late trip could make the lock file again as the directory is removed
			assert.Empty(t, provider.Arrivals())
			assert.Equal(t, c.data, contents(t, path))
		})
	}
}
