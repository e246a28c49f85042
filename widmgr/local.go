package widmgr

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/nomad/api"
)

// LocalSigner signs with an RS256 key of its own, and makes the claims that a
// Nomad server would. A Consul that trusts the key takes its identities.
type LocalSigner struct {
	keyID     string
	publicKey string
	signer    jose.Signer

	mu     sync.Mutex
	allocs map[string]map[writtenHandle]declaration
}

// NewLocalSigner returns a signer that uses key, under a random key ID.
func NewLocalSigner(key *rsa.PrivateKey) (*LocalSigner, error) {
	keyID := rand.Text()
	signer, err := jose.NewSigner(
		jose.SigningKey{Algorithm: jose.RS256, Key: jose.JSONWebKey{Key: key, KeyID: keyID}},
		new(jose.SignerOptions).WithType("JWT"),
	)
	if err != nil {
		return nil, fmt.Errorf("using the signing key: %w", err)
	}
	public, err := x509.MarshalPKIXPublicKey(&key.PublicKey)
	if err != nil {
		return nil, fmt.Errorf("encoding the public key: %w", err)
	}
	return &LocalSigner{
		keyID:     keyID,
		publicKey: string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public})),
		signer:    signer,
		allocs:    map[string]map[writtenHandle]declaration{},
	}, nil
}

// KeyID returns the "kid" of the JWTs that it signs.
func (s *LocalSigner) KeyID() string { return s.keyID }

// PublicKey returns the key in PEM, as an auth method's JWTValidationPubKeys takes it.
func (s *LocalSigner) PublicKey() string { return s.publicKey }

// Admit lets the signer sign the identities that alloc declares, in place of
// those of an earlier version of it.
func (s *LocalSigner) Admit(alloc *api.Allocation) error {
	declared, err := declarations(alloc)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.allocs[alloc.ID] = declared
	return nil
}

// Sign implements [Signer].
func (s *LocalSigner) Sign(ctx context.Context, req Request) ([]Identity, error) {
	return s.SignAt(ctx, req, time.Now())
}

// SignAt is like Sign, with the given time of issue.
func (s *LocalSigner) SignAt(ctx context.Context, req Request, issued time.Time) ([]Identity, error) {
	s.mu.Lock()
	declared, known := s.allocs[req.AllocID]
	s.mu.Unlock()

	var identities []Identity
	var rejections []error
	for _, handle := range req.Handles {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		d, found := declared[writtenHandle{handle.Kind, handle.Identity, handle.Workload}]
		switch {
		case !known:
			rejections = append(rejections, &RejectionError{handle: handle, reason: "allocation not found"})
		case !found:
			rejections = append(rejections, &RejectionError{handle: handle, reason: "identity not found"})
		default:
			claims := d.claimsFor(handle, issued)
			compact, err := jwt.Signed(s.signer).Claims(claims).Serialize()
			if err != nil {
				return nil, fmt.Errorf("signing identity %q: %w", handle.Identity, err)
			}
			identities = append(identities, Identity{Handle: handle, JWT: NewJWT(compact), Expiration: claims.Expiry.Time()})
		}
	}
	return identities, errors.Join(rejections...)
}
