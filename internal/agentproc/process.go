// Package agentproc runs a Consul or Nomad agent as a child process.
package agentproc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	startTimeout = 90 * time.Second
	pollInterval = 25 * time.Millisecond
	logTailLines = 15
)

// ErrPortTaken says that the agent lost a port to another process, so that it
// is worth starting again on others.
var ErrPortTaken = errors.New("a port was taken")

// Process is a running agent.
type Process struct {
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// Start runs cmd with its output appended to logPath, and returns once ready
// returns nil. On an error, the process has ended.
func Start(ctx context.Context, cmd *exec.Cmd, logPath string, ready func(context.Context) error) (*Process, error) {
	log, err := os.OpenFile(logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, detached()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, logPath: logPath, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // The log says more than the exit status.
		close(p.exited)
	}()
	if err := p.await(ctx, ready); err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

func (p *Process) await(ctx context.Context, ready func(context.Context) error) error {
	deadline := time.After(startTimeout)
	for {
		probe, cancel := context.WithTimeout(ctx, 10*time.Second)
		err := ready(probe)
		cancel()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-deadline:
			return fmt.Errorf("%s was not ready within %s: %w\n%s", p.cmd.Path, startTimeout, err, p.LogTail())
		case <-p.exited:
			if strings.Contains(p.LogTail(), "address already in use") {
				return ErrPortTaken
			}
			return fmt.Errorf("%s ended at once (%s):\n%s", p.cmd.Path, p.cmd.ProcessState, p.LogTail())
		case <-time.After(pollInterval):
		}
	}
}

// Kill ends the process at once and waits for it. It may be called again.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It fails only if the process has ended.
	<-p.exited
}

// LogTail returns the last lines that the agent wrote.
func (p *Process) LogTail() string {
	log, _ := os.ReadFile(p.logPath)
	lines := strings.Split(strings.TrimSpace(string(log)), "\n")
	return strings.Join(lines[max(0, len(lines)-logTailLines):], "\n")
}

// OnFreePorts calls start with n of [FreePorts], and again with others if it
// returns [ErrPortTaken].
func OnFreePorts(n int, start func(ports []int) error) error {
	const tries = 5
	for range tries {
		ports, err := FreePorts(n)
		if err == nil {
			err = start(ports)
		}
		if !errors.Is(err, ErrPortTaken) {
			return err
		}
	}
	return fmt.Errorf("%w, %d times", ErrPortTaken, tries)
}

// Environ returns this process's environment without the variables that would
// point an agent at somebody's real cluster. An Enterprise licence stays, since
// such an agent does not start without it.
func Environ() []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return clusterVariable.MatchString(entry) && !licenceVariable.MatchString(entry)
	})
	// These two keep a throwaway agent from calling HashiCorp.
	return append(env, "CHECKPOINT_DISABLE=1", "OPTOUT_LICENSE_REPORTING=true")
}

var (
	clusterVariable = regexp.MustCompile(`^(CONSUL|NOMAD|VAULT)_`)
	licenceVariable = regexp.MustCompile(`^(CONSUL|NOMAD)_LICENSE(_PATH)?=`)
)
