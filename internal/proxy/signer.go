package proxy

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/widmgr"
)

const (
	// signingRetry is how long errors from Nomad's signing RPC are retried before a login falls back.
	signingRetry            = 2 * time.Second
	mostParts, smallestPart = 4, 4
)

var errSlowSigning = errors.New("Nomad's servers did not sign in time")

// hookSigner gets an allocation's identities signed as quickly as it can. It calls late
// if the first are not signed within wait, or within signingRetry of the first error.
type hookSigner struct {
	widmgr.Signer
	wait time.Duration
	late func(last error)
	// presented came with the login that started the hook, and need not be signed again.
	presented atomic.Pointer[widmgr.Identity]

	first, failed sync.Once
	timer         *time.Timer
	last          atomic.Pointer[error]
}

func (s *hookSigner) Sign(ctx context.Context, req widmgr.Request) ([]widmgr.Identity, error) {
	s.first.Do(func() {
		s.last.Store(&errSlowSigning)
		s.timer = time.AfterFunc(s.wait, func() { s.late(*s.last.Load()) })
	})
	identities, err := s.signInParts(ctx, req)
	if err == nil {
		s.failed.Do(func() {})
		s.timer.Stop()
		return identities, nil
	}
	s.last.Store(&err)
	s.failed.Do(func() { s.timer.Reset(signingRetry) })
	return identities, err
}

// signInParts makes a few calls at once, since a server signs each call's identities one by one.
func (s *hookSigner) signInParts(ctx context.Context, req widmgr.Request) (identities []widmgr.Identity, err error) {
	if own := s.presented.Swap(nil); own != nil && time.Now().Before(own.Expiration) && slices.Contains(req.Handles, own.Handle) {
		identities = append(identities, *own)
		req.Handles = slices.DeleteFunc(slices.Clone(req.Handles), func(handle widmgr.Handle) bool { return handle == own.Handle })
	}
	parts := slices.Collect(slices.Chunk(req.Handles, max(smallestPart, (len(req.Handles)+mostParts-1)/mostParts)))
	signed, errs := make([][]widmgr.Identity, len(parts)), make([]error, len(parts))
	var calls sync.WaitGroup
	for i, part := range parts {
		calls.Go(func() {
			signed[i], errs[i] = s.Signer.Sign(ctx, widmgr.Request{AllocID: req.AllocID, MinIndex: req.MinIndex, Handles: part})
		})
	}
	calls.Wait()
	return append(identities, slices.Concat(signed...)...), cmp.Or(errs...)
}
