package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
)

// taskTemplates is the templates of one task, and what is known of its token.
type taskTemplates struct {
	jobplan.Templates
	nomadVersion string
	hasIdentity  bool
	// token is nil if the task has none, or if it is not known.
	token *workloadToken
	// started is set for a task that runs, and whose templates have therefore rendered.
	started bool
	// datacenter is set for a task that is placed.
	datacenter string
}

// workloadToken is the token that a workload has or would get.
type workloadToken struct {
	grants
	datacenter string
	// method and selector make a binding rule for this workload.
	method, selector string
}

func (c *checker) checkTemplates(ctx context.Context, t taskTemplates) (findings []Finding) {
	for _, err := range t.Unread {
		if errors.Is(err, jobtemplate.ErrNotInJob) {
			findings = append(findings, Job.found(Info, NotChecked, "not checked: "+err.Error(), "to check that too, put the text in the job, as data = file(\"PATH\")"))
		} else if !t.started {
			findings = append(findings, Job.found(Warning, PlanWarning, err.Error(), "correct the template, or its left_delimiter and right_delimiter"))
		}
	}
	switch {
	case len(t.Reads) == 0 || c.consul.holder.standing == aclsOff:
	case !t.hasIdentity:
		findings = append(findings, c.withoutIdentity(ctx, t))
	case t.token != nil:
		findings = append(findings, c.checkReadsOf(ctx, t)...)
	}
	return findings
}

func (c *checker) withoutIdentity(ctx context.Context, t taskTemplates) Finding {
	finding := Job.found(Error, TemplateNoToken, t.WithoutIdentity(t.nomadVersion), jobplan.AddConsulBlock+", and run the job again")
	// A run that got past such a call had a token from somewhere.
	works := jobplan.LendsTemplatesAToken(t.nomadVersion) ||
		t.started && slices.ContainsFunc(t.Reads, func(r jobtemplate.Read) bool { return r.Blocks && !r.Conditional })
	if !works && c.openToAnyone(ctx, t.Reads) {
		works = true
		finding.Message += "; at present, Consul allows these reads without a token"
	}
	switch {
	case works && t.started:
		finding.Level = Info
	case works, t.started, !c.consul.answers, !slices.ContainsFunc(t.Reads, func(r jobtemplate.Read) bool { return !r.Conditional }):
		finding.Level = Warning
	}
	return finding
}

func (c *checker) openToAnyone(ctx context.Context, reads []jobtemplate.Read) bool {
	return c.consul.answers && !slices.ContainsFunc(reads, func(r jobtemplate.Read) bool {
		wanted := r.Needs
		if r.Resource != "" && len(wanted) == 0 {
			wanted = []jobtemplate.Need{{Resource: r.Resource, Access: "read", Prefix: true}}
		}
		return !c.consul.mayAll(ctx, noToken, r.Datacenter, wanted)
	})
}

// verdicts sorts a task's reads by what its token's rules make of them.
type verdicts struct {
	denied, partial, unknown []jobtemplate.Read
	lacking                  []jobtemplate.Need
}

func (v *verdicts) add(read jobtemplate.Read, rules aclrules.Rules) {
	var lacking []jobtemplate.Need
	partial := false
	for _, need := range read.Needs {
		some, all := meets(rules, need)
		if !some {
			lacking = append(lacking, need)
		}
		// A list of all services or nodes is meant to show what the token may see.
		partial = partial || !all && need.Resource == "key"
	}
	switch {
	case read.Unknown != "":
		v.unknown = append(v.unknown, read)
	case len(lacking) > 0 && rules.Incomplete:
		read.Unknown = opaquePolicy
		v.unknown = append(v.unknown, read)
	case len(lacking) > 0:
		v.denied, v.lacking = append(v.denied, read), append(v.lacking, lacking...)
	case partial:
		v.partial = append(v.partial, read)
	}
}

func meets(rules aclrules.Rules, need jobtemplate.Need) (some, all bool) {
	if !need.Prefix {
		allowed := rules.Allows(need.Resource, need.Name, need.Access)
		return allowed, allowed
	}
	return rules.AllowsUnder(need.Resource, need.Name, need.Access)
}

