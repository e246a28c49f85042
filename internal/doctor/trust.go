package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

var kinds = []widmgr.Kind{widmgr.KindService, widmgr.KindTask}

// trust is both sides of a login: what Nomad signs, and what Consul makes of it.
type trust struct {
	signs signing
	// names are those of the auth methods that Nomad logs in with.
	names map[widmgr.Kind]string
	// methods is nil if Consul did not show them.
	methods map[widmgr.Kind]*method
	// unseen is then why not.
	unseen Finding
}

// method is an auth method and what goes with it.
type method struct {
	name string
	// stored is nil if it does not exist.
	stored *api.ACLAuthMethod
	config workloadauth.JWTConfig
	rules  []rule
	// existing holds the roles and policies by their lower-case names, as Consul finds them.
	existing map[api.BindingRuleBindType]map[string]aclObject
	// fatal is why it refuses every login, if it does.
	fatal *Finding
}

func (m *method) String() string { return fmt.Sprintf("auth method %q", m.name) }

func (m *method) isJWT() bool { return m.stored != nil && m.stored.Type == "jwt" }

// edit says how to change a field of the method's Config. The command keeps the method's other fields.
func (m *method) edit(change string) string {
	return fmt.Sprintf("%s in the Config that `consul acl auth-method read -name %s` shows, and write it back with `consul acl auth-method update -name %[2]s -config @FILE`", change, word(m.name))
}

func methodNames(nomad *nomadSide, options Options) map[widmgr.Kind]string {
	block := cmp.Or(nomad.agent.consul(), &consulBlock{})
	return map[widmgr.Kind]string{
		widmgr.KindService: cmp.Or(options.ServiceAuthMethod, block.ServiceIdentityAuthMethod, hooks.DefaultAuthMethod),
		widmgr.KindTask:    cmp.Or(options.TaskAuthMethod, block.TaskIdentityAuthMethod, hooks.DefaultAuthMethod),
	}
}

// readTrust fills in c.trust, and returns what is wrong with the auth methods.
func (c *checker) readTrust(ctx context.Context, options Options) []Finding {
	t := &c.trust
	t.signs, t.names = c.nomad.signs, methodNames(c.nomad, options)
	t.unseen = Job.notChecked("Consul's binding rules could not be read", "what each login would get", "follow the fixes for Consul")
	if !c.consul.accepted() || c.consul.holder.standing == aclsOff {
		return nil
	}
	byName := map[string]*method{}
	for _, name := range t.names {
		byName[name] = &method{name: name}
	}
	methods := slices.SortedFunc(maps.Values(byName), func(a, b *method) int { return cmp.Compare(a.name, b.name) })
	for _, m := range methods {
		if err := c.consul.readMethod(ctx, m); err != nil {
			if Consul.denied(err) {
				t.unseen = c.consul.lacks("what each login would get", "acl:read")
				t.unseen.System = Job
			}
			return []Finding{c.consul.unchecked("the auth method and its binding rules", "acl:read", err)}
		}
	}
	t.methods = map[widmgr.Kind]*method{}
	for kind, name := range t.names {
		t.methods[kind] = byName[name]
	}
	return together(ctx, mapped(methods, func(m *method) func(context.Context) []Finding {
		return func(ctx context.Context) []Finding { return t.checkMethod(ctx, m, c.nomad) }
	})...)
}

