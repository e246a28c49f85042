package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/secretfile"
)

// takeControl finds or makes a token that may write ACLs. Its sources are, in
// order: the secret file, a secret that an earlier run offered to Consul, the
// environment, and a new bootstrap.
func (r *run) takeControl(ctx context.Context) error {
	saved, err := r.store.Read(r.store.Path)
	missing, rotates := errors.Is(err, secretfile.ErrNoFile), slices.Contains(r.Rotate, managementToken)
	switch {
	case err != nil && !missing:
		return err
	case rotates && missing:
		return fmt.Errorf("--rotate management replaces the token in the secret file, and there is no %s; put the present token's secret there first", r.store.Path)
	case rotates && saved.Encrypted && len(r.Recipients) == 0:
		return errors.New("the secret file is encrypted, so --rotate management needs each --recipient of the new secret")
	}
	if err := r.awaitConsul(ctx); err != nil {
		return err
	}
	r.Outputs["secret_file"], r.Outputs["management_accessor_id"] = r.store.Path, ""
	if !missing {
		return r.resume(ctx, saved)
	}
	// doubts may explain why there is no token to work with.
	var doubts error
	for _, path := range r.store.Offers() {
		if offer, err := r.store.Read(path); err != nil {
			doubts = errors.Join(doubts, fmt.Errorf("An earlier run saved a secret that Consul may have accepted. Checking it failed: %w", err))
		} else if err := r.use(ctx, offer.Secret); err == nil {
			return r.keep("Consul had accepted an earlier run's secret", func() error { return r.store.Write(r.store.Path, offer.Secret) })
		} else if !unknownToken(err) {
			return fmt.Errorf("trying the secret in %s: %w", path, err)
		}
	}
	if err := r.useEnvironment(ctx); unknownToken(err) || errors.Is(err, errNotManagement) {
		doubts = errors.Join(doubts, err)
	} else if err != nil || r.admin != nil {
		return err
	}
	const next = "Give a token that has acl:write, in --secret-file or in CONSUL_HTTP_TOKEN"
	switch {
	case r.primary != "":
		return errors.Join(fmt.Errorf("this is a secondary datacenter, whose ACLs are those of the primary, %s. Run bootstrap there first.\n%s", r.primary, next), doubts)
	case !r.setsUpAll() || len(r.Rotate)+len(r.Retire) > 0:
		return errors.Join(errors.New("--only, --rotate and --retire do not bootstrap Consul, and there is no token to work with.\n"+next), doubts)
	}
	return r.bootstrap(ctx, doubts)
}

// unknownToken reports whether Consul itself said that it does not know the token.
func unknownToken(err error) bool {
	cause := consultoken.Classify(err)
	return cause == consultoken.CauseTokenNotFound || cause == consultoken.CauseNotBootstrapped
}

// awaitConsul waits until Consul has a leader and its ACL system answers. It learns
// whether the agent is in a secondary datacenter, and refuses one where no workload could log in.
func (r *run) awaitConsul(ctx context.Context) error {
	_, err := r.anonymous.Leader(ctx)
	if err == nil {
		_, err = r.anonymous.Self(ctx)
	}
	if err != nil && !unknownToken(err) && consultoken.Classify(err) != consultoken.CausePermissionDenied {
		return r.anonymous.Explain("checking that Consul is ready", "", err)
	}
	replication, err := consul.Get[api.ACLReplicationStatus](ctx, r.anonymous, "/v1/acl/replication")
	if err != nil || !replication.Enabled {
		return r.anonymous.Explain("asking whether this datacenter is the primary", "", err)
	}
	r.primary = replication.SourceDatacenter
	if replication.ReplicationType != "policies" {
		return nil
	}
	fault := fmt.Sprintf("no workload can log in to this secondary datacenter, as token replication is off; %s", consultoken.CauseNoReplication.Explain())
	if r.setsUpMethods() {
		return errors.New(fault + "\nNothing was changed")
	}
	r.warn("%s", fault)
	return nil
}

