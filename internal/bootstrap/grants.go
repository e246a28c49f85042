package bootstrap

import (
	"net/url"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/workloadauth"
)

// tokenSpec is a token that has one policy of its own, and a file in the out-dir.
type tokenSpec struct {
	// key begins the names of its entries in [Result.Outputs].
	key    string
	file   string
	policy api.ACLPolicy
}

func wantedTokens(agents []string) []tokenSpec {
	tokens := []tokenSpec{
		{"nomad_client", "nomad-client.token", newPolicy(namePrefix+"nomad-client", "Nomad clients", workloadauth.ClientRules)},
		{"nomad_server", "nomad-server.token", newPolicy(namePrefix+"nomad-server", "Nomad servers", workloadauth.ServerRules)},
	}
	for _, node := range distinct(agents) {
		tokens = append(tokens, tokenSpec{
			key:    "agent_" + node,
			file:   "agent-" + url.QueryEscape(node) + ".token",
			policy: newPolicy(namePrefix+"agent-"+slug(node), "Consul agent "+node, workloadauth.AgentRules(node)),
		})
	}
	return tokens
}

func reapPolicy() api.ACLPolicy {
	return newPolicy(reapPolicyName, "consulhook reap", workloadauth.ReapRules)
}

func taskPolicy(namespace string) api.ACLPolicy {
	return newPolicy(namePrefix+"tasks-"+slug(namespace), "tasks of Nomad namespace "+namespace, workloadauth.DefaultNomad.TaskPolicyRules(namespace))
}

func newPolicy(name, purpose, rules string) api.ACLPolicy {
	return api.ACLPolicy{Name: name, Description: marked(purpose), Rules: rules}
}
