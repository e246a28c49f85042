package reap

import (
	"context"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

// roleRules tells from a token's roles which Nomad namespace logged in. All its
// names are in lower case, since Consul ignores case in a role's name.
type roleRules struct {
	// perNamespace are the rules that bind a role named after the namespace.
	perNamespace []*namespaceRule
	// others are patterns for the roles that any namespace may get, as texts with anything between them.
	others [][]string
	// created holds the Raft index at which each role was made.
	created map[string]uint64
}

func readRoleRules(ctx context.Context, client *consul.Client, method string, config workloadauth.JWTConfig) (roleRules, error) {
	rules, err := client.BindingRules(ctx, method)
	if err != nil {
		return roleRules{}, err
	}
	roles, err := consul.Get[[]api.ACLRole](ctx, client, "/v1/acl/roles")
	return newRoleRules(rules, roles, config), err
}

func newRoleRules(rules []*api.ACLBindingRule, roles []api.ACLRole, config workloadauth.JWTConfig) roleRules {
	r := roleRules{created: map[string]uint64{}}
	for _, role := range roles {
		r.created[strings.ToLower(role.Name)] = role.CreateIndex
	}
	for _, stored := range rules {
		if stored.BindType != api.BindingRuleBindTypeRole {
			continue
		}
		// A token does not record its claims, so any selector may have matched.
		anyLogin := *stored
		anyLogin.Selector = ""
		rule := &namespaceRule{Rule: bindingrule.Parse(&anyLogin)[0], config: config, roles: map[string]string{}}
		texts, variables := rule.NameParts()
		for _, text := range texts {
			rule.texts = append(rule.texts, strings.ToLower(text))
		}
		if len(variables) == 1 && rule.roleOf("a") != rule.roleOf("b") {
			r.perNamespace = append(r.perNamespace, rule)
		} else {
			r.others = append(r.others, rule.texts)
		}
	}
	return r
}

// namespaceRule binds a role whose name depends on the Nomad namespace alone.
type namespaceRule struct {
	bindingrule.Rule
	config workloadauth.JWTConfig
	// texts are what stands before and after the namespace.
	texts []string
	// roles caches roleOf.
	roles map[string]string
}

// roleOf returns the role that a login from the namespace gets, if any.
func (n *namespaceRule) roleOf(namespace string) string {
	role, known := n.roles[namespace]
	if !known {
		fields, err := bindingrule.Map(n.config, widmgr.Claims{Namespace: namespace})
		if outcome, _ := bindingrule.Evaluate([]bindingrule.Rule{n.Rule}, fields); err == nil && len(outcome.Bindings) > 0 {
			role = strings.ToLower(outcome.Bindings[0].Name)
		}
		n.roles[namespace] = role
	}
	return role
}

// namespaceOf undoes roleOf.
func (n *namespaceRule) namespaceOf(role string) (string, bool) {
	namespace := strings.TrimSuffix(strings.TrimPrefix(role, n.texts[0]), n.texts[1])
	return namespace, namespace != "" && n.roleOf(namespace) == role
}

// roleScope is what a token's roles say about its Nomad namespace.
type roleScope struct {
	// namespaces is empty if they say nothing.
	namespaces []string
	// rule is one that gave the token such a role.
	rule *namespaceRule
}

func (r roleRules) scopeOf(token consul.Token) (scope roleScope) {
	for _, role := range token.Roles {
		role = strings.ToLower(role)
		for _, rule := range r.perNamespace {
			namespace, ok := rule.namespaceOf(role)
			if !ok {
				continue
			}
			if slices.ContainsFunc(r.others, func(texts []string) bool { return matches(texts, role) }) {
				return roleScope{}
			}
			scope = roleScope{append(scope.namespaces, namespace), rule}
		}
	}
	return scope
}

// wouldHaveRole reports whether a login from the namespace would have got that
// namespace's role when the token was made. If not, a rule that has since been
// changed may have given it another namespace's role.
func (r roleRules) wouldHaveRole(token consul.Token, rule *namespaceRule, namespace string) bool {
	created, exists := r.created[rule.roleOf(namespace)]
	return exists && created < token.CreateIndex && rule.ModifyIndex < token.CreateIndex
}