// resume goes on with the secret that an earlier run, or the operator, saved.
func (r *run) resume(ctx context.Context, saved secretfile.Saved) error {
	if err := r.use(ctx, saved.Secret); unknownToken(err) {
		return fmt.Errorf("this Consul does not know the secret in %s, so nothing was changed.\n"+
			"It may be another cluster's: check CONSUL_HTTP_ADDR, or name another --secret-file", r.store.Path)
	} else if err != nil {
		return fmt.Errorf("trying the secret in %s: %w", r.store.Path, err)
	}
	if r.store.NeedsSealing(saved) {
		r.fileSteps = append(r.fileSteps, step{Change{Update, kindSecretFile, r.store.Path, "encrypted to the recipients", nil}, func() error {
			return r.store.Write(r.store.Path, saved.Secret)
		}})
	} else if !saved.Encrypted && exposed(r.store.Path) {
		// It may be mounted read-only, which is no reason to stop.
		if err := r.apply(step{modeChange(kindSecretFile, r.store.Path), func() error { return os.Chmod(r.store.Path, 0o600) }}); err != nil {
			r.warn("other users can read the management secret: %v", err)
		}
	}
	r.dropOffers()
	return nil
}

// useEnvironment uses the token that Consul's own client would use, if there is one.
// A token file may be missing: it is often the secret file that this run is to make.
func (r *run) useEnvironment(ctx context.Context) error {
	given, err := r.store.Read(r.Consul.TokenFile)
	if errors.Is(err, secretfile.ErrNoFile) {
		if strings.TrimSpace(r.Consul.Token) == "" {
			return nil
		} else if given.Secret, err = secretfile.Parse(r.Consul.Token); err != nil {
			return fmt.Errorf("CONSUL_HTTP_TOKEN %w; correct it, or unset it", err)
		}
	}
	if err == nil {
		err = r.use(ctx, given.Secret)
	}
	if err != nil {
		return fmt.Errorf("The token in the environment cannot be used: %w", err)
	}
	if r.Outputs["secret_file"] = ""; r.SecretFile != "" {
		r.warn("this run uses the token in the environment, which is not saved to %s: later runs need it too", r.store.Path)
	}
	return nil
}

var errNotManagement = errors.New(`it lacks acl = "write"; use a token that has the global-management policy`)

// use makes a secret the run's token, if Consul knows it and lets it write ACLs.
func (r *run) use(ctx context.Context, secret redact.Secret) error {
	candidate := r.anonymous.As(secret)
	token, err := candidate.Self(ctx)
	if err == nil {
		token, err = consul.Get[api.ACLToken](ctx, candidate, "/v1/acl/token/"+token.AccessorID)
	}
	// Consul shows a token's secret only to those who may write ACLs.
	if consultoken.Classify(err) == consultoken.CausePermissionDenied || err == nil && token.SecretID != secret.Reveal() {
		return errNotManagement
	} else if err == nil {
		r.admin, r.management, r.Outputs["management_accessor_id"] = candidate, token, token.AccessorID
	}
	return candidate.Explain("", "", err)
}

// awaitUse is use for a new token. The server that resolves tokens for this agent may lag behind the leader.
func (r *run) awaitUse(ctx context.Context, secret redact.Secret) error {
	return r.await(ctx, "Consul to replicate the token", unknownToken, func() error { return r.use(ctx, secret) })
}

