package consultoken

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	// abandonLoginsAfter is the age at which a manager that is closing gives up on a login's
	// answer. Consul holds a request for up to 7 s during an election, and may then still act on it.
	abandonLoginsAfter = 8 * time.Second
	// clockSkew is how far Consul's clock may be ahead of this machine's.
	clockSkew = 10 * time.Second
)

// acl makes one allocation's calls to Consul's ACL endpoints.
type acl struct {
	*consulhttp.Client
	closing context.Context
}

// loginFrom logs in with the source's JWT, and tries once more where that is known to help.
func (c *acl) loginFrom(ctx context.Context, jwts JWTSource, spec Spec) (Token, error) {
	try := func() (Token, error) {
		jwt, err := jwts.JWT(ctx, spec.Key)
		if err != nil {
			return Token{}, noIdentity(err)
		}
		token, err := c.login(ctx, spec, jwt)
		if Classify(err) == CauseJWTExpired {
			jwts.Expired(spec.Key, jwt)
		}
		return token, err
	}
	token, err := try()
	switch Classify(err) {
	case CauseJWTExpired:
		return try()
	case CauseAuthMethodMissing, CauseNoBinding:
		// A server that is replaying its log may not yet know the method or its
		// rules. It answers a consistent read, with whatever result, only after that.
		if _, err := c.readSelf(ctx, Token{}, true); isTemporary(err) {
			return Token{}, err
		}
		return try()
	}
	return token, err
}

// login exchanges a JWT for a token. A request that was sent runs on after ctx
// has ended: Consul makes the token regardless, and only the reply says what to log out.
func (c *acl) login(ctx context.Context, spec Spec, jwt redact.Secret) (Token, error) {
	spec = spec.stamped(jwt)
	var sent time.Time
	var created *api.ACLToken
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) (err error) {
		ctx, abandon := context.WithTimeout(context.WithoutCancel(ctx), consulhttp.Timeout)
		defer abandon()
		sent = time.Now()
		abandonAt := sent.Add(abandonLoginsAfter)
		defer context.AfterFunc(c.closing, func() { time.AfterFunc(time.Until(abandonAt), abandon) })()
		params := &api.ACLLoginParams{AuthMethod: spec.AuthMethod, BearerToken: jwt.Reveal(), Meta: spec.Stamp.meta()}
		created, _, err = client.ACL().Login(params, (&api.WriteOptions{Partition: spec.Partition}).WithContext(ctx))
		return err
	}, jwt)
	if err != nil {
		return Token{}, WithCause(Classify(err).AtLogin(), err)
	}
	// A later logout with an empty secret would end the agent's own token.
	if created.SecretID == "" || created.AccessorID == "" {
		return Token{}, WithCause(CauseRejected, consulhttp.NewError(errors.New("the reply holds no token")))
	}
	token := Token{
		Spec:       spec,
		AccessorID: created.AccessorID,
		Secret:     redact.NewSecret(created.SecretID),
		Namespace:  created.Namespace,
		Partition:  cmp.Or(created.Partition, spec.Partition),
	}
	if created.ExpirationTime != nil {
		// Both of Consul's times are on its clock; only the difference between
		// them is valid on ours.
		token.Expires = sent.Add(created.ExpirationTime.Sub(created.CreateTime))
		token.RenewAt = renewAt(sent, token.Expires, rand.Float64())
	}
	return token, nil
}

// renewAt is from 50% to 60% through a token's life, as jitter goes from 0 to 1.
func renewAt(issued, expires time.Time, jitter float64) time.Time {
	return issued.Add(time.Duration(float64(expires.Sub(issued)) * (0.5 + 0.1*jitter)))
}

func (c *acl) readSelf(ctx context.Context, token Token, consistent bool) (self *api.ACLToken, err error) {
	err = c.Do(ctx, func(ctx context.Context, client *api.Client) (err error) {
		options := &api.QueryOptions{
			Token:             token.Secret.Reveal(),
			Namespace:         token.Namespace,
			Partition:         token.Partition,
			AllowStale:        !consistent,
			RequireConsistent: consistent,
		}
		self, _, err = client.ACL().TokenReadSelf(options.WithContext(ctx))
		return err
	}, token.Secret)
	return self, err
}

// verify returns the token of a secret that Nomad holds, if Consul says that a login for this spec gave it.
func (c *acl) verify(ctx context.Context, spec Spec, secret redact.Secret) (Token, error) {
	token := Token{Spec: spec, Secret: secret, Partition: spec.Partition}
	self, err := c.readSelf(ctx, token, true)
	if err != nil {
		return token, err
	}
	// Unmodified Nomad's stamp has no allocation, and before 2.0.5 no node.
	stamp, _ := ParseStamp(self.Description)
	if self.SecretID != secret.Reveal() || self.AuthMethod != spec.AuthMethod || stamp.RequestedBy != spec.RequestedBy() ||
		cmp.Or(stamp.AllocID, spec.Stamp.AllocID) != spec.Stamp.AllocID || cmp.Or(stamp.NodeID, spec.Stamp.NodeID) != spec.Stamp.NodeID {
		return token, WithCause(CauseRejected, fmt.Errorf("token %s did not come from a login of this workload", self.AccessorID))
	}
	token.AccessorID, token.Namespace = self.AccessorID, self.Namespace
	if self.ExpirationTime != nil {
		// Only Consul's clock has timed this token. An expiry that came sooner than expected would look like a deletion.
		token.Expires = self.ExpirationTime.Add(-clockSkew)
		token.RenewAt = renewAt(self.CreateTime, token.Expires, rand.Float64())
	}
	return token, nil
}

// gone reports whether the token no longer exists. A stale read keeps load off
// the leader while all is well, but only a consistent read proves that a token
// is gone.
func (c *acl) gone(ctx context.Context, token Token) (bool, error) {
	_, err := c.readSelf(ctx, token, false)
	if Classify(err) == CauseTokenNotFound {
		_, err = c.readSelf(ctx, token, true)
	}
	if Classify(err) == CauseTokenNotFound {
		return true, nil
	}
	return false, err
}

// logout returns nil once Consul says that the token is gone. A server that is
// replaying its log reports valid tokens as unknown, but a consistent read
// waits for it.
func (c *acl) logout(ctx context.Context, token Token) error {
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) error {
		options := &api.WriteOptions{Token: token.Secret.Reveal(), Namespace: token.Namespace, Partition: token.Partition}
		_, err := client.ACL().Logout(options.WithContext(ctx))
		return err
	}, token.Secret)
	if Classify(err) != CauseTokenNotFound {
		return err
	}
	switch _, readErr := c.readSelf(ctx, token, true); {
	case readErr == nil:
		return notReplicated(err)
	case Classify(readErr) != CauseTokenNotFound:
		return readErr
	}
	return nil
}

// notReplicated reclassifies a "not found" about a token that is known to exist.
func notReplicated(err error) error {
	if Classify(err) == CauseTokenNotFound {
		return WithCause(CauseNotReplicated, err)
	}
	return err
}
