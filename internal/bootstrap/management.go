package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

const kindSecretFile = "secret file"

// takeControl finds or makes a token that may write ACLs. Its sources are, in
// order: the secret file, an earlier run's offer, the environment, and Consul.
func (r *run) takeControl(ctx context.Context) error {
	saved, err := r.store.read(r.store.path)
	missing := errors.Is(err, errNoFile)
	if err != nil && !missing {
		return err
	}
	if err := r.awaitACLs(ctx); err != nil {
		return err
	}
	r.Outputs["secret_file"], r.Outputs["management_accessor_id"] = r.store.path, ""
	if !missing {
		return r.resume(ctx, saved)
	}

	// What may explain a refusal to bootstrap.
	var doubts []error
	for _, path := range r.store.offers() {
		offer, err := r.store.read(path)
		if err != nil {
			doubts = append(doubts, fmt.Errorf("An earlier run's offer may be the secret, but: %w", err))
			continue
		}
		if err := r.use(ctx, offer.secret); unknownToken(err) {
			continue
		} else if err != nil {
			return fmt.Errorf("trying the secret in %s: %w", path, err)
		}
		return errors.Join(r.keep(offer.secret, "Consul had accepted an earlier run's offer"), r.prepareOutDir())
	}

	given, err := r.givenToken()
	if err != nil {
		return err
	}
	if given.Reveal() != "" {
		err := r.use(ctx, given)
		if err == nil {
			r.Outputs["secret_file"] = ""
			r.warn(fmt.Sprintf("the cluster is adopted through the token in the environment, which is not saved to %s: later runs need it too", r.store.path))
			return r.prepareOutDir()
		}
		if !unknownToken(err) && !errors.Is(err, errNotManagement) {
			return fmt.Errorf("trying the token in the environment: %w", err)
		}
		doubts = append(doubts, fmt.Errorf("The token in the environment does not serve: %w", err))
	}
	return r.bootstrap(ctx, errors.Join(doubts...))
}

// resume goes on with the secret that an earlier run, or the operator, saved.
func (r *run) resume(ctx context.Context, saved savedSecret) error {
	if err := r.use(ctx, saved.secret); unknownToken(err) {
		return fmt.Errorf("this Consul does not know the secret in %s, so nothing was changed.\n"+
			"It may be another cluster's: check CONSUL_HTTP_ADDR, or name another --secret-file", r.store.path)
	} else if err != nil {
		return fmt.Errorf("trying the secret in %s: %w", r.store.path, err)
	}
	if err := r.prepareOutDir(); err != nil {
		return err
	}
	var err error
	switch {
	case r.store.needsSealing(saved):
		err = r.apply(Change{Update, kindSecretFile, r.store.path, "encrypted to the recipients"}, func() error {
			return r.store.write(r.store.path, saved.secret)
		})
	case !saved.encrypted && exposed(r.store.path):
		// It may be mounted read-only, which is no reason to stop.
		if err := r.apply(Change{Update, kindSecretFile, r.store.path, "mode"}, func() error { return os.Chmod(r.store.path, 0o600) }); err != nil {
			r.warn(fmt.Sprintf("other users can read the management secret: %v", err))
		}
	}
	if err == nil {
		r.dropOffers()
	}
	return err
}

// givenToken reads the token that Consul's own client would use. A token file
// may be missing: it is often the secret file that this run is to make.
func (r *run) givenToken() (consultoken.Secret, error) {
	if r.Consul.TokenFile != "" {
		if _, err := os.Stat(r.Consul.TokenFile); !errors.Is(err, fs.ErrNotExist) {
			saved, err := r.store.read(r.Consul.TokenFile)
			return saved.secret, err
		}
	}
	if strings.TrimSpace(r.Consul.Token) == "" {
		return consultoken.Secret{}, nil
	}
	secret, err := parseSecret(r.Consul.Token)
	if err != nil {
		return secret, fmt.Errorf("CONSUL_HTTP_TOKEN %w; correct it, or unset it", err)
	}
	return secret, nil
}

var errNotManagement = errors.New(`it lacks acl = "write"; use a token that has the global-management policy`)

// use makes a secret the run's token, if Consul knows it and lets it write ACLs.
func (r *run) use(ctx context.Context, secret consultoken.Secret) error {
	candidate, err := r.connect(secret)
	if err != nil {
		return err
	}
	var token *api.ACLToken
	err = r.patiently(ctx, "Consul", temporary, func() error {
		accessor, err := candidate.self(ctx)
		if err != nil {
			return err
		}
		return candidate.query(ctx, func(client *api.Client, options *api.QueryOptions) (err error) {
			token, _, err = client.ACL().TokenRead(accessor, options)
			return err
		})
	})
	switch {
	// Consul shows a token's secret only to those who may write ACLs.
	case consultoken.Classify(err) == consultoken.CausePermissionDenied, err == nil && token.SecretID != secret.Reveal():
		err = errNotManagement
	case err != nil:
		err = explained(err)
	default:
		r.consul, r.Outputs["management_accessor_id"] = candidate, token.AccessorID
		return nil
	}
	candidate.close()
	return err
}

