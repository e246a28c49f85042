package exec

import (
	"errors"
	"os"
	"syscall"
)

// terminal is the console, which sends each of its events to the command too.
type terminal struct{}

func findTerminal() terminal { return terminal{} }

func (terminal) childAttributes() *syscall.SysProcAttr { return nil }

func (terminal) signalsToCatch() []os.Signal { return []os.Signal{os.Interrupt, syscall.SIGTERM} }

func (terminal) delivered(os.Signal) bool { return true }

// signalAll kills the command: Windows has no signal that asks one process to end.
func (c *child) signalAll(syscall.Signal) { c.signal(os.Kill) }

func (*child) hasSurvivors() bool { return false }

func signalNamed(string) (syscall.Signal, error) {
	return 0, errors.New("Windows has no signals; use restart or none")
}
