package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

func checkPlan(_ *facts, j *job) []Finding {
	_, noParser := errors.AsType[*agentproc.MissingError](j.err)
	_, refused := errors.AsType[*hooks.NameError](j.err)
	switch {
	case j.err == nil:
		return nil
	// A job is not to blame for a parser that is missing, down or slow.
	case noParser:
		return Job.one(Warning, NotChecked, "not checked: "+j.err.Error(), "put the nomad program on PATH or in NOMAD_BIN, or give the job as the JSON that `nomad job run -output JOBFILE` prints")
	case errors.Is(j.err, context.DeadlineExceeded):
		return Job.one(Warning, NotChecked, "not checked: "+j.err.Error(), "raise --timeout")
	case refused:
		return mapped(strings.Split(j.err.Error(), "\n"), nameRefused)
	}
	return Job.one(Error, JobInvalid, j.err.Error(), "correct the job file or its variables, until `consulhook plan JOBFILE` accepts it")
}

func nameRefused(refusal string) Finding {
	return Job.found(Error, NameRefused, refusal, `rename the service or define its variables, so that the name has only letters, digits and "-", with a letter or digit at each end`)
}

func checkRegion(f *facts, j *job) []Finding {
	switch {
	case j.region == "":
		return nil
	case j.knownRegions != nil:
		return Job.one(Error, JobInvalid, fmt.Sprintf("the job names region %q, and Nomad has only %s", j.region, quoted(j.knownRegions)),
			"correct the job's region, or set NOMAD_ADDR to the cluster that has it")
	}
	findings := []Finding{Job.notChecked("the Nomad agent is in another region", fmt.Sprintf("the default identities and auth method names of region %q", j.region), "set NOMAD_ADDR to a server of that region")}
	for _, m := range where(j.trust.distinctMethods(), (*method).isJWT) {
		findings = append(findings, about(fmt.Sprintf("in region %q", j.region), checkSigner(f, m))...)
	}
	return findings
}

func checkPlacements(_ *facts, j *job) (findings []Finding) {
	for _, p := range j.placements {
		for _, reason := range slices.Sorted(maps.Keys(p.Refusals)) {
			on := p.Refusals[reason]
			findings = append(findings, nameRefused(reason).about(fmt.Sprintf("on %d of the %s that could run it (%s)", len(on), count(len(p.Nodes), "node"), firstFew(on))).
				andFix("; or give those nodes the value, or keep the job off them with a constraint"))
		}
	}
	return findings
}

// checkCoverage says which logins were not predicted.
func checkCoverage(f *facts, j *job) (findings []Finding) {
	if j.tooCostly {
		findings = append(findings, Job.found(Warning, NotChecked, "not checked for every group, as that would pass the limit on the steps of planning: the names that real nodes give",
			"split the job, or check one node with `consulhook plan --node-file FILE JOBFILE`"))
	}
	if j.uncheckedFrom != "" {
		findings = append(findings, Job.found(Warning, NotChecked,
			fmt.Sprintf("not checked, as the job has reached the limit of %d logins: group %q and those after it", maxJobLogins, j.uncheckedFrom), "split the job"))
	}
	const what = "what each login would get"
	switch {
	case j.err != nil || len(j.groups) == 0:
	case !slices.ContainsFunc(j.groups, func(a *allocation) bool { return len(a.workloads) > 0 }):
		return append(findings, Job.found(Info, LoginNotMade, "no service or task wants a Consul token", "if a task needs one, add `consul {}` to it"))
	case f.acls.objects != nil || f.consul.holder.standing == aclsOff:
	case slices.ContainsFunc(f.gaps, func(g gap) bool { return g.needs == "acl:read" && Consul.denied(g.err) }):
		return append(findings, f.consul.lacks(what, "acl:read"))
	default:
		return append(findings, Job.notChecked("Consul's binding rules could not be read", what, "follow the fixes for Consul").at(Error))
	}
	return findings
}

func checkPlanWarnings(_ *facts, a *allocation) []Finding {
	return mapped(a.warnings, func(warning string) Finding {
		return Job.found(Warning, PlanWarning, warning, "change the job as the message says; `consulhook plan JOBFILE` shows the names that result")
	})
}

