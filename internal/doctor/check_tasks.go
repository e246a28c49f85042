package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/widmgr"
)

const submitAgain = "submit the job again (`nomad job run`), as Nomad adds a default identity only when a job is submitted"

// serverVersionFor falls back on the client's version, which --node-file can give.
func (f *facts) serverVersionFor(a *allocation) string {
	return cmp.Or(f.nomad.serverVersion, f.nomad.version, a.nomadVersion)
}

// identityFix says how a task gets a Consul identity. It names only what the job and the servers still lack.
func (f *facts) identityFix(t *task) string {
	var steps []string
	version, signs := f.serverVersionFor(t.alloc), t.alloc.trust.signs
	asks := jobplan.GetsDefaultIdentity(t.alloc.group, t.spec, version)
	if !asks {
		steps = append(steps, jobplan.AskForIdentity(version))
	}
	switch {
	case !asks && jobplan.LendsTemplatesAToken(version):
	case signs.lacksDefault(widmgr.KindTask):
		steps = append(steps, addDefaultIdentity(widmgr.KindTask))
	case asks && signs.defaults == nil:
		steps = append(steps, "see that the servers have a task_identity, which doctor shows if NOMAD_ADDR is a server")
	}
	if !t.alloc.planned {
		steps = append(steps, submitAgain)
	}
	return strings.Join(steps, "; then ")
}

// checkTaskIdentity finds a task whose consul block has given it nothing.
func checkTaskIdentity(f *facts, t *task) []Finding {
	version := f.serverVersionFor(t.alloc)
	asks := jobplan.GetsDefaultIdentity(t.alloc.group, t.spec, version)
	why := "the job was submitted while the servers had no task_identity"
	switch {
	case t.hasIdentity || t.spec.Consul == nil && (!asks || t.alloc.group.Consul == nil) || f.consul.holder.standing == aclsOff:
		return nil
	case !asks:
		why = fmt.Sprintf("Nomad %s adds the default identity only to a task that has a template", version)
	case t.alloc.trust.signs.lacksDefault(widmgr.KindTask):
		why = "it has no identity and Nomad has no task_identity"
	}
	return Job.one(Warning, LoginNotMade, "no login is made, as "+why+"; it gets no token of its own", f.identityFix(t))
}

// checkTokenUse finds a task that counts on a token which it does not get, or cannot read.
func checkTokenUse(f *facts, t *task) []Finding {
	problem, fix := jobplan.TokenMisuse(t.alloc.group, t.spec, t.hasIdentity)
	if problem == "" {
		return nil
	}
	return Job.one(Warning, PlanWarning, problem, cmp.Or(fix, f.identityFix(t)))
}

// checkTemplates checks those of a job file or of a running task. A waiting task has [checkStuck].
func checkTemplates(f *facts, t *task) (findings []Finding) {
	if t.event != "" {
		return nil
	}
	for _, err := range t.templates.Unread {
		if errors.Is(err, jobtemplate.ErrNotInJob) {
			findings = append(findings, Job.found(Info, NotChecked, "not checked: "+err.Error(), "to check that too, put the text in the job, as data = file(\"PATH\")"))
		} else if !t.started() {
			findings = append(findings, Job.found(Warning, PlanWarning, err.Error(), "correct the template, or its left_delimiter and right_delimiter"))
		}
	}
	return append(findings, f.judgeReads(t)...)
}

func (f *facts) judgeReads(t *task) []Finding {
	switch {
	case len(t.templates.Reads) == 0 || f.consul.holder.standing == aclsOff:
	case !t.hasIdentity:
		return []Finding{f.withoutIdentity(t)}
	case t.held() != nil:
		return f.withToken(t)
	}
	return nil
}

// needsOf stands in for the needs of a read whose name is computed.
func needsOf(read jobtemplate.Read) []aclrules.Need {
	if read.Resource != "" && len(read.Needs) == 0 {
		return []aclrules.Need{{Resource: read.Resource, Access: "read", Prefix: true}}
	}
	return read.Needs
}

func always(read jobtemplate.Read) bool { return !read.Conditional }

// lendsToken reports whether the task's client gives templates the agent's token, and whether its settings were seen.
func (f *facts) lendsToken(t *task) (lends, known bool) {
	known = f.nomad.nodeID != "" && (t.alloc.planned || t.alloc.NodeID == f.nomad.nodeID)
	return known && f.nomad.agent.Client.TemplateConfig.UseClientConsulToken, known
}

