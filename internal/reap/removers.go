package reap

import (
	"context"
	"fmt"
	"slices"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

type tokenRemover struct {
	client      *consultoken.Client
	authMethods []string
}

func (r tokenRemover) remove(ctx context.Context, t *thing) error {
	err := r.client.Do(ctx, func(ctx context.Context, client *api.Client) error {
		_, err := client.ACL().TokenDelete(t.ID, (&api.WriteOptions{Namespace: t.namespace, Partition: t.partition}).WithContext(ctx))
		return err
	})
	err = consulError("deleting a token", "acl:write", err)
	switch consultoken.Classify(err) {
	case consultoken.CausePermissionDenied:
		return fatalError{err}
	case consultoken.CauseTokenNotFound:
		// Newer Consul says this of a token that is gone, and also when ours is.
		if _, err := ownToken(ctx, r.client); consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			return fatalError{err}
		}
	}
	return err
}

func (r tokenRemover) remaining(ctx context.Context, things []*thing) (map[*thing]bool, error) {
	tokens, err := listTokens(ctx, r.client, r.authMethods)
	listed := make(map[string]bool, len(tokens))
	for _, token := range tokens {
		listed[token.AccessorID] = true
	}
	remaining := map[*thing]bool{}
	for _, t := range things {
		remaining[t] = listed[t.ID]
	}
	return remaining, err
}

// instanceRemover speaks only to the configured agent, never to one that the catalog names.
type instanceRemover struct{ client *consultoken.Client }

func (r instanceRemover) remove(ctx context.Context, t *thing) error {
	if t.onAgent {
		// The agent would put back what only the catalog had lost.
		if done, err := r.removeFromAgent(ctx, t); done || err != nil {
			return err
		}
	}
	place := consultoken.Place{Node: t.Node, Namespace: t.namespace, Partition: t.partition}
	return consulError(fmt.Sprintf("on node %q", t.Node), "node:write on it", r.client.DeregisterFromCatalog(ctx, place, t.ID))
}

// removeFromAgent reports whether that cleared the catalog too. Older Consul
// cannot do so once the token that registered the instance is gone.
func (r instanceRemover) removeFromAgent(ctx context.Context, t *thing) (done bool, err error) {
	err = r.client.Do(ctx, func(ctx context.Context, client *api.Client) error {
		return client.Agent().ServiceDeregisterOpts(t.ID, (&api.QueryOptions{Namespace: t.namespace, Partition: t.partition}).WithContext(ctx))
	})
	if consultoken.Classify(err) == consultoken.CauseRejected && !fitsInURL(t.ID) {
		return false, fmt.Errorf("removing it from the agent: %w; its API cannot take this ID in a URL, "+
			"so stop the agent, delete the instance's file from services/ in its data folder, and start it again", err)
	}
	// A sidecar goes with its service.
	if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
		return false, consulError("removing it from the agent", fmt.Sprintf("service:write on %q", t.Name), err)
	}
	if t.Node == "" {
		return true, nil
	}
	services, err := servicesOn(ctx, r.client, t.Node)
	return !slices.ContainsFunc(services, func(service *api.AgentService) bool { return service.ID == t.ID }), err
}

// remaining also notes whether the agent now holds each instance, for the next round.
func (r instanceRemover) remaining(ctx context.Context, things []*thing) (map[*thing]bool, error) {
	// A list that has come to be filtered would pass for a confirmation.
	if err := CheckConsul(ctx, r.client); err != nil {
		return nil, err
	}
	instances, err := listInstances(ctx, r.client)
	listed, held := map[key]bool{}, map[string]bool{}
	for _, instance := range instances {
		listed[key{instance.ID, instance.Node}], held[instance.ID] = true, instance.OnAgent
	}
	remaining := map[*thing]bool{}
	for _, t := range things {
		t.onAgent = held[t.ID]
		remaining[t] = t.onAgent || listed[t.key()]
	}
	return remaining, err
}
