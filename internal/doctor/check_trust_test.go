package doctor

import (
	"crypto/ed25519"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
)

func TestKeysThatAMethodLacks(t *testing.T) {
	key := func(id string) jose.JSONWebKey {
		public, _, err := ed25519.GenerateKey(nil)
		must.NoError(t, err)
		return jose.JSONWebKey{KeyID: id, Key: public}
	}
	old, next, foreign := key("old"), key("next"), key("foreign")
	for _, c := range []struct {
		trusted      jose.JSONWebKey
		copied       bool
		active, want string
	}{
		{old, true, "old", "warning static-keys"},
		{old, true, "", "warning static-keys"},
		{old, true, "next", "warning static-keys, error jwt-signature"},
		{foreign, true, "", "error jwt-signature"},
		{old, false, "", "warning jwt-signature"},
		{old, false, "next", "error jwt-signature"},
	} {
		m := &method{name: "m", trusted: jwks.Keys{c.trusted}, signs: signing{keys: jwks.Keys{old, next}, activeKey: c.active}}
		if c.copied {
			m.config.JWTValidationPubKeys = []string{"a key"}
		}
		test.Eq(t, c.want, faults(checkKeys(nil, m)))
	}
}
