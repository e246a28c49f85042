package testutil

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/widmgr"
)

// One key serves all mock signers, because making one is slow.
var signingKey = sync.OnceValues(func() (*rsa.PrivateKey, error) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return nil, err
	}
	// go-jose fills a cache as it first signs. Two fake-time tests that do so at once crash Go's runtime.
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)
	if err == nil {
		var claims widmgr.Claims
		claims.Subject, claims.Audience, claims.Expiry = "a", jwt.Audience{"a", "b"}, jwt.NewNumericDate(time.Now())
		_, err = jwt.Signed(signer).Claims(claims).Serialize()
	}
	return key, err
})

// MockSigner stands in for Nomad's servers. Its JWTs are real, so a Consul that
// trusts its PublicKey takes them. It records its calls, and fails on demand.
type MockSigner struct {
	*widmgr.LocalSigner

	mu       sync.Mutex
	requests []widmgr.Request
	jwts     []string
	err      error
	expired  int
}

// NewMockSigner returns a signer that knows the given allocations. Admit adds more.
func NewMockSigner(t testing.TB, allocs ...*api.Allocation) *MockSigner {
	t.Helper()
	key, err := signingKey()
	must.NoError(t, err)
	local, err := widmgr.NewLocalSigner(key)
	must.NoError(t, err)
	for _, alloc := range allocs {
		must.NoError(t, local.Admit(alloc))
	}
	return &MockSigner{LocalSigner: local}
}

// Sign implements [widmgr.Signer].
func (s *MockSigner) Sign(ctx context.Context, req widmgr.Request) ([]widmgr.Identity, error) {
	s.mu.Lock()
	s.requests = append(s.requests, req)
	err, age := s.err, time.Duration(0)
	if s.expired > 0 {
		s.expired--
		age = 48 * time.Hour
	}
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	identities, err := s.SignAt(ctx, req, time.Now().Add(-age))

	s.mu.Lock()
	defer s.mu.Unlock()
	for i, identity := range identities {
		if !identity.Expiration.IsZero() {
			identities[i].Expiration = identity.Expiration.Add(age)
		}
		s.jwts = append(s.jwts, identity.JWT.Reveal())
	}
	return identities, err
}

// Fail makes Sign return err, until it is called with nil.
func (s *MockSigner) Fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
}

// SignExpired makes the next batches hold JWTs that have expired, though their
// Expiration says that they have not.
func (s *MockSigner) SignExpired(batches int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expired = batches
}

// Requests returns the calls so far.
func (s *MockSigner) Requests() []widmgr.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// JWTs returns every JWT that it has signed.
func (s *MockSigner) JWTs() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.jwts)
}
