package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
)

// State is how a Nomad client's proxy is doing.
type State string

// The states. Their values are those of `status --all --json`.
const (
	Healthy   State = "healthy"
	Unhealthy State = "unhealthy"
	// Absent means that Consul has no entry: the node has no proxy, or one that does not register.
	Absent State = "absent"
)

// Node is a ready Nomad client and its proxy.
type Node struct {
	// ID and Name are Nomad's.
	ID      string `json:"id"`
	Name    string `json:"name"`
	State   State  `json:"state"`
	Version string `json:"version"`
	// Problems is never nil, and never empty for an unhealthy node. An absent
	// node has one if its entry could be in a datacenter that did not answer.
	Problems []string `json:"problems"`
	// Address and GRPCAddress are where the proxy listens, as seen from its own node.
	// GRPCAddress is empty if it does not pass on gRPC.
	Address     string `json:"address,omitempty"`
	GRPCAddress string `json:"grpc_address,omitempty"`
	// Unused says that the node has a proxy, but that Nomad is not known to call it.
	Unused bool `json:"unused,omitempty"`
}

// NotCalled explains [Node.Unused].
const NotCalled = "Nomad has not called the proxy since the proxy started; check the address in Nomad's consul block, and restart Nomad"

// agentCheck is the check by which Consul's servers watch an agent.
const agentCheck = "serfHealth"

// with returns the node as its entry shows it. tokenWorks says whether the token that it names can still change it.
func (n Node) with(entry *api.ServiceEntry, tokenWorks bool) Node {
	meta := entry.Service.Meta
	node := Node{
		ID: n.ID, Name: n.Name, State: Unhealthy, Version: meta[metaVersion],
		Address: meta[metaAddress], GRPCAddress: meta[metaGRPC], Unused: meta[metaUsed] != "true",
	}
	find := func(id string) *api.HealthCheck {
		if i := slices.IndexFunc(entry.Checks, func(c *api.HealthCheck) bool { return c.CheckID == id }); i >= 0 {
			return entry.Checks[i]
		}
		return nil
	}
	switch agent, own := find(agentCheck), find(checkID(n.ID)); {
	case agent == nil || agent.Status != api.HealthPassing:
		node.Problems = []string{fmt.Sprintf("the Consul agent %s is down or cut off, so the proxy's state is not known", entry.Node.Node)}
	case !tokenWorks:
		node.Problems = []string{fmt.Sprintf("the node's Consul token (accessor %s) is gone or has lost service:write, so the proxy cannot report; give the proxy and Nomad one that works", meta[metaAccessor])}
	case own == nil || own.Status == api.HealthCritical:
		node.Problems = []string{fmt.Sprintf("the proxy has stopped reporting; start it, or if it is gone for good, run `consul services deregister -id=%s` on that node", entry.Service.ID)}
	case own.Status != api.HealthPassing:
		node.Problems = strings.Split(cmp.Or(own.Notes, own.Output, "the proxy has a problem; run `consulhook status` on that node"), "\n")
	default:
		node.State, node.Problems = Healthy, []string{}
	}
	return node
}
