package bootstrap

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

const (
	kindMethod = "auth method"
	kindRule   = "binding rule"
)

// method is an auth method to converge, and what Consul holds of it.
type method struct {
	want  *api.ACLAuthMethod
	have  *api.ACLAuthMethod
	rules []*api.ACLBindingRule
}

// trustNomad lets Nomad's workloads log in. Roles come first, so that no login
// meets a rule that binds nothing.
func (r *run) trustNomad(ctx context.Context, jwksCA string) error {
	if !strings.Contains(r.JWKSURL, jwksPath) {
		// Consul takes any JSON object for a set of keys.
		r.warn("Nomad serves its keys at " + jwksPath + ", which --jwks-url does not name; unless it serves a copy of them, no workload can log in")
	}
	namespaces, err := r.namespaces(ctx, jwksCA)
	if err != nil {
		return err
	}
	methods, err := r.readMethods(ctx, jwksCA)
	if err != nil {
		return err
	}
	var rules []*api.ACLBindingRule
	for _, m := range methods {
		rules = append(rules, m.rules...)
	}
	prefixes, err := r.prefixes(namespaces, rules)
	if err != nil {
		return err
	}
	for _, namespace := range namespaces {
		policy, role := taskPolicy(namespace), workloadauth.TaskRole(strings.ToLower(namespace))
		if err := r.ensurePolicy(ctx, policy); err != nil {
			return err
		}
		if err := r.ensureRole(ctx, role, policy); err != nil {
			return err
		}
		r.Outputs["role_"+namespace] = role
	}
	for _, m := range methods {
		if err := r.ensureMethod(ctx, m); err != nil {
			return err
		}
		if err := r.ensureRules(ctx, m, wantedRules(m.want.Name, prefixes)); err != nil {
			return err
		}
	}
	r.Outputs["auth_method"] = hooks.DefaultAuthMethod
	if r.ExecTokenTTL != 0 {
		r.Outputs["exec_auth_method"] = workloadauth.ExecMethod
	}
	return nil
}

// readMethods returns the auth methods that are ours, or are to be.
func (r *run) readMethods(ctx context.Context, jwksCA string) ([]method, error) {
	config := workloadauth.NomadConfig()
	config.JWKSURL, config.JWKSCACert = r.JWKSURL, jwksCA
	var methods []method
	for _, name := range []string{hooks.DefaultAuthMethod, workloadauth.ExecMethod} {
		var m method
		var err error
		if m.want, err = config.Method(name); err != nil {
			return nil, err
		}
		m.have, err = find(ctx, r, kindMethod+" "+name, func(acl *api.ACL, options *api.QueryOptions) (*api.ACLAuthMethod, *api.QueryMeta, error) {
			return acl.AuthMethodRead(name, options)
		})
		if err != nil {
			return nil, err
		}
		if m.have != nil && (!isOurs(m.have.Description) || m.have.Type != m.want.Type) {
			// Its rules are as much its owner's: one more would widen what it grants.
			r.leaveAlone(kindMethod, name, fmt.Sprintf("so are its binding rules, and no option applies to it%s. To hand it over, put %q in its description",
				r.ifConfined(", not even --confine-services"), mark))
			continue
		}
		m.want.Description = marked("Nomad workload identities")
		if name == workloadauth.ExecMethod {
			m.want.Description, m.want.MaxTokenTTL = marked("Nomad workload identities, for tokens that expire"), r.ExecTokenTTL
			if r.ExecTokenTTL == 0 {
				if m.have == nil {
					continue
				}
				// Left behind, it would be a way around new keys or a new confinement.
				m.want.MaxTokenTTL = m.have.MaxTokenTTL
			}
		}
		if m.have != nil {
			m.rules, err = find(ctx, r, "the binding rules of "+name, func(acl *api.ACL, options *api.QueryOptions) ([]*api.ACLBindingRule, *api.QueryMeta, error) {
				return acl.BindingRuleList(name, options)
			})
			if err != nil {
				return nil, err
			}
		}
		methods = append(methods, m)
	}
	return methods, nil
}

