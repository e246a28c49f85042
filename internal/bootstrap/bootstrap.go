// Package bootstrap makes a Consul trust Nomad's workload identities, whether it
// was never bootstrapped or is in service.
//
// A run reads what exists, works out what is wanted, and writes the difference.
// So it can be repeated, or resumed after any interruption, and it can say who
// would lose access while nothing has changed.
package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/internal/secretfile"
)

// Result is what a run did or, in a dry run, would do.
type Result struct {
	Changes  []Change
	Warnings []string
	// Outputs holds accessor IDs, names and paths. Only a rotation changes them.
	Outputs map[string]string
}

type run struct {
	Options
	Result
	store *secretfile.Store
	// jwksCA holds the certificates of JWKSCAFile.
	jwksCA string
	// anonymous sends requests as the anonymous token, and admin with the management
	// token. In a dry run that has no token, admin is nil and Consul counts as empty.
	anonymous, admin *consul.Client
	management       api.ACLToken
	// primary names the primary datacenter. It is empty if the agent is in that one.
	primary string
	// nomad is nil if the address of Nomad's API is not known.
	nomad *nomad.Client

	// want begins as a copy of have, so an object that the options do not name stays as it is.
	have, want state
	// fileSteps are the writes to disk that are planned.
	fileSteps []step
}

// Run makes Consul and the folders match the options. With an error, it still
// returns the changes that were made.
func Run(ctx context.Context, options Options) (Result, error) {
	r := &run{Options: options, Result: Result{Outputs: map[string]string{}}}
	if err := r.prepare(); err != nil {
		return r.Result, err
	}
	defer r.anonymous.Close()
	err := r.converge(ctx)
	if r.nomad != nil {
		r.nomad.Close()
	}
	if errors.Is(err, context.Canceled) {
		err = fmt.Errorf("interrupted: %w", err)
	}
	return r.Result, err
}

// prepare finds the faults that it can find without asking Consul.
func (r *run) prepare() (err error) {
	if err := r.Validate(); err != nil {
		return err
	}
	if r.store, err = secretfile.Open(r.SecretFile, r.Consul.Address, r.Recipients, r.IdentityFile); err != nil {
		return err
	}
	if r.jwksCA, err = readCertificates(r.JWKSCAFile); err != nil {
		return err
	}
	if r.OutDir, err = filepath.Abs(r.OutDir); err != nil {
		return err
	}
	if err := r.checkOutDirOwner(); err != nil {
		return err
	}
	// The environment's token file may be missing: it is often the secret file that this run is to make.
	config := *r.Consul
	config.Token, config.TokenFile = consul.AnonymousSecret, ""
	r.anonymous, err = consul.New(&config, r.retry("Consul"))
	return err
}

func (r *run) converge(ctx context.Context) error {
	lock := flock.New(r.store.Folder(), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	if err := r.awaitTurn(ctx, lock); err != nil {
		return err
	}
	if err := r.takeControl(ctx); err != nil {
		return err
	}
	if err := r.readState(ctx); err != nil {
		return err
	}
	if r.setsUpAll() {
		if err := r.wantTokens(ctx); err != nil {
			return err
		}
	}
	if r.setsUp(PartReapPolicy) {
		r.Outputs["reap_policy"] = reapPolicyName
		r.wantPolicy(reapPolicyName, "consulhook reap", workloadauth.ReapRules)
	}
	if r.setsUpMethods() {
		if err := r.wantTrust(ctx); err != nil {
			return err
		}
	}
	if err := r.checkLosses(ctx); err != nil {
		return err
	}
	return r.writeDifference(ctx)
}

// awaitTurn keeps two runs that share a secret file from making the same object
// twice. A folder that cannot be locked at all, as on Windows and on some network
// file systems, counts as free.
func (r *run) awaitTurn(ctx context.Context, lock *flock.Flock) error {
	if r.DryRun || r.SecretFile == "" {
		return nil
	}
	// A folder that cannot be made is reported when it is first written.
	_ = os.MkdirAll(lock.Path(), 0o700)
	return r.await(ctx, "another run to end", anyError, func() error {
		if locked, err := lock.TryLock(); err == nil && !locked {
			return fmt.Errorf("another run of bootstrap is using the folder %s; run this one again when that has ended", lock.Path())
		}
		return nil
	})
}

func (r *run) retry(waitingFor string) request.Retry {
	return request.Retry{For: r.Wait, Flag: "--wait", Waiting: func(err error) {
		r.Logger.Info("waiting for "+waitingFor, "limit", r.Wait, "error", err)
	}}
}

// await repeats try for up to Wait, for as long as it returns an error that is notYet.
func (r *run) await(ctx context.Context, what string, notYet func(error) bool, try func() error) error {
	return r.retry(what).Do(ctx, func(err error) consultoken.Cause {
		if err != nil && notYet(err) {
			return consultoken.CauseTimeout
		}
		return ""
	}, try)
}

func anyError(error) bool { return true }

func (r *run) warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

func (r *run) leaveAlone(kind, name, consequence string) {
	r.warn("%s %q was not made by bootstrap and is left alone; %s", kind, name, consequence)
}
