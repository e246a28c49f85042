package exec

import "syscall"

// dieWithParent makes a kill -9 of this process reach the command, as every
// other signal does.
func dieWithParent(attributes *syscall.SysProcAttr) *syscall.SysProcAttr {
	attributes.Pdeathsig = syscall.SIGKILL
	return attributes
}
