package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
)

// checkCredential looks at how doctor's own token is set.
func checkCredential(_ *facts, s *side) (findings []Finding) {
	c := s.credential
	add := func(level Level, code Code, message, fix string) {
		findings = append(findings, s.system.found(level, code, message, fix))
	}
	switch {
	case c.fileErr != nil:
		add(Error, BadSetting, fmt.Sprintf("%s names a file that cannot be read, so Consul's clients do not start, even with %s set: %v", consulFileVariable, consulTokenVariable, c.fileErr),
			"set "+consulFileVariable+" to the path of a readable file that holds the token, or unset it")
	case c.fileHasStrays:
		add(Error, TokenWhitespace, c.source+" has quotes, a byte order mark or another encoding than UTF-8, which Consul's clients send as part of the token",
			"save the file as the bare token, in UTF-8 without a byte order mark")
	case c.strays != "":
		level, effect := Error, "so clients cannot use it"
		if strings.Trim(c.strays, " \t") == "" {
			level, effect = Warning, "which HTTP drops but other uses of the value keep"
		}
		add(level, TokenWhitespace, fmt.Sprintf("%s has the stray characters %+q around the token, %s", c.source, c.strays, effect),
			fmt.Sprintf("set %s to the bare token, with no white space, line end or quotes in the value", c.source))
	}
	if c.overrides {
		add(Warning, TokenFileOverrides, c.source+" overrides "+consulTokenVariable+", which holds another token",
			"unset "+consulFileVariable+" to use the variable, or unset "+consulTokenVariable+" to keep the file")
	}
	const ignored, export = "CONSUL_TOKEN is set, but Consul's clients do not read it: they read CONSUL_HTTP_TOKEN, and so send ", `export CONSUL_HTTP_TOKEN="$CONSUL_TOKEN"`
	if c.ignored && c.empty() {
		add(Error, TokenVariableIgnored, ignored+"no token", "run `"+export+"`")
	} else if c.ignored {
		add(Warning, TokenVariableIgnored, ignored+"another token, from "+c.source, "unset CONSUL_TOKEN; or, if it holds the right token, run `unset CONSUL_HTTP_TOKEN_FILE; "+export+"`")
	}
	if flag := fmt.Sprintf("--%s-lookup-token-file", s.system); c.lookupErr != nil {
		add(Error, BadSetting, fmt.Sprintf("%s cannot be read: %v", flag, c.lookupErr), "give "+flag+" the path of a readable file")
	}
	return findings
}

// checkToken gives the system's verdict. [checkReads] takes an anonymous token.
func checkToken(f *facts, s *side) []Finding {
	source := s.credential.source
	switch standing := s.holder.standing; {
	case s.tokenErr != nil && !s.isOther:
		return []Finding{f.failure(s, "asking about the token", s.tokenErr)}
	case standing == aclsOff:
		return []Finding{s.system.explained(Warning, consultoken.CauseACLsDisabled, "it ignores tokens, and anyone who reaches it may do anything")}
	case standing == expired:
		return s.system.one(Error, TokenExpired, fmt.Sprintf("the token in %s has expired, so %s refuses every request that carries it", source, s.system.title()),
			"put a new token in "+source+", from `nomad login` or `nomad acl token create`; for a workload identity with a ttl, set change_mode = \"restart\"")
	case standing == unknown:
		return unknownToken(f, s)
	case standing == shutOut:
		return missingToken(f, s, Error)
	case standing == valid && s.credential.empty():
		return s.system.one(Info, TokenValid, "no token is set, so the agent uses its default token, which is valid: "+s.holder.description, NoFix)
	case standing == valid:
		return s.system.one(Info, TokenValid, "the token in "+source+" is valid: "+s.holder.description, NoFix)
	}
	return nil
}

func missingToken(f *facts, s *side, level Level) []Finding {
	fix := fmt.Sprintf("put the secret ID of a %s token in %s; an administrator makes one with `%s acl token create`", s.system.title(), s.credential.source, s.system)
	switch {
	case f.env.inTask() && s.system == Consul:
		fix = "give the task a Consul identity, which sets CONSUL_HTTP_TOKEN: if it has no `consul {}`, add that; then submit the job again"
	case f.env.inTask():
		fix = "add `identity { env = true }` to the task and run the job again, which sets NOMAD_TOKEN; " + f.env.grantToTask()
	}
	return s.system.one(level, TokenMissing, fmt.Sprintf("%s is empty or not set, so %s takes requests as anonymous; a %s token does not work there",
		s.credential.source, s.system.title(), s.system.other().title()), fix)
}