func (c *consulSide) readMethod(ctx context.Context, m *method) (err error) {
	m.stored, err = c.client.AuthMethod(ctx, m.name)
	if err != nil || !m.isJWT() {
		return err
	}
	if m.config, err = workloadauth.ConfigOf(m.stored); err != nil {
		return err
	}
	rules, err := c.client.BindingRules(ctx, m.name)
	if err != nil {
		return err
	}
	slices.SortFunc(rules, func(a, b *api.ACLBindingRule) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	m.rules, m.existing = mapped(rules, newRule), map[api.BindingRuleBindType]map[string]aclObject{}
	for _, r := range m.rules {
		if listPaths[r.BindType] == "" {
			continue
		}
		if m.existing[r.BindType], err = c.byName(ctx, r.BindType); err != nil {
			return err
		}
	}
	return nil
}

func (t trust) missing(m *method) Finding {
	evidence := fmt.Sprintf("Nomad logs in with %q", m.name)
	if m.stored != nil {
		evidence += fmt.Sprintf(", whose type is %q where it must be \"jwt\"", m.stored.Type)
	}
	finding := Consul.explained(Error, consultoken.CauseAuthMethodMissing, evidence)
	if flag := m.bootstrapFlag(); flag != "" {
		finding.Fix += "; bootstrap needs" + flag + " for this name"
	}
	if t.signs.guardedAt != "" {
		finding.Fix += "; a URL of this Nomad agent will not work: " + clientCertificateFix(m.bootstrapFlag())
	}
	return finding
}

// checkSigner checks that the method trusts who signs. If it does not, that is fatal.
func (t trust) checkSigner(ctx context.Context, m *method) []Finding {
	findings := slices.Concat(t.checkKeys(ctx, m), t.checkIssuer(m))
	m.fatal = nil
	if index := slices.IndexFunc(findings, isError); index >= 0 {
		m.fatal = new(findings[index])
	}
	return findings
}

func (t trust) checkMethod(ctx context.Context, m *method, nomad *nomadSide) []Finding {
	if !m.isJWT() {
		m.fatal = new(t.missing(m))
		return []Finding{*m.fatal}
	}
	findings := t.checkSigner(ctx, m)
	findings = slices.Concat(findings, t.checkOtherRegions(ctx, m), t.checkAudiences(m), m.checkMappings(), m.checkTTL(nomad), m.checkRules())
	if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Level != Info }) && len(t.signs.keys) > 0 {
		findings = append(findings, Consul.found(Info, Trusted,
			fmt.Sprintf("%s trusts Nomad's keys, takes the audiences %s, and has %s", m, quoted(m.config.BoundAudiences), count(len(m.rules), "binding rule")), NoFix))
	}
	return findings
}

func (t trust) checkIssuer(m *method) []Finding {
	if m.config.BoundIssuer == "" || t.signs.issuer == nil || *t.signs.issuer == m.config.BoundIssuer {
		return nil
	}
	signed := "no issuer"
	if *t.signs.issuer != "" {
		signed = fmt.Sprintf("the issuer %q", *t.signs.issuer)
	}
	finding := Consul.explained(Error, consultoken.CauseJWTClaims, fmt.Sprintf("Nomad signs with %s, and %s demands %q", signed, m, m.config.BoundIssuer))
	finding.Fix += ": " + m.edit(fmt.Sprintf("set BoundIssuer to %q", *t.signs.issuer))
	return []Finding{finding}
}

func (t trust) checkAudiences(m *method) (findings []Finding) {
	for _, kind := range kinds {
		if identity := t.signs.defaults[kind]; identity != nil && t.methods[kind] == m {
			if finding, refused := m.refusesAudience(identity.Audience); refused {
				findings = append(findings, finding.about(fmt.Sprintf("Nomad's %s_identity", kind)))
			}
		}
	}
	// Where the defaults cannot be read, they can only be supposed to be the usual ones.
	if finding, refused := m.refusesAudience([]string{workloadauth.Audience}); refused && t.signs.defaults == nil {
		finding.Level = Warning
		findings = append(findings, finding.about("if Nomad's default identities are the usual ones"))
	}
	return findings
}

func (m *method) refusesAudience(signed []string) (Finding, bool) {
	bound := m.config.BoundAudiences
	if len(bound)+len(signed) == 0 || slices.ContainsFunc(signed, func(audience string) bool { return slices.Contains(bound, audience) }) {
		return Finding{}, false
	}
	return Consul.explained(Error, consultoken.CauseJWTAudience, fmt.Sprintf("Nomad signs for %s, and %s takes %s", quoted(signed), m, quoted(bound))), true
}

