package nomad

import (
	"context"
	"fmt"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/widmgr"
)

// leaderSigner signs at a fixed address, or else at whichever server leads.
type leaderSigner struct {
	widmgr.RPCSigner
	local *Local
}

// Signer returns a signer for an allocation's identities. It shows Nomad's servers the node's secret.
func (l *Local) Signer(alloc *api.Allocation) widmgr.Signer {
	signer := leaderSigner{widmgr.RPCSigner{Address: l.options.RPC, Credential: l.secret, TLS: l.rpcTLS}, l}
	if alloc.Job != nil && alloc.Job.Region != nil {
		signer.Region = *alloc.Job.Region
	}
	return signer
}

func (s leaderSigner) Sign(ctx context.Context, req widmgr.Request) (_ []widmgr.Identity, err error) {
	if s.Address == "" {
		if s.Address, err = getLocal[string](ctx, s.local, "/v1/status/leader", api.QueryOptions{Region: s.Region}); err != nil {
			return nil, fmt.Errorf("asking Nomad for its leader's RPC address, since --nomad-rpc is not set: %w", err)
		}
	}
	if err := s.local.signing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.local.signing.Release(1)
	return s.RPCSigner.Sign(ctx, req)
}