func (e environment) grantToTask() string {
	return fmt.Sprintf("a task's identity may read services and its own variables; to let it read jobs, an administrator runs "+
		"`echo %s | nomad acl policy apply -namespace %s -job %s -group %s -task %s task-%.8s -`",
		word(fmt.Sprintf(`namespace %q { policy = "read" }`, e["NOMAD_NAMESPACE"])), word(e["NOMAD_NAMESPACE"]),
		word(cmp.Or(e["NOMAD_JOB_PARENT_ID"], e["NOMAD_JOB_ID"])), word(e["NOMAD_GROUP_NAME"]), word(e["NOMAD_TASK_NAME"]), word(e["NOMAD_ALLOC_ID"]))
}

func unknownToken(f *facts, s *side) []Finding {
	source, other := s.credential.source, f.side(s.system.other())
	switch {
	case s.swapped:
		fix := fmt.Sprintf("put a %s token in %s; the present one belongs in %s", s.system.title(), source, other.credential.source)
		if other.holder.standing == unknown {
			fix = fmt.Sprintf("exchange the values of %s and %s", source, other.credential.source)
		}
		return s.system.one(Error, TokenSwapped, fmt.Sprintf("%s holds a %s token, which %s does not know", source, other.system.title(), s.system.title()), fix)
	case s.isAccessor:
		show := map[System]string{Consul: "consul acl token read -id", Nomad: "nomad acl token info"}[s.system]
		return s.system.one(Error, TokenIsAccessor, source+" holds a token's accessor ID, which only names the token, in place of its secret ID",
			fmt.Sprintf("put the secret ID in %s; an administrator sees it with `%s ACCESSOR_ID`", source, show))
	case s.localTo != "":
		return Consul.one(Error, TokenLocal,
			fmt.Sprintf("the token in %s is local to datacenter %q, so the agent, which is in %q, does not know it", source, s.localTo, f.consul.datacenter()),
			fmt.Sprintf("set CONSUL_HTTP_ADDR to an agent in %q, or use a global token: one that `consul acl token create` makes without -local", s.localTo))
	}
	finding := s.system.explained(Error, consultoken.CauseTokenNotFound, "it comes from "+source)
	if lookup := map[System]string{Consul: f.options.ConsulLookupFile, Nomad: f.options.NomadLookupFile}[s.system]; lookup == "" {
		finding.Fix += fmt.Sprintf("; to learn whether the present value is an accessor ID, run doctor with --%s-lookup-token-file", s.system)
	}
	return []Finding{finding}
}

// checkReads also reports a missing token, which is an error unless anonymous requests may read something.
func checkReads(f *facts, s *side) (findings []Finding) {
	who, fix := "the token", NoFix
	switch {
	case len(s.allowed)+len(s.denied) == 0:
		return nil
	case s.holder.standing == anonymous && len(s.allowed) == 0:
		return missingToken(f, s, Error)
	case s.holder.standing == anonymous:
		who, findings = "an anonymous request", missingToken(f, s, Warning)
	}
	message := fmt.Sprintf("%s is allowed %s", who, cmp.Or(strings.Join(s.allowed, ", "), "none of the common reads"))
	if len(s.denied) > 0 {
		message += "; it is denied " + strings.Join(s.denied, ", ")
		fix = "if it needs more, add the rule to one of its policies with " + map[System]string{Consul: "`consul acl policy update`", Nomad: "`nomad acl policy apply`"}[s.system]
		if s.system == Nomad && f.env.inTask() && s.holder.accessor == "" {
			fix = f.env.grantToTask()
		}
	}
	return append(findings, s.system.found(Info, TokenReads, message, fix))
}

func checkUses(_ *facts, s *side) []Finding {
	return mapped(slices.Sorted(maps.Keys(s.uses)), func(use Use) Finding {
		if s.uses[use] == nil {
			return s.system.found(Info, UseAllowed, fmt.Sprintf("the token in %s has the permissions for use as %s", s.credential.source, use), NoFix)
		}
		why, fix := s.uses[use].Error(), "run `nomad acl policy apply consulhook-reap examples/reap/nomad-policy.hcl`, and use a token from `nomad acl token create -global -policy consulhook-reap`"
		if lacks, ok := errors.AsType[consul.LacksError](s.uses[use]); ok {
			why, fix = "it lacks "+lacks.Missing.String(), "add `"+strings.Join(mapped(lacks.Missing, consul.Permission.Rule), "`, `")+"` to one of its policies"
		}
		if s.system == Consul && use == UseReaper {
			fix = "give it the policy in examples/reap/consul-policy.hcl, which is all that it needs, and no rule that denies a node or service"
		}
		return s.system.found(Error, UseRefused, fmt.Sprintf("the token in %s cannot be used as %s: %s", s.credential.source, use, why), fix)
	})
}
