package hooks

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/widmgr"
)

// serverLag is how long after a change a refusal may come from a Nomad server
// that has not heard of the change yet.
const serverLag = 3 * time.Second

// signedIdentities lets the token manager draw its JWTs from an identity manager.
type signedIdentities struct {
	manager *widmgr.Manager
	changed atomic.Pointer[time.Time]
}

func (s *signedIdentities) track(want []consultoken.Spec) {
	handles := make([]widmgr.Handle, len(want))
	for i, spec := range want {
		handles[i] = handleOf(spec.Key)
	}
	s.changed.Store(new(time.Now()))
	s.manager.Track(handles)
}

func (s *signedIdentities) JWT(ctx context.Context, key consultoken.Key) (redact.Secret, error) {
	identity, err := s.manager.Get(ctx, handleOf(key))
	if errors.Is(err, widmgr.ErrRefused) && time.Since(*s.changed.Load()) > serverLag {
		err = consultoken.Permanent(err)
	}
	return identity.JWT.Secret, err
}

func (s *signedIdentities) Expired(key consultoken.Key, jwt redact.Secret) {
	s.manager.Discard(handleOf(key), jwt.Reveal())
}

func handleOf(key consultoken.Key) widmgr.Handle {
	handle := widmgr.Handle{Kind: widmgr.KindTask, Identity: key.Identity, Workload: key.Workload, Name: key.Name}
	if key.Service {
		handle.Kind = widmgr.KindService
	}
	return handle
}
