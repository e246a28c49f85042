package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

func checkMethod(f *facts, m *method) []Finding {
	if !m.isJWT() {
		return checkSigner(f, m)
	}
	findings := methodChecks.run(f, m)
	if len(m.signs.keys) == 0 || slices.ContainsFunc(findings, func(finding Finding) bool { return finding.Level != Info }) {
		return findings
	}
	return append(findings, Consul.found(Info, Trusted,
		fmt.Sprintf("%s trusts Nomad's keys, takes the audiences %s, and has %s", m, quoted(m.config.BoundAudiences), count(len(m.rules), "binding rule")), NoFix))
}

// checkSigner checks that the method exists and trusts who signs. After an error here, it refuses every login.
func checkSigner(f *facts, m *method) []Finding {
	if m.isJWT() {
		return slices.Concat(checkKeys(f, m), checkIssuer(f, m))
	}
	evidence := fmt.Sprintf("Nomad logs in with %q", m.name)
	if m.stored != nil {
		evidence += fmt.Sprintf(", whose type is %q where it must be \"jwt\"", m.stored.Type)
	}
	finding := Consul.explained(Error, consultoken.CauseAuthMethodMissing, evidence)
	if flag := bootstrapFlag(m.name); flag != "" {
		finding.Fix += "; bootstrap needs" + flag + " for this name"
	}
	if m.signs.guardedAt != "" {
		finding.Fix += "; a URL of this Nomad agent will not work: " + clientCertificateFix(bootstrapFlag(m.name))
	}
	return []Finding{finding}
}

// edit says how to change a field of the method's Config. The command keeps the method's other fields.
func (m *method) edit(change string) string {
	return fmt.Sprintf("%s in the Config that `consul acl auth-method read -name %s` shows, and write it back with `consul acl auth-method update -name %[2]s -config @FILE`", change, word(m.name))
}

func ownerOf(method string) workloadauth.Nomad {
	return workloadauth.Nomad(strings.TrimSuffix(method, workloadauth.ExecSuffix))
}

// bootstrapFlag names the method for `consulhook bootstrap`, which derives the one for exec itself.
func bootstrapFlag(method string) string {
	if owner := ownerOf(method); owner != workloadauth.DefaultNomad {
		return " --auth-method " + word(string(owner))
	}
	return ""
}

func (m *method) copiesKeys() bool { return len(m.config.JWTValidationPubKeys) > 0 }

func (m *method) refreshKeys() string {
	return fmt.Sprintf("run `consulhook bootstrap --only keys --copy-keys%s`, and see that it runs daily; if bootstrap did not make the method, %s",
		bootstrapFlag(m.name), m.edit("add the missing keys to JWTValidationPubKeys"))
}

func (m *method) behind(missing jwks.Keys) Finding {
	return Consul.found(Warning, StaticKeys,
		fmt.Sprintf("the copy of Nomad's keys in %s is behind: it lacks %s, and refuses whatever Nomad signs with that", m, quoted(missing.Names())), m.refreshKeys())
}

// clientCertificateFix is for keys that Nomad serves only to callers with a certificate, which Consul never shows.
func clientCertificateFix(flag string) string {
	return fmt.Sprintf("Consul cannot present a client certificate, so either give it a copy of the keys with `consulhook bootstrap --copy-keys%s`, "+
		"or set verify_https_client = false in Nomad's tls block, or serve %s through a proxy that asks for none", flag, jwks.Path)
}

// checkKeys compares the keys that the method trusts with Nomad's, which include past and future ones.
func checkKeys(_ *facts, m *method) []Finding {
	missing := m.signs.keys.Without(m.trusted)
	switch {
	case len(m.signs.keys) == 0:
		return []Finding{Consul.notChecked("Nomad's keys could not be read", fmt.Sprintf("whether %s trusts them", m), "follow the fixes for Nomad")}
	case m.fetchErr != nil:
		return []Finding{m.unfetched()}
	case len(missing) == 0:
		return nil
	}
	refused := Consul.explained(Error, consultoken.CauseJWTSignature,
		fmt.Sprintf("Nomad has the keys %s, and %s has %s from its %s", quoted(m.signs.keys.Names()), m, quoted(m.trusted.Names()), m.source))
	if m.copiesKeys() {
		refused.Fix += ", or " + m.refreshKeys()
	}
	switch lacksActive := slices.ContainsFunc(missing, func(key jose.JSONWebKey) bool { return key.KeyID == m.signs.activeKey }); {
	case len(missing) == len(m.signs.keys):
		refused.Fix = "if another Nomad cluster or region uses the method, leave it, and give this one its own with `consulhook bootstrap --auth-method NAME`; otherwise " + refused.Fix
	case lacksActive && m.copiesKeys():
		return []Finding{m.behind(missing), refused}
	case m.copiesKeys():
		return []Finding{m.behind(missing)}
	case !lacksActive:
		refused.Level = Warning
	}
	return []Finding{refused}
}

