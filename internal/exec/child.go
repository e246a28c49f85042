package exec

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
)

// The exit codes that shells give.
const (
	exitCannotRun  = 126
	exitNotFound   = 127
	signalExitBase = 128
)

// StartError says that the command could not be started.
type StartError struct {
	program string
	err     error
}

func (e *StartError) Error() string {
	cause := e.err
	for errors.Unwrap(cause) != nil {
		cause = errors.Unwrap(cause)
	}
	message := fmt.Sprintf("cannot start %q: %v", e.program, cause)
	// The kernel gives the same error for a missing interpreter as for a missing program.
	if _, err := exec.LookPath(e.program); err == nil && errors.Is(cause, fs.ErrNotExist) {
		message += "; it exists, but its interpreter does not: check its #! line, also for a CRLF, or the C library that it was built for"
	}
	return message
}

// ExitCode is 127 for a command that does not exist, and otherwise 126.
func (e *StartError) ExitCode() int {
	if errors.Is(e.err, exec.ErrNotFound) || errors.Is(e.err, fs.ErrNotExist) {
		return exitNotFound
	}
	return exitCannotRun
}

// child is one run of the command.
type child struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

func startChild(command, env []string, tty terminal) (*child, error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env, cmd.SysProcAttr = env, tty.childAttributes()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return nil, &StartError{command[0], err}
	}
	c := &child{cmd, make(chan struct{})}
	go func() {
		_ = cmd.Wait() // exitCode reads the outcome.
		close(c.exited)
	}()
	return c, nil
}

func (c *child) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

func (c *child) signal(signal os.Signal) {
	_ = c.cmd.Process.Signal(signal) // It fails only if the process has ended, and exited reports that.
}

// exitCode is for a child that has exited.
func (c *child) exitCode() int {
	if status, ok := c.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return signalExitBase + int(status.Signal())
	}
	return c.cmd.ProcessState.ExitCode()
}
