package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/jobplan"
	"github.com/consulhook/consulhook/internal/program"
	"github.com/consulhook/consulhook/internal/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

func (t trust) checkJob(result jobplan.Result, err error) []Finding {
	if err != nil {
		return unplanned(err)
	}
	var findings []Finding
	for _, warning := range result.Warnings() {
		findings = append(findings, Job.found(Warning, PlanWarning, warning, "change the job as the message says; `consulhook plan JOBFILE` shows the names that result"))
	}
	logins := 0
	for _, group := range result.Groups {
		handles := mapped(group.Logins, func(login hooks.Login) widmgr.Handle { return login.Handle })
		claims, err := widmgr.ClaimsOf(group.Alloc, handles, time.Now())
		if err != nil {
			return unplanned(err)
		}
		for i, implicit := range result.Implicit(group) {
			logins++
			login := group.Logins[i]
			subject := fmt.Sprintf("%s in group %q", login.Key(), group.Alloc.TaskGroup)
			for _, finding := range t.checkLogin(login, claims[i], implicit) {
				finding.System = Job
				findings = append(findings, finding.about(subject))
			}
		}
	}
	switch {
	case logins == 0:
		findings = append(findings, Job.found(Info, LoginNotMade, "no service or task wants a Consul token", "if a task needs one, add `consul {}` to it"))
	case t.methods == nil:
		findings = append(findings, t.unseen)
	}
	return findings
}

func unplanned(err error) []Finding {
	// A job is not to blame for a parser that is missing, down or slow.
	if _, missing := errors.AsType[*program.MissingError](err); missing {
		return []Finding{Job.found(Warning, NotChecked, "not checked: "+err.Error(),
			"put the nomad program on PATH or in NOMAD_BIN, or give the job as the JSON that `nomad job run -output JOBFILE` prints")}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return []Finding{Job.found(Warning, NotChecked, "not checked: "+err.Error(), "raise --timeout")}
	}
	if _, refused := errors.AsType[*hooks.NameError](err); !refused {
		return []Finding{Job.found(Error, JobInvalid, err.Error(), "correct the job file or its variables, until `consulhook plan JOBFILE` accepts it")}
	}
	return mapped(strings.Split(err.Error(), "\n"), func(refusal string) Finding {
		return Job.found(Error, NameRefused, refusal, "rename the service or define its variables: "+consultoken.CauseBindName.Explain().Fix)
	})
}

func (t trust) checkLogin(login hooks.Login, claims widmgr.Claims, implicit bool) (findings []Finding) {
	if identity, known := t.signs.defaults[login.Kind]; implicit && known {
		if identity == nil {
			return []Finding{noLogin(login.Kind)}
		}
		claims.Audience, claims.Expiry = identity.Audience, nil
		if identity.TTL > 0 {
			claims.Expiry = jwt.NewNumericDate(claims.IssuedAt.Time().Add(identity.TTL))
		}
	}
	if t.signs.issuer != nil {
		claims.Issuer = *t.signs.issuer
	}
	switch m := t.methods[login.Kind]; {
	case m == nil:
	case login.Cluster != consultoken.DefaultCluster:
		findings = append(findings, Job.found(Info, NotChecked,
			fmt.Sprintf("not checked, as it logs in to Consul cluster %q and doctor knows only the default one", login.Cluster),
			"to check it, run doctor against that cluster, on a copy of the job without the cluster setting"))
	default:
		findings = append(findings, m.predict(login, claims))
	}
	if claims.Expiry == nil {
		findings = append(findings, Job.explained(Warning, consultoken.CauseJWTExpired, "that happens 210 s after signing, as the identity has no ttl, and any later login fails"))
	}
	if login.Kind == widmgr.KindService && login.Name != login.Workload {
		findings = append(findings, interpolated(login))
	}
	return findings
}

func noLogin(kind widmgr.Kind) Finding {
	effect := "it gets no token of its own"
	if kind == widmgr.KindService {
		effect = "it is registered with the Nomad agent's token"
	}
	return Job.found(Warning, LoginNotMade,
		fmt.Sprintf("no login is made, as it has no identity and Nomad has no %s_identity; %s", kind, effect), addDefaultIdentity(kind))
}

