//go:build unix && !linux

package exec

import "syscall"

func dieWithParent(attributes *syscall.SysProcAttr) *syscall.SysProcAttr { return attributes }
