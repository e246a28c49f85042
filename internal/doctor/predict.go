package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

// predict follows the steps of Consul's login. The token is nil if that would be refused.
func (m *method) predict(login hooks.Login, claims widmgr.Claims, datacenter string) (*workloadToken, Finding) {
	const refused = "the login would be refused"
	if m.fatal != nil {
		return nil, m.fatal.about(refused)
	}
	if finding, wrong := m.refusesAudience(claims.Audience); wrong {
		return nil, finding.about(refused)
	}
	seen, err := mapClaims(m.config, claims)
	if err != nil {
		return nil, Job.found(Error, ClaimMappings, err.Error(), m.edit("move that mapping")).about(refused)
	}
	var gets, absent, creations, unmatched []string
	usual := m.ruleFor(login.Kind, seen)
	token := &workloadToken{grants: grants{Local: m.stored.TokenLocality != "global"}, datacenter: datacenter, method: m.name, selector: usual.Selector}
	for _, r := range m.rules {
		if !r.matches(seen) {
			unmatched = append(unmatched, "`"+r.Selector+"`")
			continue
		}
		name, err := r.boundName(m.config, seen)
		if err != nil {
			return nil, Job.explained(Error, consultoken.CauseBindName, fmt.Sprintf("rule %s (%s): %v", r.ID, r, err)).about(refused)
		}
		target := r.target(name)
		if existing, looked := m.existing[r.BindType]; looked && existing[strings.ToLower(name)].ID == "" {
			absent, creations = append(absent, target), append(creations, createTarget(r.BindType, name))
			continue
		}
		gets = append(gets, target)
		token.bind(r, name)
	}
	why, create := consultoken.CauseNoBinding.Explain().Why, "run "+strings.Join(distinct(creations), " and ")
	switch {
	case len(gets) == 0 && len(absent) > 0:
		return nil, Job.found(Error, RoleMissing, fmt.Sprintf("%s: Consul has no %s", why, strings.Join(distinct(absent), " and no ")), create).about(refused)
	case len(gets) == 0:
		return nil, Job.found(Error, NoRuleMatches, fmt.Sprintf("%s: it has %s, and %s", why, seen, m.noneMatches(unmatched)),
			"change the job to fit a selector; or, to admit it as it is, run "+createRule(usual)).about(refused)
	}
	message := "its token would get " + strings.Join(distinct(gets), ", ")
	if len(absent) > 0 {
		return token, Job.found(Info, LoginAllowed, message+"; Consul skips the missing "+strings.Join(distinct(absent), ", "), "if the token needs that too, "+create)
	}
	return token, Job.found(Info, LoginAllowed, message, NoFix)
}

func (m *method) noneMatches(selectors []string) string {
	if len(selectors) == 0 {
		return m.String() + " has no binding rule"
	}
	return fmt.Sprintf("no selector of %s matches that: %s", m, strings.Join(distinct(selectors), ", "))
}

// ruleFor is the usual rule, narrowed so that it undoes no limit on other workloads.
func (m *method) ruleFor(kind widmgr.Kind, seen fields) *api.ACLBindingRule {
	usual := m.owner().TaskRule(m.name)
	if kind == widmgr.KindService {
		usual = workloadauth.ServiceRule(m.name)
	}
	for _, name := range []string{"nomad_namespace", "nomad_service"} {
		if value, mapped := seen.Values[name]; mapped {
			usual.Selector += fmt.Sprintf(" and %s.%s == %q", valueFamily, name, value)
		}
	}
	return usual
}

// target names what the rule gives a token.
func (r rule) target(name string) string {
	switch {
	case r.BindType == api.BindingRuleBindTypeService || r.BindType == api.BindingRuleBindTypeNode:
		return fmt.Sprintf("%s identity %q", r.BindType, name)
	case r.BindType == api.BindingRuleBindTypeTemplatedPolicy && r.BindVars != nil:
		return fmt.Sprintf("%s %q for %q", r.BindType, r.BindName, name)
	}
	return fmt.Sprintf("%s %q", r.BindType, name)
}

func createTarget(bindType api.BindingRuleBindType, name string) string {
	if bindType == api.BindingRuleBindTypePolicy {
		return fmt.Sprintf("`consul acl policy create -name %s -rules @FILE`", word(name))
	}
	return fmt.Sprintf("`consul acl role create -name %s -policy-name POLICY`, with the policy that the workload needs", word(name))
}

func distinct(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }
