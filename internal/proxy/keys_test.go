package proxy

import (
	"context"
	"crypto/ed25519"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
)

func newKeyAndJWT(t *testing.T) (jose.JSONWebKey, string) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	must.NoError(t, err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.EdDSA, Key: private}, nil)
	must.NoError(t, err)
	signed, err := jwt.Signed(signer).Claims(jwt.Claims{Subject: "web"}).Serialize()
	must.NoError(t, err)
	return jose.JSONWebKey{Key: public}, signed
}

func TestTheKeyringFollowsARotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		oldKey, oldJWT := newKeyAndJWT(t)
		newKey, newJWT := newKeyAndJWT(t)
		published, fetches := jwks.Keys{oldKey}, 0
		var outage error
		keys := &keyring{wait: time.Second, fetch: func(context.Context) (jwks.Keys, error) {
			fetches++
			return published, outage
		}}
		must.NoError(t, keys.verify(t.Context(), oldJWT))
		must.NoError(t, keys.verify(t.Context(), oldJWT))
		must.Eq(t, 1, fetches)
		must.ErrorIs(t, keys.verify(t.Context(), newJWT), errNotSigned)

		published = jwks.Keys{oldKey, newKey}
		must.NoError(t, keys.verify(t.Context(), newJWT))

		published = jwks.Keys{newKey}
		time.Sleep(keysFreshFor)
		must.ErrorIs(t, keys.verify(t.Context(), oldJWT), errNotSigned)

		outage = errors.New("Nomad is down")
		time.Sleep(keysFreshFor)
		must.ErrorIs(t, keys.verify(t.Context(), newJWT), outage)
	})
}
