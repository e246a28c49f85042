package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

// checkLosses lists what the difference would take from agents and running workloads, and
// refuses it unless that is allowed. What cannot be checked counts as a loss.
func (r *run) checkLosses(ctx context.Context) error {
	losses := slices.Concat(r.lostByAgents(), r.lostAccess(ctx), r.cutOffByExpiry(ctx))
	for _, loss := range losses {
		r.Losing(loss)
	}
	switch {
	case len(losses) == 0 || r.AllowLoss:
	case r.DryRun:
		r.warn("a real run would stop before these changes, unless it is given --allow-loss")
	default:
		return errors.New("stopped, because running workloads or agents would lose access, or might, as listed above.\nChange those or the options first, or add --allow-loss to go on all the same")
	}
	return nil
}

// lostByAgents lists the rules that would go from the policies of Nomad, Consul's agents and reap.
func (r *run) lostByAgents() (losses []string) {
	for _, name := range append(mapped(r.tokenSpecs(), func(spec tokenSpec) string { return spec.policy }), reapPolicyName) {
		holder := token{policies: []string{name}}
		if lost := r.lost(holder, holder); len(lost) > 0 {
			losses = append(losses, fmt.Sprintf("the tokens with policy %q lose %s at once; to keep that, move it to a policy of your own, and link that to them", name, strings.Join(lost, ", ")))
		}
	}
	return losses
}

func (r *run) lostAccess(ctx context.Context) (losses []string) {
	narrowed := r.narrowed()
	if len(narrowed) == 0 {
		return nil
	}
	workloads, err := r.runningWorkloads(ctx)
	allocations := map[string][]string{}
	for _, name := range r.methodNames() {
		before, after := r.have.methods[name].login(), r.want.methods[name].login()
		for _, w := range workloads {
			for _, loss := range r.lossesOf(w, before(w), after(w)) {
				line := fmt.Sprintf("%s %q of job %q in namespace %q loses %s", map[bool]string{true: "task", false: "service"}[w.Service == ""], w.Task+w.Service, w.JobID, w.Namespace, loss)
				allocations[line] = append(allocations[line], fmt.Sprintf("%.8s", w.AllocID))
			}
		}
	}
	for _, line := range sortedKeys(allocations) {
		losses = append(losses, fmt.Sprintf("%s (allocations: %s)", line, strings.Join(distinct(allocations[line]), ", ")))
	}
	if err != nil {
		losses = append(losses, fmt.Sprintf("this run narrows %s, and could not check which running workloads lose access: %v", strings.Join(narrowed, ", "), err))
	}
	return losses
}

// narrowed names what may give a login less than before. If nothing does, Nomad need not be asked.
func (r *run) narrowed() (names []string) {
	addedJobs := without(r.want.jobs(r.cluster()), r.have.jobs(r.cluster()))
	for _, name := range sortedKeys(r.have.roles) {
		// A job's role can narrow another: its rule to read wins over one to write under a shorter prefix.
		after := []string{name}
		for _, added := range addedJobs {
			if j := jobOf(r.cluster(), added); strings.EqualFold(name, r.cluster().TaskRole(j.namespace)) {
				after = append(after, j.name())
			}
		}
		if len(r.lost(token{roles: []string{name}}, token{roles: after})) > 0 {
			names = append(names, fmt.Sprintf("role %q", name))
		}
	}
	for _, name := range sortedKeys(r.have.methods) {
		have, want := r.have.methods[name], r.want.methods[name]
		rules, kept := have.rules, effects(want.rules...)
		// The rule for all services takes the place of those that confine them.
		if slices.Contains(kept, effects(workloadauth.ServiceRule(name))[0]) {
			rules = slices.DeleteFunc(slices.Clone(rules), func(rule *api.ACLBindingRule) bool { return confinedDescription.MatchString(rule.Description) })
		}
		remapped := slices.ContainsFunc(differences(have.config.ClaimMappings, want.config.ClaimMappings), func(d Difference) bool { return d.Old != "" })
		if len(without(effects(rules...), kept)) > 0 || remapped && len(rules) > 0 {
			names = append(names, fmt.Sprintf("auth method %q", name))
		}
	}
	return names
}

// token is what a login is given. others names all that is neither a role nor a policy.
type token struct{ roles, policies, others []string }

// login returns a function that says what the method gives a workload.
func (m method) login() func(widmgr.Claims) token {
	rules := bindingrule.Parse(m.rules...)
	return func(w widmgr.Claims) (t token) {
		// With either error, Consul refuses the login.
		fields, err := bindingrule.Map(m.config, w)
		if err != nil {
			return t
		}
		outcome, _ := bindingrule.Evaluate(rules, fields)
		for _, binding := range outcome.Bindings {
			switch binding.Rule.BindType {
			case api.BindingRuleBindTypeRole:
				t.roles = append(t.roles, binding.Name)
			case api.BindingRuleBindTypePolicy:
				t.policies, t.others = append(t.policies, binding.Name), append(t.others, binding.String())
			default:
				t.others = append(t.others, binding.String())
			}
		}
		for _, rule := range outcome.Unknown {
			t.others = append(t.others, "whatever it gets from the rule with "+rule.String())
		}
		return t
	}
}

// lossesOf compares a workload's present token with what that, and then its next one, will allow.
func (r *run) lossesOf(w widmgr.Claims, present, next token) (losses []string) {
	held := present
	if w.Task != "" {
		// Its token may come from earlier rules, or from another auth method.
		held.roles = append(slices.Clone(held.roles), r.cluster().TaskRole(w.Namespace))
	}
	atOnce := r.lost(held, held)
	if len(atOnce) > 0 {
		losses = append(losses, strings.Join(atOnce, ", ")+" at once")
	}
	if later := without(r.lost(present, next), atOnce); len(later) > 0 {
		losses = append(losses, strings.Join(later, ", ")+" at its next login")
	}
	return losses
}

// lost names what one token allows in the state that exists, and another does not in the state that is wanted.
func (r *run) lost(before, after token) []string {
	return r.have.grants(before).Beyond(r.want.grants(after))
}

func (s state) grants(t token) (rules aclrules.Rules) {
	policies := slices.Clone(t.policies)
	rules.AddOpaque(t.others...)
	for _, name := range t.roles {
		if role := s.roles[strings.ToLower(name)]; role != nil {
			policies = append(policies, linkNames(role.Policies)...)
			rules.AddOpaque(identityNames(role)...)
		}
	}
	for _, name := range policies {
		if policy := s.policies[strings.ToLower(name)]; policy != nil && rules.AddPolicy(policy.Rules) != nil {
			rules.AddOpaque(fmt.Sprintf("policy %q", policy.Name))
		}
	}
	return rules
}
