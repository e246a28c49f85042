package testutil_test

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// On Consul 1.15 or later this asks the real thing, and so holds the imitation to it.
func TestTheImitationAnswersAsNewerConsulDoes(t *testing.T) {
	t.Parallel()
	const unknown = "11111111-1111-1111-1111-111111111111"
	consul, fresh := testutil.StartConsul(t, testutil.ConsulOptions{}), testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true})
	toConsul, toFresh := testutil.StartProxy(t, consul.Address), testutil.StartProxy(t, fresh.Address)
	if !consul.AtLeast("1.15") {
		toConsul.Inject(testutil.Match{}, testutil.NewerConsul())
		toFresh.Inject(testutil.Match{}, testutil.NewerBeforeBootstrap())
		toFresh.Inject(testutil.Match{}, testutil.NewerConsul())
	}
	alloc := testutil.Alloc(t, testutil.Group(testutil.Services("a.b")))
	signer := testutil.NewMockSigner(t, alloc)
	consul.Trust(t, testutil.Trust{PublicKey: signer.PublicKey()})
	handle := widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_a.b-", Workload: "a.b", Name: "a.b"}
	signed, err := signer.Sign(t.Context(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{handle}})
	must.NoError(t, err)
	dotted, err := json.Marshal(map[string]string{"AuthMethod": "nomad-workloads", "BearerToken": signed[0].JWT.Reveal()})
	must.NoError(t, err)

	admin := consul.ManagementToken
	for _, c := range []struct {
		proxy                *testutil.Proxy
		request, token, body string
		status               int
		answer               string
	}{
		{toConsul, "POST /v1/acl/login", "", `{"AuthMethod": "unknown", "BearerToken": "x"}`, 403, `ACL not found: auth method "unknown" not found`},
		{toConsul, "POST /v1/acl/login", "", string(dotted), 500, "invalid bind name: "},
		{toConsul, "POST /v1/acl/logout", admin, "", 403, "Permission denied: token wasn't created via login"},
		{toConsul, "POST /v1/acl/logout", unknown, "", 403, "ACL not found"},
		{toConsul, "GET /v1/acl/token/self", unknown, "", 403, "token does not exist: ACL not found"},
		{toConsul, "GET /v1/acl/token/" + unknown, admin, "", 403, "token does not exist: ACL not found"},
		{toConsul, "DELETE /v1/acl/token/" + unknown, admin, "", 404, "Cannot find token to delete"},
		{toConsul, "DELETE /v1/acl/token/" + unknown, unknown, "", 404, "Cannot find token to delete"},
		{toConsul, "GET /v1/acl/policy/name/unknown", admin, "", 404, "Requested policy does not exist: ACL not found"},
		{toConsul, "PUT /v1/agent/service/deregister/unknown", admin, "", 404, `Unknown service ID "unknown". Ensure that`},
		{toFresh, "GET /v1/acl/token/self", unknown, "", 403, "token does not exist: ACL not found"},
		{toFresh, "GET /v1/acl/policies", unknown, "", 403, "ACL system must be bootstrapped before making any requests"},
	} {
		method, path, _ := strings.Cut(c.request, " ")
		request, err := http.NewRequestWithContext(t.Context(), method, "http://"+c.proxy.Address+path, strings.NewReader(c.body))
		must.NoError(t, err)
		request.Header.Set("X-Consul-Token", c.token)
		reply, err := http.DefaultClient.Do(request)
		must.NoError(t, err)
		answer, err := io.ReadAll(reply.Body)
		must.NoError(t, err)
		must.NoError(t, reply.Body.Close())
		test.Eq(t, c.status, reply.StatusCode, test.Sprint(c.request))
		test.StrContains(t, string(answer), c.answer, test.Sprint(c.request))
	}
}
