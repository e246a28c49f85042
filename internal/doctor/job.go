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
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/widmgr"
)

func (c *checker) checkFiles(ctx context.Context, files []JobFile) (findings []Finding) {
	for _, file := range files {
		result, err := file.Plan(ctx)
		var found []Finding
		if err != nil {
			found = unplanned(err)
		} else {
			found = c.checkJob(ctx, result)
		}
		for _, finding := range found {
			finding.System, finding.File = Job, file.Name
			findings = append(findings, finding)
		}
	}
	return findings
}

// maxJobLogins bounds the time to check a job, since predicting a login costs more than planning it.
const maxJobLogins = 5000

func (c *checker) checkJob(ctx context.Context, result jobplan.Result) []Finding {
	in := c.trustIn(ctx, result.Region())
	findings, logins := slices.Clone(in.findings), 0
	// Most of what is found for a group is the same on each of its nodes.
	seen := map[Finding]bool{}
	for _, sample := range result.Groups {
		if logins >= maxJobLogins {
			return append(findings, Job.found(Warning, NotChecked,
				fmt.Sprintf("not checked, as the job has reached the limit of %d logins: group %q and those after it", maxJobLogins, sample.Alloc.TaskGroup), "split the job"))
		}
		logins += len(sample.Logins)
		placements, found := c.place(ctx, &result, sample, in.signs.region)
		for _, group := range placements {
			found = append(found, c.checkGroup(ctx, in.trust, result, group)...)
		}
		for _, finding := range append(found, c.checkConnectToken(sample.Spec())...) {
			if !seen[finding] {
				seen[finding], findings = true, append(findings, finding)
			}
		}
	}
	switch {
	case logins == 0:
		findings = append(findings, Job.found(Info, LoginNotMade, "no service or task wants a Consul token", "if a task needs one, add `consul {}` to it"))
	case in.methods == nil && in.unseen.Code != "":
		findings = append(findings, in.unseen)
	}
	return findings
}

// place plans a group on each node that could run it, if its names depend on the
// node. It returns one plan for each set of names, and a finding for each refusal.
func (c *checker) place(ctx context.Context, result *jobplan.Result, sample jobplan.Group, region string) (placements []jobplan.Group, findings []Finding) {
	if !result.NodeIsSample() || !sample.DependsOnNode() || !c.nomad.accepted() {
		return []jobplan.Group{sample}, nil
	}
	nodes, err := c.nomad.readyNodes(ctx, region)
	if err != nil {
		return []jobplan.Group{sample}, []Finding{c.nomad.unchecked("the names that real nodes give", "node:read", err)}
	}
	budget := &result.Budget
	tooCostly := func() ([]jobplan.Group, []Finding) {
		return []jobplan.Group{sample}, []Finding{Job.found(Warning, NotChecked,
			"not checked for every group, as that would pass the limit on the steps of planning: the names that real nodes give",
			"split the job, or check one node with `consulhook plan --node-file FILE JOBFILE`")}
	}
	if nodes = sample.Candidates(nodes, budget); budget.Spend(0, 0) != nil {
		return tooCostly()
	}
	if len(nodes) == 0 {
		return []jobplan.Group{sample}, nil
	}
	planned, refusedOn := map[string]bool{}, map[string][]string{}
	for _, node := range nodes {
		group, err := result.On(sample, node, budget)
		if budget.Spend(0, 0) != nil {
			return tooCostly()
		}
		if err != nil {
			for refusal := range strings.SplitSeq(err.Error(), "\n") {
				refusedOn[refusal] = append(refusedOn[refusal], node.Name)
			}
		} else if names := quoted(mapped(group.Logins, func(login hooks.Login) string { return login.Name })); !planned[names] {
			if len(placements) > 0 && group.SpendOnChecks(budget) != nil {
				return tooCostly()
			}
			planned[names], placements = true, append(placements, group)
		}
	}
	for _, refusal := range slices.Sorted(maps.Keys(refusedOn)) {
		finding := nameRefused(fmt.Sprintf("on %d of the %s that could run it (%s): %s", len(refusedOn[refusal]), count(len(nodes), "node"), firstFew(refusedOn[refusal]), refusal))
		finding.Fix = "give those nodes the value, keep the job off them with a constraint, or " + finding.Fix
		findings = append(findings, finding)
	}
	return placements, findings
}

func (c *checker) checkGroup(ctx context.Context, t trust, result jobplan.Result, group jobplan.Group) (findings []Finding) {
	for _, warning := range group.Warnings {
		findings = append(findings, Job.found(Warning, PlanWarning, warning, "change the job as the message says; `consulhook plan JOBFILE` shows the names that result"))
	}
	// The region is part of the claim "sub".
	alloc, job := *group.Alloc, *group.Alloc.Job
	alloc.Job, job.Region = &job, new(cmp.Or(t.signs.region, *job.Region))
	claims, err := widmgr.ClaimsOf(&alloc, mapped(group.Logins, func(login hooks.Login) widmgr.Handle { return login.Handle }), time.Now())
	if err != nil {
		return unplanned(err)
	}
	tokens, made := make([]*workloadToken, len(group.Logins)), make([]bool, len(group.Logins))
	for i, implicit := range result.Implicit(group) {
		login := group.Logins[i]
		found := []Finding{noLogin(login.Kind)}
		if made[i] = t.signs.complete(&claims[i], login.Kind, implicit); made[i] {
			tokens[i], found = c.checkLogin(ctx, t, group, login, claims[i])
		}
		findings = append(findings, about(fmt.Sprintf("%s in group %q", login.Key(), alloc.TaskGroup), found)...)
	}
	for _, templates := range group.Templates() {
		task := taskTemplates{Templates: templates, nomadVersion: cmp.Or(result.Node.Attributes["nomad.version"], c.nomad.agent.Version.Version)}
		login := group.TaskLogin(templates.Task)
		if login >= 0 {
			task.hasIdentity, task.token = made[login], tokens[login]
		}
		found := c.checkTemplates(ctx, task)
		for i := range found {
			if found[i].Code == TemplateNoToken && login >= 0 {
				found[i].Fix = addDefaultIdentity(widmgr.KindTask)
			}
		}
		findings = append(findings, about(fmt.Sprintf("task %q in group %q", templates.Task, alloc.TaskGroup), found)...)
	}
	return findings
}

