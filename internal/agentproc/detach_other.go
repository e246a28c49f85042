//go:build !linux

package agentproc

import "syscall"

func detached() *syscall.SysProcAttr { return nil }
