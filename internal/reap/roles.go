package reap

import (
	"context"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// roleRules tells from a token's roles which Nomad namespace logged in. All its
// names are in lower case, as Consul binds them.
type roleRules struct {
	// perNamespace are the rules that bind a role named after the namespace.
	perNamespace []namespaceRole
	// others are patterns for the roles that any namespace may get.
	others []string
	// created holds the Raft index at which each role was made.
	created map[string]uint64
}

// namespaceRole is a rule that binds the role prefix + namespace + suffix.
type namespaceRole struct {
	prefix, suffix string
	modifyIndex    uint64
}

func readRoleRules(ctx context.Context, client *consul.Client, method string, config workloadauth.JWTConfig) (roleRules, error) {
	rules, err := client.BindingRules(ctx, method)
	if err != nil {
		return roleRules{}, err
	}
	roles, err := consul.Get[[]api.ACLRole](ctx, client, "/v1/acl/roles")
	return newRoleRules(rules, roles, config.ClaimMappings["nomad_namespace"]), err
}

func newRoleRules(rules []*api.ACLBindingRule, roles []api.ACLRole, namespaceVariable string) roleRules {
	r := roleRules{created: map[string]uint64{}}
	for _, role := range roles {
		r.created[strings.ToLower(role.Name)] = role.CreateIndex
	}
	for _, rule := range bindingrule.Parse(rules...) {
		if rule.BindType != api.BindingRuleBindTypeRole {
			continue
		}
		texts, variables := rule.NameParts()
		if slices.Equal(variables, []string{bindingrule.ValueFamily + "." + namespaceVariable}) {
			r.perNamespace = append(r.perNamespace, namespaceRole{strings.ToLower(texts[0]), strings.ToLower(texts[1]), rule.ModifyIndex})
		} else {
			r.others = append(r.others, strings.ToLower(strings.Join(texts, anything)))
		}
	}
	return r
}

// roleScope is what a token's roles say about its Nomad namespace.
type roleScope struct {
	// namespaces is empty if they say nothing.
	namespaces []string
	// rule is one that gave the token such a role.
	rule namespaceRole
}

func (r roleRules) scopeOf(token consul.Token) (scope roleScope) {
	for _, role := range token.Roles {
		role = strings.ToLower(role)
		for _, rule := range r.perNamespace {
			namespace, ok := rule.namespaceOf(role)
			if !ok {
				continue
			}
			if slices.ContainsFunc(r.others, func(pattern string) bool { return matches(strings.Split(pattern, anything), role) }) {
				return roleScope{}
			}
			scope = roleScope{append(scope.namespaces, namespace), rule}
		}
	}
	return scope
}

func (n namespaceRole) namespaceOf(role string) (string, bool) {
	rest, hasPrefix := strings.CutPrefix(role, n.prefix)
	namespace, hasSuffix := strings.CutSuffix(rest, n.suffix)
	return namespace, hasPrefix && hasSuffix && namespace != ""
}

// wouldHaveRole reports whether a login from the namespace would have got that
// namespace's role when the token was made. If not, a rule that has since been
// changed may have given it another namespace's role.
func (r roleRules) wouldHaveRole(token consul.Token, rule namespaceRole, namespace string) bool {
	created, exists := r.created[rule.prefix+namespace+rule.suffix]
	return exists && created < token.CreateIndex && rule.modifyIndex < token.CreateIndex
}
