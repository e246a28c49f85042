package taskexec

import "syscall"

// dieWithParent lets a kill -9 pass through, as every other signal does.
func dieWithParent(attributes *syscall.SysProcAttr) *syscall.SysProcAttr {
	attributes.Pdeathsig = syscall.SIGKILL
	return attributes
}
