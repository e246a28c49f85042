package jobplan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
)

// Placement is a group on the real nodes that could run it.
type Placement struct {
	Nodes []*api.Node
	// Groups has one plan for each set of names that those nodes give.
	Groups []Group
	// Refusals maps each reason why a name cannot work to the names of the nodes on which it cannot.
	Refusals map[string][]string
}

// VariesByNode reports whether the group's names are those of a made-up node, and may differ on a real one.
func (r Result) VariesByNode(g Group) bool {
	return r.nodeIsSample() && slices.ContainsFunc(g.Logins, hooks.Login.DependsOnNode)
}

// Place plans a group on each node that could run it. Where its names do not vary,
// or the result's budget runs out, the one plan is the group as it is.
func (r *Result) Place(sample Group, nodes []*api.Node) Placement {
	budget := &r.Budget // Once it has run out, even spending nothing fails.
	nodes = sample.candidates(nodes, budget)
	if budget.Spend(0, 0) != nil {
		return Placement{Groups: []Group{sample}}
	}
	asItIs := Placement{Nodes: nodes, Groups: []Group{sample}}
	if !r.VariesByNode(sample) || len(nodes) == 0 {
		return asItIs
	}
	p, planned := Placement{Nodes: nodes, Refusals: map[string][]string{}}, map[string]bool{}
	for _, node := range nodes {
		switch group, err := r.on(sample, node, budget); {
		case err != nil:
			for reason := range strings.SplitSeq(err.Error(), "\n") {
				p.Refusals[reason] = append(p.Refusals[reason], node.Name)
			}
		case !planned[group.names()]:
			if len(p.Groups) > 0 {
				_ = group.spendOnChecks(budget) // That is asked below.
			}
			planned[group.names()], p.Groups = true, append(p.Groups, group)
		}
		if budget.Spend(0, 0) != nil {
			return asItIs
		}
	}
	return p
}

func (g Group) names() string {
	var names []byte
	for _, login := range g.Logins {
		names = fmt.Appendf(names, "%q", login.Name)
	}
	return string(names)
}