// checkTTL skips the method of `consulhook exec`, which replaces its tokens in
// time.
func (m *method) checkTTL(nomad *nomadSide) []Finding {
	block := nomad.agent.consul()
	nomadUses := block != nil && (block.ServiceIdentityAuthMethod == m.name || block.TaskIdentityAuthMethod == m.name)
	if m.stored.MaxTokenTTL == 0 || strings.HasSuffix(m.name, workloadauth.ExecSuffix) && !nomadUses {
		return nil
	}
	level := Warning
	if nomad.behindProxy {
		level = Info
	}
	// Consul's command cannot unset the field, and writing a method replaces all of it.
	const send = `printf 'X-Consul-Token: %%s' "$CONSUL_HTTP_TOKEN" | curl -fsS -H @- CONSUL_URL%s`
	curl := fmt.Sprintf(send, word("/v1/acl/auth-method/"+url.PathEscape(m.name)))
	return []Finding{Consul.found(level, MaxTokenTTL,
		fmt.Sprintf("%s has a MaxTokenTTL of %s, and unmodified Nomad never replaces a token: after that time tasks get 403s, and services can no longer be updated or removed", m, m.stored.MaxTokenTTL),
		fmt.Sprintf("unless every Nomad client uses the proxy or the hook, save the whole method with `%s -o method.json`, delete only MaxTokenTTL from that file, "+
			"and write it back with `%[1]s -X PUT --data @method.json`, which keeps its other fields, its rules and its tokens", curl))}
}

// signedClaims are all that a JWT for Consul may hold.
var signedClaims = []string{
	"nomad_namespace", "nomad_job_id", "nomad_allocation_id", "nomad_task", "nomad_service", "consul_namespace",
	"aud", "exp", "iat", "iss", "jti", "nbf", "sub",
}

func (m *method) checkMappings() (findings []Finding) {
	given := map[string]bool{}
	var mappings, unsigned []string
	for family, claims := range map[string]map[string]string{valueFamily: m.config.ClaimMappings, listFamily: m.config.ListClaimMappings} {
		for claim, name := range claims {
			variable := family + "." + name
			mappings = append(mappings, claim+" to "+variable)
			if slices.Contains(signedClaims, claimName(claim)) {
				given[variable] = true
			} else {
				unsigned = append(unsigned, claim)
			}
		}
	}
	slices.Sort(mappings)
	slices.Sort(unsigned)
	var wanting []string
	for _, r := range m.rules {
		wanting = append(wanting, slices.DeleteFunc(r.variables(), func(variable string) bool { return given[variable] })...)
	}
	sides := fmt.Sprintf("Nomad signs %s, and the method maps %s", strings.Join(signedClaims, ", "), cmp.Or(strings.Join(mappings, ", "), "nothing"))
	fix := m.edit(`map each claim that the rules use to its own name, as in "ClaimMappings": {"nomad_service": "nomad_service"},`)
	switch wanting = distinct(wanting); {
	case len(wanting) > 0:
		findings = append(findings, Consul.found(Error, ClaimMappings,
			fmt.Sprintf("the binding rules of %s use %s, which no signed claim is mapped to: %s", m, strings.Join(wanting, ", "), sides), fix))
	case len(unsigned) > 0:
		findings = append(findings, Consul.found(Warning, ClaimMappings,
			fmt.Sprintf("%s maps claims that Nomad does not sign, %s: %s", m, quoted(unsigned), sides), m.edit("correct or remove those mappings")))
	}
	return findings
}

func (m *method) checkRules() (findings []Finding) {
	if len(m.rules) == 0 {
		return []Finding{Consul.found(Error, BindingRulesMissing, fmt.Sprintf("%s has no binding rule, so it refuses every login", m),
			fmt.Sprintf("run %s and %s", createRule(workloadauth.ServiceRule(m.name)), createRule(m.owner().TaskRule(m.name))))}
	}
	first := map[string]string{}
	for _, r := range m.rules {
		effect := r.effect()
		original, repeated := first[effect]
		if !repeated {
			first[effect] = r.ID
			continue
		}
		findings = append(findings, Consul.found(Warning, BindingRuleDuplicated,
			fmt.Sprintf("binding rule %s of %s repeats rule %s (%s), so changing or deleting one leaves the other in force", r.ID, m, original, r),
			fmt.Sprintf("run `consul acl binding-rule delete -id %s`", word(r.ID))))
	}
	return findings
}

func createRule(r *api.ACLBindingRule) string {
	return fmt.Sprintf("`consul acl binding-rule create -method %s -bind-type %s -bind-name %s -selector %s`",
		word(r.AuthMethod), r.BindType, word(r.BindName), word(r.Selector))
}
