package proxy

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"golang.org/x/sync/singleflight"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

// keysFreshFor is how soon the proxy stops trusting a key that Nomad has removed.
const keysFreshFor = time.Minute

var errNotSigned = errors.New("none of Nomad's keys has signed the JWT")

// keyring holds Nomad's public keys.
type keyring struct {
	fetch    func(context.Context) (jwks.Keys, error)
	wait     time.Duration
	fetching singleflight.Group
	latest   atomic.Pointer[fetchedKeys]
}

type fetchedKeys struct {
	jwks.Keys
	at time.Time
}

// verify returns nil if Nomad signed the JWT, [errNotSigned] if not, and another error if it cannot tell.
func (k *keyring) verify(ctx context.Context, jwt string) error {
	signed, err := jose.ParseSignedCompact(jwt, []jose.SignatureAlgorithm{jose.RS256, jose.EdDSA})
	if err != nil {
		return errNotSigned
	}
	known := func() bool {
		keys := k.latest.Load()
		return keys != nil && time.Since(keys.at) < keysFreshFor && slices.ContainsFunc(keys.Keys, func(key jose.JSONWebKey) bool {
			_, err := signed.Verify(key)
			return err == nil
		})
	}
	if known() {
		return nil
	}
	if _, err, _ := k.fetching.Do("", func() (any, error) { return nil, k.refresh(ctx) }); err != nil {
		return err
	}
	if !known() {
		return errNotSigned
	}
	return nil
}

func (k *keyring) refresh(ctx context.Context) error {
	// Other logins wait for this fetch too.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), k.wait)
	defer cancel()
	var keys jwks.Keys
	err := askNomad(ctx, func() (err error) {
		keys, err = k.fetch(ctx)
		return err
	})
	if err == nil && len(keys) == 0 {
		err = errors.New("Nomad lists no signing key")
	}
	if err == nil {
		k.latest.Store(&fetchedKeys{keys, time.Now()})
	}
	return err
}

// inDate reports whether a JWT is surely valid now. One without an expiry is not:
// how long that lasts is Consul's to say.
func inDate(claims widmgr.Claims, now time.Time) bool {
	return now.Before(claims.Expiry.Time()) && !now.Before(claims.NotBefore.Time())
}
