package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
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
	return fmt.Sprintf("Consul cannot present a client certificate, so either give it a copy of the keys with `consulhook bootstrap --copy-keys%s`, "+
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
	if len(t.signs.keys.Without(trusted)) == 0 {
		return nil
	}
	return t.compareKeys(m, trusted, source, t.signs.activeKey(ctx))
}

// activeKey returns the ID of the key that signs, or "" if Nomad does not say. It tells only a management token.
func (s signing) activeKey(ctx context.Context) string {
	keys, _ := nomad.Get[[]api.RootKeyMeta](ctx, s.client, "/v1/operator/keyring/keys", api.QueryOptions{})
	for _, key := range keys {
		if key.State == api.RootKeyStateActive {
			return key.KeyID
		}
	}
	return ""
}

func (m *method) behind(missing jwks.Keys) Finding {
	return Consul.found(Warning, StaticKeys,
		fmt.Sprintf("the copy of Nomad's keys in %s is behind: it lacks %s, and refuses whatever Nomad signs with that", m, quoted(missing.Names())), m.refreshKeys())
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

// compareKeys is for a method that lacks some of Nomad's keys. Nomad lists past and future ones too.
func (t trust) compareKeys(m *method, trusted jwks.Keys, source, activeKey string) []Finding {
	missing, copied := t.signs.keys.Without(trusted), len(m.config.JWTValidationPubKeys) > 0
	refused := Consul.explained(Error, consultoken.CauseJWTSignature,
		fmt.Sprintf("Nomad has the keys %s, and %s has %s from its %s", quoted(t.signs.keys.Names()), m, quoted(trusted.Names()), source))
	if copied {
		refused.Fix += ", or " + m.refreshKeys()
	}
	lacksActive := slices.ContainsFunc(missing, func(key jose.JSONWebKey) bool { return key.KeyID == activeKey })
	switch {
	case len(missing) == len(t.signs.keys):
		refused.Fix = "if another Nomad cluster or region uses the method, leave it, and give this one its own with `consulhook bootstrap --auth-method NAME`; otherwise " + refused.Fix
	case lacksActive && copied:
		return []Finding{m.behind(missing), refused}
	case copied:
		return []Finding{m.behind(missing)}
	case !lacksActive:
		refused.Level = Warning
	}
	return []Finding{refused}
}