// prediction is the outcome of a login that was not made.
type prediction struct {
	// token is nil if the login would be refused, or cannot be predicted.
	token *workloadToken
	// verdict has no code if the auth method could not be read.
	verdict Finding
	// selector picks the workload in a binding rule.
	selector string
}

// predictLogins works out each workload's claims, with what the servers' settings decide, and follows its login.
func (f *facts) predictLogins(a *allocation) error {
	signed := where(a.workloads, func(w *workload) bool { return w.hasIdentity })
	all, err := widmgr.ClaimsOf(a.Allocation, mapped(signed, func(w *workload) widmgr.Handle { return w.Handle }), time.Now())
	for i, claims := range all {
		w := signed[i]
		w.claims = claims
		signs, m := a.trust.signs, a.trust.methods[w.Kind]
		if identity := signs.defaults[w.Kind]; w.implicit && identity != nil {
			w.claims.Audience, w.claims.Expiry = identity.Audience, nil
			if identity.TTL > 0 {
				w.claims.Expiry = jwt.NewNumericDate(w.claims.IssuedAt.Time().Add(identity.TTL))
			}
		}
		w.claims.Issuer = *cmp.Or(signs.issuer, &w.claims.Issuer)
		if m != nil && f.acls.objects != nil && w.Cluster == consultoken.DefaultCluster {
			w.login = f.predict(m, w)
		}
	}
	return err
}

// predict follows the steps of Consul's login.
func (f *facts) predict(m *method, w *workload) (p prediction) {
	refused := func(why Finding) prediction {
		p.verdict = why.about("the login would be refused")
		p.verdict.System = Job
		return p
	}
	if fault := find(slices.Concat(checkSigner(f, m), m.refusesAudience(Error, w.claims.Audience)), isError); isError(fault) {
		return refused(fault)
	}
	seen, err := bindingrule.Map(m.config, w.claims)
	if err != nil {
		return refused(Job.found(Error, ClaimMappings, err.Error(), m.edit("move that mapping")))
	}
	outcome, err := bindingrule.Evaluate(m.rules, seen)
	if err != nil {
		return refused(Job.explained(Error, consultoken.CauseBindName, err.Error()))
	}
	usual := m.ruleFor(w.Kind, seen)
	p.selector = usual.Selector
	token := &workloadToken{grants{Local: m.stored.TokenLocality != "global"}, w.alloc.datacenter, m.name, p.selector, len(outcome.Unknown) > 0}
	var gets, absent, creations []string
	for _, b := range outcome.Bindings {
		if kind := b.Rule.BindType; f.acls.objects[kind] != nil && f.acls.object(kind, b.Name).ID == "" {
			absent, creations = append(absent, b.String()), append(creations, createTarget(b))
		} else {
			gets = append(gets, b.String())
			token.Bind(b.Rule.ACLBindingRule, b.Name)
		}
	}
	why, create := consultoken.CauseNoBinding.Explain().Why, "run "+strings.Join(distinct(creations), " and ")
	p.verdict = Job.found(Info, LoginAllowed, "its token would get "+strings.Join(distinct(gets), ", "), NoFix)
	switch {
	case token.mayGetMore:
		p.verdict = Job.notChecked("a binding rule uses a claim that cannot be known, such as a namespace's extra_claims",
			fmt.Sprintf("what its token would get from %s, besides %s", firstFew(mapped(outcome.Unknown, func(r bindingrule.Rule) string { return "rule " + r.ID })),
				cmp.Or(strings.Join(distinct(gets), ", "), "nothing")), "run the job, and then `consulhook doctor --job ID`")
	case len(gets) == 0 && len(absent) > 0:
		return refused(Job.found(Error, RoleMissing, fmt.Sprintf("%s: Consul has no %s", why, strings.Join(distinct(absent), " and no ")), create))
	case len(gets) == 0:
		selectors := distinct(mapped(outcome.Unmatched, func(r bindingrule.Rule) string { return "`" + r.Selector + "`" }))
		return refused(Job.found(Error, NoRuleMatches, fmt.Sprintf("%s: it has %s, and no selector of %s matches that: %s", why, seen, m, cmp.Or(strings.Join(selectors, ", "), "there is none")),
			"change the job to fit a selector; or, to admit it as it is, run "+createRule(usual)))
	case len(absent) > 0:
		p.verdict.Message, p.verdict.Fix = p.verdict.Message+"; Consul skips the missing "+strings.Join(distinct(absent), ", "), "if the token needs that too, "+create
	}
	p.token = token
	return p
}

