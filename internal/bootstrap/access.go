package bootstrap

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// wantAccess says what a login gets: the roles, and the binding rules of the methods.
// What an earlier run gave lasts until an option undoes it, since the operator may
// just have forgotten the option, or a namespace may be hidden from this run's token.
func (r *run) wantAccess(ctx context.Context, methods []string) error {
	namespaces, err := r.namespaces(ctx)
	if err != nil {
		return err
	}
	prefixes, err := r.servicePrefixes(namespaces, methods)
	if err != nil {
		return err
	}
	for _, namespace := range namespaces {
		if err := r.wantNamespaceRole(namespace); err != nil {
			return err
		}
	}
	jobs, err := r.wantJobRoles()
	if err != nil {
		return err
	}
	for _, name := range methods {
		rules := map[string]*api.ACLBindingRule{marked("tasks"): r.cluster().TaskRule(name)}
		if prefixes == nil {
			rules[serviceRuleDescription] = workloadauth.ServiceRule(name)
		}
		for namespace, prefix := range prefixes {
			rules[confinedRuleDescription(namespace, prefix)] = prefixes.ServiceRule(name, namespace)
		}
		for _, j := range jobs {
			rules[marked(j.purpose())] = workloadauth.JobRule(name, j.namespace, j.id, j.name())
		}
		r.wantRules(r.want.methods[name], rules)
	}
	return nil
}

// wantRules replaces our rules of a method with those that are given by their descriptions.
func (r *run) wantRules(m method, wanted map[string]*api.ACLBindingRule) {
	m.rules = slices.DeleteFunc(slices.Clone(m.rules), func(rule *api.ACLBindingRule) bool { return isOurs(rule.Description) })
	for _, rule := range m.rules {
		r.leaveAlone(kindRule, rule.ID, fmt.Sprintf("on %s it binds %s %q, whatever the options say", m.name, rule.BindType, rule.BindName))
	}
	others := effects(m.rules...)
	for _, description := range sortedKeys(wanted) {
		rule := wanted[description]
		rule.Description = description
		exists := slices.ContainsFunc(r.have.methods[m.name].rules, func(have *api.ACLBindingRule) bool { return have.Description == description })
		if exists || !slices.Contains(others, effects(rule)[0]) {
			m.rules = append(m.rules, rule)
		}
	}
	r.want.methods[m.name] = m
}

func effects(rules ...*api.ACLBindingRule) []string {
	return mapped(bindingrule.Parse(rules...), bindingrule.Rule.Effect)
}

func (r *run) wantPolicy(name, purpose, rules string) {
	if have := r.have.policies[name]; have != nil && !isOurs(have.Description) {
		r.leaveAlone(kindPolicy, name, "its rules apply in place of the usual ones")
		return
	}
	r.want.policies[name] = &api.ACLPolicy{Name: name, Description: marked(purpose), Rules: rules}
}

// wantRole wants a role that has one policy, and nothing else. It reports false if the role is someone else's.
func (r *run) wantRole(name, purpose, policy string) bool {
	if have := r.have.roles[name]; have != nil && !isOurs(have.Description) {
		r.leaveAlone(kindRole, name, "tasks get what it grants, and not only the keys that the options give them. "+howToManage)
		return false
	}
	r.want.roles[name] = &api.ACLRole{Name: name, Description: marked(purpose), Policies: []*api.ACLLink{{Name: policy}}}
	return true
}

func (r *run) wantNamespaceRole(namespace string) error {
	role, policy := r.cluster().TaskRole(strings.ToLower(namespace)), taskPolicyName(r.cluster(), namespace)
	purpose, own := namespacePurpose+namespace+ofMethod(r.cluster()), r.cluster().KVPrefix(namespace)
	if have := r.have.roles[role]; have != nil && have.Description != marked(purpose) && strings.EqualFold(have.Description, marked(purpose)) {
		return fmt.Errorf("role %q belongs to a namespace whose name differs from %q only in case, and Consul ignores case in role names; rename one", role, namespace)
	}
	earlier := kvPrefixesOf(r.have.policies[policy], own)
	for _, prefix := range without(r.DropKVPrefixes[namespace], earlier) {
		r.warn("namespace %q has no KV prefix %q to drop; it has %q", namespace, prefix, earlier)
	}
	if slices.Contains(r.KVPrefixes[namespace], "") {
		r.warn("the empty KV prefix lets the tasks of namespace %q read every key", namespace)
	}
	prefixes := without(distinct(slices.Concat(earlier, r.KVPrefixes[namespace])), r.DropKVPrefixes[namespace])
	if slices.Contains(prefixes, own) {
		prefixes = slices.Insert(without(prefixes, []string{own}), 0, own)
	}
	r.Outputs["role_"+namespace] = role
	// With someone else's role, a new policy would go unused. But its owner may have linked an existing one.
	if r.wantRole(role, purpose, policy) || r.have.policies[policy] != nil {
		r.wantPolicy(policy, purpose+describeKVPrefixes(prefixes, own), workloadauth.KeyRules(prefixes...)+workloadauth.CatalogRules)
	}
	return nil
}

