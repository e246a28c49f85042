package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/testutil"
)

// TestMain puts this test binary on PATH as "consulhook".
func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"consulhook": main, "exec-probe": execProbe, "bare-proxy": bareProxy})
}

// baseEnv names no cluster.
func baseEnv(t testing.TB) []string {
	t.Helper()
	return append(agentproc.Environ(), programEnv(t)...)
}

// programEnv names the two programs, except with -short.
func programEnv(t testing.TB) []string {
	t.Helper()
	// The race detector otherwise sleeps for a second at each exit.
	env := []string{"GORACE=atexit_sleep_ms=0"}
	if testing.Short() {
		return env
	}
	return append(env, "CONSUL_BIN="+testutil.Program(t, "consul"), "NOMAD_BIN="+testutil.Program(t, "nomad"))
}

func TestScripts(t *testing.T) {
	t.Parallel()
	env := programEnv(t)
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script",
		Setup: func(script *testscript.Env) error {
			script.Vars = append(script.Vars, env...)
			return nil
		},
	})
}

// process is a run of the command.
type process struct {
	*exec.Cmd
	stdout, stderr testutil.Buffer
	exited         chan struct{}
}

// start runs consulhook with env on top of baseEnv. It is killed at the test's end.
func start(t testing.TB, env []string, args ...string) *process {
	t.Helper()
	return startCommand(t, env, exec.Command("consulhook", args...))
}

// startCommand is start for a command that needs more than arguments.
func startCommand(t testing.TB, env []string, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{Cmd: cmd, exited: make(chan struct{})}
	p.Env, p.Stdout, p.Stderr = append(baseEnv(t), env...), &p.stdout, &p.stderr
	must.NoError(t, p.Start())
	go func() {
		_ = p.Wait()
		close(p.exited)
	}()
	t.Cleanup(func() {
		_ = p.Process.Kill()
		<-p.exited
	})
	return p
}

// finish runs consulhook to its end, and checks its exit code.
func finish(t testing.TB, code int, env []string, args ...string) *process {
	t.Helper()
	p := start(t, env, args...)
	p.mustExit(t, code)
	return p
}

func (p *process) output() string { return p.stdout.String() + p.stderr.String() }

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) mustExit(t testing.TB, code int) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if p.running() {
			return errors.New("consulhook still runs:\n" + p.output())
		}
		return nil
	})
	must.Eq(t, code, p.ProcessState.ExitCode(), must.Sprint(p.output()))
}

// awaitOutput waits until stdout or stderr holds the text.
func (p *process) awaitOutput(t testing.TB, text string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if running := p.running(); !strings.Contains(p.output(), text) {
			must.True(t, running, must.Sprintf("consulhook ended without printing %q:\n%s", text, p.output()))
			return fmt.Errorf("no %q in:\n%s", text, p.output())
		}
		return nil
	})
}

func (p *process) signal(t testing.TB, signal os.Signal) {
	t.Helper()
	must.NoError(t, p.Process.Signal(signal))
}
