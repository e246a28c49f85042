package bootstrap

import (
	"context"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

const (
	kindPolicy = "policy"
	kindRole   = "role"
	kindToken  = "token"
)

func newPolicy(name, purpose, rules string) api.ACLPolicy {
	return api.ACLPolicy{Name: name, Description: marked(purpose), Rules: rules}
}

func reapPolicy() api.ACLPolicy {
	return newPolicy(reapPolicyName, "consulhook reap", workloadauth.ReapRules)
}

func (r *run) findPolicy(ctx context.Context, name string) (*api.ACLPolicy, error) {
	return find(ctx, r, r.primary, kindPolicy+" "+name, func(client *api.Client, options *api.QueryOptions) (*api.ACLPolicy, *api.QueryMeta, error) {
		return client.ACL().PolicyReadByName(name, options)
	})
}

func (r *run) findRole(ctx context.Context, datacenter, name string) (*api.ACLRole, error) {
	return find(ctx, r, datacenter, kindRole+" "+name, func(client *api.Client, options *api.QueryOptions) (*api.ACLRole, *api.QueryMeta, error) {
		return client.ACL().RoleReadByName(name, options)
	})
}

func (r *run) findToken(ctx context.Context, accessor string) (*api.ACLToken, error) {
	return find(ctx, r, r.primary, kindToken+" "+accessor, func(client *api.Client, options *api.QueryOptions) (*api.ACLToken, *api.QueryMeta, error) {
		return client.ACL().TokenRead(accessor, options)
	})
}

func (r *run) ensurePolicy(ctx context.Context, want api.ACLPolicy) error {
	have, err := r.findPolicy(ctx, want.Name)
	if err != nil {
		return err
	}
	return r.take(ctx, r.planPolicy(have, want))
}

func (r *run) planPolicy(have *api.ACLPolicy, want api.ACLPolicy) []step {
	if have != nil && !isOurs(have.Description) {
		r.leaveAlone(kindPolicy, want.Name, "its rules apply in place of the usual ones")
		return nil
	}
	return stepsFor(r.primary, kindPolicy, want.Name, policyFields(have), policyFields(&want), func(client *api.Client, options *api.WriteOptions) (err error) {
		if have == nil {
			_, _, err = client.ACL().PolicyCreate(&want, options)
		} else {
			want.ID = have.ID
			_, _, err = client.ACL().PolicyUpdate(&want, options)
		}
		return err
	})
}

// planRole plans a role that has one policy, and nothing else.
func (r *run) planRole(have *api.ACLRole, name, description, policy string) []step {
	want := api.ACLRole{Name: name, Description: description, Policies: []*api.ACLLink{{Name: policy}}}
	return stepsFor(r.primary, kindRole, name, roleFields(have), roleFields(&want), func(client *api.Client, options *api.WriteOptions) (err error) {
		if have == nil {
			_, _, err = client.ACL().RoleCreate(&want, options)
		} else {
			want.ID = have.ID
			_, _, err = client.ACL().RoleUpdate(&want, options)
		}
		return err
	})
}

func policyFields(policy *api.ACLPolicy) fields {
	if policy == nil {
		return nil
	}
	return fields{"description": policy.Description, "rules": policy.Rules, "datacenters": lines(policy.Datacenters)}
}

func roleFields(role *api.ACLRole) fields {
	if role == nil {
		return nil
	}
	return fields{
		"description": role.Description,
		"policies":    lines(slices.Concat(linkNames(role.Policies), templateNames(role))),
		"identities":  lines(identityNames(role)),
	}
}

func tokenFields(token *api.ACLToken) fields {
	if token == nil {
		return nil
	}
	// A token has all that a role has.
	described := roleFields(&api.ACLRole{
		Description: token.Description, Policies: token.Policies, TemplatedPolicies: token.TemplatedPolicies,
		ServiceIdentities: token.ServiceIdentities, NodeIdentities: token.NodeIdentities,
	})
	described["accessor ID"], described["roles"] = token.AccessorID, lines(linkNames(token.Roles))
	return described
}

// linkNames are in lower case, as Consul ignores the case of these names.
func linkNames(links []*api.ACLLink) []string {
	return mapped(links, func(link *api.ACLLink) string { return strings.ToLower(link.Name) })
}

func templateNames(role *api.ACLRole) []string {
	return mapped(role.TemplatedPolicies, func(policy *api.ACLTemplatedPolicy) string { return "templated policy " + policy.TemplateName })
}

func identityNames(role *api.ACLRole) []string {
	return slices.Concat(
		mapped(role.ServiceIdentities, func(identity *api.ACLServiceIdentity) string { return "service identity " + identity.ServiceName }),
		mapped(role.NodeIdentities, func(identity *api.ACLNodeIdentity) string { return "node identity " + identity.NodeName }))
}
