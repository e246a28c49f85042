package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/hashicorp/nomad/api"
)

const ownAgentFix = "give each Nomad client a Consul agent of its own, in its consul block's address, and restart it"

// sharersOf returns the names of the Nomad clients that use a node's Consul agent, its own included.
func (l *look) sharersOf(ctx context.Context, node *api.Node) []string {
	byAgent, _ := l.sharers.get(struct{}{}, func() (map[consulNode][]string, error) {
		nodes, _ := l.nomad.readyNodes(ctx, "") // observe reports the error.
		return clientsByAgent(nodes), nil
	})
	return byAgent[consulNodeOf(node)]
}

func clientsByAgent(nodes []*api.Node) map[consulNode][]string {
	byAgent := map[consulNode][]string{}
	for _, node := range nodes {
		if agent := consulNodeOf(node); agent.name != "" {
			byAgent[agent] = append(byAgent[agent], fmt.Sprintf("%q (%.8s)", node.Name, node.ID))
			slices.Sort(byAgent[agent])
		}
	}
	return byAgent
}

// checkSharedAgents gives an error for each allocation that has services on such an agent.
// With all allocations selected, it also warns of a shared agent that has none yet.
func (l *look) checkSharedAgents(ctx context.Context, s Selection) (findings []Finding) {
	shared := func(level Level, node *api.Node) Finding {
		return Nomad.found(level, AgentShared, fmt.Sprintf("the Nomad clients %s use one Consul agent, %q, and each removes the services of the others from it",
			firstFew(l.sharersOf(ctx, node)), consulNodeOf(node).name), ownAgentFix)
	}
	reported := map[consulNode]bool{}
	for _, a := range l.allocations {
		if a.live() && len(l.sharersOf(ctx, a.node)) > 1 && slices.ContainsFunc(a.workloads, (*workload).isRegistered) {
			reported[consulNodeOf(a.node)], findings = true, append(findings, a.name(shared(Error, a.node)))
		}
	}
	nodes, _ := l.nomad.readyNodes(ctx, "") // observe reports the error.
	for _, node := range nodes {
		if s.All && !reported[consulNodeOf(node)] && len(l.sharersOf(ctx, node)) > 1 {
			reported[consulNodeOf(node)], findings = true, append(findings, shared(Warning, node))
		}
	}
	return findings
}
