package consultoken

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"
)

// obtainAll logs in for every spec, retrying what may pass. It stops at the
// first failure that will not, and returns the tokens that it has either way.
func (k *Keeper) obtainAll(ctx context.Context, specs []Spec) ([]Token, error) {
	tokens := make([]Token, len(specs))
	group, ctx := errgroup.WithContext(ctx)
	for i, spec := range specs {
		group.Go(func() (err error) {
			tokens[i], err = k.obtain(ctx, spec, retry)
			return err
		})
	}
	err := group.Wait()
	return obtained(tokens), err
}

// obtainEach tries every spec once, whatever becomes of the others.
func (k *Keeper) obtainEach(ctx context.Context, specs []Spec) ([]Token, []error) {
	once := func(_ context.Context, try func() error) error { return try() }
	tokens, errs := make([]Token, len(specs)), make([]error, len(specs))
	var running sync.WaitGroup
	for i, spec := range specs {
		running.Go(func() { tokens[i], errs[i] = k.obtain(ctx, spec, once) })
	}
	running.Wait()
	return obtained(tokens), errs
}

func obtained(attempts []Token) (tokens []Token) {
	for _, token := range attempts {
		if token.AccessorID != "" {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

// obtain returns a token that is on disk and readable. On any other outcome,
// the token that it may have made is owed.
func (k *Keeper) obtain(ctx context.Context, spec Spec, attempt func(context.Context, func() error) error) (Token, error) {
	fail := func(err error) (Token, error) {
		return Token{}, &LoginError{Key: spec.Key, AuthMethod: spec.AuthMethod, Err: err}
	}
	client, err := k.manager.client(spec.Cluster)
	if err != nil {
		return fail(err)
	}
	var token Token
	err = attempt(ctx, func() (err error) {
		token, err = k.exchange(ctx, client, spec)
		switch Classify(err) {
		case CauseJWTExpired:
			token, err = k.exchange(ctx, client, spec)
		case CauseAuthMethodMissing, CauseNoBinding:
			// A server that is replaying its log has yet to hear of the method or its rules.
			if err = client.awaitReplay(ctx); err == nil {
				token, err = k.exchange(ctx, client, spec)
			}
		}
		if err != nil && ctx.Err() == nil {
			k.log.Debug("login failed", "workload", spec.Key, "error", err)
		}
		return err
	})
	if err != nil {
		return fail(err)
	}
	// The disk syncs while Consul answers the read.
	recorded := k.manager.update(k.allocID, func(a *account) []change { return []change{a.hold(token)} })
	if err := errors.Join(client.awaitReadable(ctx, token), recorded.wait()); err != nil {
		k.manager.owe(k.allocID, token)
		return fail(err)
	}
	k.log.Debug("logged in", "workload", spec.Key, "accessor_id", token.AccessorID)
	return token, nil
}

func (k *Keeper) exchange(ctx context.Context, client *Client, spec Spec) (Token, error) {
	jwt, err := k.jwts.JWT(ctx, spec.Key)
	if err != nil {
		return Token{}, fmt.Errorf("getting its identity: %w", err)
	}
	token, err := k.manager.login(ctx, k.allocID, client, spec, jwt)
	if Classify(err) == CauseJWTExpired {
		k.jwts.Expired(spec.Key, jwt)
	}
	return token, err
}

// login returns when ctx ends, but lets a request that was sent run on: Consul
// makes the token regardless, and only the reply can tell us what to log out.
func (m *Manager) login(ctx context.Context, allocID string, client *Client, spec Spec, jwt Secret) (Token, error) {
	if err := client.reserve(ctx); err != nil {
		return Token{}, err
	}
	count := func(delta int) {
		m.update(allocID, func(a *account) []change { a.logins += delta; return nil })
	}
	type reply struct {
		token Token
		err   error
	}
	replies := make(chan reply)
	count(+1)
	m.background.Go(func() {
		defer count(-1)
		token, err := client.login(m.ctx, spec, jwt)
		select {
		case replies <- reply{token, err}:
		case <-ctx.Done():
			if err == nil {
				m.owe(allocID, token)
			}
		}
	})
	select {
	case r := <-replies:
		return r.token, r.err
	case <-ctx.Done():
		return Token{}, classified(context.Cause(ctx))
	}
}