// ensureMethod updates in place: deleting an auth method deletes its tokens.
func (r *run) ensureMethod(ctx context.Context, m method) error {
	change, needed := changeFor(kindMethod, m.want.Name, m.have != nil, func() drift {
		differs := drift{
			"description":   m.have.Description != m.want.Description,
			"MaxTokenTTL":   m.have.MaxTokenTTL != m.want.MaxTokenTTL,
			"TokenLocality": m.have.TokenLocality == "global",
		}
		for _, key := range slices.AppendSeq(slices.Collect(maps.Keys(m.have.Config)), maps.Keys(m.want.Config)) {
			differs[key] = !reflect.DeepEqual(m.have.Config[key], m.want.Config[key])
		}
		return differs
	})
	if !needed {
		return nil
	}
	return r.write(ctx, change, func(acl *api.ACL, options *api.WriteOptions) (err error) {
		if m.have == nil {
			_, _, err = acl.AuthMethodCreate(m.want, options)
		} else {
			_, _, err = acl.AuthMethodUpdate(m.want, options)
		}
		return err
	})
}

// wantedRules confines services unless prefixes is nil.
func wantedRules(method string, prefixes workloadauth.Prefixes) []*api.ACLBindingRule {
	var rules []*api.ACLBindingRule
	add := func(rule *api.ACLBindingRule, description string) {
		rule.Description = description
		rules = append(rules, rule)
	}
	add(workloadauth.TaskRule(method), taskRuleDescription)
	if prefixes == nil {
		add(workloadauth.ServiceRule(method), serviceRuleDescription)
	}
	for _, namespace := range slices.Sorted(maps.Keys(prefixes)) {
		add(prefixes.ServiceRule(method, namespace), confinedRuleDescription(namespace, prefixes[namespace]))
	}
	return rules
}

// ensureRules deletes our other rules last, so that no login falls in a gap.
func (r *run) ensureRules(ctx context.Context, m method, wanted []*api.ACLBindingRule) error {
	var ours, others []*api.ACLBindingRule
	for _, rule := range m.rules {
		if isOurs(rule.Description) {
			ours = append(ours, rule)
			continue
		}
		others = append(others, rule)
		r.leaveAlone(kindRule, rule.ID, fmt.Sprintf("on %s it binds %s %q%s", m.want.Name, rule.BindType, rule.BindName, r.ifConfined(", whatever --confine-services says")))
	}
	for _, want := range wanted {
		var have *api.ACLBindingRule
		if i := slices.IndexFunc(ours, func(rule *api.ACLBindingRule) bool { return sameSubject(rule, want) }); i >= 0 {
			have = ours[i]
			ours = slices.Delete(ours, i, i+1)
		} else if slices.ContainsFunc(others, func(rule *api.ACLBindingRule) bool { return ruleDrift(rule, want).String() == "description" }) {
			continue
		}
		if err := r.ensureRule(ctx, have, want); err != nil {
			return err
		}
	}
	for _, rule := range ours {
		err := r.write(ctx, Change{Delete, kindRule, ruleName(rule), "a duplicate, or no longer wanted"}, func(acl *api.ACL, options *api.WriteOptions) error {
			_, err := acl.BindingRuleDelete(rule.ID, options)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *run) ensureRule(ctx context.Context, have, want *api.ACLBindingRule) error {
	change, needed := changeFor(kindRule, ruleName(want), have != nil, func() drift { return ruleDrift(have, want) })
	if !needed {
		return nil
	}
	return r.write(ctx, change, func(acl *api.ACL, options *api.WriteOptions) (err error) {
		if have == nil {
			_, _, err = acl.BindingRuleCreate(want, options)
		} else {
			want.ID = have.ID
			_, _, err = acl.BindingRuleUpdate(want, options)
		}
		return err
	})
}

// sameSubject reports whether two rules of ours are for the same workloads.
func sameSubject(a, b *api.ACLBindingRule) bool {
	namespaceA, _, confined := confinementOf(a.Description)
	namespaceB, _, _ := confinementOf(b.Description)
	return a.Description == b.Description || confined && namespaceA == namespaceB
}

func ruleDrift(have, want *api.ACLBindingRule) drift {
	return drift{
		"description": have.Description != want.Description,
		"selector":    have.Selector != want.Selector,
		"binding":     have.BindType != want.BindType || have.BindName != want.BindName,
	}
}

func ruleName(rule *api.ACLBindingRule) string {
	return rule.AuthMethod + strings.TrimPrefix(rule.Description, mark)
}

// ifConfined returns the text only in a run that confines services.
func (r *run) ifConfined(text string) string {
	if r.ConfineServices {
		return text
	}
	return ""
}
