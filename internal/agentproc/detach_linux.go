package agentproc

import "syscall"

// detached keeps Ctrl-C from reaching the agent before we are done with it, and
// has the kernel end it if we are killed.
func detached() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
