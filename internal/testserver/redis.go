package testserver

import (
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	clusterNodes = 3
	clusterSlots = 16384
)

// Redis is a redis-server that saves nothing to disk. Its methods belong on
// the test's goroutine.
type Redis struct {
	Addr string // host:port, the same after a restart

	tb            testing.TB
	program, dir  string
	port, busPort int
	clustered     bool
	process       *process
}

// StartRedis starts an empty, standalone Redis.
func StartRedis(tb testing.TB) *Redis {
	tb.Helper()
	return startRedis(tb, find(tb, "redis-server"), false)
}

// StartValkey starts an empty, standalone Valkey. Few systems package it yet, so the
// test is skipped if valkey-server is not on the PATH.
func StartValkey(tb testing.TB) *Redis {
	tb.Helper()
	program, err := exec.LookPath("valkey-server")
	if err != nil {
		tb.Skip("valkey-server is not on the PATH; `make test` installs it if micromamba is there")
	}
	return startRedis(tb, program, false)
}

// StartRedisCluster starts an empty cluster of three masters, and returns them
// once each serves its third of the slots. That takes Redis about two seconds.
func StartRedisCluster(tb testing.TB) []*Redis {
	tb.Helper()
	nodes := make([]*Redis, clusterNodes)
	for i := range nodes {
		node := startRedis(tb, find(tb, "redis-server"), true)
		node.must("CLUSTER SET-CONFIG-EPOCH %d", i+1)
		node.must("CLUSTER ADDSLOTSRANGE %d %d", i*clusterSlots/clusterNodes, (i+1)*clusterSlots/clusterNodes-1)
		for _, earlier := range nodes[:i] {
			node.must("CLUSTER MEET %s %d %d", loopback, earlier.port, earlier.busPort)
		}
		nodes[i] = node
	}
	for _, node := range nodes {
		formed := poll(func() bool { return strings.Contains(node.must("CLUSTER INFO"), "cluster_state:ok") })
		require.True(tb, formed, "the Redis cluster did not form")
	}
	return nodes
}

func startRedis(tb testing.TB, program string, clustered bool) *Redis {
	tb.Helper()
	r := &Redis{tb: tb, program: program, dir: tb.TempDir(), clustered: clustered}
	untilBound(tb, func() error {
		ports := freePorts(tb, 2)
		r.port, r.busPort = ports[0], ports[1]
		r.Addr = fmt.Sprintf("%s:%d", loopback, r.port)
		return r.launch()
	})
	tb.Cleanup(r.Kill)
	return r
}

// Kill ends the server as kill -9 does. Connections break and dials are refused.
func (r *Redis) Kill() { r.process.kill() }

// Restart kills the server if it still runs, and starts it again at the same
// address, with no keys and no scripts. A cluster node keeps its slots.
func (r *Redis) Restart() {
	r.tb.Helper()
	r.Kill()
	// A client that redials a closed loopback port can briefly hold that port as its own.
	untilBound(r.tb, r.launch)
}

func (r *Redis) launch() error {
	args := []string{"--bind", loopback, "--port", strconv.Itoa(r.port), "--dir", r.dir, "--save", ""}
	if r.clustered {
		args = append(args, "--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(r.busPort))
	}
	ready := func(output string) bool { return strings.Contains(output, "Ready to accept connections") }
	p, err := start(r.dir, ready, exec.Command(r.program, args...))
	if err != nil {
		return err
	}
	r.process = p
	return nil
}

// must runs one inline command and returns its raw reply.
// It spares the tests that need only nginx from compiling a Redis client.
func (r *Redis) must(format string, args ...any) string {
	r.tb.Helper()
	conn, err := net.Dial("tcp", r.Addr)
	require.NoError(r.tb, err)
	defer func() { require.NoError(r.tb, conn.Close()) }()
	require.NoError(r.tb, conn.SetDeadline(time.Now().Add(patience)))

	command := fmt.Sprintf(format, args...)
	_, err = io.WriteString(conn, command+"\r\nQUIT\r\n")
	require.NoError(r.tb, err)
	reply, err := io.ReadAll(conn)
	require.NoError(r.tb, err)
	require.NotRegexp(r.tb, "^-", string(reply), command)
	return strings.TrimSuffix(string(reply), "+OK\r\n")
}