func (f *facts) withoutIdentity(t *task) Finding {
	reads, version := t.templates.Reads, t.alloc.nomadVersion
	lends, known := f.lendsToken(t)
	if lends {
		return Job.found(Info, TemplateNoToken, fmt.Sprintf("it has no Consul identity, so its templates (%s) read with the Nomad agent's token, as the client has use_client_consul_token",
			jobplan.Calls(reads)), "to give it a token of its own, "+f.identityFix(t))
	}
	finding := Job.found(Error, TemplateNoToken, t.templates.WithoutIdentity(version), f.identityFix(t))
	refuses := jobplan.SendsAnInvalidToken(version)
	// A run that got past such a call had a token from somewhere.
	works := jobplan.LendsTemplatesAToken(version) || t.started() && slices.ContainsFunc(reads, func(r jobtemplate.Read) bool { return (r.Blocks || refuses) && always(r) })
	if !works && !refuses && !slices.ContainsFunc(reads, func(r jobtemplate.Read) bool { return !f.acls.may(noToken, r.Datacenter, needsOf(r)) }) {
		works = true
		finding.Message += "; at present, Consul allows these reads without a token"
	}
	switch {
	case works && t.started():
		finding.Level = Info
	case works, t.started(), !f.consul.answers(), !slices.ContainsFunc(reads, always), refuses && !known && t.alloc.planned:
		finding.Level = Warning
	}
	return finding
}

// verdicts sorts a task's reads by what its token's rules make of them.
type verdicts struct {
	denied, partial, unknown []jobtemplate.Read
	lacking                  []aclrules.Need
}

func (v *verdicts) add(read jobtemplate.Read, rules aclrules.Rules) {
	var lacking []aclrules.Need
	partial := false
	for _, need := range read.Needs {
		some, all := rules.Meets(need)
		if !some {
			lacking = append(lacking, need)
		}
		// A list of all services or nodes is meant to show what the token may see.
		partial = partial || !all && need.Resource == "key"
	}
	switch {
	case read.Unknown != "" || len(lacking) > 0 && rules.Incomplete:
		read.Unknown = cmp.Or(read.Unknown, opaqueGrant)
		v.unknown = append(v.unknown, read)
	case len(lacking) > 0:
		v.denied, v.lacking = append(v.denied, read), append(v.lacking, lacking...)
	case partial:
		v.partial = append(v.partial, read)
	}
}

func (a acls) judge(token *workloadToken, reads []jobtemplate.Read) (v verdicts) {
	rulesIn := map[string]aclrules.Rules{}
	for _, read := range reads {
		datacenter := cmp.Or(read.Datacenter, token.datacenter)
		if _, known := rulesIn[datacenter]; !known {
			rulesIn[datacenter] = a.rulesOf(token, datacenter)
		}
		v.add(read, rulesIn[datacenter])
	}
	return v
}

func (f *facts) withToken(t *task) (findings []Finding) {
	token := t.held()
	var local []jobtemplate.Read
	for _, read := range t.templates.Reads {
		switch {
		// The task would not have started if its templates had reached this call and been denied.
		case t.started() && read.Blocks && read.Conditional:
		case token.leaves(read.Datacenter):
			findings = append(findings, f.remoteRead(t.workload, "the template call "+jobplan.Calls([]jobtemplate.Read{read}), read))
		default:
			local = append(local, read)
		}
	}
	v := f.acls.judge(token, local)
	if len(v.denied) > 0 {
		level, effect := errorIf(slices.ContainsFunc(v.denied, always)), jobplan.EffectOfDenying(v.denied)
		if t.started() && slices.ContainsFunc(v.denied, func(r jobtemplate.Read) bool { return r.Blocks }) {
			effect = "Nomad kills the task once it has given up on the read"
		}
		// The call that is denied may never run.
		if t.started() && level == Warning {
			level = Info
		}
		findings = append(findings, Job.found(level, TemplateDenied, fmt.Sprintf("its token (%s) is denied %s, so %s", token.grants, jobplan.Calls(v.denied), effect), f.deniedFix(t, v)))
	}
	if len(v.partial) > 0 {
		findings = append(findings, Job.found(Info, TemplateDenied,
			fmt.Sprintf("its token (%s) may read only some of the keys under %s, and the others are left out", token.grants, jobplan.Calls(v.partial)),
			"if the task needs them all, add a key_prefix rule to a policy of the token"))
	}
	for _, why := range distinct(mapped(v.unknown, func(r jobtemplate.Read) string { return r.Unknown })) {
		reads := where(v.unknown, func(r jobtemplate.Read) bool { return r.Unknown == why })
		findings = append(findings, Job.notChecked(why, "the template call "+jobplan.Calls(reads), "run `consulhook doctor --job ID` if the task does not start"))
	}
	return findings
}

