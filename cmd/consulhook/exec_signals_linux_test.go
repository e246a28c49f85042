package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/consulhook/consulhook/testutil"
)

// execTerminal returns both ends of a new pseudo-terminal.
func execTerminal(t *testing.T) (keyboard, tty *os.File) {
	t.Helper()
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	must.NoError(t, err)
	t.Cleanup(func() { keyboard.Close() })
	must.NoError(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN)
	must.NoError(t, err)
	tty, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	must.NoError(t, err)
	t.Cleanup(func() { tty.Close() })
	return keyboard, tty
}

func TestExecPassesThrough(t *testing.T) {
	execCases(t, map[string]func(*testing.T, *execTask){
		"streams, arguments and the exit code": func(t *testing.T, task *execTask) {
			cmd := exec.Command("consulhook", "exec", "sh", "-c", `cat; printf '[%s]' "$@" >&2; exit 42`, "sh", "-var", "--help", "a b", "")
			cmd.Stdin = strings.NewReader("in\x00put")
			run := task.startCommand(t, cmd)
			run.mustEnd(t, 42)
			must.Eq(t, "in\x00put", run.stdout.String())
			must.StrContains(t, run.stderr.String(), "[-var][--help][a b][]")
		},
		"each signal, once": func(t *testing.T, task *execTask) {
			// If the tests run under nohup, a child would otherwise inherit that it ignores SIGHUP.
			hangups := make(chan os.Signal, 1)
			signal.Notify(hangups, syscall.SIGHUP)
			defer signal.Stop(hangups)
			run := task.start(t, "exec-probe")
			events := []string{"start"}
			for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGALRM, syscall.SIGINT, syscall.SIGTERM} {
				run.expect(t, events...)
				// A supervisor may signal the whole group.
				must.NoError(t, syscall.Kill(-run.Process.Pid, signal))
				events = append(events, signal.String())
			}
			run.mustEnd(t, 0)
			run.expect(t, events...)
		},
		"death by a signal": func(t *testing.T, task *execTask) {
			run := task.start(t, "sh", "-c", "echo ready; exec sleep 600")
			run.awaitOutput(t, "ready")
			run.signal(t, syscall.SIGUSR1)
			run.mustEnd(t, 128+int(syscall.SIGUSR1))
		},
		"a stop reaches what a shell leaves behind": func(t *testing.T, task *execTask) {
			run := task.start(t, "sh", "-c", "exec-probe; true")
			run.expect(t, "start")
			run.signal(t, syscall.SIGTERM)
			run.mustEnd(t, 143)
			run.expect(t, "start", "terminated")
		},
		"kill -9": func(t *testing.T, task *execTask) {
			run := task.start(t, "exec-probe")
			started := run.expect(t, "start")
			run.signal(t, syscall.SIGKILL)
			execAwait(t, func() bool { return !execAlive(started.pid) })
		},
		"nohup": func(t *testing.T, task *execTask) {
			run := task.startCommand(t, exec.Command("nohup", "consulhook", "exec", "sh", "-c", "kill -HUP $PPID $$; exit 7"))
			run.mustEnd(t, 7)
		},
		"a terminal's keys, once": func(t *testing.T, task *execTask) {
			keyboard, tty := execTerminal(t)
			cmd := exec.Command("consulhook", "exec", execCheckOften, "exec-probe")
			cmd.Stdin, cmd.SysProcAttr = tty, &syscall.SysProcAttr{Setsid: true, Setctty: true}
			run := task.startCommand(t, cmd)
			run.stdin = keyboard
			started, events := run.expect(t, "start"), []string{"start"}
			// Two signals in quick succession may merge, so one try would prove little.
			for range 10 {
				_, err := io.WriteString(keyboard, "\x03")
				must.NoError(t, err)
				events = append(events, "interrupt")
				run.expect(t, events...)
			}
			run.signal(t, syscall.SIGALRM)
			run.expect(t, append(events, "alarm clock")...)
			// A command that survives Ctrl-C still gets new tokens.
			task.deleteToken(t, started.token)
			run.expect(t, append(events, "alarm clock", "terminated", "start")...)
			run.tellToExit(t, 8)
			run.mustEnd(t, 8)
		},
		"a closed log does not end the wrapper": func(t *testing.T, task *execTask) {
			run := task.startCommand(t, exec.Command("bash", "-c",
				"exec 2> >(true); wait $!; exec consulhook exec --log-level=debug sh -c 'exit 3'"))
			run.mustEnd(t, 3)
		},
		"a logout is retried": func(t *testing.T, task *execTask) {
			twice := execLogouts
			twice.Times = 2
			task.proxy.Inject(twice, testutil.Reset())
			task.start(t, "true").mustEnd(t, 0)
		},
		"the exit code, when Consul is down at the end": func(t *testing.T, task *execTask) {
			run := task.start(t, "exec-probe")
			run.expect(t, "start")
			task.proxy.Down()
			run.tellToExit(t, 5)
			run.mustExit(t, 5)
			must.StrContains(t, run.stderr.String(), "could not revoke the Consul token")
			must.Len(t, 1, task.tokens(t))
		},
	})
}
