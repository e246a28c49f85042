package testutil

import (
	"crypto/x509"
	"encoding/pem"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/shoenig/test/must"
)

// PublicKey returns Nomad's signing key in PEM, for a Consul that cannot fetch
// it: with MutualTLS, the JWKS too demands a client certificate.
func (n *Nomad) PublicKey(t testing.TB) string {
	t.Helper()
	var set jose.JSONWebKeySet
	_, err := n.Client.Raw().Query("/.well-known/jwks.json", &set, nil)
	must.NoError(t, err)
	must.Len(t, 1, set.Keys)
	der, err := x509.MarshalPKIXPublicKey(set.Keys[0].Key)
	must.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
}
