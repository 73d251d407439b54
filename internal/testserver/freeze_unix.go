//go:build unix

package testserver

import (
	"syscall"

	"github.com/stretchr/testify/require"
)

// Freeze stops the server. Its sockets stay open and dials succeed, but
// nothing is answered until Thaw.
func (r *Redis) Freeze() {
	r.tb.Helper()
	require.NoError(r.tb, r.process.Signal(syscall.SIGSTOP))
}

// Thaw lets a frozen server go on. It first runs the commands sent meanwhile.
func (r *Redis) Thaw() {
	r.tb.Helper()
	require.NoError(r.tb, r.process.Signal(syscall.SIGCONT))
}