func unplanned(err error) []Finding {
	// A job is not to blame for a parser that is missing, down or slow.
	if _, missing := errors.AsType[*agentproc.MissingError](err); missing {
		return []Finding{Job.found(Warning, NotChecked, "not checked: "+err.Error(),
			"put the nomad program on PATH or in NOMAD_BIN, or give the job as the JSON that `nomad job run -output JOBFILE` prints")}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return []Finding{Job.found(Warning, NotChecked, "not checked: "+err.Error(), "raise --timeout")}
	}
	if _, refused := errors.AsType[*hooks.NameError](err); !refused {
		return []Finding{Job.found(Error, JobInvalid, err.Error(), "correct the job file or its variables, until `consulhook plan JOBFILE` accepts it")}
	}
	return mapped(strings.Split(err.Error(), "\n"), nameRefused)
}

func nameRefused(refusal string) Finding {
	return Job.found(Error, NameRefused, refusal, `rename the service or define its variables, so that the name has only letters, digits and "-", with a letter or digit at each end`)
}

// complete puts in the claims what the servers' settings decide. It returns
// false if the identity is implicit, and the servers have no default for it.
func (s signing) complete(claims *widmgr.Claims, kind widmgr.Kind, implicit bool) bool {
	if identity, known := s.defaults[kind]; implicit && known {
		if identity == nil {
			return false
		}
		claims.Audience, claims.Expiry = identity.Audience, nil
		if identity.TTL > 0 {
			claims.Expiry = jwt.NewNumericDate(claims.IssuedAt.Time().Add(identity.TTL))
		}
	}
	if s.issuer != nil {
		claims.Issuer = *s.issuer
	}
	return true
}

// checkLogin returns a nil token if the login would be refused, or cannot be predicted.
func (c *checker) checkLogin(ctx context.Context, t trust, group jobplan.Group, login hooks.Login, claims widmgr.Claims) (token *workloadToken, findings []Finding) {
	switch m := t.methods[login.Kind]; {
	case m == nil:
	case login.Cluster != consultoken.DefaultCluster:
		findings = append(findings, Job.notChecked("doctor knows only the default Consul cluster", fmt.Sprintf("its login to cluster %q", login.Cluster),
			"run doctor against that cluster, on a copy of the job without the cluster setting"))
	default:
		var prediction Finding
		token, prediction = m.predict(login, claims, c.consul.datacenter())
		findings = append(findings, prediction)
		if token != nil && login.Kind == widmgr.KindService {
			findings = c.checkService(ctx, login, serviceOf(group.Spec(), login), *token, prediction)
		}
	}
	if claims.Expiry == nil {
		findings = append(findings, Job.explained(Warning, consultoken.CauseJWTExpired, "that happens 210 s after signing, as the identity has no ttl, and any later login fails"))
	}
	if login.Kind == widmgr.KindService && login.Name != login.Workload && !c.nomad.behindProxy {
		findings = append(findings, interpolated(login))
	}
	return token, findings
}

// checkService checks what a service needs of the token that its login would get.
func (c *checker) checkService(ctx context.Context, login hooks.Login, service *api.Service, token workloadToken, allowed Finding) []Finding {
	rules, err := c.consul.rulesOf(ctx, token.grants, token.datacenter)
	switch {
	case err != nil:
		return []Finding{allowed, c.consul.unchecked("what the token would be allowed", "acl:read", err)}
	case rules.Allows("service", login.Name, "write"):
		return append([]Finding{allowed}, c.checkConnect(ctx, service.Connect, token, rules)...)
	case rules.Incomplete:
		return []Finding{allowed, Job.notChecked(opaquePolicy, fmt.Sprintf("whether it can register %q", login.Name), "bind a service identity")}
	}
	return []Finding{Job.found(Error, LoginWrongName, fmt.Sprintf("%s, which cannot register %q", allowed.Message, login.Name), wrongNameFix(login, token))}
}

func wrongNameFix(login hooks.Login, token workloadToken) string {
	if login.Name != strings.ToLower(login.Name) {
		return "write the service's name in lower case"
	}
	bind := workloadauth.ServiceRule(token.method)
	bind.Selector = token.selector
	return "run " + createRule(bind)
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
	return Job.found(Warning, InterpolatedName,
		fmt.Sprintf("its name %q is interpolated, so unmodified Nomad registers it with the agent's token in place of its own", login.Workload),
		fmt.Sprintf("put `consulhook proxy` between Nomad and Consul, or give the Nomad clients' Consul token `service %q { policy = \"write\" }`, "+
			"or write the name without runtime variables, if need be through an HCL variable", login.Name))
}