// ruleFor is the usual rule, narrowed so that it undoes no limit on other workloads.
func (m *method) ruleFor(kind widmgr.Kind, seen bindingrule.Fields) *consulapi.ACLBindingRule {
	usual := ownerOf(m.name).TaskRule(m.name)
	if kind == widmgr.KindService {
		usual = workloadauth.ServiceRule(m.name)
	}
	for _, name := range []string{"nomad_namespace", "nomad_service"} {
		if value, mapped := seen.Values[name]; mapped {
			usual.Selector += fmt.Sprintf(" and %s.%s == %q", bindingrule.ValueFamily, name, value)
		}
	}
	return usual
}

func createTarget(b bindingrule.Binding) string {
	if b.Rule.BindType == consulapi.BindingRuleBindTypePolicy {
		return fmt.Sprintf("`consul acl policy create -name %s -rules @FILE`", word(b.Name))
	}
	return fmt.Sprintf("`consul acl role create -name %s -policy-name POLICY`, with the policy that the workload needs", word(b.Name))
}

func checkLogin(f *facts, w *workload) []Finding {
	verdict := w.login.verdict
	switch {
	case w.Cluster != consultoken.DefaultCluster:
		return []Finding{Job.notChecked("doctor knows only the default Consul cluster", fmt.Sprintf("its login to cluster %q", w.Cluster),
			"run doctor against that cluster, on a copy of the job without the cluster setting")}
	case verdict.Code == "":
		return nil
	case verdict.Code != LoginAllowed || w.Kind != widmgr.KindService:
		return []Finding{verdict}
	}
	switch rules := f.acls.rulesOf(w.login.token, w.alloc.datacenter); {
	case rules.Allows("service", w.Name, "write"):
		return []Finding{verdict}
	case rules.Incomplete:
		return []Finding{verdict, Job.notChecked(opaqueGrant, fmt.Sprintf("whether it can register %q", w.Name), "bind a service identity")}
	}
	return Job.one(Error, LoginWrongName, fmt.Sprintf("%s, which cannot register %q", verdict.Message, w.Name), w.wrongNameFix())
}

func (w *workload) wrongNameFix() string {
	if w.Name != strings.ToLower(w.Name) {
		return "write the service's name in lower case"
	}
	bind := workloadauth.ServiceRule(w.held().method)
	bind.Selector = w.held().selector
	return "run " + createRule(bind)
}

func checkJWTLife(_ *facts, w *workload) []Finding {
	if !w.hasIdentity || w.claims.Expiry != nil {
		return nil
	}
	return []Finding{Job.explained(Warning, consultoken.CauseJWTExpired, "that happens 210 s after signing, as the identity has no ttl, and any later login fails")}
}

func checkInterpolation(f *facts, w *workload) []Finding {
	if !w.hasIdentity || w.Kind != widmgr.KindService || w.Name == w.Workload || f.behindProxy(w.alloc) {
		return nil
	}
	return Job.one(Warning, InterpolatedName,
		fmt.Sprintf("its name %q is interpolated, so unmodified Nomad registers it with the agent's token in place of its own", w.Workload),
		fmt.Sprintf("put `consulhook proxy` between Nomad and Consul on each client that lacks it, or see that the Nomad clients' Consul token has `service %q { policy = \"write\" }`, "+
			"or write the name without runtime variables, if need be through an HCL variable", w.Name))
}

func checkGateway(f *facts, w *workload) []Finding {
	connect := w.service.Connect
	if w.login.token == nil || connect == nil || connect.Gateway == nil || connect.Gateway.Terminating == nil {
		return nil
	}
	token, rules := *w.login.token, f.acls.rulesOf(w.login.token, w.alloc.datacenter)
	var names []string
	var lacking []aclrules.Need
	for _, service := range where(connect.Gateway.Terminating.Services, isSet) {
		need := aclrules.Need{Resource: "service", Name: service.Name, Access: "write"}
		if service.Name == "*" {
			need.Name, need.Prefix = everyName, true
		}
		if _, all := rules.Meets(need); !all {
			names, lacking = append(names, service.Name), append(lacking, need)
		}
	}
	switch {
	case len(lacking) == 0:
		return nil
	case rules.Incomplete:
		return []Finding{Job.notChecked(opaqueGrant, "whether the gateway has service:write on "+quoted(names), "grant that with a plain policy")}
	}
	// A role of its own keeps the other tokens of a shared role from posing as these services.
	token.Roles = nil
	return Job.one(Error, GatewayDenied,
		"a terminating gateway needs service:write on each linked service to get its certificate, and its token lacks that on "+quoted(names), f.acls.grantCommands(token, lacking))
}

