package hooks

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
)

var instanceID = regexp.MustCompile(`^_nomad-task-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-`)

// InstanceAllocation returns the allocation that a Consul service ID names, if
// Nomad made that ID for a service or its sidecar.
func InstanceAllocation(serviceID string) (allocID string, ok bool) {
	match := instanceID.FindStringSubmatch(serviceID)
	if match == nil {
		return "", false
	}
	return match[1], true
}

func instancePrefix(allocID string) string { return "_nomad-task-" + allocID + "-" }

// instances finds and removes an allocation's service instances. It uses the
// agent's token, since a service's own may be gone. Consul removes an instance's
// checks with it, and a sidecar's ID starts as its service's does.
type instances struct{ log hclog.Logger }

func (instances) Registered(ctx context.Context, client *consultoken.Client, allocID string, place consultoken.Place) ([]string, error) {
	r := &registry{client, allocID, place}
	held, err := r.onAgent(ctx)
	if err != nil {
		return nil, err
	}
	listed, err := r.inCatalog(ctx)
	return append(held, listed...), err
}

// Remove returns only errors that may pass. What Consul refuses is logged and
// left, so that it holds up neither the other instances nor the tokens.
func (in instances) Remove(ctx context.Context, client *consultoken.Client, allocID string, place consultoken.Place) error {
	r := &registry{client, allocID, place}
	var failures []error
	for _, step := range []struct {
		list   func(context.Context) ([]string, error)
		remove func(context.Context, string) error
	}{
		{r.onAgent, r.removeFromAgent},
		{r.inCatalog, r.removeFromCatalog},
	} {
		ids, err := step.list(ctx)
		if err := in.unlessRefused(allocID, err); err != nil {
			return err
		}
		var removals errgroup.Group
		for _, id := range ids {
			removals.Go(func() error { return in.unlessRefused(allocID, step.remove(ctx, id)) })
		}
		failures = append(failures, removals.Wait())
	}
	return errors.Join(failures...)
}

func (in instances) unlessRefused(allocID string, err error) error {
	cause := consultoken.Classify(err)
	if err == nil || cause == consultoken.CauseUnknownService {
		return nil
	}
	if cause != consultoken.CausePermissionDenied && cause != consultoken.CauseTokenNotFound {
		return err
	}
	in.log.Warn("Consul refused the agent's token, which needs service:write and node:write; an instance may be left for `consulhook reap`",
		"alloc_id", allocID, "error", err)
	return nil
}

// registry is one allocation's view of one Consul agent and its node in the catalog.
type registry struct {
	client  *consultoken.Client
	allocID string
	place   consultoken.Place
}

func (r *registry) query(ctx context.Context) *consulapi.QueryOptions {
	return (&consulapi.QueryOptions{Namespace: r.place.Namespace, Partition: r.place.Partition}).WithContext(ctx)
}

func (r *registry) own(ids []string) []string {
	return slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, instancePrefix(r.allocID)) })
}

func (r *registry) onAgent(ctx context.Context) ([]string, error) {
	var services map[string]*consulapi.AgentService
	list := func(ctx context.Context, client *consulapi.Client) (err error) {
		services, err = client.Agent().ServicesWithFilterOpts("", r.query(ctx))
		return err
	}
	err := r.client.Do(ctx, list)
	// A job may name a Consul namespace where there are none, and Nomad ignores it.
	if consultoken.Classify(err) == consultoken.CauseEnterpriseOnly && r.place.Namespace != "" {
		r.place.Namespace = ""
		err = r.client.Do(ctx, list)
	}
	if err != nil {
		return nil, fmt.Errorf("listing the agent's services: %w", err)
	}
	return r.own(slices.Collect(maps.Keys(services))), nil
}

func (r *registry) inCatalog(ctx context.Context) ([]string, error) {
	if err := r.findNode(ctx); err != nil {
		return nil, err
	}
	var ids []string
	err := r.client.Do(ctx, func(ctx context.Context, client *consulapi.Client) error {
		options := r.query(ctx)
		options.RequireConsistent = true
		node, _, err := client.Catalog().NodeServiceList(r.place.Node, options)
		if node != nil {
			for _, service := range node.Services {
				ids = append(ids, service.ID)
			}
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listing node %q in the catalog: %w", r.place.Node, err)
	}
	return r.own(ids), nil
}

func (r *registry) findNode(ctx context.Context) error {
	if r.place.Node != "" {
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
	r.place.Node = self.Config.NodeName
	return nil
}

func (r *registry) removeFromAgent(ctx context.Context, id string) error {
	err := r.client.Do(ctx, func(ctx context.Context, client *consulapi.Client) error {
		return client.Agent().ServiceDeregisterOpts(id, r.query(ctx))
	})
	if err != nil {
		return fmt.Errorf("removing %q from the agent: %w", id, err)
	}
	return nil
}

func (r *registry) removeFromCatalog(ctx context.Context, id string) error {
	return r.client.DeregisterFromCatalog(ctx, r.place, id)
}