// wantJobRoles returns the jobs that have keys of their own.
func (r *run) wantJobRoles() (jobs []job, err error) {
	names := slices.Concat(r.JobKeys, r.have.jobs(r.cluster()))
	for _, name := range distinct(r.DropJobKeys) {
		if !slices.Contains(names, name) {
			r.warn("job %q has no keys of its own to drop", name)
			continue
		}
		j := jobOf(r.cluster(), name)
		maps.DeleteFunc(r.want.roles, func(name string, role *api.ACLRole) bool { return name == j.name() && isOurs(role.Description) })
		maps.DeleteFunc(r.want.policies, func(name string, policy *api.ACLPolicy) bool { return name == j.name() && isOurs(policy.Description) })
	}
	for _, name := range without(distinct(names), r.DropJobKeys) {
		j := jobOf(r.cluster(), name)
		r.wantRole(j.name(), j.purpose(), j.name())
		r.wantPolicy(j.name(), j.purpose(), workloadauth.KeyRules(j.kvPrefix()))
		jobs = append(jobs, j)
	}
	return jobs, r.checkJobKeysAreOwn(jobs)
}

// checkJobKeysAreOwn looks for a namespace whose tasks could all read a job's keys.
func (r *run) checkJobKeysAreOwn(jobs []job) error {
	for _, namespace := range r.want.namespaces(r.cluster()) {
		own := r.cluster().KVPrefix(namespace)
		for _, prefix := range kvPrefixesOf(r.want.policies[taskPolicyName(r.cluster(), namespace)], own) {
			i := slices.IndexFunc(jobs, func(j job) bool { return strings.HasPrefix(j.kvPrefix(), prefix) })
			if i >= 0 && prefix == own {
				return fmt.Errorf("every task of namespace %q could read the keys of job %q, as they lie under that namespace's own prefix; add --drop-kv-prefix %[1]s=%[3]s", namespace, jobs[i], own)
			} else if i >= 0 {
				r.warn("the KV prefix %q lets every task of namespace %q read the keys of job %q; undo that with --drop-kv-prefix", prefix, namespace, jobs[i])
			}
		}
	}
	return nil
}

// servicePrefixes says which service names belong to which namespace, and is nil if they are not confined.
func (r *run) servicePrefixes(namespaces, methods []string) (workloadauth.Prefixes, error) {
	prefixes := workloadauth.Prefixes{}
	for _, name := range methods {
		for _, rule := range r.have.methods[name].rules {
			if namespace, prefix, ok := confinementOf(rule.Description); ok {
				prefixes[namespace] = prefix
			}
		}
	}
	if r.LiftConfinement || !r.ConfineServices && len(prefixes) == 0 {
		return nil, nil
	}
	for _, namespace := range without(namespaces, sortedKeys(prefixes)) {
		prefixes[namespace] = strings.ToLower(namespace) + "-"
	}
	maps.Copy(prefixes, r.ServicePrefixes)

	owners := map[string]string{}
	for _, namespace := range sortedKeys(prefixes) {
		prefix := prefixes[namespace]
		if owner, taken := owners[prefix]; taken {
			return nil, fmt.Errorf("namespaces %q and %q would both own the service prefix %q; give one another with --service-prefix, or delete the binding rules of one that is gone", owner, namespace, prefix)
		}
		owners[prefix] = namespace
		if !slices.Contains(namespaces, namespace) {
			r.warn("namespace %q is not in this run, and keeps the service prefix %q until you delete its binding rules", namespace, prefix)
		}
		for _, other := range prefixes.Within(namespace) {
			if prefix != "" {
				r.warn("service names that begin with %q belong to namespace %q, so namespace %q cannot register them", prefixes[other], other, namespace)
			}
		}
	}
	return prefixes, nil
}
