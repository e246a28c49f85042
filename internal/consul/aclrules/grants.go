package aclrules

import (
	"slices"

	"github.com/hashicorp/consul/api"
)

// Grants is what a token or a role has been given, as Consul lists it.
type Grants struct {
	Roles, Policies   []*api.ACLLink
	ServiceIdentities []*api.ACLServiceIdentity
	NodeIdentities    []*api.ACLNodeIdentity
	TemplatedPolicies []*api.ACLTemplatedPolicy
}

// Bind adds what a binding rule gives a login. name is the rule's result.
func (g *Grants) Bind(rule *api.ACLBindingRule, name string) {
	switch rule.BindType {
	case api.BindingRuleBindTypeService:
		g.ServiceIdentities = append(g.ServiceIdentities, &api.ACLServiceIdentity{ServiceName: name})
	case api.BindingRuleBindTypeNode:
		g.NodeIdentities = append(g.NodeIdentities, &api.ACLNodeIdentity{NodeName: name})
	case api.BindingRuleBindTypeRole:
		g.Roles = append(g.Roles, &api.ACLLink{Name: name})
	case api.BindingRuleBindTypePolicy:
		g.Policies = append(g.Policies, &api.ACLLink{Name: name})
	default:
		g.TemplatedPolicies = append(g.TemplatedPolicies, &api.ACLTemplatedPolicy{TemplateName: rule.BindName, TemplateVariables: &api.ACLTemplatedPolicyVariables{Name: name}})
	}
}

// AddIdentities merges what the identities and templated policies give in a datacenter.
// The caller adds the roles and policies, which it has to read.
func (r *Rules) AddIdentities(g Grants, datacenter string) {
	for _, identity := range g.ServiceIdentities {
		if ValidIn(datacenter, identity.Datacenters) {
			r.AddServiceIdentity(identity.ServiceName)
		}
	}
	for _, identity := range g.NodeIdentities {
		r.addNodeIdentity(identity.NodeName)
	}
	for _, policy := range g.TemplatedPolicies {
		switch named := policy.TemplateVariables != nil; {
		case !ValidIn(datacenter, policy.Datacenters):
		case named && policy.TemplateName == api.ACLTemplatedPolicyServiceName:
			r.AddServiceIdentity(policy.TemplateVariables.Name)
		case named && policy.TemplateName == api.ACLTemplatedPolicyNodeName:
			r.addNodeIdentity(policy.TemplateVariables.Name)
		default:
			r.Incomplete = true
		}
	}
}

// ValidIn reports whether a policy or an identity that lists those datacenters counts in one.
func ValidIn(datacenter string, listed []string) bool {
	return len(listed) == 0 || slices.Contains(listed, datacenter)
}
