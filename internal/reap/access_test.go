package reap

import (
	"os"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

func examplePolicy(t testing.TB, system string) string {
	t.Helper()
	rules, err := os.ReadFile("../../examples/reap/" + system + "-policy.hcl")
	must.NoError(t, err)
	return string(rules)
}

func consulClient(t testing.TB, config *consulapi.Config) *consultoken.Client {
	t.Helper()
	client, err := consultoken.NewClient(config, MaxInFlight)
	must.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

func TestCheckNomad(t *testing.T) {
	t.Parallel()
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ACLs: true})
	example := examplePolicy(t, "nomad")
	const nodes = `node { policy = "read" }` + "\n"
	for rules, want := range map[string]string{
		example: "",
		nodes + `namespace "*" { policy = "read" }`:                   "",
		example + `namespace "team-*" { policy = "write" }`:           "",
		nodes + `namespace "default" { policy = "read" }`:             `read-job on namespace "*"`,
		nodes + `namespace "*" { capabilities = ["list-jobs"] }`:      `read-job on namespace "*"`,
		example + `namespace "secret" { policy = "deny" }`:            `read-job on namespace "secret"`,
		example + `namespace "ci-*" { capabilities = ["list-jobs"] }`: `read-job on namespace "ci-*"`,
		`namespace "*" { policy = "read" }`:                           "node:read",
	} {
		err := CheckNomad(t.Context(), nomad.ClientWith(t, nomad.NewToken(t, rules)))
		if want == "" {
			must.NoError(t, err, must.Sprint(rules))
		} else {
			must.ErrorContains(t, err, "lacks "+want, must.Sprint(rules))
		}
	}
	must.NoError(t, CheckNomad(t.Context(), nomad.Client))

	// A rule that comes through a role counts too.
	for name, rules := range map[string]string{"reap": example, "hide": `namespace "secret" { policy = "deny" }`} {
		_, err := nomad.Client.ACLPolicies().Upsert(&api.ACLPolicy{Name: name, Rules: rules}, nil)
		must.NoError(t, err)
	}
	_, _, err := nomad.Client.ACLRoles().Create(&api.ACLRole{Name: "hide", Policies: []*api.ACLRolePolicyLink{{Name: "hide"}}}, nil)
	must.NoError(t, err)
	withRole, _, err := nomad.Client.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{"reap"}, Roles: []*api.ACLTokenRoleLink{{Name: "hide"}}}, nil)
	must.NoError(t, err)
	must.ErrorContains(t, CheckNomad(t.Context(), nomad.ClientWith(t, withRole.SecretID)), `lacks read-job on namespace "secret"`)

	for _, token := range []string{"", "11111111-2222-3333-4444-555555555555", "11111111-cut-short"} {
		must.ErrorContains(t, CheckNomad(t.Context(), nomad.ClientWith(t, token)), `read-job on namespace "*"`)
	}
}

func TestCheckConsul(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	example := examplePolicy(t, "consul")
	const acl, nodes, services = `acl = "read"` + "\n", `node_prefix "" { policy = "read" }` + "\n", `service_prefix "" { policy = "read" }` + "\n"
	for rules, want := range map[string]string{
		example:                "",
		acl + nodes + services: "",
		`{"acl": "read", "node_prefix": {"": {"policy": "read"}}, "service_prefix": {"": {"policy": "read"}}}`: "",
		nodes + services: "acl:read",
		acl + services:   "node:read on every node",
		acl + nodes + `service_prefix "web" { policy = "read" }`: "service:read on every service",
		example + `service "vault" { policy = "deny" }`:          `service:read on "vault"`,
		example + `node_prefix "db-" { policy = "deny" }`:        `node:read on "db-"`,
	} {
		err := CheckConsul(t.Context(), consulClient(t, consul.Config(consul.NewToken(t, rules))))
		if want == "" {
			must.NoError(t, err, must.Sprint(rules))
		} else {
			must.ErrorContains(t, err, "lacks "+want, must.Sprint(rules))
		}
	}
	must.NoError(t, CheckConsul(t.Context(), consulClient(t, consul.Config(consul.ManagementToken))))
	must.ErrorContains(t, CheckConsul(t.Context(), consulClient(t, consul.Config(""))), "acl:read")

	policy, _, err := consul.Client.ACL().PolicyCreate(&consulapi.ACLPolicy{Name: "reap", Rules: example}, nil)
	must.NoError(t, err)
	role, _, err := consul.Client.ACL().RoleCreate(&consulapi.ACLRole{Name: "reap", Policies: []*consulapi.ACLLink{{ID: policy.ID}}}, nil)
	must.NoError(t, err)
	withRole, _, err := consul.Client.ACL().TokenCreate(&consulapi.ACLToken{Roles: []*consulapi.ACLLink{{ID: role.ID}}}, nil)
	must.NoError(t, err)
	must.NoError(t, CheckConsul(t.Context(), consulClient(t, consul.Config(withRole.SecretID))))
}
