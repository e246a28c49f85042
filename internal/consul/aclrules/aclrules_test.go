package aclrules

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

func parsed(t *testing.T, policies ...string) (rules Rules) {
	t.Helper()
	for _, text := range policies {
		must.NoError(t, rules.AddPolicy(text))
	}
	return rules
}

func TestNamesUnderAPrefix(t *testing.T) {
	t.Parallel()
	rules := parsed(t, `
		key_prefix "app/" { policy = "read" }
		key "app/db/password" { policy = "deny" }
		key "motd" { policy = "read" }
		node "" { policy = "write" }`)
	for prefix, want := range map[string][2]bool{
		"app/web/": {true, true},
		"app/db/":  {true, false},
		"mo":       {true, false},
		"other/":   {false, false},
	} {
		some, all := rules.AllowsUnder("key", prefix, "read")
		must.Eq(t, want, [2]bool{some, all}, must.Sprint(prefix))
	}
	some, _ := rules.AllowsUnder("node", "", "read")
	must.False(t, some, must.Sprint("no node has the empty name"))
}

func TestPolicyFormatsAndDefaults(t *testing.T) {
	t.Parallel()
	rules := parsed(t, "", `{"key_prefix": {"a/": {"policy": "read"}, "b/": {"policy": "deny"}}}`)
	must.True(t, rules.Allows("key", "a/x", "read"))
	must.False(t, rules.Allows("key", "c", "read") || rules.Incomplete)
	rules.DefaultAllow = true
	must.True(t, rules.Allows("key", "c", "write"))
	must.False(t, rules.Allows("key", "a/x", "write") || rules.Allows("key", "b/x", "read"))
	must.True(t, parsed(t, `namespace "team" { key_prefix "" { policy = "read" } }`).Incomplete)
	must.Error(t, rules.AddPolicy(`key "`))
}

func TestRulesAgreeWithConsul(t *testing.T) {
	t.Parallel()
	server := testutil.StartConsul(t, testutil.ConsulOptions{})
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	names, resources := []string{"a", "ab", "abc", "b", "a-sidecar-proxy"}, []string{"agent", "key", "node", "service"}
	var questions consul.Permissions
	for _, resource := range resources {
		for _, name := range names {
			questions = append(questions, consul.Permission{Resource: resource, Segment: name, Access: "read"}, consul.Permission{Resource: resource, Segment: name, Access: "write"})
		}
	}
	for round := range 25 {
		var rules Rules
		var token api.ACLToken
		var texts []string
		for i := range 3 {
			text := ""
			for _, resource := range resources {
				text += fmt.Sprintf("%s%s %q { policy = %q }\n", resource, pick("", "_prefix"), pick("", "a", "ab"), pick("read", "write", "deny"))
			}
			policy, _, err := server.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: fmt.Sprintf("p%d-%d", round, i), Rules: text}, nil)
			must.NoError(t, err)
			must.NoError(t, rules.AddPolicy(text))
			token.Policies, texts = append(token.Policies, &api.ACLLink{ID: policy.ID}), append(texts, text)
		}
		switch round % 3 {
		case 1:
			token.ServiceIdentities = []*api.ACLServiceIdentity{{ServiceName: "a"}}
			rules.AddServiceIdentity("a")
		case 2:
			token.NodeIdentities = []*api.ACLNodeIdentity{{NodeName: "a", Datacenter: server.Datacenter}}
			rules.addNodeIdentity("a")
		}
		created, _, err := server.Client.ACL().TokenCreate(&token, nil)
		must.NoError(t, err)
		client, err := consul.New(server.Config(created.SecretID), request.Retry{})
		must.NoError(t, err)
		want, _, err := client.Authorize(t.Context(), questions...)
		must.NoError(t, err)
		client.Close()
		var got consul.Permissions
		for _, q := range questions {
			if rules.Allows(q.Resource, q.Segment, q.Access) {
				got = append(got, q)
			}
		}
		must.Eq(t, want.String(), got.String(), must.Sprint(round, texts))
	}
}
