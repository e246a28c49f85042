package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/widmgr"
)

const signingBatch = 8

// hookSigner has Nomad sign an allocation's identities. Once that has failed for nomadRetry, or
// a batch has timed out, its errors are permanent: a start then falls back at once.
type hookSigner struct {
	proxy *Proxy
	// A signer takes one call at a time, so the health check has its own.
	nomad, probe widmgr.Signer
	// presented came with one of Nomad's logins, and need not be signed again.
	presented    atomic.Pointer[widmgr.Identity]
	failingSince time.Time
}

func (s *hookSigner) init(p *Proxy, config *hooks.HookConfig) {
	s.proxy, s.nomad, s.probe = p, config.Signer, p.options.Nomad.Signer(config.Alloc)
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
	began := time.Now()
	signed, err := s.proxy.sign(ctx, s.nomad, req)
	if ctx.Err() == nil {
		s.proxy.noteSigning(err, s.probe, req)
	}
	switch {
	case err == nil:
		s.failingSince = time.Time{}
	case s.failingSince.IsZero():
		s.failingSince = began
	}
	if err != nil && time.Since(s.failingSince) >= min(nomadRetry, s.proxy.options.nomadWait()) {
		err = consultoken.Permanent(consultoken.WithCause(consultoken.CauseSigningFailed, err))
	}
	return append(identities, signed...), err
}

func (p *Proxy) sign(ctx context.Context, signer widmgr.Signer, req widmgr.Request) ([]widmgr.Identity, error) {
	wait := p.options.nomadWait()
	ctx, cancel := context.WithTimeoutCause(ctx, wait, fmt.Errorf("Nomad's servers did not sign within %s", wait))
	defer cancel()
	return signer.Sign(ctx, req)
}

// reachedServers reports whether Nomad's servers have judged a request to sign, as this node's.
func reachedServers(err error) bool {
	_, rejected := errors.AsType[*widmgr.RejectionError](err)
	return err == nil || rejected
}
