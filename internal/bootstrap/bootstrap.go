// Package bootstrap makes a Consul trust Nomad's workload identities, whether it
// was never bootstrapped or is in service. Each step reads before it writes, so
// a run can be repeated, or resumed after any interruption.
package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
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
	store *secretStore
	// anonymous sends requests as the anonymous token, and admin with the
	// management token.
	anonymous, admin *consul.Client
	// management is nil, like admin, in a dry run that has no token. Every
	// object then counts as missing.
	management *api.ACLToken
	// primary names the primary datacenter. It is empty if the agent is in that one.
	primary string
	// nomad is nil if the address of Nomad's API is not known.
	nomad *nomad.Client
}

// Run makes Consul and the folders match the options. With an error, it still
// returns the changes that were made.
func Run(ctx context.Context, options Options) (Result, error) {
	r := &run{Options: options, Result: Result{Outputs: map[string]string{}}}
	err := r.converge(ctx)
	if r.anonymous != nil {
		r.anonymous.Close()
	}
	if r.nomad != nil {
		r.nomad.Close()
	}
	if errors.Is(err, context.Canceled) {
		err = fmt.Errorf("interrupted: %w", err)
	}
	return r.Result, err
}

func (r *run) converge(ctx context.Context) error {
	if err := r.prepare(); err != nil {
		return err
	}
	jwksCA, err := readCertificates(r.JWKSCAFile)
	if err != nil {
		return err
	}
	if err := r.takeControl(ctx); err != nil {
		return err
	}
	unlock, err := r.awaitTurn(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if r.setsUpAll() {
		if err := r.equipAgents(ctx); err != nil {
			return err
		}
	}
	if r.setsUp(PartReapPolicy) {
		r.Outputs["reap_policy"] = reapPolicyName
		if err := r.ensurePolicy(ctx, reapPolicy()); err != nil {
			return err
		}
	}
	if r.Trusts() {
		if err := r.trustNomad(ctx, jwksCA); err != nil {
			return err
		}
	}
	return r.turnOverManagement(ctx)
}

// prepare finds the faults that it can find without asking Consul.
func (r *run) prepare() (err error) {
	if err := r.Validate(); err != nil {
		return err
	}
	if r.store, err = openStore(r.Options); err != nil {
		return err
	}
	// The environment's token file may be missing: it is often the secret file that this run is to make.
	config := *r.Consul
	config.Token, config.TokenFile = consul.AnonymousSecret, ""
	if r.anonymous, err = consul.New(&config, r.retry("Consul")); err != nil || !r.setsUpAll() {
		return err
	}
	if r.OutDir, err = filepath.Abs(r.OutDir); err != nil {
		return err
	}
	return r.checkOutDirOwner()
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

// awaitTurn keeps two runs that share a folder from making the same object twice.
func (r *run) awaitTurn(ctx context.Context) (unlock func(), err error) {
	if r.DryRun || r.SecretFile == "" {
		return func() {}, nil
	}
	err = r.await(ctx, "another run to end", func(error) bool { return true }, func() error {
		var free bool
		if unlock, free = tryLock(r.store.folder()); !free {
			return fmt.Errorf("another run of bootstrap is using the folder %s; run this one again when that has ended", r.store.folder())
		}
		return nil
	})
	return unlock, err
}

// apply makes a change and records it. A dry run only records it.
func (r *run) apply(change Change, write func() error) error {
	if !r.DryRun {
		if err := write(); err != nil {
			return fmt.Errorf("could not %s %s %q: %w", change.Action, change.Kind, change.Name, err)
		}
	}
	r.Changes = append(r.Changes, change)
	return nil
}

func (r *run) warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

func (r *run) leaveAlone(kind, name, consequence string) {
	r.warn("%s %q was not made by bootstrap and is left alone; %s", kind, name, consequence)
}
