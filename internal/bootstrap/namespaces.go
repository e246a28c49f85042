package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

// besideKeysTimeout is short, as only Consul's servers need to reach that address.
const besideKeysTimeout = 5 * time.Second

func (r *run) connectNomad() (err error) {
	if r.Nomad != nil {
		r.nomad, err = nomad.New(r.Nomad, r.retry("Nomad"))
	}
	// With the namespaces named, a run can do without Nomad.
	if err != nil && (r.CopyKeys || len(r.Namespaces) == 0) {
		return fmt.Errorf("%w\nCheck NOMAD_ADDR. With --jwks-url, you can name the namespaces with --nomad-namespace instead", err)
	}
	return nil
}

// namespaces returns, sorted, those that the operator named, or else Nomad's.
func (r *run) namespaces(ctx context.Context, jwksCA string) (names []string, err error) {
	switch {
	case len(r.Namespaces) > 0:
		names = r.Namespaces
	case r.Nomad == nil:
		names = r.namespacesBesideKeys(ctx, jwksCA)
	default:
		names, err = r.namespacesAtAddress(ctx)
	}
	return distinct(names), cmp.Or(err, checkNamespaces(names))
}

func (r *run) namespacesAtAddress(ctx context.Context) ([]string, error) {
	names, all, err := listNamespaces(ctx, r.nomad)
	if err == nil && len(names) == 0 {
		err = errors.New("it shows none to this token")
	}
	if err != nil {
		return nil, fmt.Errorf("listing Nomad's namespaces: %w\nCheck NOMAD_ADDR and NOMAD_TOKEN, or name them with --nomad-namespace", err)
	}
	// The list of regions only serves a warning, so an error in it stops nothing.
	if regions, _ := r.nomad.Regions(ctx); len(regions) > 1 && !r.CopyKeys {
		r.warn("Nomad has the regions %s, each with its own keys, and a JWKS URL serves the keys of only one region; use --copy-keys to trust them all", strings.Join(regions, ", "))
	}
	if !all {
		r.warn("Nomad lists only the namespaces that NOMAD_TOKEN may use (%s); name any others with --nomad-namespace, or use a management token", strings.Join(names, ", "))
	}
	return names, nil
}

// namespacesBesideKeys asks the server of the JWKS URL, which is usually Nomad.
// Failing that, there is still the namespace that every Nomad has. Scripts rely on
// this: with Nomad's ACLs off, --jwks-url alone sets up every namespace.
func (r *run) namespacesBesideKeys(ctx context.Context, jwksCA string) []string {
	ctx, cancel := context.WithTimeout(ctx, besideKeysTimeout)
	defer cancel()
	names := []string{api.DefaultNamespace}
	if address, isNomads := strings.CutSuffix(r.JWKSURL, jwks.Path); isNomads {
		// It gets no token or client certificate, as it was not given as the address of Nomad's API.
		guessed, err := nomad.New(&api.Config{Address: address, TLSConfig: &api.TLSConfig{CACertPEM: []byte(jwksCA)}}, request.Retry{})
		if err == nil {
			listed, all, _ := listNamespaces(ctx, guessed)
			if names = distinct(append(names, listed...)); all {
				r.nomad = guessed
				return names
			}
			guessed.Close()
		}
	}
	r.warn("NOMAD_ADDR is not set, so Nomad may have more namespaces than this run sets up (%s); "+
		"set NOMAD_ADDR and NOMAD_TOKEN, or name them with --nomad-namespace, and run it again", strings.Join(names, ", "))
	return names
}

// listNamespaces also reports whether the client's token is sure to see them all.
func listNamespaces(ctx context.Context, client *nomad.Client) (names []string, all bool, err error) {
	listed, err := nomad.Get[[]api.Namespace](ctx, client, "/v1/namespaces", api.QueryOptions{})
	if err != nil {
		return nil, false, err
	}
	self, err := nomad.Get[api.ACLToken](ctx, client, "/v1/acl/token/self", api.QueryOptions{})
	return mapped(listed, func(namespace api.Namespace) string { return namespace.Name }), self.Type == "management" || nomad.ACLsOff(self, err), nil
}

// prefixes says which service names belong to which namespace, and is nil if
// they are not confined. A prefix from an earlier run lasts until it is changed
// explicitly, since the operator may just have forgotten the option, or the
// namespace may be hidden from this run's token.
func (r *run) prefixes(namespaces []string, methods []*method) (workloadauth.Prefixes, error) {
	prefixes := workloadauth.Prefixes{}
	for _, m := range methods {
		for _, rule := range m.rules {
			if namespace, prefix, ok := confinementOf(rule.Description); ok {
				prefixes[namespace] = prefix
			}
		}
	}
	if r.LiftConfinement || !r.ConfineServices && len(prefixes) == 0 {
		return nil, nil
	}
	r.ConfineServices = true
	for _, namespace := range namespaces {
		if _, has := prefixes[namespace]; !has {
			prefixes[namespace] = strings.ToLower(namespace) + "-"
		}
	}
	for namespace, prefix := range r.ServicePrefixes {
		if !slices.Contains(namespaces, namespace) {
			return nil, fmt.Errorf("--service-prefix names %q, which is not among the namespaces: %s", namespace, strings.Join(namespaces, ", "))
		}
		prefixes[namespace] = prefix
	}

	owners := map[string]string{}
	for _, namespace := range sortedKeys(prefixes) {
		prefix := prefixes[namespace]
		if owner, taken := owners[prefix]; taken {
			return nil, fmt.Errorf("namespaces %q and %q would both own the service prefix %q; give one another with --service-prefix, or delete the binding rules of one that is gone", owner, namespace, prefix)
		}
		owners[prefix] = namespace
		if !slices.Contains(namespaces, namespace) {
			r.warn("namespace %q is not in this run, and keeps the service prefix %q until you delete its binding rules", namespace, prefix)
		}
		for _, other := range prefixes.Within(namespace) {
			if prefix != "" {
				r.warn("service names that begin with %q belong to namespace %q, so namespace %q cannot register them", prefixes[other], other, namespace)
			}
		}
	}
	return prefixes, nil
}
