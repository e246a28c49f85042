// Package bootstrap takes a Consul from never bootstrapped to trusting Nomad's
// workload identities. Each step reads before it writes, so a run can be
// repeated, or resumed after any interruption.
package bootstrap

import (
	"context"
	"fmt"
	"path/filepath"
)

// Action is what happened to an object.
type Action string

// The actions.
const (
	Create Action = "create"
	Update Action = "update"
	Delete Action = "delete"
)

// Change is one write, to Consul or to disk.
type Change struct {
	Action     Action
	Kind, Name string
	// Detail says what differed, if that is not plain from the rest.
	Detail string
}

// Result is what a run did or, in a dry run, would do.
type Result struct {
	Changes  []Change
	Warnings []string
	// Outputs holds accessor IDs, names and paths, and is the same on every run.
	Outputs map[string]string
}

type run struct {
	Options
	Result
	store *secretStore
	// consul is nil in a dry run that has no token. Nothing is then found.
	consul *session
}

// Run makes Consul and the folders match the options. With an error, it still
// returns the changes that were made.
func Run(ctx context.Context, options Options) (Result, error) {
	r := &run{Options: options, Result: Result{Outputs: map[string]string{}}}
	err := r.converge(ctx)
	r.consul.close()
	return r.Result, err
}

func (r *run) converge(ctx context.Context) (err error) {
	if err := r.Validate(); err != nil {
		return err
	}
	if r.OutDir, err = filepath.Abs(r.OutDir); err != nil {
		return err
	}
	if r.store, err = openStore(r.Options); err != nil {
		return err
	}
	jwksCA, err := readCertificates(r.JWKSCAFile)
	if err != nil {
		return err
	}
	if err := r.takeControl(ctx); err != nil {
		return err
	}
	if err := r.equipAgents(ctx); err != nil || r.JWKSURL == "" {
		return err
	}
	return r.trustNomad(ctx, jwksCA)
}

// equipAgents makes all that Nomad and Consul need before Nomad can start.
func (r *run) equipAgents(ctx context.Context) error {
	for _, token := range wantedTokens(r.Agents) {
		if err := r.ensurePolicy(ctx, token.policy); err != nil {
			return err
		}
		secret, err := r.ensureToken(ctx, token.policy)
		if err != nil {
			return err
		}
		path := filepath.Join(r.OutDir, token.file)
		if err := r.ensureTokenFile(path, secret); err != nil {
			return err
		}
		r.Outputs[token.key+"_accessor_id"], r.Outputs[token.key+"_token_file"] = accessorOf(token.policy.Name), path
	}
	config := filepath.Join(r.OutDir, nomadConfigFile)
	r.Outputs["nomad_config_file"], r.Outputs["reap_policy"] = config, reapPolicyName
	if err := r.ensureNomadConfig(config); err != nil {
		return err
	}
	return r.ensurePolicy(ctx, reapPolicy())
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

func (r *run) warn(warning string) { r.Warnings = append(r.Warnings, warning) }

func (r *run) leaveAlone(kind, name, consequence string) {
	r.warn(fmt.Sprintf("%s %q was not made by bootstrap and is left alone; %s", kind, name, consequence))
}
