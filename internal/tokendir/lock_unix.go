//go:build unix

package tokendir

import (
	"errors"
	"os"
	"syscall"
)

// inUse locks the folder until it is closed, unless another process has.
func inUse(folder *os.File) bool {
	return errors.Is(syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}
