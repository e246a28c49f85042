package services

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

var errCatalogHidden = errors.New("the node is missing, or Consul hides it from the agent's token")

var plainStart = regexp.MustCompile(`^[\w-]*`)

// registry is a view of one Consul agent and of its node in the catalog, which
// shows the instances whose ID has a prefix.
type registry struct {
	client  *consulhttp.Client
	tenancy consulhttp.Tenancy
	prefix  string
}

func (r *registry) query(ctx context.Context) *consulapi.QueryOptions {
	return (&consulapi.QueryOptions{Namespace: r.tenancy.Namespace, Partition: r.tenancy.Partition}).WithContext(ctx)
}

// ask allows for a job that names a Consul namespace where there are none. Nomad ignores it.
func (r *registry) ask(ctx context.Context, read func(context.Context, *consulapi.Client) error) error {
	err := r.client.Do(ctx, read)
	if consultoken.Classify(err) == consultoken.CauseEnterpriseOnly && r.tenancy.Namespace != "" {
		r.tenancy.Namespace = ""
		err = r.client.Do(ctx, read)
	}
	return err
}

// filter keeps Consul from sending the instances of every other allocation. It
// stops short of any character that could mean something in an expression.
func (r *registry) filter() string { return `ID matches "^` + plainStart.FindString(r.prefix) + `"` }

func (r *registry) own(ids []string) []string {
	return slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, r.prefix) })
}

// holds asks the agent for one instance, since a list hides what the token may not read.
func (r *registry) holds(ctx context.Context, id string) (bool, error) {
	err := r.ask(ctx, func(ctx context.Context, client *consulapi.Client) error {
		_, _, err := client.Agent().Service(id, r.query(ctx))
		return err
	})
	if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
		return false, fmt.Errorf("asking the agent for %q: %w", id, err)
	}
	return err == nil, nil
}

func (r *registry) onAgent(ctx context.Context) ([]string, error) {
	var services map[string]*consulapi.AgentService
	err := r.ask(ctx, func(ctx context.Context, client *consulapi.Client) (err error) {
		services, err = client.Agent().ServicesWithFilterOpts(r.filter(), r.query(ctx))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listing the agent's services: %w", err)
	}
	return r.own(slices.Collect(maps.Keys(services))), nil
}

// inCatalog returns what it could see even with [errCatalogHidden].
func (r *registry) inCatalog(ctx context.Context) (ids []string, err error) {
	if err := r.findNode(ctx); err != nil {
		return nil, err
	}
	var node *consulapi.CatalogNodeServiceList
	err = r.ask(ctx, func(ctx context.Context, client *consulapi.Client) (err error) {
		options := r.query(ctx)
		options.RequireConsistent, options.Filter = true, r.filter()
		node, _, err = client.Catalog().NodeServiceList(r.tenancy.Node, options)
		return err
	})
	if node != nil {
		for _, service := range node.Services {
			ids = append(ids, service.ID)
		}
	}
	// Consul's header for a filtered list is no guide: any other service that is hidden sets it.
	if err == nil && (node == nil || node.Node == nil) {
		err = errCatalogHidden
	}
	if err != nil {
		err = fmt.Errorf("listing node %q in the catalog: %w", r.tenancy.Node, err)
	}
	return r.own(ids), err
}

func (r *registry) findNode(ctx context.Context) error {
	if r.tenancy.Node != "" {
		return nil
	}
	var self struct{ Config struct{ NodeName string } }
	err := r.client.Do(ctx, func(ctx context.Context, client *consulapi.Client) error {
		_, err := client.Raw().Query("/v1/agent/self", &self, new(consulapi.QueryOptions).WithContext(ctx))
		return err
	})
	if err != nil {
		return fmt.Errorf("asking the agent for its node's name, which needs agent:read: %w", err)
	}
	r.tenancy.Node = self.Config.NodeName
	return nil
}
