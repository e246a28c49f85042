package doctor

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
)

// grants is what a token or a role has been given, as Consul lists it.
type grants struct {
	Roles, Policies   []*api.ACLLink
	ServiceIdentities []*api.ACLServiceIdentity
	NodeIdentities    []*api.ACLNodeIdentity
	TemplatedPolicies []*api.ACLTemplatedPolicy
	// Local is set for a token that only its own datacenter knows.
	Local bool
}

// bind adds what a binding rule gives under that name.
func (g *grants) bind(r rule, name string) {
	switch r.BindType {
	case api.BindingRuleBindTypeService:
		g.ServiceIdentities = append(g.ServiceIdentities, &api.ACLServiceIdentity{ServiceName: name})
	case api.BindingRuleBindTypeNode:
		g.NodeIdentities = append(g.NodeIdentities, &api.ACLNodeIdentity{NodeName: name})
	case api.BindingRuleBindTypeRole:
		g.Roles = append(g.Roles, &api.ACLLink{Name: name})
	case api.BindingRuleBindTypePolicy:
		g.Policies = append(g.Policies, &api.ACLLink{Name: name})
	default:
		g.TemplatedPolicies = append(g.TemplatedPolicies, &api.ACLTemplatedPolicy{TemplateName: r.BindName, TemplateVariables: &api.ACLTemplatedPolicyVariables{Name: name}})
	}
}

func (g grants) String() string {
	linked := func(link *api.ACLLink) string { return link.Name }
	return joinSet(
		grant("policies", g.Policies, linked),
		grant("roles", g.Roles, linked),
		grant("service identities", g.ServiceIdentities, func(id *api.ACLServiceIdentity) string { return id.ServiceName }),
		grant("node identities", g.NodeIdentities, func(id *api.ACLNodeIdentity) string { return id.NodeName }),
		grant("templated policies", g.TemplatedPolicies, func(p *api.ACLTemplatedPolicy) string { return p.TemplateName }),
	)
}

// aclObject is a role or a policy, as Consul lists it.
type aclObject struct {
	ID, Name    string
	Datacenters []string
	grants
}

var listPaths = map[api.BindingRuleBindType]string{api.BindingRuleBindTypeRole: "/v1/acl/roles", api.BindingRuleBindTypePolicy: "/v1/acl/policies"}

// byName returns the roles or the policies by their lower-case names, as Consul finds them.
func (c *consulSide) byName(ctx context.Context, kind api.BindingRuleBindType) (map[string]aclObject, error) {
	return c.objects.get(kind, func() (map[string]aclObject, error) {
		list, err := consul.Get[[]aclObject](ctx, c.client, listPaths[kind])
		objects := make(map[string]aclObject, len(list))
		for _, object := range list {
			objects[strings.ToLower(object.Name)] = object
		}
		return objects, err
	})
}

// opaquePolicy is why a check is not made on rules that are [aclrules.Rules.Incomplete].
const opaquePolicy = "the token has a templated or Enterprise policy that doctor cannot evaluate"

// rulesOf returns what a token with these grants may do in a datacenter.
func (c *consulSide) rulesOf(ctx context.Context, token grants, datacenter string) (rules aclrules.Rules, err error) {
	// The anonymous token may write every key only under a default policy of "allow".
	if rules.DefaultAllow, err = c.may(ctx, anonymousToken, "", needs("key", everyName, "write")); err != nil {
		return rules, err
	}
	all := []grants{token}
	for _, link := range token.Roles {
		roles, err := c.byName(ctx, api.BindingRuleBindTypeRole)
		if err != nil {
			return rules, err
		}
		all = append(all, roles[strings.ToLower(link.Name)].grants)
	}
	for _, g := range all {
		g.addIdentities(&rules, datacenter)
		for _, link := range g.Policies {
			if err := c.addPolicy(ctx, &rules, link.Name, datacenter); err != nil {
				return rules, err
			}
		}
	}
	return rules, nil
}

func (c *consulSide) addPolicy(ctx context.Context, rules *aclrules.Rules, name, datacenter string) error {
	policies, err := c.byName(ctx, api.BindingRuleBindTypePolicy)
	listed, exists := policies[strings.ToLower(name)]
	if !exists || !validIn(listed.Datacenters, datacenter) {
		return err
	}
	policy, err := c.policies.get(listed.ID, func() (api.ACLPolicy, error) {
		return consul.Get[api.ACLPolicy](ctx, c.client, "/v1/acl/policy/"+listed.ID)
	})
	if err == nil && rules.AddPolicy(policy.Rules) != nil {
		rules.Incomplete = true
	}
	return err
}

func (g grants) addIdentities(rules *aclrules.Rules, datacenter string) {
	for _, identity := range g.ServiceIdentities {
		if validIn(identity.Datacenters, datacenter) {
			rules.AddServiceIdentity(identity.ServiceName)
		}
	}
	for _, identity := range g.NodeIdentities {
		rules.AddNodeIdentity(identity.NodeName)
	}
	for _, policy := range g.TemplatedPolicies {
		switch named := policy.TemplateVariables != nil; {
		case !validIn(policy.Datacenters, datacenter):
		case named && policy.TemplateName == api.ACLTemplatedPolicyServiceName:
			rules.AddServiceIdentity(policy.TemplateVariables.Name)
		case named && policy.TemplateName == api.ACLTemplatedPolicyNodeName:
			rules.AddNodeIdentity(policy.TemplateVariables.Name)
		default:
			rules.Incomplete = true
		}
	}
}

func validIn(datacenters []string, datacenter string) bool {
	return len(datacenters) == 0 || slices.Contains(datacenters, datacenter)
}

// ruleFor writes the policy rule that meets a need.
func ruleFor(need jobtemplate.Need) string {
	resource := need.Resource
	if need.Prefix {
		resource += "_prefix"
	}
	return fmt.Sprintf("%s %s { policy = %q }", resource, workloadauth.QuoteHCL(need.Name), need.Access)
}

// grantCommands says how to give a token more rules. A change to a role counts
// at once. A token without a role needs a new login, and selector picks its workload.
func (c *consulSide) grantCommands(ctx context.Context, token grants, method, selector string, lacking []jobtemplate.Need) string {
	rules := strings.Join(distinct(mapped(lacking, ruleFor)), " ")
	name := fmt.Sprintf("nomad-grant-%.4x", sha256.Sum256([]byte(rules+token.String())))
	create := fmt.Sprintf("run `echo %s | consul acl policy create -name %s -rules -`", word(rules), name)
	if len(token.Roles) == 0 {
		bind := &api.ACLBindingRule{AuthMethod: method, Selector: selector, BindType: api.BindingRuleBindTypeRole, BindName: name}
		return fmt.Sprintf("%s, `consul acl role create -name %s -policy-name %[2]s` and %s; only later logins get it", create, name, createRule(bind))
	}
	roles, _ := c.byName(ctx, api.BindingRuleBindTypeRole) // Finding what the token lacks has read them.
	role := roles[strings.ToLower(token.Roles[0].Name)]
	return fmt.Sprintf("%s and `consul acl role update -id %s -policy-name %s`, which gives it to every token of role %q", create, word(role.ID), name, role.Name)
}
