package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/jwks"
	"github.com/consulhook/consulhook/internal/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

// bootstrapFlag names the method for `consulhook bootstrap`, which derives the one for exec itself.
func (m *method) bootstrapFlag() string {
	if owner := m.owner(); owner != workloadauth.DefaultNomad {
		return " --auth-method " + word(string(owner))
	}
	return ""
}

func (m *method) owner() workloadauth.Nomad {
	return workloadauth.Nomad(strings.TrimSuffix(m.name, workloadauth.ExecSuffix))
}

func (m *method) refreshKeys() string {
	return fmt.Sprintf("run `consulhook bootstrap --only keys --copy-keys%s`, and run it daily from now on; if bootstrap did not make the method, %s",
		m.bootstrapFlag(), m.edit("add the missing keys to JWTValidationPubKeys"))
}

// clientCertificateFix is for keys that Nomad serves only to callers with a certificate, which Consul never shows.
func clientCertificateFix(bootstrapFlag string) string {
	return fmt.Sprintf("Consul can show no client certificate, so either give it a copy of the keys with `consulhook bootstrap --copy-keys%s`, "+
		"or set verify_https_client = false in Nomad's tls block, or serve %s through a proxy that asks for none", bootstrapFlag, jwks.Path)
}

func wantsClientCertificate(failure string) bool {
	return strings.Contains(failure, "certificate required") || strings.Contains(failure, "tls: bad certificate")
}

func (t trust) checkKeys(ctx context.Context, m *method) []Finding {
	// The method's URL is likely down with Nomad, which is no fault of Consul's.
	if len(t.signs.keys) == 0 {
		return []Finding{Consul.notChecked("Nomad's keys could not be read", fmt.Sprintf("whether %s trusts them", m), "follow the fixes for Nomad")}
	}
	// The jobs are checked after this, and may have the same time limit.
	if deadline, limited := ctx.Deadline(); limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)*3/4)
		defer cancel()
	}
	trusted, source, err := jwks.TrustedBy(ctx, m.config)
	if err != nil {
		return []Finding{t.unfetched(m, source, err)}
	}
	return t.compareKeys(m, trusted, source)
}

func (t trust) unfetched(m *method, source string, err error) Finding {
	// Consul's servers may reach what this machine cannot.
	finding := Consul.explained(Warning, consultoken.CauseJWKSUnreachable, fmt.Sprintf("or so it seems from here, where the %s of %s gives: %v", source, m, err))
	switch {
	// The method may lack Nomad's CA too, and then the handshake ends sooner.
	case errors.Is(err, jwks.ErrClientCertificate), t.signs.guardedAt != "" && strings.HasPrefix(m.config.JWKSURL, t.signs.guardedAt+"/"):
		finding = Consul.explained(Error, consultoken.CauseJWKSUnreachable, fmt.Sprintf("the %s of %s is behind mutual TLS: %v", source, m, err))
		finding.Fix = clientCertificateFix(m.bootstrapFlag())
	case t.signs.guardedAt != "":
		finding.Fix += "; if the URL is that of a Nomad agent: " + clientCertificateFix(m.bootstrapFlag())
	}
	return finding
}

func (t trust) compareKeys(m *method, trusted jwks.Keys, source string) []Finding {
	missing, copied := t.signs.keys.Without(trusted), len(m.config.JWTValidationPubKeys) > 0
	if len(missing) == 0 {
		return nil
	}
	// Nomad lists past and future keys too, and does not say which one signs.
	some := len(missing) < len(t.signs.keys)
	if some && copied {
		return []Finding{Consul.found(Warning, StaticKeys,
			fmt.Sprintf("the copy of Nomad's keys in %s is behind: it lacks %s, so logins fail once Nomad signs with that, if it does not already", m, quoted(missing.Names())),
			m.refreshKeys())}
	}
	finding := Consul.explained(Error, consultoken.CauseJWTSignature,
		fmt.Sprintf("Nomad has the keys %s, and %s has %s from its %s", quoted(t.signs.keys.Names()), m, quoted(trusted.Names()), source))
	if some {
		finding.Level = Warning
		return []Finding{finding}
	}
	if copied {
		finding.Fix += ", or " + m.refreshKeys()
	}
	finding.Fix = "if another Nomad cluster or region uses the method, leave it, and give this one its own with `consulhook bootstrap --auth-method NAME`; otherwise " + finding.Fix
	return []Finding{finding}
}

// regionalTrust is the trust in the region that a job names, and what is wrong with it.
type regionalTrust struct {
	trust
	findings []Finding
}

// trustIn checks the auth methods against the keys of a region. Each region signs with its own.
func (c *checker) trustIn(ctx context.Context, region string) regionalTrust {
	in, _ := c.regions.get(region, func() (regionalTrust, error) {
		if region == "" || !c.nomad.answers {
			return regionalTrust{trust: c.trust}, nil
		}
		return c.readRegion(ctx, region), nil
	})
	return in
}

func (c *checker) readRegion(ctx context.Context, region string) regionalTrust {
	regions, err := c.nomad.client.Regions(ctx)
	switch known := slices.Contains(regions, region); {
	case err != nil:
	// A server takes the default name for its own region.
	case !known && region == "global":
		return regionalTrust{trust: c.trust}
	case !known:
		return regionalTrust{findings: []Finding{Job.found(Error, JobInvalid,
			fmt.Sprintf("the job names region %q, and Nomad has only %s", region, quoted(regions)), "correct the job's region, or set NOMAD_ADDR to the cluster that has it")}}
	}
	client := c.nomad.client.In(region)
	keys, err := client.Keys(ctx)
	if err != nil {
		return regionalTrust{findings: []Finding{c.nomad.failure(fmt.Sprintf("reading the keys of region %q", region), err)}}
	}
	if keys.Overlap(c.trust.signs.keys) {
		return regionalTrust{trust: c.trust}
	}
	in := regionalTrust{trust: trust{signs: signing{region: region, keys: keys, issuer: issuerOf(ctx, client)}, unseen: c.trust.unseen}}
	in.findings = []Finding{Job.notChecked("the Nomad agent is in another region",
		fmt.Sprintf("the default identities and auth method names of region %q", region), "set NOMAD_ADDR to a server of that region")}
	if c.trust.methods == nil {
		return in
	}
	in.methods = map[widmgr.Kind]*method{}
	for _, kind := range kinds {
		m := new(*c.trust.methods[kind])
		if in.methods[kind] = m; m.isJWT() {
			for _, finding := range in.checkSigner(ctx, m) {
				if finding = finding.about(fmt.Sprintf("in region %q", region)); !slices.Contains(in.findings, finding) {
					in.findings = append(in.findings, finding)
				}
			}
		}
	}
	return in
}