// remoteUpstreams returns the reads for the upstreams in a datacenter that would not know a new token.
// A read has no needs if its datacenter has variables.
func (w *workload) remoteUpstreams() (reads []jobtemplate.Read) {
	connect := w.service.Connect
	if connect == nil || connect.SidecarService == nil || connect.SidecarService.Proxy == nil {
		return nil
	}
	for _, upstream := range where(connect.SidecarService.Proxy.Upstreams, isSet) {
		read := jobtemplate.Read{Call: fmt.Sprintf("upstream %q", upstream.DestinationName), Datacenter: upstream.Datacenter}
		if len(taskenv.References(read.Datacenter)) == 0 {
			read.Needs = []aclrules.Need{{Resource: "service", Name: upstream.DestinationName, Access: "read"}, {Resource: "node", Access: "read", Prefix: true}}
		}
		reads = append(reads, read)
	}
	return where(reads, func(read jobtemplate.Read) bool { return w.login.token.leaves(read.Datacenter) })
}

func checkUpstreams(f *facts, w *workload) []Finding {
	return mapped(w.remoteUpstreams(), func(read jobtemplate.Read) Finding {
		if read.Needs == nil {
			return Job.notChecked("its datacenter is interpolated", read.Call, "write the datacenter without variables")
		}
		return f.remoteRead(w, read.Call, read)
	})
}

// remoteRead judges a request that takes a local token to another datacenter, where it counts as anonymous.
func (f *facts) remoteRead(w *workload, what string, read jobtemplate.Read) Finding {
	message := fmt.Sprintf("%s goes to datacenter %q, but the token is local to %q", what, read.Datacenter, w.alloc.datacenter)
	fix := fmt.Sprintf("in the primary datacenter, run `consul acl auth-method update -name %s -token-locality global`, so that later logins get global tokens", word(w.held().method))
	switch {
	case f.acls.may(anonymousToken, read.Datacenter, read.Needs):
		return Job.found(Info, TokenLocal, message+"; the anonymous token there allows the read", NoFix)
	case w.login.token != nil && !w.login.token.Local:
		fix = "a login now gets a global token, so " + w.alloc.replace()
	case len(read.Needs) > 0:
		fix += fmt.Sprintf("; in a secondary one, whose logins cannot get those, give the anonymous token a policy with `%s`", rulesFor(read.Needs))
	}
	return Job.found(Error, TokenLocal, message+", so it sees nothing there", fix)
}

// checkConnectToken looks for the agent's own token, without which Nomad hands no token to a Connect task.
func checkConnectToken(f *facts, a *allocation) []Finding {
	service := find(a.group.Services, func(s *api.Service) bool {
		return s.Connect != nil && (s.Connect.Native || s.Connect.SidecarService != nil || s.Connect.Gateway != nil)
	})
	block, isClient := f.nomad.agent.consul(), f.nomad.agent.Client.Enabled
	if service == nil || f.consul.holder.standing == aclsOff || isClient && block.Token != "" {
		return nil
	}
	finding := Job.found(Error, ConnectNoToken,
		"the Nomad agent has no Consul token in its own settings, so it does not give this service's Connect task a token, even after a successful login",
		"set token in the consul block of every Nomad client, and restart them; CONSUL_HTTP_TOKEN_FILE and the Consul agent's default token do not count")
	if block.Name == "" || !isClient {
		finding = Job.notChecked("no Nomad client's settings could be read", "whether its Connect task gets a token", "set NOMAD_ADDR to a client's address, and use a token that has agent:read")
	}
	return []Finding{finding.about(fmt.Sprintf("service %q in group %q", service.Name, a.TaskGroup))}
}
