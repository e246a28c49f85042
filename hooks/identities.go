package hooks

import (
	"context"
	"errors"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

// signedIdentities lets a keeper draw its JWTs from an identity manager.
type signedIdentities struct{ manager *widmgr.Manager }

func (s signedIdentities) JWT(ctx context.Context, key consultoken.Key) (consultoken.Secret, error) {
	identity, err := s.manager.Get(ctx, handleOf(key))
	if errors.Is(err, widmgr.ErrRefused) {
		err = consultoken.Permanent(err)
	}
	return consultoken.NewSecret(identity.JWT.Reveal()), err
}

func (s signedIdentities) Expired(key consultoken.Key, jwt consultoken.Secret) {
	s.manager.Discard(handleOf(key), jwt.Reveal())
}

func handleOf(key consultoken.Key) widmgr.Handle {
	handle := widmgr.Handle{Kind: widmgr.KindTask, Identity: key.Identity, Workload: key.Workload, Name: key.Name}
	if key.Service {
		handle.Kind = widmgr.KindService
	}
	return handle
}