func (c *checker) checkReadsOf(ctx context.Context, t taskTemplates) (findings []Finding) {
	var v verdicts
	rulesIn := map[string]aclrules.Rules{}
	for _, read := range t.Reads {
		// The task would not have started if its templates had reached this call and been denied.
		if t.started && read.Blocks && read.Conditional {
			continue
		}
		datacenter := cmp.Or(read.Datacenter, t.token.datacenter)
		if t.token.leaves(datacenter) {
			findings = append(findings, c.checkRemote(ctx, *t.token, datacenter, "the template call "+jobplan.Calls([]jobtemplate.Read{read}), read.Needs))
			continue
		}
		if _, known := rulesIn[datacenter]; !known {
			rules, err := c.consul.rulesOf(ctx, t.token.grants, datacenter)
			if err != nil {
				return append(findings, c.consul.unchecked("what the templates may read", "acl:read", err))
			}
			rulesIn[datacenter] = rules
		}
		v.add(read, rulesIn[datacenter])
	}
	if len(v.denied) > 0 {
		findings = append(findings, c.denied(ctx, t, v))
	}
	if len(v.partial) > 0 {
		findings = append(findings, Job.found(Info, TemplateDenied,
			fmt.Sprintf("its token (%s) may read only some of the keys under %s, and the others are left out", t.token.grants, jobplan.Calls(v.partial)),
			"if the task needs them all, add a key_prefix rule to a policy of the token"))
	}
	for _, why := range distinct(mapped(v.unknown, func(r jobtemplate.Read) string { return r.Unknown })) {
		reads := slices.DeleteFunc(slices.Clone(v.unknown), func(r jobtemplate.Read) bool { return r.Unknown != why })
		findings = append(findings, Job.notChecked(why, "the template call "+jobplan.Calls(reads), "run `consulhook doctor --job ID` if the task does not start"))
	}
	return findings
}

func (c *checker) denied(ctx context.Context, t taskTemplates, v verdicts) Finding {
	level, effect := Error, jobplan.EffectOfDenying(v.denied)
	if t.started && slices.ContainsFunc(v.denied, func(r jobtemplate.Read) bool { return r.Blocks }) {
		effect = "Nomad kills the task once it has given up on the read"
	}
	if !slices.ContainsFunc(v.denied, func(r jobtemplate.Read) bool { return !r.Conditional }) {
		level = Warning
	}
	fix := c.consul.grantCommands(ctx, t.token.grants, t.token.method, t.token.selector, v.lacking)
	if slices.ContainsFunc(v.lacking, func(need jobtemplate.Need) bool { return need.Resource == "key" }) {
		fix += "; if bootstrap manages the role, give it --kv-prefix NAMESPACE=PREFIX instead"
	}
	return Job.found(level, TemplateDenied, fmt.Sprintf("its token (%s) is denied %s, so %s", t.token.grants, jobplan.Calls(v.denied), effect), fix)
}

// leaves reports whether a request to a datacenter goes where the token is not known.
func (t workloadToken) leaves(datacenter string) bool {
	return t.Local && datacenter != "" && t.datacenter != "" && datacenter != t.datacenter
}

// checkRemote judges a request that takes a local token to another datacenter, where it counts as anonymous.
func (c *checker) checkRemote(ctx context.Context, token workloadToken, datacenter, what string, wanted []jobtemplate.Need) Finding {
	message := fmt.Sprintf("%s goes to datacenter %q, but the token is local to %q", what, datacenter, token.datacenter)
	if c.consul.mayAll(ctx, anonymousToken, datacenter, wanted) {
		return Job.found(Info, TokenLocal, message+"; the anonymous token there allows the read", NoFix)
	}
	fix := fmt.Sprintf("in the primary datacenter, run `consul acl auth-method update -name %s -token-locality global`, so that later logins get global tokens", word(token.method))
	if len(wanted) > 0 {
		fix += fmt.Sprintf("; in a secondary one, whose logins cannot get those, give the anonymous token a policy with `%s`", strings.Join(mapped(wanted, ruleFor), " "))
	}
	return Job.found(Error, TokenLocal, message+", so it sees nothing there", fix)
}
