package doctor

import (
	"context"
	"fmt"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/jwks"
)

func (t trust) checkKeys(ctx context.Context, m *method) []Finding {
	// The method's URL is likely down with Nomad, which is no fault of Consul's.
	if len(t.signs.keys) == 0 {
		return []Finding{Consul.found(Info, NotChecked,
			fmt.Sprintf("not checked, as Nomad's keys could not be read: whether %s trusts them", m), "follow the fixes for Nomad, and run doctor again")}
	}
	trusted, source, err := jwks.TrustedBy(ctx, m.config)
	if err != nil {
		// Consul's servers may reach what this machine cannot.
		return []Finding{Consul.explained(Warning, consultoken.CauseJWKSUnreachable,
			fmt.Sprintf("or so it seems from here, where the %s of %s gives: %v", source, m, err))}
	}
	missing := t.signs.keys.Without(trusted)
	switch {
	case len(missing) > 0:
		// Nomad lists past and future keys too, and does not say which one signs.
		level := Warning
		if len(missing) == len(t.signs.keys) {
			level = Error
		}
		return []Finding{Consul.explained(level, consultoken.CauseJWTSignature, fmt.Sprintf("Nomad has the keys %s, and %s has %s from its %s",
			quoted(t.signs.keys.Names()), m, quoted(trusted.Names()), source))}
	case len(m.config.JWTValidationPubKeys) > 0:
		return []Finding{Consul.found(Warning, StaticKeys,
			fmt.Sprintf("%s holds a copy of Nomad's keys, so logins will fail once Nomad rotates them, by default every 30 days", m),
			m.edit("replace JWTValidationPubKeys by a JWKSURL that ends in /.well-known/jwks.json"))}
	}
	return nil
}
