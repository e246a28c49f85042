package workloadauth

import (
	"fmt"
	"strconv"
	"strings"
)

// ClientRules let a Nomad client register any workload's services, and remove
// them from its agent and from the catalog.
const ClientRules = `agent_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
`

// ServerRules also let a Nomad server write the configuration entries of gateways.
const ServerRules = ClientRules + `mesh = "write"
`

// ReapRules are what `consulhook reap --apply` needs.
const ReapRules = `acl = "write"
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
`

// AgentRules let a Consul agent keep its own node in the catalog.
func AgentRules(node string) string {
	return fmt.Sprintf(`node %s { policy = "write" }
service_prefix "" { policy = "read" }
`, QuoteHCL(node))
}

// CatalogRules let a task read the catalog.
const CatalogRules = `node_prefix "" { policy = "read" }
service_prefix "" { policy = "read" }
`

// KeyRules let a task read the keys under each prefix.
func KeyRules(prefixes ...string) string {
	var rules strings.Builder
	for _, prefix := range prefixes {
		fmt.Fprintf(&rules, "key_prefix %s { policy = \"read\" }\n", QuoteHCL(prefix))
	}
	return rules.String()
}

// TaskPolicyRules are what the tasks of a namespace get by default.
func (n Nomad) TaskPolicyRules(namespace string) string {
	return KeyRules(n.KVPrefix(namespace)) + CatalogRules
}

// QuoteHCL makes an HCL string of any text. It also escapes "$", since HCL reads
// quotes and escapes differently after "${".
func QuoteHCL(text string) string { return strings.ReplaceAll(strconv.Quote(text), "$", `\u0024`) }
