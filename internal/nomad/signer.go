package nomad

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/widmgr"
)

// leaderKnownFor lets the batches of one start share a lookup of the leader.
const leaderKnownFor = time.Second

// leaderSigner signs at a fixed address, or else at whichever server leads. It takes one call at a time.
type leaderSigner struct {
	widmgr.RPCSigner
	local      *Local
	knownUntil time.Time
}

// Signer returns a signer for one allocation's identity manager. It shows Nomad's servers the node's secret.
func (l *Local) Signer(alloc *api.Allocation) widmgr.Signer {
	signer := &leaderSigner{RPCSigner: widmgr.RPCSigner{Address: l.options.RPC, Credential: l.secret}, local: l}
	if alloc.Job != nil && alloc.Job.Region != nil {
		signer.Region = *alloc.Job.Region
	}
	return signer
}

func (s *leaderSigner) Sign(ctx context.Context, req widmgr.Request) (_ []widmgr.Identity, err error) {
	if s.local.options.RPC == "" && time.Now().After(s.knownUntil) {
		if s.Address, err = getLocal[string](ctx, s.local, "/v1/status/leader", api.QueryOptions{Region: s.Region}); err != nil {
			return nil, fmt.Errorf("--nomad-rpc is not set, and Nomad did not give its leader's address: %w", err)
		}
		s.knownUntil = time.Now().Add(leaderKnownFor)
	}
	if s.local.rpcTLS != nil {
		s.TLS = s.local.rpcTLS.Client()
		s.TLS.InsecureSkipVerify = s.local.rpcSkipsVerify
	}
	if err := s.local.signing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.local.signing.Release(1)
	return s.RPCSigner.Sign(ctx, req)
}
