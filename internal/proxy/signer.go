package proxy

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/widmgr"
)

const signingBatch = 8

var errSlowSigning = errors.New("Nomad's servers did not sign in time")

// hookSigner has Nomad sign an allocation's identities. It calls late if a batch
// is not signed within wait, or if signing has been failing for nomadRetry.
type hookSigner struct {
	widmgr.Signer
	wait time.Duration
	late func(last error)
	// presented came with one of Nomad's logins, and need not be signed again.
	presented atomic.Pointer[widmgr.Identity]

	// The identity manager makes one call at a time, so these need no lock.
	timer   *time.Timer
	failing bool
}

func (*hookSigner) BatchSize() int { return signingBatch }

func (s *hookSigner) Sign(ctx context.Context, req widmgr.Request) (identities []widmgr.Identity, err error) {
	if own := s.presented.Swap(nil); own != nil && time.Now().Before(own.Expiration) && slices.Contains(req.Handles, own.Handle) {
		identities = append(identities, *own)
		req.Handles = slices.DeleteFunc(slices.Clone(req.Handles), func(handle widmgr.Handle) bool { return handle == own.Handle })
	}
	if len(req.Handles) == 0 {
		return identities, nil
	}
	if s.timer == nil {
		s.timer = time.AfterFunc(s.wait, func() { s.late(errSlowSigning) })
	}
	signed, err := s.Signer.Sign(ctx, req)
	switch {
	case err == nil:
		s.timer.Stop()
		s.timer = nil
	case !s.failing:
		s.timer.Stop()
		s.timer = time.AfterFunc(nomadRetry, func() { s.late(err) })
	}
	s.failing = err != nil
	return append(identities, signed...), err
}
