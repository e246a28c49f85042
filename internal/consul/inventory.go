package consul

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/internal/services"
)

// DefaultAuthMethods returns the auth methods of the hook and of `consulhook exec`.
func DefaultAuthMethods() []string {
	return []string{hooks.DefaultAuthMethod, workloadauth.ExecMethod}
}

// Token is a token that a login gave.
type Token struct {
	AccessorID string
	AuthMethod string
	// Stamp is the login's metadata, parsed from the token's description. It is
	// zero if that does not parse. Unmodified Nomad does not set AllocID.
	Stamp consultoken.Stamp
	// Created is on Consul's clock.
	Created     time.Time
	CreateIndex uint64
	// Roles holds the names of its roles.
	Roles                []string
	Namespace, Partition string
}

// Instance is a service instance whose ID names an allocation.
type Instance struct {
	ID      string
	Service string
	AllocID string
	// Tenancy has no Node, and Datacenter is empty, if the catalog does not list the instance.
	consulhttp.Tenancy
	Datacenter string
	// OnAgent says that the agent which was asked holds the instance.
	OnAgent bool
}

// Inventory is what Consul holds for Nomad's allocations, alive or dead.
type Inventory struct {
	Tokens    []Token
	Instances []Instance
}

// Inventory lists the login tokens of the auth methods, and the instances whose
// ID names an allocation. It is complete only if [Client.CheckFullView] passes.
func (c *Client) Inventory(ctx context.Context, authMethods []string) (found Inventory, err error) {
	if found.Tokens, err = c.LoginTokens(ctx, authMethods); err == nil {
		found.Instances, err = c.Instances(ctx)
	}
	return found, err
}

// LoginTokens lists the tokens that the auth methods gave.
func (c *Client) LoginTokens(ctx context.Context, authMethods []string) (tokens []Token, err error) {
	if c.other != "" {
		// Without this, Consul takes the auth method to be in the tokens' namespace.
		ctx = withEdit(ctx, func(r *http.Request) { r.URL.RawQuery += "&authmethod-ns=" + url.QueryEscape(c.home) })
	}
	for _, method := range slices.Compact(slices.Sorted(slices.Values(authMethods))) {
		entries, err := Read(ctx, c, func(client *api.Client, options *api.QueryOptions) ([]*api.ACLTokenListEntry, *api.QueryMeta, error) {
			return client.ACL().TokenListFiltered(api.ACLTokenFilterOptions{AuthMethod: method}, options)
		})
		if err != nil {
			return nil, c.Explain(fmt.Sprintf("listing the tokens of auth method %q", method), "acl:read", err)
		}
		tokens = slices.Grow(tokens, len(entries))
		for _, entry := range entries {
			// Consul ignores a filter that is empty, or that it does not know.
			if entry.AuthMethod == method && method != "" {
				tokens = append(tokens, tokenOf(entry))
			}
		}
	}
	return tokens, nil
}

func tokenOf(entry *api.ACLTokenListEntry) Token {
	token := Token{
		AccessorID: entry.AccessorID, AuthMethod: entry.AuthMethod,
		Created: entry.CreateTime, CreateIndex: entry.CreateIndex, Namespace: entry.Namespace, Partition: entry.Partition,
	}
	token.Stamp, _ = consultoken.ParseStamp(entry.Description)
	for _, role := range entry.Roles {
		token.Roles = append(token.Roles, role.Name)
	}
	return token
}

// Instances lists the instances whose ID names an allocation, in the catalog and on the agent.
func (c *Client) Instances(ctx context.Context) ([]Instance, error) {
	held, err := Read(ctx, c, func(client *api.Client, options *api.QueryOptions) (map[string]*api.AgentService, *api.QueryMeta, error) {
		services, err := client.Agent().ServicesWithFilterOpts("", options)
		return services, nil, err
	})
	if err != nil {
		return nil, c.Explain("listing the agent's services", "service:read", err)
	}
	instances, err := c.catalog(ctx)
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

func (c *Client) nodes(ctx context.Context) ([]*api.Node, error) {
	nodes, err := Get[[]*api.Node](ctx, c, "/v1/catalog/nodes")
	// There is always at least a server.
	if err == nil && len(nodes) == 0 {
		err = ErrFiltered
	}
	return nodes, c.Explain("listing the catalog's nodes", "node:read on every node", err)
}

// LiveAgents returns the datacenter, and the names of its nodes whose agent has not failed or left.
func (c *Client) LiveAgents(ctx context.Context) (datacenter string, names []string, err error) {
	nodes, err := c.nodes(ctx)
	if err != nil {
		return "", nil, err
	}
	checks, err := Read(ctx, c, func(client *api.Client, options *api.QueryOptions) (api.HealthChecks, *api.QueryMeta, error) {
		options.Filter = `CheckID == "serfHealth"`
		return client.Health().State(api.HealthPassing, options)
	})
	// The leader is always alive.
	if err == nil && len(checks) == 0 {
		err = ErrFiltered
	}
	for _, check := range checks {
		names = append(names, check.Node)
	}
	return nodes[0].Datacenter, names, c.Explain("listing the live agents", "node:read on every node", err)
}

func (c *Client) catalog(ctx context.Context) (instances []Instance, err error) {
	nodes, err := c.nodes(ctx)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	err = request.ForEach(ctx, nodes, func(ctx context.Context, node *api.Node) error {
		nameOrID := node.Node
		if !FitsInURL(nameOrID) {
			// Every agent has an ID, so Nomad has registered nothing on a node without one.
			if nameOrID = node.ID; nameOrID == "" {
				return nil
			}
		}
		services, err := c.ServicesOn(ctx, nameOrID)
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

// FitsInURL reports whether Consul takes a name as the end of a path. It stores
// any name, but redirects or refuses some in a path, however they are escaped.
func FitsInURL(name string) bool {
	tail := "/" + strings.TrimSuffix(name, "/")
	return name != "/" && path.Clean(tail) == tail && !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
}

// ServicesOn lists what the catalog has on a node, given by its name or ID.
func (c *Client) ServicesOn(ctx context.Context, node string) ([]*api.AgentService, error) {
	list, err := Read(ctx, c, func(client *api.Client, options *api.QueryOptions) (*api.CatalogNodeServiceList, *api.QueryMeta, error) {
		return client.Catalog().NodeServiceList(node, options)
	})
	if err != nil || list == nil {
		return nil, c.Explain(fmt.Sprintf("listing the services of node %q", node), "service:read on every service", err)
	}
	return list.Services, nil
}

func instanceOf(service *api.AgentService) (Instance, bool) {
	allocID, ok := services.AllocationOf(service.ID)
	place := consulhttp.Tenancy{Namespace: service.Namespace, Partition: service.Partition}
	return Instance{ID: service.ID, Service: service.Service, AllocID: allocID, Tenancy: place}, ok
}
