package bootstrap

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
)

// taskRole is the plan for the role of one namespace's tasks, and for its policy.
type taskRole struct {
	namespace, name string
	steps           []step
	// lost is what the role grants now, and will not grant after the steps.
	lost []string
}

func (r *run) planRoles(ctx context.Context, namespaces []string) (roles []taskRole, err error) {
	for _, namespace := range slices.Concat(sortedKeys(r.KVPrefixes), sortedKeys(r.DropKVPrefixes)) {
		if !slices.Contains(namespaces, namespace) {
			return nil, fmt.Errorf("a KV prefix is given for %q, which is not among the namespaces: %s", namespace, strings.Join(namespaces, ", "))
		}
	}
	for _, namespace := range namespaces {
		role, err := r.planTaskRole(ctx, namespace)
		if err != nil {
			return nil, err
		}
		roles, r.Outputs["role_"+namespace] = append(roles, role), role.name
	}
	return roles, nil
}

func (r *run) planTaskRole(ctx context.Context, namespace string) (taskRole, error) {
	plan := taskRole{namespace: namespace, name: r.cluster().TaskRole(strings.ToLower(namespace))}
	role, err := r.findRole(ctx, r.primary, plan.name)
	if err != nil {
		return plan, err
	}
	policy, err := r.findPolicy(ctx, taskPolicyName(r.cluster(), namespace))
	if err != nil {
		return plan, err
	}
	purpose := "tasks of Nomad namespace " + namespace + ofMethod(r.cluster())
	if role != nil && role.Description != marked(purpose) && strings.EqualFold(role.Description, marked(purpose)) {
		return plan, fmt.Errorf("role %q belongs to a namespace whose name differs from %q only in case, and Consul ignores case in role names; rename one", plan.name, namespace)
	}
	prefixes := r.kvPrefixes(namespace, policy)
	wantPolicy := newPolicy(taskPolicyName(r.cluster(), namespace), purpose+describeKVPrefixes(prefixes), r.cluster().TaskPolicyRules(namespace, prefixes...))
	roleAfter := &api.ACLRole{Policies: []*api.ACLLink{{Name: wantPolicy.Name}}}
	if role == nil || isOurs(role.Description) {
		plan.steps = slices.Concat(r.planPolicy(policy, wantPolicy), r.planRole(role, plan.name, marked(purpose), wantPolicy.Name))
	} else {
		r.leaveAlone(kindRole, plan.name, fmt.Sprintf("tasks get what it grants, and not only the keys under %q or --kv-prefix. To let bootstrap manage it, put %q in its description",
			r.cluster().KVPrefix(namespace), mark))
		// A new policy would go unused, but the role's owner may have linked an existing one.
		if roleAfter = role; policy != nil {
			plan.steps = r.planPolicy(policy, wantPolicy)
		}
	}
	if role == nil || len(plan.steps) == 0 {
		return plan, nil
	}
	if policy != nil && !isOurs(policy.Description) {
		wantPolicy = *policy
	}
	before, err := r.grantsOf(ctx, role, nil)
	if err != nil {
		return plan, err
	}
	after, err := r.grantsOf(ctx, roleAfter, &wantPolicy)
	plan.lost = before.beyond(after)
	return plan, err
}

// kvPrefixes returns the further prefixes that a namespace may read. Those that an
// earlier run gave last until they are dropped explicitly.
func (r *run) kvPrefixes(namespace string, policy *api.ACLPolicy) []string {
	var earlier []string
	if policy != nil {
		earlier = kvPrefixesOf(policy.Description)
	}
	for _, prefix := range r.DropKVPrefixes[namespace] {
		if !slices.Contains(earlier, prefix) {
			r.warn("namespace %q has no further KV prefix %q to drop; it has %q", namespace, prefix, earlier)
		}
	}
	if slices.Contains(r.KVPrefixes[namespace], "") {
		r.warn("the empty KV prefix lets the tasks of namespace %q read every key", namespace)
	}
	return slices.DeleteFunc(distinct(slices.Concat(earlier, r.KVPrefixes[namespace])), func(prefix string) bool {
		return slices.Contains(r.DropKVPrefixes[namespace], prefix) || prefix == r.cluster().KVPrefix(namespace)
	})
}
