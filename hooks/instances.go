package hooks

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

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

// Registered asks for the one instance, since a list hides what the token may not read.
func (instances) Registered(ctx context.Context, client *consultoken.Client, place consultoken.Place, id string) (bool, error) {
	r := &registry{client: client, place: place}
	err := r.ask(ctx, func(ctx context.Context, client *consulapi.Client) error {
		_, _, err := client.Agent().Service(id, r.query(ctx))
		return err
	})
	if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
		return false, fmt.Errorf("asking the agent for %q: %w", id, err)
	}
	return err == nil, nil
}

// RemoveGhost is for Consul 1.8, whose agent cannot take an instance out of the
// catalog once the token that registered it has been replaced.
func (instances) RemoveGhost(ctx context.Context, client *consultoken.Client, place consultoken.Place, id string) error {
	r := &registry{client: client, place: place, prefix: id}
	listed, err := r.inCatalog(ctx)
	for _, ghost := range []string{id, id + "-sidecar-proxy"} {
		if slices.Contains(listed, ghost) {
			err = errors.Join(err, client.DeregisterFromCatalog(ctx, r.place, ghost))
		}
	}
	return err
}

// Remove returns only errors that may pass. What Consul refuses is logged and
// left, so that it holds up neither the other instances nor the tokens.
func (in instances) Remove(ctx context.Context, client *consultoken.Client, allocID string, place consultoken.Place) error {
	r := &registry{client: client, place: place, prefix: instancePrefix(allocID)}
	onAgent, err := r.onAgent(ctx)
	if err := in.unlessRefused(allocID, err); err != nil {
		return err
	}
	agentErr := forEach(onAgent, func(id string) error {
		return in.unlessRefused(allocID, client.DeregisterFromAgent(ctx, r.place, id))
	})
	inCatalog, err := r.inCatalog(ctx)
	if err := in.unlessRefused(allocID, err); err != nil {
		return err
	}
	return errors.Join(agentErr, forEach(inCatalog, func(id string) error {
		// An agent that cannot resolve the token lists nothing and denies everything, until it
		// can again. It would put the instance back, so only its word that it has none counts.
		if !slices.Contains(onAgent, id) {
			err := client.DeregisterFromAgent(ctx, r.place, id)
			if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
				return err
			}
		}
		return in.unlessRefused(allocID, client.DeregisterFromCatalog(ctx, r.place, id))
	}))
}

func forEach(ids []string, do func(id string) error) error {
	var group errgroup.Group
	for _, id := range ids {
		group.Go(func() error { return do(id) })
	}
	return group.Wait()
}

func (in instances) unlessRefused(allocID string, err error) error {
	cause := consultoken.Classify(err)
	if err == nil || cause == consultoken.CauseUnknownService {
		return nil
	}
	if cause != consultoken.CausePermissionDenied && !errors.Is(err, errCatalogHidden) {
		return err
	}
	in.log.Warn("Consul refused the agent's token, which needs service:write and node:write; an instance may be left for `consulhook reap`",
		"alloc_id", allocID, "error", err)
	return nil
}
