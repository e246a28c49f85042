//go:build unix

package exec

import (
	"errors"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

const lastSignal = 64

// terminal is this process's controlling terminal, if it has one.
//
// With one, the command stays in our process group, so that it can read the
// keyboard and job control works. Without, it gets a group of its own, so that
// a restart reaches all that it has started.
type terminal struct{ tty *os.File }

func findTerminal() terminal {
	tty, _ := os.Open("/dev/tty") // It fails if there is none.
	return terminal{tty}
}

func (t terminal) childAttributes() *syscall.SysProcAttr {
	return dieWithParent(&syscall.SysProcAttr{Setpgid: t.tty == nil})
}

func (t terminal) signalsToCatch() (catch []os.Signal) {
	// These are about our own children, or belong to Go's runtime.
	leave := []syscall.Signal{syscall.SIGCHLD, syscall.SIGURG, syscall.SIGPROF}
	if t.tty != nil {
		leave = append(leave, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGCONT)
	}
	// Catching it would undo nohup for the command.
	if signal.Ignored(syscall.SIGHUP) {
		leave = append(leave, syscall.SIGHUP)
	}
	for number := syscall.Signal(1); number <= lastSignal; number++ {
		if !slices.Contains(leave, number) {
			catch = append(catch, number)
		}
	}
	return catch
}

// delivered reports whether the terminal has sent the signal to the command too.
func (t terminal) delivered(caught os.Signal) bool {
	if t.tty == nil || caught != syscall.SIGINT && caught != syscall.SIGQUIT && caught != syscall.SIGWINCH {
		return false
	}
	foreground, err := unix.IoctlGetInt(int(t.tty.Fd()), unix.TIOCGPGRP)
	return err == nil && foreground == syscall.Getpgrp()
}

// signalAll signals the command's process group, or only the command if the group is ours.
func (c *child) signalAll(signal syscall.Signal) {
	if !c.cmd.SysProcAttr.Setpgid || syscall.Kill(-c.cmd.Process.Pid, signal) != nil {
		c.signal(signal)
	}
}

// hasSurvivors reports whether a command that has exited left processes in its group.
func (c *child) hasSurvivors() bool {
	if !c.cmd.SysProcAttr.Setpgid {
		return false
	}
	// As a container's first process, we inherit those processes and must wait
	// for the ones that have exited.
	for collected := 1; collected > 0; {
		collected, _ = syscall.Wait4(-c.cmd.Process.Pid, nil, syscall.WNOHANG, nil)
	}
	return syscall.Kill(-c.cmd.Process.Pid, 0) == nil
}

func signalNamed(name string) (syscall.Signal, error) {
	if number := unix.SignalNum(name); number != 0 {
		return number, nil
	}
	return 0, errors.New("there is no such signal; use a name like HUP or USR1")
}
