package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nodestatus"
	"github.com/consulhook/consulhook/testutil"
)

func (r *proxyRig) status(t testing.TB, args ...string) *process {
	t.Helper()
	p := start(t, nil, append([]string{"status", "--state-dir", r.stateDir}, args...)...)
	<-p.exited
	return p
}

// awaitStatus waits until `consulhook status` prints all the texts.
func (r *proxyRig) awaitStatus(t testing.TB, texts ...string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		output := r.status(t).output()
		if slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(output, text) }) {
			return fmt.Errorf("not all of %q are in:\n%s", texts, output)
		}
		return nil
	})
}

// statusOf returns those of an allocation's tokens that match, as `consulhook status --json` has them.
func (r *proxyRig) statusOf(t testing.TB, alloc *api.Allocation, match func(nodestatus.Token) bool) (tokens []nodestatus.Token) {
	t.Helper()
	var report nodestatus.Report
	must.NoError(t, json.Unmarshal([]byte(r.status(t, "--json", alloc.ID).stdout.String()), &report))
	for _, allocation := range report.Allocations {
		tokens = append(tokens, allocation.Tokens...)
	}
	return slices.DeleteFunc(tokens, func(token nodestatus.Token) bool { return !match(token) })
}

func statusShowsTheNode(t *testing.T, r *proxyRig) {
	job := newProxyJob("expires", "deleted")
	awaitExpiry := r.expireFirstToken(job.name + "-expires")
	alloc := r.nomad.Run(t, job.String())
	secret, accessor := r.secretOf(t, alloc, "task_"+job.name), r.accessors(t, alloc)["task_"+job.name][0]
	r.awaitInstances(t, alloc, 2)
	r.deleteTokens(t, job.name+"-deleted")
	awaitExpiry(t)
	awaitCount(t, "[deleted managed managed original replaced]", "are the states", func() string {
		var states []consultoken.TokenState
		for _, token := range r.statusOf(t, alloc, func(nodestatus.Token) bool { return true }) {
			states = append(states, token.State)
		}
		slices.Sort(states)
		return fmt.Sprint(states)
	})

	all := r.status(t, strings.ToUpper(alloc.ID[:8])).output()
	for _, text := range []string{"consulhook proxy ", "default/" + job.name, accessor, "nomad alloc stop -namespace=default " + alloc.ID, "Drain this node"} {
		must.StrContains(t, all, text)
	}
	must.StrNotContains(t, all, secret)
	one := r.status(t, accessor[:13]).output()
	must.StrContains(t, one, fmt.Sprintf("task %q", job.name))
	must.StrNotContains(t, one, job.name+"-expires")
	must.StrNotContains(t, finish(t, 1, nil, "status", "--state-dir", r.stateDir, secret).output(), secret)
	r.stopAndLeaveNothing(t, alloc)
}

func TestStatusAndTheAuditTrail(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{defaultFlags: true})
	status := func(code int) string { return finish(t, code, nil, "status", "--state-dir", r.stateDir).output() }
	must.StrContains(t, status(0), "No problems.")
	socket, err := os.Stat(filepath.Join(r.stateDir, "status.sock"))
	must.NoError(t, err)
	must.Eq(t, 0o600, socket.Mode().Perm())

	alloc := r.nomad.Run(t, newProxyJob().String())
	accessor := r.accessors(t, alloc)["task_"+alloc.JobID][0]
	must.StrContains(t, status(0), "can be removed without a drain")
	r.killProxy()
	fromLedger := status(1)
	must.StrContains(t, fromLedger, "no proxy answers, so this is what the ledger says")
	must.StrContains(t, fromLedger, accessor)
	must.StrContains(t, finish(t, 1, nil, "status", "--state-dir", t.TempDir()).output(), "--state-dir must be that of the proxy")

	r.process = startCommand(t, r.env, exec.Command("consulhook", append([]string{"proxy", "--listen", r.address, "--log-format=json"}, r.args...)...))
	r.process.awaitOutput(t, "listening for Nomad")
	r.stopAndLeaveNothing(t, alloc)
	r.process.awaitOutput(t, "logged out")
	var logouts []map[string]string
	for line := range strings.Lines(r.process.stderr.String()) {
		var fields map[string]string
		must.True(t, json.Valid([]byte(line)), must.Sprint(line))
		if json.Unmarshal([]byte(line), &fields) == nil && fields["@message"] == "logged out" {
			logouts = append(logouts, fields)
		}
	}
	must.Len(t, 1, logouts)
	for field, want := range map[string]string{"namespace": "default", "job": alloc.JobID, "alloc_id": alloc.ID, "accessor_id": accessor, "workload": fmt.Sprintf("task %q", alloc.JobID)} {
		must.Eq(t, want, logouts[0][field])
	}
}
