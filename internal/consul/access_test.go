package consul

import (
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

func TestCheckFullView(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	file, err := os.ReadFile("../../examples/reap/consul-policy.hcl")
	must.NoError(t, err)
	example := string(file)
	check := func(token string) error {
		client, err := New(consul.Config(token), request.Retry{})
		must.NoError(t, err)
		defer client.Close()
		return client.CheckFullView(t.Context())
	}
	const acl, nodes, services = `acl = "read"` + "\n", `node_prefix "" { policy = "read" }` + "\n", `service_prefix "" { policy = "read" }` + "\n"
	for rules, want := range map[string]string{
		example:                "",
		acl + nodes + services: "",
		`{"acl": "read", "node_prefix": {"": {"policy": "read"}}, "service_prefix": {"": {"policy": "read"}}}`: "",
		nodes + services: "acl:read",
		acl + services + `node "" { policy = "read" }`: "node:read on every node",
		acl + services: "node:read on every node",
		acl + nodes + `service_prefix "web" { policy = "read" }`: "service:read on every service",
		example + `service "vault" { policy = "deny" }`:          `service:read on "vault"`,
		example + `node_prefix "db-" { policy = "deny" }`:        `node:read on "db-"`,
	} {
		err := check(consul.NewToken(t, rules))
		if want == "" {
			must.NoError(t, err, must.Sprint(rules))
		} else {
			must.ErrorContains(t, err, "lacks "+want, must.Sprint(rules))
		}
	}
	must.NoError(t, check(consul.ManagementToken))
	must.ErrorContains(t, check(""), "there is no Consul token")
	must.StrNotContains(t, check("").Error(), "does not know")
	// Consul's versions differ in what they say of a request with no token.
	for _, answer := range []testutil.Fault{
		testutil.Answer(http.StatusForbidden, "ACL not found"),
		testutil.Answer(http.StatusUnauthorized, "Supplied token does not exist"),
		testutil.Answer(http.StatusOK, `{"AccessorID": "`+AnonymousAccessor+`"}`),
	} {
		proxy := testutil.StartProxy(t, consul.Address)
		proxy.Inject(testutil.Match{Path: "/v1/acl/token/self"}, answer)
		client, err := New(proxy.Config(""), request.Retry{})
		must.NoError(t, err)
		defer client.Close()
		must.ErrorContains(t, client.CheckFullView(t.Context()), "there is no Consul token")
	}
	must.ErrorContains(t, check("11111111-2222-3333-4444-555555555555"), "Consul does not know the token")

	policy, _, err := consul.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: "reap", Rules: example}, nil)
	must.NoError(t, err)
	role, _, err := consul.Client.ACL().RoleCreate(&api.ACLRole{Name: "reap", Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
	must.NoError(t, err)
	withRole, _, err := consul.Client.ACL().TokenCreate(&api.ACLToken{Roles: []*api.ACLLink{{ID: role.ID}}}, nil)
	must.NoError(t, err)
	must.NoError(t, check(withRole.SecretID))

	// An agent that could not ask its servers about a token goes on refusing it for a while.
	for _, refusal := range []testutil.Fault{testutil.Answer(http.StatusForbidden, "ACL not found"), testutil.Answer(http.StatusOK, "[]")} {
		proxy := testutil.StartProxy(t, consul.Address)
		behind := proxy.Inject(testutil.Match{Method: http.MethodPost, Times: 2}, refusal)
		patient, err := New(proxy.Config(withRole.SecretID), request.Retry{For: time.Minute})
		must.NoError(t, err)
		defer patient.Close()
		must.NoError(t, patient.CheckFullView(t.Context()))
		must.Eq(t, 2, behind.Hits())
	}
}
