package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/clients"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

// namespaces returns, sorted, those that the operator named, or else Nomad's.
func (r *run) namespaces(ctx context.Context) ([]string, error) {
	if len(r.Namespaces) > 0 {
		return distinct(r.Namespaces), nil
	}
	nomad, err := r.Nomad()
	if err != nil {
		return nil, err
	}
	defer nomad.Close()
	var listed []*api.Namespace
	mayPass := func(err error) bool {
		status := clients.NomadStatus(err)
		return status == 0 || status >= http.StatusInternalServerError
	}
	err = r.patiently(ctx, "Nomad", mayPass, func() (err error) {
		listed, _, err = clients.NomadGet[[]*api.Namespace](ctx, nomad, "/v1/namespaces", api.QueryOptions{})
		return err
	})
	if err == nil && len(listed) == 0 {
		err = errors.New("it shows none to this token")
	}
	if err != nil {
		return nil, fmt.Errorf("listing Nomad's namespaces: %w\nCheck NOMAD_ADDR and NOMAD_TOKEN, or name them with --nomad-namespace", err)
	}
	var names []string
	for _, namespace := range listed {
		names = append(names, namespace.Name)
	}
	self, _, err := clients.NomadGet[api.ACLToken](ctx, nomad, "/v1/acl/token/self", api.QueryOptions{})
	if self.Type != "management" && !clients.NomadACLsOff(self, err) {
		r.warn(fmt.Sprintf("Nomad lists only the namespaces that NOMAD_TOKEN may use (%s); name any others with --nomad-namespace, or use a management token", strings.Join(names, ", ")))
	}
	return distinct(names), checkNamespaces(names)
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
