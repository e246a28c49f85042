//go:build unix && !linux

package taskexec

import "syscall"

func dieWithParent(attributes *syscall.SysProcAttr) *syscall.SysProcAttr { return attributes }
