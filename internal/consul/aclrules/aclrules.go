// Package aclrules says what the rules of Consul ACL policies allow. It serves
// for a token that does not exist yet, or whose secret is not at hand. For any
// other token, ask Consul.
package aclrules

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl"
)

// precedence orders the access levels. Each but "deny" includes those before it.
// Where two policies have a rule for the same name, the later level wins.
var precedence = []string{"read", "list", "write", "deny"}

// target is what one rule applies to.
type target struct {
	resource, name string
	prefix         bool
}

// Rules are the merged rules of a token's policies. The zero value allows nothing.
type Rules struct {
	// DefaultAllow is set if Consul's default_policy is "allow".
	DefaultAllow bool
	// Incomplete is set if the policies hold rules that are not evaluated here,
	// such as those for Enterprise namespaces. The token may then be allowed more.
	Incomplete bool

	levels map[target]string
	// opaque names the grants that levels does not cover.
	opaque []string
}

type rule struct {
	Name       string `hcl:",key"`
	Policy     string `hcl:"policy"`
	Intentions string `hcl:"intentions"`
}

type policy struct {
	Agents          []rule `hcl:"agent,expand"`
	AgentPrefixes   []rule `hcl:"agent_prefix,expand"`
	Keys            []rule `hcl:"key,expand"`
	KeyPrefixes     []rule `hcl:"key_prefix,expand"`
	Nodes           []rule `hcl:"node,expand"`
	NodePrefixes    []rule `hcl:"node_prefix,expand"`
	Services        []rule `hcl:"service,expand"`
	ServicePrefixes []rule `hcl:"service_prefix,expand"`

	Namespaces        []rule `hcl:"namespace,expand"`
	NamespacePrefixes []rule `hcl:"namespace_prefix,expand"`
	Partitions        []rule `hcl:"partition,expand"`
	PartitionPrefixes []rule `hcl:"partition_prefix,expand"`
}

// AddPolicy merges the agent, key, node and service rules of a policy, in HCL or JSON.
func (r *Rules) AddPolicy(text string) error {
	var p policy
	if err := hcl.Decode(&p, text); err != nil {
		return err
	}
	for kind, rules := range map[target][]rule{
		{resource: "agent"}: p.Agents, {resource: "agent", prefix: true}: p.AgentPrefixes,
		{resource: "key"}: p.Keys, {resource: "key", prefix: true}: p.KeyPrefixes,
		{resource: "node"}: p.Nodes, {resource: "node", prefix: true}: p.NodePrefixes,
		{resource: "service"}: p.Services, {resource: "service", prefix: true}: p.ServicePrefixes,
	} {
		for _, rule := range rules {
			r.add(target{kind.resource, rule.Name, kind.prefix}, strings.ToLower(rule.Policy))
			if rule.Intentions != "" {
				r.AddOpaque("intentions rules")
			}
		}
	}
	for _, match := range otherRule.FindAllStringSubmatch(text, -1) {
		r.AddOpaque(match[1] + " rules")
	}
	if len(p.Namespaces)+len(p.NamespacePrefixes)+len(p.Partitions)+len(p.PartitionPrefixes) > 0 {
		r.Incomplete = true
	}
	return nil
}

// AddServiceIdentity merges the rules that Consul gives a service identity.
func (r *Rules) AddServiceIdentity(name string) {
	r.add(target{"service", name, false}, "write")
	r.add(target{"service", name + "-sidecar-proxy", false}, "write")
	r.add(target{"service", "", true}, "read")
	r.add(target{"node", "", true}, "read")
}

func (r *Rules) addNodeIdentity(name string) {
	r.add(target{"node", name, false}, "write")
	r.add(target{"service", "", true}, "read")
}

func (r *Rules) add(to target, level string) {
	if r.levels == nil {
		r.levels = map[target]string{}
	}
	if slices.Index(precedence, level) > slices.Index(precedence, r.levels[to]) {
		r.levels[to] = level
	}
}

// Allows reports whether the rules give an access, such as "read", to one name.
// The rule for that very name decides, and else the one for its longest prefix.
func (r Rules) Allows(resource, name, access string) bool {
	level, found := r.levels[target{resource, name, false}]
	for end := len(name); !found && end >= 0; end-- {
		level, found = r.levels[target{resource, name[:end], true}]
	}
	if !found {
		return r.DefaultAllow
	}
	return level != "deny" && slices.Index(precedence, level) >= slices.Index(precedence, access)
}

// AllowsUnder reports whether the rules give an access to some of the names that
// begin with a prefix, and whether they give it to all of them.
func (r Rules) AllowsUnder(resource, prefix, access string) (some, all bool) {
	// No rule ends in this, so it stands for the names that have no rule of their own.
	const other = "\x00"
	names := []string{prefix + other}
	for t := range r.levels {
		switch {
		case t.resource != resource || !strings.HasPrefix(t.name, prefix):
		case t.prefix:
			names = append(names, t.name+other)
		case t.name != "":
			names = append(names, t.name)
		}
	}
	all = true
	for _, name := range names {
		allowed := r.Allows(resource, name, access)
		some, all = some || allowed, all && allowed
	}
	return some, all
}
