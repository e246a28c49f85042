package proxy

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/widmgr"
)

// signingRetry is how long errors from Nomad's signing RPC are retried before a login falls back.
const signingRetry = 2 * time.Second

var errSlowSigning = errors.New("Nomad's servers did not sign in time")

// timedSigner calls late if its first identities are not signed within wait,
// or within signingRetry of its first error.
type timedSigner struct {
	widmgr.Signer
	wait time.Duration
	late func(last error)

	first, failed sync.Once
	timer         *time.Timer
	last          atomic.Pointer[error]
}

func (s *timedSigner) Sign(ctx context.Context, req widmgr.Request) ([]widmgr.Identity, error) {
	s.first.Do(func() {
		s.last.Store(&errSlowSigning)
		s.timer = time.AfterFunc(s.wait, func() { s.late(*s.last.Load()) })
	})
	identities, err := s.Signer.Sign(ctx, req)
	if err == nil {
		s.failed.Do(func() {})
		s.timer.Stop()
		return identities, nil
	}
	s.last.Store(&err)
	s.failed.Do(func() { s.timer.Reset(signingRetry) })
	return identities, err
}
