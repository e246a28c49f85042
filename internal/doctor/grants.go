package doctor

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
)

// grants is what a token or a role has been given.
type grants struct {
	aclrules.Grants
	// Local is set for a token that only its own datacenter knows.
	Local bool
}

func (g grants) String() string {
	linked := func(link *api.ACLLink) string { return link.Name }
	return joinSet(
		labelled("policies", g.Policies, linked),
		labelled("roles", g.Roles, linked),
		labelled("service identities", g.ServiceIdentities, func(id *api.ACLServiceIdentity) string { return id.ServiceName }),
		labelled("node identities", g.NodeIdentities, func(id *api.ACLNodeIdentity) string { return id.NodeName }),
		labelled("templated policies", g.TemplatedPolicies, func(p *api.ACLTemplatedPolicy) string { return p.TemplateName }),
	)
}

// workloadToken is the token that a workload has or would get.
type workloadToken struct {
	grants
	datacenter string
	// method and selector make a binding rule for this workload.
	method, selector string
	// mayGetMore is set if a binding rule could not be evaluated.
	mayGetMore bool
}

// leaves reports whether a request to a datacenter goes where the token, which may be nil, is not known.
func (t *workloadToken) leaves(datacenter string) bool {
	return t != nil && t.Local && datacenter != "" && t.datacenter != "" && datacenter != t.datacenter
}

// aclObject is a role or a policy, as Consul lists it.
type aclObject struct {
	ID, Name    string
	Datacenters []string
	grants
}

// caller is whose permission is asked about.
type caller int

const (
	// ownToken is doctor's.
	ownToken caller = iota
	// noToken gets the agent's default token, or else the anonymous one.
	noToken
	anonymousToken
)

// asker is a caller in a datacenter, which is empty for the agent's own.
type asker struct {
	caller
	datacenter string
}

// question asks whether a need is allowed.
type question struct {
	asker
	aclrules.Need
}

func (q question) permission() consul.Permission { return needs(q.Resource, q.Name, q.Access) }

func (who caller) asks(datacenter string, wanted ...aclrules.Need) []question {
	return mapped(wanted, func(need aclrules.Need) question { return question{asker{who, datacenter}, need} })
}

// defaultAllow has the answer yes only under a default policy of "allow".
var defaultAllow = question{asker{caller: anonymousToken}, aclrules.Need{Resource: "key", Access: "write"}}

// acls is what was read of Consul's ACLs and keys.
type acls struct {
	// objects holds the roles and the policies by their lower-case names, as Consul finds them.
	objects map[api.BindingRuleBindType]map[string]aclObject
	// rules holds the text of policies by their IDs.
	rules   map[string]string
	allowed map[question]bool
	// keyExists is for the keys that templates wait for. It has nil for one that doctor's token cannot see.
	keyExists map[question]*bool
}

func (a acls) object(kind api.BindingRuleBindType, name string) aclObject {
	return a.objects[kind][strings.ToLower(name)]
}

// may reports whether a caller has all that a read needs. What could not be asked counts as denied.
func (a acls) may(who caller, datacenter string, wanted []aclrules.Need) bool {
	return len(wanted) > 0 && !slices.ContainsFunc(who.asks(datacenter, wanted...), func(q question) bool { return !a.allowed[q] })
}

func (a acls) withRoles(token grants) []grants {
	return append(mapped(token.Roles, func(link *api.ACLLink) grants { return a.object(api.BindingRuleBindTypeRole, link.Name).grants }), token)
}

func (a acls) policiesOf(token grants) (policies []aclObject) {
	for _, g := range a.withRoles(token) {
		policies = append(policies, mapped(g.Policies, func(link *api.ACLLink) aclObject { return a.object(api.BindingRuleBindTypePolicy, link.Name) })...)
	}
	return where(policies, func(policy aclObject) bool { return policy.ID != "" })
}

// opaqueGrant is why a check is not made on rules that are [aclrules.Rules.Incomplete].
const opaqueGrant = "the token has a policy or a binding rule that doctor cannot evaluate"

// rulesOf returns what a token may do in a datacenter. They are incomplete if any part is not known.
func (a acls) rulesOf(token *workloadToken, datacenter string) aclrules.Rules {
	rules := aclrules.Rules{DefaultAllow: a.allowed[defaultAllow], Incomplete: token.mayGetMore || a.objects == nil}
	for _, policy := range a.policiesOf(token.grants) {
		if text, read := a.rules[policy.ID]; aclrules.ValidIn(datacenter, policy.Datacenters) && (!read || rules.AddPolicy(text) != nil) {
			rules.Incomplete = true
		}
	}
	for _, g := range a.withRoles(token.grants) {
		rules.AddIdentities(g.Grants, datacenter)
	}
	return rules
}

func rulesFor(wanted []aclrules.Need) string {
	return strings.Join(distinct(mapped(wanted, aclrules.Need.Rule)), " ")
}

// grantCommands says how to give a token more rules. A change to a role counts
// at once. A token without a role needs a new login.
func (a acls) grantCommands(token workloadToken, lacking []aclrules.Need) string {
	rules := rulesFor(lacking)
	name := fmt.Sprintf("nomad-grant-%.4x", sha256.Sum256([]byte(rules+token.grants.String())))
	create := fmt.Sprintf("run `echo %s | consul acl policy create -name %s -rules -`", word(rules), name)
	if len(token.Roles) == 0 {
		bind := &api.ACLBindingRule{AuthMethod: token.method, Selector: token.selector, BindType: api.BindingRuleBindTypeRole, BindName: name}
		return fmt.Sprintf("%s, `consul acl role create -name %s -policy-name %[2]s` and %s; only later logins get it", create, name, createRule(bind))
	}
	role := a.object(api.BindingRuleBindTypeRole, token.Roles[0].Name)
	return fmt.Sprintf("%s and `consul acl role update -id %s -policy-name %s`, which gives it to every token of role %q", create, word(role.ID), name, role.Name)
}

func createRule(r *api.ACLBindingRule) string {
	return fmt.Sprintf("`consul acl binding-rule create -method %s -bind-type %s -bind-name %s -selector %s`",
		word(r.AuthMethod), r.BindType, word(r.BindName), word(r.Selector))
}
