//go:build !windows

package bootstrap

import (
	"errors"
	"os"
	"syscall"
)

// tryLock reports false if another run holds the folder. A folder that cannot be
// locked at all, as on some network file systems, counts as free.
func tryLock(path string) (unlock func(), free bool) {
	folder, err := os.Open(path)
	if err != nil {
		return func() {}, true
	}
	if errors.Is(syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
		folder.Close()
		return nil, false
	}
	return func() { folder.Close() }, true
}
