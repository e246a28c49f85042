package bootstrap

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

const kindRule = "binding rule"

// wantedRules confines services unless prefixes is nil.
func wantedRules(cluster workloadauth.Nomad, method string, prefixes workloadauth.Prefixes) []*api.ACLBindingRule {
	var rules []*api.ACLBindingRule
	add := func(rule *api.ACLBindingRule, description string) {
		rule.Description = description
		rules = append(rules, rule)
	}
	add(cluster.TaskRule(method), taskRuleDescription)
	if prefixes == nil {
		add(workloadauth.ServiceRule(method), serviceRuleDescription)
	}
	for _, namespace := range sortedKeys(prefixes) {
		add(prefixes.ServiceRule(method, namespace), confinedRuleDescription(namespace, prefixes[namespace]))
	}
	return rules
}

// planRules deletes our unwanted rules last, so that a login always finds a
// matching rule.
func (r *run) planRules(m *method, wanted []*api.ACLBindingRule) {
	var ours, others []*api.ACLBindingRule
	for _, rule := range m.rules {
		if isOurs(rule.Description) {
			ours = append(ours, rule)
			continue
		}
		others = append(others, rule)
		r.leaveAlone(kindRule, rule.ID, fmt.Sprintf("on %s it binds %s %q%s", m.name, rule.BindType, rule.BindName, r.ifConfined(", whatever --confine-services says")))
	}
	m.rulesAfter = slices.Concat(others, wanted)
	for _, want := range wanted {
		var have *api.ACLBindingRule
		if i := slices.IndexFunc(ours, func(rule *api.ACLBindingRule) bool { return sameSubject(rule, want) }); i >= 0 {
			have = ours[i]
			ours = slices.Delete(ours, i, i+1)
		} else if slices.ContainsFunc(others, func(rule *api.ACLBindingRule) bool {
			return rule.Selector == want.Selector && binding(rule) == binding(want)
		}) {
			continue
		}
		m.ruleSteps = append(m.ruleSteps, stepsFor(here, kindRule, ruleName(want), ruleFields(have), ruleFields(want), func(client *api.Client, options *api.WriteOptions) (err error) {
			if have == nil {
				_, _, err = client.ACL().BindingRuleCreate(want, options)
			} else {
				want.ID = have.ID
				_, _, err = client.ACL().BindingRuleUpdate(want, options)
			}
			return err
		})...)
	}
	for _, rule := range ours {
		change := Change{Delete, kindRule, ruleName(rule), "a duplicate, or no longer wanted", differences(ruleFields(rule), nil)}
		m.ruleSteps = append(m.ruleSteps, step{change, here, func(client *api.Client, options *api.WriteOptions) error {
			_, err := client.ACL().BindingRuleDelete(rule.ID, options)
			return err
		}})
	}
}

// sameSubject reports whether two rules of ours are for the same workloads.
func sameSubject(a, b *api.ACLBindingRule) bool {
	namespaceA, _, confined := confinementOf(a.Description)
	namespaceB, _, _ := confinementOf(b.Description)
	return a.Description == b.Description || confined && namespaceA == namespaceB
}

func ruleFields(rule *api.ACLBindingRule) fields {
	if rule == nil {
		return nil
	}
	return fields{"description": rule.Description, "selector": rule.Selector, "binding": binding(rule)}
}

func binding(rule *api.ACLBindingRule) string { return string(rule.BindType) + " " + rule.BindName }

func ruleName(rule *api.ACLBindingRule) string {
	return rule.AuthMethod + ": " + strings.TrimPrefix(rule.Description, mark+": ")
}

// ifConfined returns the text only in a run that confines services.
func (r *run) ifConfined(text string) string {
	if r.ConfineServices {
		return text
	}
	return ""
}
