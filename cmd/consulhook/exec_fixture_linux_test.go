package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

var (
	execLogins  = testutil.Match{Path: "/v1/acl/login"}
	execLogouts = testutil.Match{Path: "/v1/acl/logout"}
	execChecks  = testutil.Match{Path: "/v1/acl/token/self"}
)

// execTask is what Nomad would give a task, with a proxy of its own before Consul.
type execTask struct {
	consul           *testutil.Consul
	proxy            *testutil.Proxy
	signer           *testutil.MockSigner
	alloc            *nomad.Allocation
	secrets, jwtFile string
	env              []string
}

func execConsul(t testing.TB) *testutil.Consul {
	t.Helper()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	consul.Trust(t, testutil.Trust{PublicKey: testutil.NewMockSigner(t).PublicKey()})
	return consul
}

func newExecTask(t testing.TB, consul *testutil.Consul) *execTask {
	t.Helper()
	// The paths of t.TempDir are too long for a socket.
	secrets, err := os.MkdirTemp("", "secrets")
	must.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(secrets) })
	task := &execTask{
		consul:  consul,
		proxy:   testutil.StartProxy(t, consul.Address),
		alloc:   testutil.Alloc(t, testutil.Group(nil, testutil.Task("app"))),
		secrets: secrets,
		jwtFile: filepath.Join(secrets, "nomad_consul_default.jwt"),
	}
	task.signer = testutil.NewMockSigner(t, task.alloc)
	task.env = []string{"CONSUL_HTTP_ADDR=" + task.proxy.Address, "NOMAD_SECRETS_DIR=" + secrets}
	task.renewJWT(t)
	return task
}

func (task *execTask) renewJWT(t testing.TB) string {
	t.Helper()
	handle := widmgr.TaskHandle(testutil.Task("app"), "consul_default")
	signed, err := task.signer.Sign(t.Context(), widmgr.Request{AllocID: task.alloc.ID, Handles: []widmgr.Handle{handle}})
	must.NoError(t, err)
	must.NoError(t, os.WriteFile(task.jwtFile, []byte(signed[0].JWT.Reveal()), 0o600))
	return signed[0].JWT.Reveal()
}

func (task *execTask) tokens(t testing.TB) []*api.ACLTokenListEntry {
	t.Helper()
	return task.consul.TokensOf(t, task.alloc.ID)
}

func (task *execTask) valid(t testing.TB, secret string) bool {
	t.Helper()
	must.NotEq(t, "", secret)
	_, _, err := task.consul.Client.ACL().TokenReadSelf(&api.QueryOptions{Token: secret, RequireConsistent: true})
	return err == nil
}

func (task *execTask) deleteToken(t testing.TB, secret string) {
	t.Helper()
	must.True(t, task.valid(t, secret))
	_, err := task.consul.Client.ACL().Logout(&api.WriteOptions{Token: secret})
	must.NoError(t, err)
}

// startShortLived runs a command whose first token seems to have a TTL below Consul's
// minimum. The logins that replace it meet the fault. It returns the TTL that it used:
// on a busy machine a token can be too old before the command has it, and the start
// then waits for that very replacement. Such a try is made again with a longer TTL.
func (task *execTask) startShortLived(t testing.TB, ttl time.Duration, fault testutil.Fault, args ...string) (execRun, time.Duration) {
	t.Helper()
	first, later := execLogins, execLogins
	first.Times, later.Skip = 1, 1
	task.proxy.Inject(first, testutil.ShortLived(ttl))
	task.proxy.Inject(later, fault)
	run := task.start(t, args...)
	execAwait(t, func() bool {
		return len(run.events()) > 0 || !run.running() || len(task.proxy.Requests(execLogins)) > 1 && strings.Contains(run.stderr.String(), "still logging in")
	})
	if len(run.events()) > 0 || !run.running() || ttl > 10*time.Second {
		return run, ttl
	}
	run.signal(t, syscall.SIGKILL)
	*task = *newExecTask(t, task.consul)
	return task.startShortLived(t, 2*ttl, fault, args...)
}

