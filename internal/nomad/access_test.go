package nomad

import (
	"os"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

func TestCheckFullView(t *testing.T) {
	t.Parallel()
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ACLs: true})
	policy, err := os.ReadFile("../../examples/reap/nomad-policy.hcl")
	must.NoError(t, err)
	example := string(policy)
	check := func(token string) error {
		client, err := New(&api.Config{Address: nomad.Address, SecretID: token}, request.Retry{})
		must.NoError(t, err)
		defer client.Close()
		_, err = client.CheckFullView(t.Context())
		return err
	}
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
		err := check(nomad.NewToken(t, rules))
		if want == "" {
			must.NoError(t, err, must.Sprint(rules))
		} else {
			must.ErrorContains(t, err, "lacks "+want, must.Sprint(rules))
		}
	}
	must.NoError(t, check(nomad.ManagementToken+"\n"))

	// A rule that comes through a role counts too.
	for name, rules := range map[string]string{"reap": example, "hide": `namespace "secret" { policy = "deny" }`} {
		_, err := nomad.Client.ACLPolicies().Upsert(&api.ACLPolicy{Name: name, Rules: rules}, nil)
		must.NoError(t, err)
	}
	_, _, err = nomad.Client.ACLRoles().Create(&api.ACLRole{Name: "hide", Policies: []*api.ACLRolePolicyLink{{Name: "hide"}}}, nil)
	must.NoError(t, err)
	withRole, _, err := nomad.Client.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{"reap"}, Roles: []*api.ACLTokenRoleLink{{Name: "hide"}}}, nil)
	must.NoError(t, err)
	must.ErrorContains(t, check(withRole.SecretID), `lacks read-job on namespace "secret"`)

	for _, token := range []string{"", "11111111-2222-3333-4444-555555555555", "11111111-cut-short"} {
		must.ErrorContains(t, check(token), `read-job on namespace "*"`)
	}
}
