package main

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/smoke"
	"github.com/consulhook/consulhook/testutil"
)

const shopExample = "../../examples/shop.nomad.hcl"

// mustLeaveNothing checks a run whose TMPDIR was scratch.
func mustLeaveNothing(t *testing.T, scratch string) {
	t.Helper()
	left, err := os.ReadDir(scratch)
	must.NoError(t, err)
	must.SliceEmpty(t, left)
	commands, err := filepath.Glob("/proc/[0-9]*/cmdline")
	must.NoError(t, err)
	for _, path := range commands {
		command, _ := os.ReadFile(path)
		must.StrNotContains(t, string(command), scratch)
	}
}

func TestSmokeProvesInterpolatedNames(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "consul")
	scratch := t.TempDir()
	// None of a user's own settings may reach the throwaway Consul.
	env := []string{"TMPDIR=" + scratch, "CONSUL_NAMESPACE=team", "CONSUL_HTTP_SSL=true", "CONSUL_CACERT=/nowhere", "CONSUL_HTTP_TOKEN_FILE=/nowhere"}
	var report smoke.Report
	must.NoError(t, json.Unmarshal([]byte(finish(t, 0, env, "smoke", "--json", shopExample).stdout.String()), &report))
	must.True(t, report.OK)
	var names []string
	for _, w := range report.Workloads {
		names = append(names, string(w.Kind)+" "+w.Name)
		must.True(t, w.LoggedIn && w.Confined && w.Removed)
		must.Eq(t, w.Kind == "service", w.Registered)
	}
	must.Eq(t, []string{"service web", "service exporter", "task exporter"}, names)
	mustLeaveNothing(t, scratch)
}

func TestSmokeFailsForWhatConsulRefuses(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "consul")
	job := writeFile(t, "job.json", `{"ID": "Shop", "TaskGroups": [
		{"Name": "capitals", "Services": [{"Name": "${NOMAD_JOB_NAME}"}, {"Name": "fine"}]},
		{"Name": "audience", "Services": [{"Name": "api", "Identity": {"Audience": ["vault.io"]}}]}]}`)
	out := finish(t, 1, nil, "smoke", job).stdout.String()
	must.StrContains(t, out, `service "Shop": Consul did not let its own token register it`)
	must.StrContains(t, out, "the identity's audience is not among the auth method's")
	must.StrContains(t, out, "FAIL: 1 of 3 logins worked; Consul has 0 tokens and 0 instances left")
}

func TestSmokeCleansUpAfterAnInterrupt(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "consul")
	scratch := t.TempDir()
	p := start(t, []string{"TMPDIR=" + scratch}, "smoke", shopExample)
	testutil.Eventually(t, func() error {
		if data, _ := filepath.Glob(filepath.Join(scratch, "*", "data")); len(data) == 0 && p.running() {
			return errors.New("Consul has not started")
		}
		return nil
	})
	p.signal(t, syscall.SIGINT)
	p.mustExit(t, 1)
	must.StrContains(t, p.stderr.String(), "interrupted")
	mustLeaveNothing(t, scratch)
}

func TestSmokeSaysHowToGetConsul(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	stderr := finish(t, 1, []string{"CONSUL_BIN=", "PATH="}, "smoke", shopExample).stderr.String()
	must.StrContains(t, stderr, "the consul program is not on PATH; install consul from")
	must.Eq(t, 1, strings.Count(stderr, "consulhook:"))
}