// bootstrap makes the one call that cannot be repeated.
func (r *run) bootstrap(ctx context.Context, doubts error) error {
	if err := errors.Join(r.prepareOutDir(), r.prepareFolder(r.store.folder())); err != nil {
		return err
	}
	bootstrapped := Change{Create, "token", "management", "bootstraps Consul's ACLs"}
	if r.DryRun {
		r.warn("with no token, a dry run cannot see into Consul: this is the plan for a cluster that was never bootstrapped")
		r.Changes = append(r.Changes, bootstrapped)
		return r.keep(consultoken.Secret{}, "")
	}
	offer, offerFile := consultoken.NewSecret(uuid.NewString()), r.store.newOfferPath()
	if err := r.store.write(offerFile, offer); err != nil {
		return err
	}
	secret, unanswered, err := r.offer(ctx, offer)
	if index := resetIndex(err); index != "" {
		_ = os.Remove(offerFile)
		if unanswered {
			doubts = errors.Join(doubts, errors.New("A request of this run may have taken effect unanswered: Consul before 1.15 chooses the secret, and tells it only once"))
		}
		return errors.Join(errors.New("Consul's ACLs are already bootstrapped, and there is no management secret to work with"), doubts,
			fmt.Errorf(resetProcedure, r.store.path, index))
	}
	if err != nil {
		return fmt.Errorf("bootstrapping Consul's ACLs: %w\nKeep %s, which Consul may have accepted, and run the same command again", explained(err), offerFile)
	}
	r.Changes = append(r.Changes, bootstrapped)
	if err := r.keep(secret, ""); err != nil {
		return fmt.Errorf("%w\nMend that and run the same command again: it takes the secret from %s, or else says how to reset the bootstrap", err, offerFile)
	}
	// The server that resolves tokens for this agent may lag behind the leader.
	return r.patiently(ctx, "Consul to replicate the token", unknownToken, func() error { return r.use(ctx, secret) })
}

// offer asks Consul to bootstrap with a secret, and returns the one that it
// chose. It also reports whether a request may have taken effect unanswered.
func (r *run) offer(ctx context.Context, offer consultoken.Secret) (chosen consultoken.Secret, unanswered bool, err error) {
	// A client hides its own token in errors.
	offerer, err := r.connect(offer)
	if err != nil {
		return chosen, false, err
	}
	defer offerer.close()
	err = r.patiently(ctx, "Consul", temporary, func() error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		var token api.ACLToken
		// An interrupt must not throw away the only reply that holds the secret.
		err := offerer.client.Do(context.WithoutCancel(ctx), func(ctx context.Context, client *api.Client) error {
			options := (&api.WriteOptions{Token: anonymous}).WithContext(ctx)
			_, err := client.Raw().Write("/v1/acl/bootstrap", api.BootstrapRequest{BootstrapSecret: offer.Reveal()}, &token, options)
			if err == nil && token.SecretID == "" {
				return errors.New("the reply holds no token")
			}
			return err
		})
		if err == nil {
			chosen = consultoken.NewSecret(token.SecretID)
			return nil
		}
		if unanswered = unanswered || temporary(err); !unanswered {
			return err
		}
		// Consul may have acted, and then only the offer itself can tell.
		_, unknown := offerer.self(ctx)
		switch {
		case unknown == nil:
			chosen = offer
			return nil
		case unknownToken(unknown):
			return err
		}
		return unknown
	})
	return chosen, unanswered, err
}

// keep saves the secret that Consul has accepted.
func (r *run) keep(secret consultoken.Secret, detail string) error {
	err := r.apply(Change{Create, kindSecretFile, r.store.path, detail}, func() error { return r.store.write(r.store.path, secret) })
	if err == nil {
		r.dropOffers()
	}
	return err
}

// dropOffers removes the offers that the secret file has made needless.
func (r *run) dropOffers() {
	for _, path := range r.store.offers() {
		if !r.store.offeredHere(path) {
			r.warn(fmt.Sprintf("%s was offered to a Consul at another address; delete it unless it is another cluster's secret", path))
		} else if !r.DryRun {
			_ = os.Remove(path)
		}
	}
}

var resetIndexInAnswer = regexp.MustCompile(`ACL bootstrap no longer allowed \(reset index: (\d+)\)`)

// resetIndex returns "" unless Consul has refused a second bootstrap.
func resetIndex(err error) string {
	answer, _ := errors.AsType[api.StatusError](err)
	if match := resetIndexInAnswer.FindStringSubmatch(answer.Body); match != nil {
		return match[1]
	}
	return ""
}

const resetProcedure = `If you have a management token, put it in %s or in CONSUL_HTTP_TOKEN. If it is lost, reset the bootstrap:
1. Find the leader: curl $CONSUL_HTTP_ADDR/v1/status/leader
2. On that server, as the user that Consul runs as: echo %s > DATA_DIR/acl-bootstrap-reset
3. Run this command again, then delete the old management token, which stays valid`
