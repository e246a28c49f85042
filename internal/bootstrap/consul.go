package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

// anonymous is the secret of Consul's anonymous token. With no token at all, a
// request would use the environment's or the agent's default one.
const anonymous = "anonymous"

// session speaks to Consul with one token.
type session struct {
	client *consultoken.Client
	token  consultoken.Secret
}

func (r *run) connect(token consultoken.Secret) (*session, error) {
	config := *r.Consul
	config.Token, config.TokenFile = token.Reveal(), ""
	client, err := consultoken.NewClient(&config, 1)
	if err != nil {
		return nil, err
	}
	return &session{client, token}, nil
}

func (s *session) close() {
	if s != nil {
		s.client.Close()
	}
}

// query makes one consistent read, since a stale "not found" would cause a write.
func (s *session) query(ctx context.Context, call func(*api.Client, *api.QueryOptions) error) error {
	return s.client.Do(ctx, func(ctx context.Context, client *api.Client) error {
		return call(client, (&api.QueryOptions{Token: s.token.Reveal(), RequireConsistent: true}).WithContext(ctx))
	})
}

// find reads an object, and returns the zero value if there is none.
func find[T any](ctx context.Context, r *run, what string, read func(*api.ACL, *api.QueryOptions) (T, *api.QueryMeta, error)) (found T, err error) {
	if r.consul == nil {
		return found, nil
	}
	err = r.patiently(ctx, "Consul", temporary, func() error {
		return r.consul.query(ctx, func(client *api.Client, options *api.QueryOptions) (err error) {
			found, _, err = read(client.ACL(), options)
			return err
		})
	})
	// Consul has these words for every kind of missing object.
	if err == nil || consultoken.Classify(err) == consultoken.CauseTokenNotFound {
		return found, nil
	}
	return found, fmt.Errorf("reading %s: %w", what, explained(err))
}

// write sends a change once. After a lost reply, only a new read can tell
// whether it is still needed, and that is the next run's first step.
func (r *run) write(ctx context.Context, change Change, call func(*api.ACL, *api.WriteOptions) error) error {
	return r.apply(change, func() error {
		err := r.consul.client.Do(ctx, func(ctx context.Context, client *api.Client) error {
			return call(client.ACL(), (&api.WriteOptions{Token: r.consul.token.Reveal()}).WithContext(ctx))
		})
		if err != nil {
			return fmt.Errorf("%w\nThen run the same command again: it goes on from here", explained(err))
		}
		return nil
	})
}

// patiently repeats try for up to Wait, while its error is one that may pass.
func (r *run) patiently(ctx context.Context, server string, mayPass func(error) bool, try func() error) error {
	waiting := false
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		err := try()
		if err != nil && !mayPass(err) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	},
		backoff.WithBackOff(&backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, Multiplier: 1.5, MaxInterval: time.Second}),
		// To the library, 0 is no limit.
		backoff.WithMaxElapsedTime(max(r.Wait, 1)),
		backoff.WithNotify(func(err error, _ time.Duration) {
			if !waiting {
				r.Logger.Info("waiting for "+server, "limit", r.Wait, "error", err)
			}
			waiting = true
		}))
	if err != nil && ctx.Err() == nil && mayPass(err) {
		return fmt.Errorf("gave up after %s (--wait): %w", r.Wait, err)
	}
	return err
}

func temporary(err error) bool { return consultoken.Classify(err).Temporary() }

// unknownToken reports whether Consul itself said that it does not know the token.
func unknownToken(err error) bool {
	cause := consultoken.Classify(err)
	return cause == consultoken.CauseTokenNotFound || cause == consultoken.CauseNotBootstrapped
}

var errNoLeader = errors.New("Consul names no leader")

// explained adds the likely cause of an error from Consul, and the next step.
func explained(err error) error {
	cause := consultoken.Classify(err)
	answer, _ := errors.AsType[api.StatusError](err)
	switch {
	case errors.Is(err, context.Canceled):
		return errors.New("interrupted")
	case errors.Is(err, errNoLeader):
		cause = consultoken.CauseNoLeader
	case strings.Contains(answer.Body, "error checking JWKSURL"):
		cause = consultoken.CauseJWKSUnreachable
	case strings.Contains(answer.Body, "MaxTokenTTL"):
		return fmt.Errorf("%w; choose another --exec-token-ttl", err)
	}
	return fmt.Errorf("%w; %s", err, cause.Explain())
}

// awaitACLs waits until Consul has a leader and its ACL system answers.
func (r *run) awaitACLs(ctx context.Context) error {
	nobody, err := r.connect(consultoken.NewSecret(anonymous))
	if err != nil {
		return err
	}
	defer nobody.close()
	err = r.patiently(ctx, "Consul", temporary, func() error {
		var leader string
		// Unlike an ACL call, this one does not block while there is no leader.
		err := nobody.query(ctx, func(client *api.Client, options *api.QueryOptions) (err error) {
			leader, err = client.Status().LeaderWithQueryOptions(options)
			return err
		})
		if err == nil && leader == "" {
			return errNoLeader
		}
		if err == nil {
			_, err = nobody.self(ctx)
		}
		return err
	})
	if err == nil || unknownToken(err) || consultoken.Classify(err) == consultoken.CausePermissionDenied {
		return nil
	}
	return fmt.Errorf("checking that Consul is ready: %w", explained(err))
}

// self returns the accessor ID of the session's token.
func (s *session) self(ctx context.Context) (accessor string, err error) {
	err = s.query(ctx, func(client *api.Client, options *api.QueryOptions) error {
		token, _, err := client.ACL().TokenReadSelf(options)
		if err == nil {
			accessor = token.AccessorID
		}
		return err
	})
	return accessor, err
}
