// Package reap removes the Consul tokens and service instances that dead Nomad
// allocations left behind.
//
// A look lists Consul, then asks Nomad, and a pure function judges each thing
// by what was seen. Only what is dead at two looks is removed. A look that is
// incomplete in any way judges nothing.
package reap

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/hashicorp/consul/api"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

// MaxInFlight is how many requests a pass sends to Consul at a time.
const MaxInFlight = 32

// DefaultAuthMethods returns the auth methods of the hook and of `consulhook exec`.
func DefaultAuthMethods() []string {
	return []string{hooks.DefaultAuthMethod, workloadauth.ExecMethod}
}

// Token is a token that a login gave.
type Token struct {
	AccessorID string
	AuthMethod string
	// Stamp is zero if the description does not parse. Stock Nomad's has no AllocID.
	Stamp consultoken.Stamp

	namespace, partition string
}

// Instance is a service instance whose ID names an allocation.
type Instance struct {
	ID      string
	Service string
	AllocID string
	// Node and Datacenter are empty if the catalog does not list the instance.
	Node       string
	Datacenter string
	// OnAgent says that the agent which was asked holds the instance.
	OnAgent bool

	namespace, partition string
}

// Inventory is what Consul holds for Nomad's allocations, alive or dead.
type Inventory struct {
	Tokens    []Token
	Instances []Instance
}

// List reads the login tokens of the auth methods, and the instances whose ID
// names an allocation. It changes nothing. Older Consul drops what the client's
// token cannot read without a sign, which [CheckConsul] detects.
func List(ctx context.Context, client *consultoken.Client, authMethods []string) (Inventory, error) {
	tokens, err := listTokens(ctx, client, authMethods)
	if err != nil {
		return Inventory{}, err
	}
	instances, err := listInstances(ctx, client)
	if err != nil {
		return Inventory{}, err
	}
	return Inventory{tokens, instances}, nil
}

func listTokens(ctx context.Context, client *consultoken.Client, authMethods []string) ([]Token, error) {
	var tokens []Token
	for _, method := range slices.Compact(slices.Sorted(slices.Values(authMethods))) {
		entries, err := read(ctx, client, fmt.Sprintf("listing the tokens of auth method %q", method), "acl:read",
			func(c *api.Client, q *api.QueryOptions) ([]*api.ACLTokenListEntry, *api.QueryMeta, error) {
				return c.ACL().TokenListFiltered(api.ACLTokenFilterOptions{AuthMethod: method}, q)
			})
		if err != nil {
			return nil, err
		}
		tokens = slices.Grow(tokens, len(entries))
		for _, entry := range entries {
			// Consul ignores a filter that is empty, or that it does not know.
			if entry.AuthMethod == method && method != "" {
				stamp, _ := consultoken.ParseStamp(entry.Description)
				tokens = append(tokens, Token{entry.AccessorID, method, stamp, entry.Namespace, entry.Partition})
			}
		}
	}
	return tokens, nil
}

func listInstances(ctx context.Context, client *consultoken.Client) ([]Instance, error) {
	held, err := read(ctx, client, "listing the agent's services", "service:read",
		func(c *api.Client, q *api.QueryOptions) (map[string]*api.AgentService, *api.QueryMeta, error) {
			services, err := c.Agent().ServicesWithFilterOpts("", q)
			return services, nil, err
		})
	if err != nil {
		return nil, err
	}
	instances, err := listCatalog(ctx, client)
	if err != nil {
		return nil, err
	}
	listed := map[string]bool{}
	for i, instance := range instances {
		instances[i].OnAgent, listed[instance.ID] = held[instance.ID] != nil, true
	}
	for id, service := range held {
		if instance, ok := instanceOf(service); ok && !listed[id] {
			instance.OnAgent = true
			instances = append(instances, instance)
		}
	}
	slices.SortFunc(instances, func(a, b Instance) int { return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.ID, b.ID)) })
	return instances, nil
}

func listCatalog(ctx context.Context, client *consultoken.Client) ([]Instance, error) {
	nodes, err := read(ctx, client, "listing the catalog's nodes", "node:read on every node",
		func(c *api.Client, q *api.QueryOptions) ([]*api.Node, *api.QueryMeta, error) {
			return c.Catalog().Nodes(q)
		})
	if err != nil {
		return nil, err
	}
	if len(nodes) == 0 {
		return nil, fmt.Errorf("Consul's catalog shows no node, not even a server, so the token lacks node:read; %s", consulPolicyHint)
	}
	var mu sync.Mutex
	var instances []Instance
	err = forEach(ctx, MaxInFlight, nodes, func(ctx context.Context, node *api.Node) error {
		nameOrID := node.Node
		if !fitsInURL(nameOrID) {
			// Every agent has an ID, so Nomad has registered nothing on a node without one.
			if nameOrID = node.ID; nameOrID == "" {
				return nil
			}
		}
		services, err := servicesOn(ctx, client, nameOrID)
		mu.Lock()
		defer mu.Unlock()
		for _, service := range services {
			if instance, ok := instanceOf(service); ok {
				instance.Node, instance.Datacenter = node.Node, node.Datacenter
				instances = append(instances, instance)
			}
		}
		return err
	})
	return instances, err
}

// fitsInURL reports whether Consul takes a name as the end of a path. It stores
// any name, but redirects or refuses such a path however it is escaped.
func fitsInURL(name string) bool {
	tail := "/" + strings.TrimSuffix(name, "/")
	return name != "/" && path.Clean(tail) == tail && !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
}

func servicesOn(ctx context.Context, client *consultoken.Client, node string) ([]*api.AgentService, error) {
	list, err := read(ctx, client, fmt.Sprintf("listing the services of node %q", node), "service:read on every service",
		func(c *api.Client, q *api.QueryOptions) (*api.CatalogNodeServiceList, *api.QueryMeta, error) {
			return c.Catalog().NodeServiceList(node, q)
		})
	if err != nil || list == nil {
		return nil, err
	}
	return list.Services, nil
}

func instanceOf(service *api.AgentService) (Instance, bool) {
	allocID, ok := hooks.InstanceAllocation(service.ID)
	return Instance{ID: service.ID, Service: service.Service, AllocID: allocID, namespace: service.Namespace, partition: service.Partition}, ok
}

// forEach calls do for up to limit items at a time, and stops at the first error.
func forEach[T any](ctx context.Context, limit int, items []T, do func(context.Context, T) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(limit)
	for _, item := range items {
		if running.Err() != nil {
			break
		}
		group.Go(func() error { return do(running, item) })
	}
	// Work that was skipped must never pass for work that was done.
	return cmp.Or(group.Wait(), context.Cause(ctx))
}