func interpolated(login hooks.Login) Finding {
	who := "stock Nomad registers it"
	if login.Task != "" {
		who = "Nomad, stock or with the hook, registers it"
	}
	return Job.found(Warning, InterpolatedName,
		fmt.Sprintf("its name %q is interpolated, so %s with the agent's token in place of its own", login.Workload, who),
		fmt.Sprintf("give the Nomad clients' Consul token `service %q { policy = \"write\" }`, or write the name out, if need be through an HCL variable", login.Name))
}

// predict follows the steps of Consul's login.
func (m *method) predict(login hooks.Login, claims widmgr.Claims) Finding {
	const refused = "the login would be refused"
	if m.fatal != nil {
		return m.fatal.about(refused)
	}
	if finding, wrong := m.refusesAudience(claims.Audience); wrong {
		return finding.about(refused)
	}
	seen, err := mapClaims(m.config, claims)
	if err != nil {
		return Job.found(Error, ClaimMappings, err.Error(), m.edit("move that mapping")).about(refused)
	}
	var gets, absent, creations, unmatched []string
	ownName, opaque := false, false
	for _, r := range m.rules {
		if !r.matches(seen) {
			unmatched = append(unmatched, "`"+r.Selector+"`")
			continue
		}
		name, err := r.boundName(m.config, seen)
		if err != nil {
			return Job.explained(Error, consultoken.CauseBindName, fmt.Sprintf("rule %s (%s): %v", r.ID, r, err)).about(refused)
		}
		target := r.target(name)
		if existing, looked := m.existing[r.BindType]; looked && !existing[strings.ToLower(name)] {
			absent, creations = append(absent, target), append(creations, createTarget(r.BindType, name))
			continue
		}
		gets = append(gets, target)
		ownName = ownName || r.BindType == api.BindingRuleBindTypeService && name == login.Name
		opaque = opaque || r.BindType != api.BindingRuleBindTypeService && r.BindType != api.BindingRuleBindTypeNode
	}
	why, create := consultoken.CauseNoBinding.Explain().Why, "run "+strings.Join(distinct(creations), " and ")
	switch {
	case len(gets) == 0 && len(absent) > 0:
		return Job.found(Error, RoleMissing, fmt.Sprintf("%s: Consul has no %s", why, strings.Join(distinct(absent), " and no ")), create).about(refused)
	case len(gets) == 0:
		return Job.found(Error, NoRuleMatches, fmt.Sprintf("%s: it has %s, and %s", why, seen, m.noneMatches(unmatched)),
			"change the job to fit a selector; or, to admit it as it is, run "+createRule(m.ruleFor(login.Kind, seen))).about(refused)
	}
	message := "its token would get " + strings.Join(distinct(gets), ", ")
	switch {
	case login.Kind == widmgr.KindService && !ownName && !opaque:
		fix := "run " + createRule(m.ruleFor(login.Kind, seen))
		if login.Name != strings.ToLower(login.Name) {
			fix = "write the service's name in lower case"
		}
		return Job.found(Warning, LoginWrongName, fmt.Sprintf("%s, which cannot register %q", message, login.Name), fix)
	case len(absent) > 0:
		return Job.found(Info, LoginAllowed, message+"; Consul skips the missing "+strings.Join(distinct(absent), ", "), "if the token needs that too, "+create)
	}
	return Job.found(Info, LoginAllowed, message, NoFix)
}

func (m *method) noneMatches(selectors []string) string {
	if len(selectors) == 0 {
		return m.String() + " has no binding rule"
	}
	return fmt.Sprintf("no selector of %s matches that: %s", m, strings.Join(distinct(selectors), ", "))
}

// ruleFor is the usual rule, narrowed so that it undoes no limit on other workloads.
func (m *method) ruleFor(kind widmgr.Kind, seen fields) *api.ACLBindingRule {
	usual := workloadauth.TaskRule(m.name)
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