// startReplaceable is startShortLived with a replacement that waits until replace is called.
func (task *execTask) startReplaceable(t testing.TB, args ...string) (run execRun, replace func()) {
	t.Helper()
	release := make(chan struct{})
	run, _ = task.startShortLived(t, time.Second, testutil.Hold(release), args...)
	return run, func() { close(release) }
}

// awaitRequests waits until the proxy has seen n more such requests.
func (task *execTask) awaitRequests(t testing.TB, match testutil.Match, n int) {
	t.Helper()
	want := len(task.proxy.Requests(match)) + n
	execAwait(t, func() bool { return len(task.proxy.Requests(match)) >= want })
}

func execAwait(t testing.TB, holds func() bool) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if !holds() {
			return io.ErrNoProgress
		}
		return nil
	})
}

// execRun is a run of the wrapper.
type execRun struct {
	*process
	task  *execTask
	stdin io.Writer
}

// start runs the wrapper with no terminal, as Nomad does.
func (task *execTask) start(t testing.TB, args ...string) execRun {
	t.Helper()
	return task.startCommand(t, exec.Command("consulhook", append([]string{"exec", "--log-level=trace"}, args...)...))
}

func (task *execTask) startCommand(t testing.TB, cmd *exec.Cmd) execRun {
	t.Helper()
	run := execRun{task: task}
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{Setsid: true})
	if cmd.Stdin == nil {
		var err error
		run.stdin, err = cmd.StdinPipe()
		must.NoError(t, err)
	}
	cmd.Dir, cmd.WaitDelay = task.secrets, 30*time.Second
	run.process = startCommand(t, task.env, cmd)
	return run
}

// execEvent is a line that execProbe printed.
type execEvent struct {
	name  string
	pid   int
	token string
}

func (r execRun) events() (events []execEvent) {
	for line := range strings.Lines(r.stdout.String()) {
		if fields := strings.Split(strings.TrimSpace(line), "|"); len(fields) == 3 {
			pid, _ := strconv.Atoi(fields[1])
			events = append(events, execEvent{fields[0], pid, fields[2]})
		}
	}
	return events
}

// expect waits until the probe has printed exactly these events, and returns the last.
func (r execRun) expect(t testing.TB, names ...string) execEvent {
	t.Helper()
	testutil.Eventually(t, func() error {
		if r.running() && len(r.events()) < len(names) {
			return fmt.Errorf("not yet %q:\n%s", names, r.output())
		}
		return nil
	})
	events := r.events()
	var got []string
	for _, event := range events {
		got = append(got, event.name)
	}
	must.Eq(t, names, got, must.Sprint(r.output()))
	return events[len(events)-1]
}

func (r execRun) tellToExit(t testing.TB, code int) {
	t.Helper()
	_, err := fmt.Fprintln(r.stdin, code)
	must.NoError(t, err)
}

// mustEnd checks the exit code, that no token is left, and that none was logged.
func (r execRun) mustEnd(t testing.TB, code int) {
	t.Helper()
	r.mustExit(t, code)
	must.SliceEmpty(t, r.task.tokens(t), must.Sprint(r.output()))
	for _, jwt := range r.task.signer.JWTs() {
		must.StrNotContains(t, r.stderr.String(), jwt)
	}
	for _, logout := range r.task.proxy.Requests(execLogouts) {
		must.StrNotContains(t, r.stderr.String(), logout.Token)
	}
}

// execAlive reports whether a process exists and is no zombie.
func execAlive(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return err == nil && !strings.Contains(string(status), "State:\tZ")
}

// execCases runs each case in parallel as a task of its own, on one Consul.
func execCases(t *testing.T, cases map[string]func(*testing.T, *execTask)) {
	t.Parallel()
	consul := execConsul(t)
	for name, run := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, newExecTask(t, consul))
		})
	}
}
