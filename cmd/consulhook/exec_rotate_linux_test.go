package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

const execCheckOften = "--check-every=50ms"

func TestExecRotation(t *testing.T) {
	execCases(t, map[string]func(*testing.T, *execTask){
		"each deleted token costs one restart, with the JWT of that moment": func(t *testing.T, task *execTask) {
			run := task.start(t, execCheckOften, "exec-probe")
			first := run.expect(t, "start")
			jwt := task.renewJWT(t)
			task.deleteToken(t, first.token)
			second := run.expect(t, "start", "terminated", "start")
			must.StrContains(t, task.proxy.Requests(execLogins)[1].Body, jwt)
			task.deleteToken(t, second.token)
			task.awaitRequests(t, execChecks, 10)
			must.True(t, task.valid(t, run.expect(t, "start", "terminated", "start", "terminated", "start").token))
			run.tellToExit(t, 3)
			run.mustEnd(t, 3)
			must.Len(t, 3, task.proxy.Requests(execLogins))
		},
		"the old token lasts until the old command has ended": func(t *testing.T, task *execTask) {
			run, replace := task.startReplaceable(t, "--kill-timeout=1h", "exec-probe", "stubborn")
			old := run.expect(t, "start")
			replace()
			run.expect(t, "start", "terminated")
			must.Len(t, 2, task.tokens(t))
			run.tellToExit(t, 9)
			renewed := run.expect(t, "start", "terminated", "start")
			execAwait(t, func() bool { return !task.valid(t, old.token) })
			must.True(t, task.valid(t, renewed.token))
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"a restart kills what ignores SIGTERM, even below a shell": func(t *testing.T, task *execTask) {
			run := task.start(t, execCheckOften, "--kill-timeout=1s", "sh", "-c", "exec-probe stubborn; true")
			old := run.expect(t, "start")
			task.deleteToken(t, old.token)
			execAwait(t, func() bool { return strings.Count(run.stdout.String(), "start|") == 2 })
			execAwait(t, func() bool { return !execAlive(old.pid) })
			must.StrContains(t, run.stderr.String(), "did not exit after SIGTERM")
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"a stop during a restart is final": func(t *testing.T, task *execTask) {
			run := task.start(t, execCheckOften, "--kill-timeout=1h", "exec-probe", "stubborn")
			task.deleteToken(t, run.expect(t, "start").token)
			run.expect(t, "start", "terminated")
			run.signal(t, syscall.SIGINT)
			run.expect(t, "start", "terminated", "interrupt")
			run.tellToExit(t, 4)
			run.mustEnd(t, 4)
			run.expect(t, "start", "terminated", "interrupt")
		},
		"a command that is stopping is not restarted": func(t *testing.T, task *execTask) {
			run, replace := task.startReplaceable(t, "exec-probe")
			old := run.expect(t, "start")
			run.signal(t, syscall.SIGINT)
			run.expect(t, "start", "interrupt")
			replace()
			run.awaitOutput(t, "not restarting")
			must.True(t, task.valid(t, old.token))
			run.tellToExit(t, 5)
			run.mustEnd(t, 5)
			run.expect(t, "start", "interrupt")
		},
		"a command that ends during a replacement is not restarted": func(t *testing.T, task *execTask) {
			run, replace := task.startReplaceable(t, "exec-probe")
			old := run.expect(t, "start")
			execAwait(t, func() bool { return len(task.proxy.Requests(execLogins)) >= 2 })
			run.tellToExit(t, 6)
			execAwait(t, func() bool { return !task.valid(t, old.token) })
			replace()
			run.mustEnd(t, 6)
			run.expect(t, "start")
			must.Len(t, 2, task.proxy.Requests(execLogouts))
		},
		"a command that cannot be restarted loses both tokens": func(t *testing.T, task *execTask) {
			probe, err := exec.LookPath("exec-probe")
			must.NoError(t, err)
			link := filepath.Join(task.secrets, "exec-probe")
			must.NoError(t, os.Symlink(probe, link))
			run, replace := task.startReplaceable(t, link)
			run.expect(t, "start")
			must.NoError(t, os.Remove(link))
			replace()
			run.mustEnd(t, 127)
		},
		"one signal, once the file holds the new token, and then an overlap": func(t *testing.T, task *execTask) {
			began, release := time.Now(), make(chan struct{})
			run, ttl := task.startShortLived(t, 4*time.Second, testutil.Hold(release),
				execCheckOften, "--token-file=token", "--on-rotate=signal:hup", "--overlap=1h", "exec-probe")
			old := run.expect(t, "start")
			close(release)
			renewed := run.expect(t, "start", "hangup")
			must.Eq(t, old.pid, renewed.pid)
			execAwait(t, func() bool { return !task.valid(t, old.token) })
			must.True(t, task.valid(t, renewed.token))
			must.GreaterEq(t, ttl, task.proxy.Requests(execLogouts)[0].Began.Sub(began))
			task.awaitRequests(t, execChecks, 5)
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
			run.expect(t, "start", "hangup")
		},
		"a token file is swapped whole, and the command left alone": func(t *testing.T, task *execTask) {
			path := filepath.Join(task.secrets, "token")
			must.NoError(t, os.WriteFile(path, []byte("older"), 0o644))
			run := task.start(t, execCheckOften, "--token-file", path, "exec-probe")
			old := run.expect(t, "start")
			must.FileMode(t, path, 0o600)
			must.NoError(t, os.Link(path, path+".opened"))
			task.deleteToken(t, old.token)
			run.awaitOutput(t, "replaced the Consul token")
			must.FileContains(t, path+".opened", old.token)
			run.signal(t, syscall.SIGALRM)
			must.True(t, task.valid(t, run.expect(t, "start", "alarm clock").token))
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"no signal comes before the file could be written": func(t *testing.T, task *execTask) {
			folder := filepath.Join(task.secrets, "folder")
			must.NoError(t, os.Mkdir(folder, 0o700))
			run := task.start(t, execCheckOften, "--token-file=folder/token", "--on-rotate=signal:SIGHUP", "exec-probe")
			old := run.expect(t, "start")
			must.NoError(t, os.RemoveAll(folder))
			task.deleteToken(t, old.token)
			run.awaitOutput(t, "could not publish")
			run.expect(t, "start")
			must.NoError(t, os.Mkdir(folder, 0o700))
			must.True(t, task.valid(t, run.expect(t, "start", "hangup").token))
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
			must.Len(t, 2, task.proxy.Requests(execLogins))
		},
		"an outage leaves the command alone, past its token's expiry": func(t *testing.T, task *execTask) {
			run, ttl := task.startShortLived(t, time.Second, testutil.Answer(http.StatusInternalServerError, "No cluster leader"), "exec-probe")
			run.expect(t, "start")
			for expiry := time.Now().Add(ttl); time.Now().Before(expiry); {
				task.awaitRequests(t, execLogins, 1)
			}
			run.expect(t, "start")
			task.proxy.Heal()
			must.True(t, task.valid(t, run.expect(t, "start", "terminated", "start").token))
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"an unreachable Consul costs no restart at all": func(t *testing.T, task *execTask) {
			run := task.start(t, execCheckOften, "exec-probe")
			run.expect(t, "start")
			task.proxy.Down()
			before := task.proxy.Connections()
			execAwait(t, func() bool { return task.proxy.Connections() >= before+3 })
			task.proxy.Up()
			task.awaitRequests(t, execChecks, 3)
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
			run.expect(t, "start")
			must.Len(t, 1, task.proxy.Requests(execLogins))
		},
		"a JWT that is missing or another allocation's is waited out": func(t *testing.T, task *execTask) {
			run := task.start(t, execCheckOften, "exec-probe")
			old := run.expect(t, "start")
			must.NoError(t, os.Remove(task.jwtFile))
			task.deleteToken(t, old.token)
			run.awaitOutput(t, "no such file")
			must.NoError(t, os.Rename(newExecTask(t, task.consul).jwtFile, task.jwtFile))
			run.awaitOutput(t, "is now for allocation")
			run.expect(t, "start")
			task.renewJWT(t)
			run.expect(t, "start", "terminated", "start")
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
	})
}
