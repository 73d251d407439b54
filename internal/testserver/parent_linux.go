package testserver

import "syscall"

// dieWithParent ends a server whose test panicked or timed out, which runs no cleanup.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