// deniedFix offers the narrowest grant first: the job's own keys, then the namespace's role.
func (f *facts) deniedFix(t *task, v verdicts) string {
	a, token := t.alloc, t.held()
	next := cmp.Or(t.login.token, token)
	if again := f.acls.judge(next, v.denied); len(again.denied)+len(again.unknown) == 0 {
		return "a new login would be allowed this, so " + a.replace()
	}
	grant := f.acls.grantCommands(*token, v.lacking)
	keys := where(v.lacking, func(need aclrules.Need) bool { return need.Resource == "key" })
	if len(keys) == 0 {
		return grant
	}
	grant += "; if bootstrap manages that role, give it --kv-prefix NAMESPACE=PREFIX instead"
	job := parentOf(a.JobID)
	prefix, ok := ownerOf(token.method).JobKVPrefix(a.Namespace, job)
	if !ok {
		return grant
	}
	var steps []string
	if _, has := f.acls.rulesOf(next, a.datacenter).AllowsUnder("key", prefix, "read"); !has {
		steps = append(steps, fmt.Sprintf("run `consulhook bootstrap --job-keys %s%s` with bootstrap's usual flags, after which this job's new allocations, and no others, may read %q",
			word(a.Namespace+"/"+job), bootstrapFlag(token.method), prefix))
	}
	if slices.ContainsFunc(keys, func(key aclrules.Need) bool { return !strings.HasPrefix(key.Name, prefix) }) {
		steps = append(steps, fmt.Sprintf("keep the job's keys under %q", prefix))
	}
	return joinSet(strings.Join(steps, ", and "), "or, to grant more widely, "+grant)
}

// checkStuck explains why a task waits for a template, or was killed by one.
func checkStuck(f *facts, t *task) []Finding {
	if t.event == "" {
		return nil
	}
	stuck := fmt.Sprintf("it is stuck on a template (%.300q)", f.hidden.hide(t.event))
	return mapped(about(stuck, f.whyStuck(t)), func(finding Finding) Finding { return finding.ifSeenTwice("task " + t.spec.Name) })
}

func (f *facts) whyStuck(t *task) []Finding {
	cause, failed := causeInText(t.event), strings.HasPrefix(t.event, "Template failed")
	switch {
	case len(t.templates.Reads) == 0:
		return Job.one(Warning, TemplateStuck, "what it waits for is not in Consul", "create that Nomad variable or Vault secret, or let the task read it")
	case cause == consultoken.CauseTokenNotFound && t.hasIdentity:
		fix := "run the job again"
		if t.expires(f) && !f.behindProxy(t.alloc) {
			fix += "; keep MaxTokenTTL off the auth method, or use `consulhook proxy`, which replaces tokens"
		}
		return Job.one(Error, TemplateStuck, "its token was deleted or expired while it ran", fix)
	case failed && cause != consultoken.CausePermissionDenied && cause != consultoken.CauseTokenNotFound:
		return Job.one(Error, TemplateStuck, cause.Explain().Why, cause.Explain().Fix+ifTooManyConnections(Consul, t.event))
	case t.loss != nil && len(t.loss.among) == 1, f.whyNotSwapped(t.workload) != "":
		return Job.one(Error, TemplateStuck, "its token is gone", t.alloc.replace())
	}
	if faults := where(f.judgeReads(t), isError); len(faults) > 0 {
		return faults
	}
	why, fix := f.whyUnanswered(t)
	return Job.one(Error, TemplateStuck, why, fix)
}

// awaitedKeys asks whether doctor's token may read the keys without which the task does not start.
func (t *task) awaitedKeys() (keys []question) {
	for _, read := range where(t.templates.Reads, func(r jobtemplate.Read) bool { return r.AwaitsKey }) {
		keys = append(keys, ownToken.asks(cmp.Or(read.Datacenter, t.alloc.datacenter), read.Needs[0])...)
	}
	return keys
}

// whyUnanswered explains a wait for reads that nothing is known to deny.
func (f *facts) whyUnanswered(t *task) (cause, fix string) {
	const create = "write the key with `consul kv put KEY VALUE`, or use keyOrDefault"
	unsure := false
	for _, key := range t.awaitedKeys() {
		exists := f.acls.keyExists[key]
		if exists != nil && !*exists {
			return fmt.Sprintf("%q does not exist in Consul", key.Name), create
		}
		unsure = unsure || exists == nil
	}
	const unanswered = "; if the Nomad client's log shows failed connections to Consul, " + raiseConnectionLimit
	switch lends, _ := f.lendsToken(t); {
	case lends && !t.hasIdentity:
		return "it reads with the Nomad agent's token (use_client_consul_token), which most likely is denied that", f.identityFix(t) + unanswered
	case t.hasIdentity && t.held() == nil && f.consul.holder.standing != aclsOff:
		return "either that does not exist, or the task's token is denied it", create + "; to learn which, run doctor with a Consul token that has acl:read and key:read" + unanswered
	case unsure:
		return "doctor sees no rule that denies it the read, so what it waits for most likely does not exist", create + unanswered
	}
	return "nothing is missing or denied, so the Nomad client most likely gets no answer from its Consul agent, which may have run out of connections", "check that agent" + unanswered
}
