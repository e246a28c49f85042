package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// trustNomad lets Nomad's workloads log in. It plans every write before it makes
// the first, so that it can refuse, or say who loses access, while nothing has changed.
func (r *run) trustNomad(ctx context.Context, jwksCA string) error {
	if err := r.connectNomad(); err != nil {
		return err
	}
	methods, err := r.readMethods(ctx)
	if err != nil {
		return err
	}
	if r.Outputs["auth_method"] = string(r.cluster()); r.ExecTokenTTL != 0 {
		r.Outputs["exec_auth_method"] = r.cluster().ExecMethod()
	}
	if err := r.chooseKeys(ctx, methods, jwksCA); err != nil {
		return err
	}
	var roles []taskRole
	if r.setsUp(PartAuthMethods) {
		if roles, err = r.planAccess(ctx, methods, jwksCA); err != nil {
			return err
		}
	}
	// Roles come first, so that a binding rule never names a role that does not
	// exist yet.
	for _, role := range roles {
		if err := r.take(ctx, role.steps); err != nil {
			return err
		}
	}
	if err := r.awaitRoles(ctx, roles); err != nil {
		return err
	}
	for _, m := range methods {
		if err := r.take(ctx, slices.Concat(m.steps(), m.ruleSteps)); err != nil {
			return err
		}
	}
	return nil
}

// planAccess plans what a login gets: the roles, and each method's binding rules.
func (r *run) planAccess(ctx context.Context, methods []*method, jwksCA string) ([]taskRole, error) {
	namespaces, err := r.namespaces(ctx, jwksCA)
	if err != nil {
		return nil, err
	}
	prefixes, err := r.prefixes(namespaces, methods)
	if err != nil {
		return nil, err
	}
	roles, err := r.planRoles(ctx, namespaces)
	if err != nil {
		return nil, err
	}
	for _, m := range methods {
		r.fitToNomad(m)
		r.planRules(m, wantedRules(r.cluster(), m.name, prefixes))
	}
	r.reportLosses(ctx, roles, methods)
	return roles, nil
}

var errNotReplicated = errors.New("it has not reached this datacenter; check the replication token at /v1/acl/replication")

// awaitRoles waits until a secondary datacenter has its copy of each new role.
func (r *run) awaitRoles(ctx context.Context, roles []taskRole) error {
	for _, role := range roles {
		if r.primary == "" || r.DryRun || len(role.steps) == 0 {
			continue
		}
		err := r.await(ctx, "Consul to replicate a role", func(err error) bool { return errors.Is(err, errNotReplicated) }, func() error {
			if copied, err := r.findRole(ctx, here, role.name); err != nil || copied != nil {
				return err
			}
			return errNotReplicated
		})
		if err != nil {
			return fmt.Errorf("waiting for role %q: %w", role.name, err)
		}
	}
	return nil
}
