package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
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
func (r *run) namespaces(ctx context.Context) (names []string, err error) {
	switch {
	case len(r.Namespaces) > 0:
		names = slices.Clone(r.Namespaces)
	case r.Nomad == nil:
		names = r.namespacesBesideKeys(ctx, r.want.methods[string(r.cluster())].config)
	default:
		if names, err = r.namespacesAtAddress(ctx); err != nil {
			return nil, err
		}
	}
	// Another option may also name a namespace that an earlier run has set up.
	ofJobs := mapped(r.JobKeys, func(name string) string { return jobOf(r.cluster(), name).namespace })
	for _, name := range without(slices.Concat(sortedKeys(r.KVPrefixes), sortedKeys(r.DropKVPrefixes), sortedKeys(r.ServicePrefixes), ofJobs), names) {
		if !slices.Contains(r.have.namespaces(r.cluster()), name) {
			return nil, fmt.Errorf("an option names %q, which is not among the namespaces: %s; check the name, or add it with --nomad-namespace", name, strings.Join(names, ", "))
		}
		names = append(names, name)
	}
	return distinct(names), checkNamespaces(names)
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
	if regions, _ := r.nomad.Regions(ctx); len(regions) > 1 && r.JWKSURL != "" {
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
func (r *run) namespacesBesideKeys(ctx context.Context, keys workloadauth.JWTConfig) []string {
	ctx, cancel := context.WithTimeout(ctx, besideKeysTimeout)
	defer cancel()
	names := []string{api.DefaultNamespace}
	if address, isNomads := strings.CutSuffix(cmp.Or(r.JWKSURL, keys.JWKSURL), jwks.Path); isNomads {
		// It gets no token or client certificate, as it was not given as the address of Nomad's API.
		guessed, err := nomad.New(&api.Config{Address: address, TLSConfig: &api.TLSConfig{CACertPEM: []byte(cmp.Or(r.jwksCA, keys.JWKSCACert))}}, request.Retry{})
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

// inRegions calls look for each region, and returns an error unless it saw all of the auth method's Nomad.
func (r *run) inRegions(ctx context.Context, look func(region *nomad.Client) error) error {
	if r.nomad == nil {
		return errors.New("set NOMAD_ADDR and NOMAD_TOKEN to have them listed")
	}
	regions, partial := r.nomad.CheckFullView(ctx)
	if nomad.Refused(partial) {
		regions = []string{""}
	}
	if len(regions) == 0 {
		return partial
	}
	unproven := r.checkSameNomad(ctx, regions)
	if errors.Is(unproven, errOtherNomad) {
		return unproven
	}
	for _, region := range regions {
		partial = cmp.Or(partial, look(r.nomad.In(region)))
	}
	return cmp.Or(partial, unproven)
}

var (
	errOtherNomad = errors.New("trusts none of the keys of the Nomad at NOMAD_ADDR")
	errKeysUnread = errors.New("may trust another Nomad than that at NOMAD_ADDR, as its keys cannot be compared from here")
)

// checkSameNomad returns an error unless the Nomad that is asked signs for all the auth
// method's workloads: those that have logged in, and those that will after this run.
func (r *run) checkSameNomad(ctx context.Context, regions []string) error {
	var keys []jose.JSONWebKey
	err := gather(ctx, &keys, regions, func(region string) ([]jose.JSONWebKey, error) { return r.nomad.In(region).Keys(ctx) })
	if err != nil {
		return r.nomad.Explain("reading Nomad's keys", "", err)
	}
	have, exists := r.have.methods[string(r.cluster())]
	if exists {
		err = r.checkTrusts(ctx, have, keys)
	}
	if errors.Is(err, errKeysUnread) && r.hasLoggedIn(ctx) {
		err = nil
	}
	// Without ReplaceTrust, new keys are known to include the present ones.
	if err == nil && (!exists || r.ReplaceTrust) {
		err = r.checkTrusts(ctx, r.want.methods[string(r.cluster())], keys)
	}
	return err
}

func (r *run) checkTrusts(ctx context.Context, m method, keys jwks.Keys) error {
	trusted, _, err := r.trustedBy(ctx, m.config)
	switch err = cmp.Or(err, jwks.CheckSameFromHere(ctx, cmp.Or(r.admin, r.anonymous), m.config)); {
	case err != nil:
		return fmt.Errorf("auth method %q %w (%w); run this on one of Consul's servers", m.name, errKeysUnread, err)
	case !trusted.Overlap(keys):
		return fmt.Errorf("auth method %q, before or after this run, %w; check that address and --auth-method", m.name, errOtherNomad)
	case len(jwks.Dropped(m.config, trusted, keys)) > 0:
		return fmt.Errorf("auth method %q also trusts keys that the Nomad at NOMAD_ADDR does not have", m.name)
	}
	return nil
}

// hasLoggedIn reports whether a token of the auth method is seen to name one of this Nomad's nodes.
func (r *run) hasLoggedIn(ctx context.Context) bool {
	tokens, _ := cmp.Or(r.admin, r.anonymous).LoginTokens(ctx, []string{string(r.cluster())})
	listed, _ := nomad.List[api.NodeListStub](ctx, r.nomad, "/v1/nodes")
	nodes := mapped(listed, func(node api.NodeListStub) string { return node.ID })
	return slices.ContainsFunc(tokens, func(token consul.Token) bool { return slices.Contains(nodes, token.Stamp.NodeID) })
}

func runningAllocations(ctx context.Context, region *nomad.Client) ([]api.AllocationListStub, error) {
	stubs, err := nomad.List[api.AllocationListStub](ctx, region, "/v1/allocations")
	return slices.DeleteFunc(stubs, func(stub api.AllocationListStub) bool { return nomad.HasEnded(stub.ClientStatus, stub.TaskStates) }),
		region.Explain("listing Nomad's allocations", nomad.NeedsReadJob, err)
}

// runningWorkloads returns the claims of each running service and task that has a
// Consul identity. Even with an error, it returns those that it could see.
func (r *run) runningWorkloads(ctx context.Context) (all []widmgr.Claims, err error) {
	err = r.inRegions(ctx, func(region *nomad.Client) error {
		stubs, err := runningAllocations(ctx, region)
		if err != nil {
			return err
		}
		nodes := map[string]func() (*api.Node, error){}
		for _, stub := range stubs {
			nodes[stub.NodeID] = sync.OnceValues(func() (*api.Node, error) {
				return nomad.Get[*api.Node](ctx, region, "/v1/node/"+stub.NodeID, api.QueryOptions{})
			})
		}
		return gather(ctx, &all, stubs, func(stub api.AllocationListStub) ([]widmgr.Claims, error) {
			found, err := workloadsOf(ctx, region, stub, nodes[stub.NodeID])
			if err != nil {
				return nil, fmt.Errorf("allocation %.8s of job %q: %w", stub.ID, stub.JobID, err)
			}
			return found, nil
		})
	})
	return all, err
}

func workloadsOf(ctx context.Context, region *nomad.Client, stub api.AllocationListStub, readNode func() (*api.Node, error)) ([]widmgr.Claims, error) {
	alloc, err := nomad.Get[*api.Allocation](ctx, region, "/v1/allocation/"+stub.ID, api.QueryOptions{Namespace: stub.Namespace})
	if nomad.NotFound(err, "alloc") {
		return nil, nil
	}
	node, noNode := readNode()
	if err := cmp.Or(err, noNode); err != nil {
		return nil, err
	}
	plan, err := hooks.Wanted(alloc, node)
	if err != nil {
		return nil, err
	}
	return widmgr.ClaimsOf(alloc, mapped(plan.Logins, func(login hooks.Login) widmgr.Handle { return login.Handle }), time.Now())
}
