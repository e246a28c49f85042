package doctor

import (
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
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
		logins := failedLogins("pre-run hook \"consul\" failed: 2 errors occurred:\n\t* failed to derive Consul token for service web: " + text +
			"\n\t* failed to derive Consul token for task my app: " + text + "\n\n")
		must.Len(t, 2, logins)
		test.True(t, logins[0] == failedLogin{widmgr.KindService, "web", want, text}, test.Sprint(logins[0]))
		test.True(t, logins[1] == failedLogin{widmgr.KindTask, "my app", want, text}, test.Sprint(logins[1]))
	}
}

func TestALoginThatFailedOnMutualTLSNamesTheSetting(t *testing.T) {
	logins := failedLogins(`failed to derive Consul token for task app: Unexpected response code: 500 (fetching keys oidc: get keys failed remote error: tls: certificate required)`)
	must.StrContains(t, logins[0].finding().Fix, "verify_https_client")
}

func TestOnlyATemplateThatStillHoldsATaskBackCounts(t *testing.T) {
	const missing, failed = "Missing: kv.block(a)", "Template failed: kv.block(a): Unexpected response code: 403 (Permission denied)"
	event := func(state string, hasFailed bool, messages ...string) string {
		return templateEvent(api.TaskState{State: state, Failed: hasFailed,
			Events: mapped(messages, func(message string) *api.TaskEvent { return &api.TaskEvent{DisplayMessage: message} })})
	}
	test.Eq(t, missing, event(taskPending, false, "Building Task Directory", missing))
	test.Eq(t, "", event(taskPending, false, missing, "Downloading image"))
	test.Eq(t, "", event(taskRunning, false, missing, "Task started by client"))
	test.Eq(t, failed, event(taskDead, true, missing, failed, "Unhealthy because of failed task"))
}
