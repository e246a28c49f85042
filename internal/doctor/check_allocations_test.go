package doctor

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/testutil"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
)

func TestTheCauseOfAFailedLogin(t *testing.T) {
	const answered, post = "Unexpected response code: ", `Post "http://consul/v1/acl/login": `
	for text, want := range map[string]consultoken.Cause{
		answered + "403 (ACL not found)": consultoken.CauseAuthMethodMissing,
		answered + `403 (rpc error making call: ACL not found: auth method "m" not found)`:  consultoken.CauseAuthMethodMissing,
		answered + "403 (Permission denied)":                                                consultoken.CauseNoBinding,
		answered + "429 ()":                                                                 consultoken.CauseRateLimited,
		answered + "500 (No cluster leader)":                                                consultoken.CauseNoLeader,
		answered + "500 (Token replication is required for auth methods to function)":       consultoken.CauseNoReplication,
		post + "context deadline exceeded (Client.Timeout exceeded while awaiting headers)": consultoken.CauseTimeout,
		post + "tls: failed to verify certificate: x509: certificate has expired":           consultoken.CauseTLS,
		post + "dial tcp: connect: connection refused":                                      consultoken.CauseUnreachable,
	} {
		found := afterSetupFailure(t, "failed to derive Consul token for service web: "+text, "failed to derive Consul token for task my app: "+text)
		must.Len(t, 2, found)
		test.StrHasPrefix(t, `the login of service "web" failed (`+string(want)+")", found[0].Message)
		test.StrHasPrefix(t, `the login of task "my app" failed (`+string(want)+")", found[1].Message)
	}
}

func afterSetupFailure(t *testing.T, causes ...string) []Finding {
	t.Helper()
	a := running(t, 0, 100, "web")
	event := &api.TaskEvent{Type: api.TaskSetupFailure, DisplayMessage: "pre-run hook \"consul\" failed: errors occurred:\n\t* " + strings.Join(causes, "\n\t* ") + "\n\n"}
	a.TaskStates["app"] = &api.TaskState{State: nomad.TaskDead, Failed: true, Events: []*api.TaskEvent{event}}
	return checkSetup(soundFacts(), a)
}

func TestTheFixForAFailedLoginNamesTheSetting(t *testing.T) {
	for setting, text := range map[string]string{
		"verify_https_client":       "Unexpected response code: 500 (fetching keys oidc: get keys failed remote error: tls: certificate required)",
		"http_max_conns_per_client": "Unexpected response code: 429 (Your IP is issuing too many concurrent connections, please rate limit your calls)",
	} {
		test.StrContains(t, afterSetupFailure(t, "failed to derive Consul token for task app: "+text)[0].Fix, setting)
	}
}

func TestOnlyATemplateThatStillHoldsATaskBackCounts(t *testing.T) {
	const missing, failed = "Missing: kv.block(a)", "Template failed: kv.block(a): Unexpected response code: 403 (Permission denied)"
	event := func(state string, hasFailed bool, messages ...string) string {
		return templateEvent(api.TaskState{State: state, Failed: hasFailed,
			Events: mapped(messages, func(message string) *api.TaskEvent { return &api.TaskEvent{DisplayMessage: message} })})
	}
	test.Eq(t, missing, event(nomad.TaskPending, false, "Building Task Directory", missing))
	test.Eq(t, "", event(nomad.TaskPending, false, missing, "Downloading image"))
	test.Eq(t, "", event(nomad.TaskRunning, false, missing, "Task started by client"))
	test.Eq(t, failed, event(nomad.TaskDead, true, missing, failed, "Unhealthy because of failed task"))
}

func TestRestartRisks(t *testing.T) {
	version := func(number uint64, services ...string) *api.Job {
		job := testutil.Alloc(t, testutil.Group(testutil.Services(services...))).Job
		job.Version, job.JobModifyIndex = &number, new(10*number)
		return job
	}
	history := []*api.Job{version(1, "web"), version(2, "web", "api"), version(3, "web", "api", "admin")}
	for name, c := range map[string]struct {
		created uint64
		kept    []*api.Job
		risky   []string
		lost    bool
	}{
		"started with the first version":  {15, history, []string{"api", "admin"}, false},
		"started with the second version": {25, history, []string{"admin"}, false},
		"started with the last version":   {35, history, nil, false},
		"the first version is gone":       {15, history[1:], []string{"admin"}, true},
	} {
		a := running(t, 0, 100, "web", "api", "admin")
		a.CreateIndex, a.Job.Version, a.Job.JobModifyIndex = c.created, new(uint64(3)), new(uint64(30))
		a.markAdded(c.kept)
		risks := slices.Concat(mapped(a.workloads, func(w *workload) []Finding { return checkRestart(nil, w) })...)
		test.Eq(t, c.lost, a.historyLost, test.Sprint(name))
		test.Len(t, len(c.risky), risks, test.Sprint(name))
		for i := range min(len(risks), len(c.risky)) {
			test.StrHasPrefix(t, `service "`+c.risky[i]+`"`, risks[i].Message)
		}
	}
}

func TestWhoIsCutOffWhenTheFirstTokenIsGone(t *testing.T) {
	const hour = 3_600_000
	for name, c := range map[string]struct {
		expires, swapsDeleted, noProxy bool
		want                           string
	}{
		"it has expired":                 {expires: true},
		"it was deleted":                 {want: "error token-gone"},
		"deleted, with --swap-deleted":   {swapsDeleted: true},
		"expired, and the proxy is gone": {expires: true, noProxy: true, want: "error token-gone"},
	} {
		f, a := soundFacts(), running(t, 0, 100, "web")
		w := a.workloads[0]
		w.service.Checks = []api.ServiceCheck{{Type: "script", TaskName: "app"}}
		f.now, f.nomad.nodeID, f.probe.SwapsDeleted = at(2*hour), a.NodeID, c.swapsDeleted
		w.oldest = stockToken("web", hour+hour/2)
		if c.expires {
			w.oldest.ExpirationTime = new(at(2*hour + hour/2))
		}
		if c.noProxy {
			f.probe = &probe{err: consulapi.StatusError{Code: http.StatusNotFound}}
		}
		test.Eq(t, c.want, faults(checkFirstToken(f, w)), test.Sprint(name))
	}
}

func TestAServiceWithoutAnIdentityIsToldOnlyWhatIsLacking(t *testing.T) {
	a := running(t, 0, 100, "web")
	w := a.workloads[0]
	test.SliceEmpty(t, checkServiceIdentity(nil, w))
	w.hasIdentity = false
	test.SliceEmpty(t, checkServiceIdentity(nil, w))
	a.planned = true
	test.StrHasPrefix(t, "add a service_identity", checkServiceIdentity(nil, w)[0].Fix)
	a.planned, a.trust = false, soundFacts().trust
	test.StrHasPrefix(t, submitAgain, checkServiceIdentity(nil, w)[0].Fix)
}