func (m *method) unfetched() Finding {
	guarded := m.signs.guardedAt != ""
	// The method may lack Nomad's CA too, and then the handshake ends sooner.
	if errors.Is(m.fetchErr, jwks.ErrClientCertificate) || guarded && strings.HasPrefix(m.config.JWKSURL, m.signs.guardedAt+"/") {
		finding := Consul.explained(Error, consultoken.CauseJWKSUnreachable, fmt.Sprintf("the %s of %s is behind mutual TLS: %v", m.source, m, m.fetchErr))
		finding.Fix = clientCertificateFix(bootstrapFlag(m.name))
		return finding
	}
	// Consul's servers may reach what this machine cannot, but a certificate has expired for everyone.
	finding := Consul.explained(errorIf(hasExpired(m.fetchErr)), consultoken.CauseJWKSUnreachable,
		fmt.Sprintf("or so it seems from here, where the %s of %s gives: %v", m.source, m, m.fetchErr))
	if guarded {
		finding.Fix += "; if the URL is that of a Nomad agent: " + clientCertificateFix(bootstrapFlag(m.name))
	}
	return finding
}

// checkOtherRegions looks at the regions that a copy of the keys serves too.
func checkOtherRegions(f *facts, m *method) (findings []Finding) {
	for _, region := range slices.Sorted(maps.Keys(f.nomad.keysIn)) {
		switch keys := f.nomad.keysIn[region]; {
		case !m.copiesKeys() || keys.Overlap(m.signs.keys) || len(keys.Without(m.trusted)) == 0:
		case keys.Overlap(m.trusted):
			findings = append(findings, m.behind(keys.Without(m.trusted)).about(fmt.Sprintf("in region %q", region)))
		default:
			findings = append(findings, Consul.notChecked(fmt.Sprintf("%s has none of its keys", m), fmt.Sprintf("whether region %q logs in elsewhere", region), "run doctor against an agent of that region"))
		}
	}
	return findings
}

func checkIssuer(_ *facts, m *method) []Finding {
	if m.config.BoundIssuer == "" || m.signs.issuer == nil || *m.signs.issuer == m.config.BoundIssuer {
		return nil
	}
	signed := "no issuer"
	if *m.signs.issuer != "" {
		signed = fmt.Sprintf("the issuer %q", *m.signs.issuer)
	}
	return []Finding{Consul.explained(Error, consultoken.CauseJWTClaims, fmt.Sprintf("Nomad signs with %s, and %s demands %q", signed, m, m.config.BoundIssuer)).
		andFix(": " + m.edit(fmt.Sprintf("set BoundIssuer to %q", *m.signs.issuer)))}
}

func checkAudiences(f *facts, m *method) (findings []Finding) {
	if m.signs.defaults == nil {
		return about("if Nomad's default identities are the usual ones", m.refusesAudience(Warning, []string{workloadauth.Audience}))
	}
	for _, kind := range kinds {
		if identity := m.signs.defaults[kind]; identity != nil && f.trust.methods[kind] == m {
			findings = append(findings, about(fmt.Sprintf("Nomad's %s_identity", kind), m.refusesAudience(Error, identity.Audience))...)
		}
	}
	return findings
}

func (m *method) refusesAudience(level Level, signed []string) []Finding {
	bound := m.config.BoundAudiences
	if len(bound)+len(signed) == 0 || slices.ContainsFunc(signed, func(audience string) bool { return slices.Contains(bound, audience) }) {
		return nil
	}
	return []Finding{Consul.explained(level, consultoken.CauseJWTAudience, fmt.Sprintf("Nomad signs for %s, and %s takes %s", quoted(signed), m, quoted(bound)))}
}

