package hooks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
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
type instances struct{}

var _ consultoken.InstanceRemover = instances{}

// Registered asks for the one instance, since a list hides what the token may not read.
func (instances) Registered(ctx context.Context, client *consultoken.Client, place consulhttp.Tenancy, id string) (bool, error) {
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

// RemoveGhost removes a stale catalog entry. It is for Consul before 1.15,
// whose agent cannot take an instance out of the catalog once the token that
// registered it is gone.
func (instances) RemoveGhost(ctx context.Context, client *consultoken.Client, place consulhttp.Tenancy, id string) error {
	r := &registry{client: client, place: place, prefix: id}
	listed, err := r.inCatalog(ctx)
	for _, ghost := range []string{id, id + "-sidecar-proxy"} {
		if slices.Contains(listed, ghost) {
			err = errors.Join(err, client.DeregisterFromCatalog(ctx, r.place, ghost))
		}
	}
	return err
}

func (i instances) Remove(ctx context.Context, client *consultoken.Client, allocID string, place consulhttp.Tenancy) error {
	return i.RemoveInstances(ctx, client, allocID, place, nil)
}

// RemoveInstances goes on past what Consul refuses, so that one instance holds up
// neither the others nor the tokens. It reports a refusal once nothing else is left to try.
//
// An agent that cannot resolve the token lists nothing and denies everything, until it can
// again. It would then put its instances back, so an instance counts as gone
// only if the agent explicitly says that it does not hold it.
func (i instances) RemoveInstances(ctx context.Context, client *consultoken.Client, allocID string, place consulhttp.Tenancy, known []string) error {
	r := &registry{client: client, place: place, prefix: instancePrefix(allocID)}
	var result removal
	onAgent, err := r.onAgent(ctx)
	if result.note(err); result.failure != nil {
		return result.failure
	}
	forEach(onAgent, func(id string) { result.note(client.DeregisterFromAgent(ctx, r.place, id)) })
	inCatalog, err := r.inCatalog(ctx)
	result.note(err)
	if len(onAgent) == 0 {
		// The catalog is no guide to what such an agent holds: a server that restarts can drop the whole node from it.
		forEach(known, func(id string) {
			if slices.Contains(inCatalog, id) {
				return
			}
			if held, err := i.Registered(ctx, client, r.place, id); held || err != nil {
				result.fail(cmp.Or(err, fmt.Errorf("the agent holds %q, but did not list it", id)))
			}
		})
	}
	forEach(inCatalog, func(id string) {
		if !slices.Contains(onAgent, id) {
			err := client.DeregisterFromAgent(ctx, r.place, id)
			if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
				result.fail(err)
				return
			}
		}
		result.note(client.DeregisterFromCatalog(ctx, r.place, id))
	})
	if result.failure == nil && result.refusal != nil {
		return consultoken.Permanent(fmt.Errorf("%w; the agent's token needs service:write and node:read, and an instance may be left for `consulhook reap`", result.refusal))
	}
	return result.failure
}

func forEach(ids []string, do func(id string)) {
	var running sync.WaitGroup
	for _, id := range ids {
		running.Go(func() { do(id) })
	}
	running.Wait()
}

// removal keeps one temporary error, and one that says the agent's token is not
// enough.
type removal struct {
	mu               sync.Mutex
	failure, refusal error
}

func (r *removal) note(err error) {
	switch cause := consultoken.Classify(err); {
	case err == nil || cause == consultoken.CauseUnknownService:
	case cause == consultoken.CausePermissionDenied || errors.Is(err, errCatalogHidden):
		r.mu.Lock()
		defer r.mu.Unlock()
		r.refusal = err
	default:
		r.fail(err)
	}
}

func (r *removal) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = err
}