// bootstrap makes the one call that cannot be repeated.
func (r *run) bootstrap(ctx context.Context, doubts error) error {
	if err := errors.Join(r.prepareFolder(r.OutDir), r.prepareFolder(r.store.Folder())); err != nil {
		return err
	}
	bootstrapped := Change{Action: Create, Kind: kindToken, Name: managementToken, Detail: "bootstraps Consul's ACLs"}
	if r.DryRun {
		r.warn("with no token, a dry run cannot read Consul's ACLs: this is the plan for a cluster that was never bootstrapped")
		r.Changes = append(r.Changes, bootstrapped)
		return r.keep("", nil)
	}
	offer, offerFile := redact.NewSecret(uuid.NewString()), r.store.NewOfferPath()
	if err := r.store.Write(offerFile, offer); err != nil {
		return fmt.Errorf("%w\nConsul was not bootstrapped, as its secret could not have been saved", err)
	}
	secret, unanswered, err := r.offer(ctx, offer)
	if index := resetIndex(err); index != "" {
		_ = os.Remove(offerFile)
		if unanswered {
			doubts = errors.Join(doubts, errors.New("A request of this run may have bootstrapped Consul even though its reply was lost. Consul before 1.15 chooses the secret, and returns it only once"))
		}
		return errors.Join(errors.New("Consul's ACLs are already bootstrapped, and there is no management secret to work with"), doubts, fmt.Errorf(resetProcedure, r.store.Path, index))
	}
	if err != nil {
		return fmt.Errorf("%w\nKeep %s, which Consul may have accepted, and run the same command again", r.anonymous.Explain("bootstrapping Consul's ACLs", "", err), offerFile)
	}
	r.Changes = append(r.Changes, bootstrapped)
	err = r.keep("", func() error {
		// This may be the only copy, so keep trying to save it despite a fault
		// or an interrupt.
		return r.await(context.WithoutCancel(ctx), "the secret file to be writable", anyError, func() error {
			return r.store.Accept(offerFile, offer, secret)
		})
	})
	if err != nil {
		return fmt.Errorf("%w\nFix that and run the same command again: it takes the secret from %s, or else says how to reset the bootstrap", err, offerFile)
	}
	return r.awaitUse(ctx, secret)
}

// offer asks Consul to bootstrap with a secret, and returns the one that it
// chose. It also reports whether a request may have taken effect even though
// its reply was lost.
func (r *run) offer(ctx context.Context, offer redact.Secret) (chosen redact.Secret, unanswered bool, err error) {
	// A client hides its own token in errors.
	offerer := r.anonymous.As(offer).Once()
	err = r.anonymous.Retry(ctx, func() error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		var token api.ACLToken
		// An interrupt must not throw away the only reply that holds the secret.
		err := offerer.Write(context.WithoutCancel(ctx), func(client *api.Client, options *api.WriteOptions) error {
			options.Token = consul.AnonymousSecret
			_, err := client.Raw().Write("/v1/acl/bootstrap", api.BootstrapRequest{BootstrapSecret: offer.Reveal()}, &token, options)
			if err == nil && token.SecretID == "" {
				return errors.New("the reply holds no token")
			}
			return err
		})
		chosen, unanswered = redact.NewSecret(token.SecretID), unanswered || consultoken.Classify(err).Temporary()
		if err == nil || !unanswered {
			return err
		}
		// Consul may have acted, and only trying the offered secret can show that.
		if _, refused := offerer.Self(ctx); !unknownToken(refused) {
			chosen, err = offer, refused
		}
		return err
	})
	return chosen, unanswered, err
}

// keep saves the secret that Consul has accepted.
func (r *run) keep(detail string, save func() error) error {
	err := r.apply(step{Change{Create, kindSecretFile, r.store.Path, detail, nil}, save})
	if err == nil {
		r.dropOffers()
	}
	return err
}

// dropOffers removes the offers that the secret file has made needless.
func (r *run) dropOffers() {
	for _, path := range r.store.Offers() {
		if !r.store.OfferedHere(path) {
			r.warn("%s was offered to a Consul at another address; delete it unless it is another cluster's secret", path)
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

const resetProcedure = `If you have a management token, or another run is about to save one, put it in %s or in CONSUL_HTTP_TOKEN. If it is lost, reset the bootstrap:
1. Find the leader: curl $CONSUL_HTTP_ADDR/v1/status/leader
2. On that server, as the user that Consul runs as: echo %s > DATA_DIR/acl-bootstrap-reset
3. Run this command again, then delete the old management token, which stays valid`
