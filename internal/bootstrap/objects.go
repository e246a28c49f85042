package bootstrap

import (
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/redact"
)

// object is a policy, token, role, auth method or binding rule, in the one form in
// which they are all compared and written.
type object struct {
	kind, name string
	// key is the same for an object that exists and for the one that is wanted in its place.
	key string
	// id is how Consul's API names the object.
	id     string
	fields fields
	put    func(client *api.Client, path string, options *api.WriteOptions) error
	secret redact.Secret
}

// fields are the parts of an object that bootstrap sets, as text.
type fields map[string]string

func newObject[T any](kind, name, key, id string, body T, described fields) object {
	return object{kind: kind, name: name, key: kind + " " + key, id: id, fields: described, put: func(client *api.Client, path string, options *api.WriteOptions) error {
		_, err := client.Raw().Write(path, body, nil, options)
		return err
	}}
}

// objects lists each object after those that it refers to.
func (s state) objects() (all []object) {
	for _, name := range sortedKeys(s.policies) {
		p := s.policies[name]
		all = append(all, newObject(kindPolicy, name, name, p.ID, p, fields{"description": p.Description, "rules": p.Rules, "datacenters": lines(p.Datacenters)}))
	}
	for _, name := range sortedKeys(s.tokens) {
		// Deletions go backwards through this list, and must take the oldest token first.
		for _, t := range slices.Backward(s.tokens[name]) {
			// A token has all that a role has.
			described := roleFields(&api.ACLRole{
				Description: t.Description, Policies: t.Policies, TemplatedPolicies: t.TemplatedPolicies,
				ServiceIdentities: t.ServiceIdentities, NodeIdentities: t.NodeIdentities,
			})
			described["accessor ID"], described["roles"] = t.AccessorID, lines(linkNames(t.Roles))
			token := newObject(kindToken, name, t.AccessorID, t.AccessorID, t, described)
			token.secret = redact.NewSecret(t.SecretID)
			all = append(all, token)
		}
	}
	for _, name := range sortedKeys(s.roles) {
		all = append(all, newObject(kindRole, name, name, s.roles[name].ID, s.roles[name], roleFields(s.roles[name])))
	}
	for _, name := range sortedKeys(s.methods) {
		all = append(all, newObject(kindMethod, name, name, name, s.methods[name], s.methods[name].fields()))
		seen := map[string]bool{}
		for _, rule := range s.methods[name].rules {
			key := subjectOf(rule.Description)
			if !isOurs(rule.Description) || seen[key] {
				key = rule.ID
			}
			seen[key] = true
			all = append(all, newObject(kindRule, name+": "+strings.TrimPrefix(rule.Description, marked("")), name+" "+key, rule.ID, rule,
				fields{"description": rule.Description, "selector": rule.Selector, "binding": string(rule.BindType) + " " + rule.BindName}))
		}
	}
	return all
}

func roleFields(role *api.ACLRole) fields {
	return fields{"description": role.Description, "policies": lines(linkNames(role.Policies)), "identities": lines(identityNames(role))}
}

// linkNames are in lower case, as Consul ignores the case of these names.
func linkNames(links []*api.ACLLink) []string {
	return mapped(links, func(link *api.ACLLink) string { return strings.ToLower(link.Name) })
}

// identityNames names all that a role grants besides its policies.
func identityNames(role *api.ACLRole) []string {
	return slices.Concat(
		mapped(role.TemplatedPolicies, func(policy *api.ACLTemplatedPolicy) string { return "templated policy " + policy.TemplateName }),
		mapped(role.ServiceIdentities, func(identity *api.ACLServiceIdentity) string { return "service identity " + identity.ServiceName }),
		mapped(role.NodeIdentities, func(identity *api.ACLNodeIdentity) string { return "node identity " + identity.NodeName }))
}
