//go:build unix

package run

import (
	"errors"
	"os"
	"syscall"
)

// inUse reports whether another process has locked the folder. If none has, it
// locks the folder until it is closed.
func inUse(folder *os.File) bool {
	return errors.Is(syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}
