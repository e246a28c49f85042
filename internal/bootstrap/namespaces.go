package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/clients"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

const (
	jwksPath = "/.well-known/jwks.json"
	// besideKeysTimeout is short, as only Consul's servers need to reach that address.
	besideKeysTimeout = 5 * time.Second
)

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
	const next = "Check NOMAD_ADDR and NOMAD_TOKEN, or name them with --nomad-namespace"
	config := *r.Nomad
	config.SecretID = strings.TrimSpace(config.SecretID)
	nomad, err := api.NewClient(&config)
	if err != nil {
		return nil, fmt.Errorf("connecting to Nomad for its namespaces: %w\n%s", err, next)
	}
	defer nomad.Close()
	var names []string
	mayPass := func(err error) bool {
		status := clients.NomadStatus(err)
		return status == 0 && temporary(err) || status >= http.StatusInternalServerError
	}
	err = r.patiently(ctx, "Nomad", mayPass, func() (err error) {
		names, err = listNamespaces(ctx, nomad)
		return err
	})
	if err == nil && len(names) == 0 {
		err = errors.New("it shows none to this token")
	}
	if err != nil {
		return nil, fmt.Errorf("listing Nomad's namespaces: %w\n%s", err, next)
	}
	if !seesAllNamespaces(ctx, nomad) {
		r.warn(fmt.Sprintf("Nomad lists only the namespaces that NOMAD_TOKEN may use (%s); name any others with --nomad-namespace, or use a management token", strings.Join(names, ", ")))
	}
	return names, nil
}

// namespacesBesideKeys asks the server of the JWKS URL, which is usually Nomad.
// Failing that, there is still the namespace that every Nomad has.
func (r *run) namespacesBesideKeys(ctx context.Context, jwksCA string) []string {
	ctx, cancel := context.WithTimeout(ctx, besideKeysTimeout)
	defer cancel()
	names := []string{api.DefaultNamespace}
	if address, isNomads := strings.CutSuffix(r.JWKSURL, jwksPath); isNomads {
		// It gets no token or client certificate, as it was not given as the address of Nomad's API.
		nomad, err := api.NewClient(&api.Config{Address: address, TLSConfig: &api.TLSConfig{CACertPEM: []byte(jwksCA)}})
		if err == nil {
			defer nomad.Close()
			listed, err := listNamespaces(ctx, nomad)
			if names = distinct(append(names, listed...)); err == nil && seesAllNamespaces(ctx, nomad) {
				return names
			}
		}
	}
	r.warn(fmt.Sprintf("NOMAD_ADDR is not set, so Nomad may have more namespaces than this run sets up (%s); "+
		"set NOMAD_ADDR and NOMAD_TOKEN, or name them with --nomad-namespace, and run it again", strings.Join(names, ", ")))
	return names
}

func listNamespaces(ctx context.Context, nomad *api.Client) (names []string, err error) {
	listed, _, err := clients.NomadGet[[]api.Namespace](ctx, nomad, "/v1/namespaces", api.QueryOptions{})
	if err != nil {
		return nil, err
	}
	for _, namespace := range listed {
		names = append(names, namespace.Name)
	}
	return names, nil
}

func seesAllNamespaces(ctx context.Context, nomad *api.Client) bool {
	self, _, err := clients.NomadGet[api.ACLToken](ctx, nomad, "/v1/acl/token/self", api.QueryOptions{})
	return self.Type == "management" || clients.NomadACLsOff(self, err)
}

// prefixes says which service names belong to which namespace, and is nil if
// they are not confined. What an earlier run gave a namespace lasts until it is
// changed outright: an option may only be forgotten, and a namespace only hidden.
func (r *run) prefixes(namespaces []string, rules []*consulapi.ACLBindingRule) (workloadauth.Prefixes, error) {
	prefixes := workloadauth.Prefixes{}
	for _, rule := range rules {
		if namespace, prefix, ok := confinementOf(rule.Description); ok {
			prefixes[namespace] = prefix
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
	for _, namespace := range slices.Sorted(maps.Keys(prefixes)) {
		prefix := prefixes[namespace]
		if owner, taken := owners[prefix]; taken {
			return nil, fmt.Errorf("namespaces %q and %q would both own the service prefix %q; give one another with --service-prefix, or delete the binding rules of one that is gone", owner, namespace, prefix)
		}
		owners[prefix] = namespace
		if !slices.Contains(namespaces, namespace) {
			r.warn(fmt.Sprintf("namespace %q is not in this run, and keeps the service prefix %q until you delete its binding rules", namespace, prefix))
		}
		for _, other := range prefixes.Within(namespace) {
			if prefix != "" {
				r.warn(fmt.Sprintf("service names that begin with %q belong to namespace %q, so namespace %q cannot register them", prefixes[other], other, namespace))
			}
		}
	}
	return prefixes, nil
}
