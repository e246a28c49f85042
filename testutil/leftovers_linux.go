package testutil

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// removeLeftovers ends the executors and tasks that outlive a Nomad agent, which
// it knows by the agent's marker in their environment, and unmounts what the
// agent mounted in dir.
func removeLeftovers(marker, dir string) error {
	errs := []error{poll(10*time.Second, func() error { return killMarked(marker) })}
	mounts, err := os.ReadFile("/proc/self/mounts")
	for _, mount := range slices.Backward(strings.Split(string(mounts), "\n")) {
		if fields := strings.Fields(mount); len(fields) > 1 && strings.HasPrefix(fields[1], dir+"/") {
			errs = append(errs, syscall.Unmount(fields[1], syscall.MNT_DETACH))
		}
	}
	return errors.Join(append(errs, err)...)
}

// killMarked returns nil once it finds nothing to kill.
func killMarked(marker string) error {
	environments, err := filepath.Glob("/proc/[0-9]*/environ")
	for _, path := range environments {
		environment, _ := os.ReadFile(path) // The process may have ended.
		if slices.Contains(strings.Split(string(environment), "\x00"), marker) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			err = errors.Join(fmt.Errorf("process %d is still there", pid), syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	return err
}