// signedClaims are all that a JWT for Consul may hold, besides its namespace's extra claims.
var signedClaims = []string{
	"nomad_namespace", "nomad_job_id", "nomad_allocation_id", "nomad_task", "nomad_service", "consul_namespace",
	"aud", "exp", "iat", "iss", "jti", "nbf", "sub",
}

func checkMappings(_ *facts, m *method) []Finding {
	given := map[string]bool{}
	var mappings, unsigned, wanting []string
	for family, claims := range map[string]map[string]string{bindingrule.ValueFamily: m.config.ClaimMappings, bindingrule.ListFamily: m.config.ListClaimMappings} {
		for claim, name := range claims {
			variable := family + "." + name
			mappings = append(mappings, claim+" to "+variable)
			if slices.Contains(signedClaims, bindingrule.ClaimName(claim)) || bindingrule.IsExtraClaim(claim) {
				given[variable] = true
			} else {
				unsigned = append(unsigned, claim)
			}
		}
	}
	for _, r := range m.rules {
		wanting = append(wanting, where(r.Variables(), func(variable string) bool { return !given[variable] })...)
	}
	sides := fmt.Sprintf("Nomad signs %s, and the method maps %s", strings.Join(signedClaims, ", "), cmp.Or(strings.Join(distinct(mappings), ", "), "nothing"))
	switch {
	case len(wanting) > 0:
		return Consul.one(Error, ClaimMappings, fmt.Sprintf("the binding rules of %s use %s, which no signed claim is mapped to: %s", m, strings.Join(distinct(wanting), ", "), sides),
			m.edit(`map each claim that the rules use to its own name, as in "ClaimMappings": {"nomad_service": "nomad_service"},`))
	case len(unsigned) > 0:
		return Consul.one(Warning, ClaimMappings, fmt.Sprintf("%s maps claims that Nomad does not sign, %s: %s", m, quoted(distinct(unsigned)), sides), m.edit("correct or remove those mappings"))
	}
	return nil
}

func checkRules(_ *facts, m *method) (findings []Finding) {
	if len(m.rules) == 0 {
		return Consul.one(Error, BindingRulesMissing, fmt.Sprintf("%s has no binding rule, so it refuses every login", m),
			fmt.Sprintf("run %s and %s", createRule(workloadauth.ServiceRule(m.name)), createRule(ownerOf(m.name).TaskRule(m.name))))
	}
	alike := groupBy(m.rules, bindingrule.Rule.Effect)
	for _, r := range m.rules {
		if original := alike[r.Effect()][0]; original.ID != r.ID {
			findings = append(findings, Consul.found(Warning, BindingRuleDuplicated,
				fmt.Sprintf("binding rule %s of %s repeats rule %s (%s), so changing or deleting one leaves the other in force", r.ID, m, original.ID, r),
				fmt.Sprintf("run `consul acl binding-rule delete -id %s`", word(r.ID))))
		}
	}
	return findings
}

func checkDefaultIdentities(f *facts) (findings []Finding) {
	switch agent := f.nomad.agent; {
	case agent.consul().Name == "":
		return nil
	case f.trust.signs.defaults == nil:
		return []Finding{Nomad.notChecked(fmt.Sprintf("the agent is not a server of region %q", f.trust.signs.region), "the default identities", "set NOMAD_ADDR to such a server's address")}
	case !agent.Client.Enabled:
		findings = append(findings, Nomad.notChecked("the agent is not a client", "the clients' Consul address, timeout and auth method names", "run doctor on a client, against its agent"))
	}
	for _, kind := range where(kinds, f.trust.signs.lacksDefault) {
		findings = append(findings, Nomad.found(Warning, NoDefaultIdentity,
			fmt.Sprintf("the server has no %s_identity, so a %[1]s gets a Consul token of its own only if its job gives it an identity", kind), addDefaultIdentity(kind)))
	}
	return findings
}

func addDefaultIdentity(kind widmgr.Kind) string {
	return fmt.Sprintf(`add a %s_identity block with aud = ["consul.io"] and ttl = "1h" to the consul block of every Nomad server, and restart them`, kind)
}
