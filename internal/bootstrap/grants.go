package bootstrap

import (
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"
)

// A client removes any workload's services, from its agent and from the catalog.
const clientRules = `agent_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
`

// A server also writes the configuration entries of gateways.
const serverRules = clientRules + `mesh = "write"
`

const reapRules = `acl = "write"
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
`

const agentRules = `node %s { policy = "write" }
service_prefix "" { policy = "read" }
`

const taskRules = `key_prefix %s { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "read" }
`

// tokenSpec is a token that has one policy of its own, and a file in the out-dir.
type tokenSpec struct {
	// key begins the names of its entries in [Result.Outputs].
	key    string
	file   string
	policy api.ACLPolicy
}

func wantedTokens(agents []string) []tokenSpec {
	tokens := []tokenSpec{
		{"nomad_client", "nomad-client.token", newPolicy(namePrefix+"nomad-client", "Nomad clients", clientRules)},
		{"nomad_server", "nomad-server.token", newPolicy(namePrefix+"nomad-server", "Nomad servers", serverRules)},
	}
	for _, node := range distinct(agents) {
		tokens = append(tokens, tokenSpec{
			key:    "agent_" + node,
			file:   "agent-" + url.QueryEscape(node) + ".token",
			policy: newPolicy(namePrefix+"agent-"+slug(node), "Consul agent "+node, fmt.Sprintf(agentRules, quoteHCL(node))),
		})
	}
	return tokens
}

func reapPolicy() api.ACLPolicy { return newPolicy(reapPolicyName, "consulhook reap", reapRules) }

func taskPolicy(namespace string) api.ACLPolicy {
	return newPolicy(namePrefix+"tasks-"+slug(namespace), "tasks of Nomad namespace "+namespace, fmt.Sprintf(taskRules, quoteHCL(namespace+"/")))
}

func newPolicy(name, purpose, rules string) api.ACLPolicy {
	return api.ACLPolicy{Name: name, Description: marked(purpose), Rules: rules}
}

// quoteHCL also escapes "$", since HCL reads quotes and escapes differently after "${".
func quoteHCL(text string) string { return strings.ReplaceAll(strconv.Quote(text), "$", `\u0024`) }
