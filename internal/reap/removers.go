package reap

import (
	"context"
	"fmt"
	"slices"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

// namespacesOf returns the Consul namespaces that the items are in. Without
// Consul Enterprise, that is one empty name.
func namespacesOf(things []*thing) (names []string) {
	for _, t := range things {
		if !slices.Contains(names, t.place.Namespace) {
			names = append(names, t.place.Namespace)
		}
	}
	return names
}

type tokenRemover struct {
	client      *consul.Client
	authMethods []string
}

func (r tokenRemover) remove(ctx context.Context, t *thing) error {
	err := r.client.Retry(ctx, func() error {
		return r.client.Write(ctx, func(client *api.Client, options *api.WriteOptions) error {
			options.Namespace, options.Partition = t.place.Namespace, t.place.Partition
			_, err := client.ACL().TokenDelete(t.ID, options)
			return err
		})
	})
	err = r.client.Explain("deleting a token", "acl:write", err)
	switch consultoken.Classify(err) {
	case consultoken.CausePermissionDenied:
		return fatalError{err}
	case consultoken.CauseTokenNotFound:
		// Newer Consul gives this answer if the token to delete is gone, and
		// also if our own token is.
		if _, own := r.client.Self(ctx); consultoken.Classify(own) == consultoken.CauseTokenNotFound {
			return fatalError{err}
		}
	}
	return err
}

func (r tokenRemover) remaining(ctx context.Context, things []*thing) (map[*thing]bool, error) {
	listed := map[string]bool{}
	for _, namespace := range namespacesOf(things) {
		tokens, err := r.client.In(namespace).LoginTokens(ctx, r.authMethods)
		if err != nil {
			return nil, err
		}
		for _, token := range tokens {
			listed[token.AccessorID] = true
		}
	}
	remaining := map[*thing]bool{}
	for _, t := range things {
		remaining[t] = listed[t.ID]
	}
	return remaining, nil
}

// instanceRemover speaks only to the configured agent, never to one that the catalog names.
type instanceRemover struct{ client *consul.Client }

func (r instanceRemover) remove(ctx context.Context, t *thing) error {
	if t.onAgent {
		// The agent would register again an instance that was removed only from
		// the catalog.
		if done, err := r.removeFromAgent(ctx, t); done || err != nil {
			return err
		}
	}
	err := r.client.Repeat(ctx, func(client *consulhttp.Client) error { return client.DeregisterFromCatalog(ctx, t.place, t.ID) })
	return r.client.Explain(fmt.Sprintf("on node %q", t.Node), "node:write on it", err)
}

// removeFromAgent reports whether that cleared the catalog too. Older Consul
// cannot clear it once the token that registered the instance is gone.
func (r instanceRemover) removeFromAgent(ctx context.Context, t *thing) (done bool, err error) {
	err = r.client.Repeat(ctx, func(client *consulhttp.Client) error { return client.DeregisterFromAgent(ctx, t.place, t.ID) })
	if consultoken.Classify(err) == consultoken.CauseRejected && !consul.FitsInURL(t.ID) {
		return false, fmt.Errorf("%w; its API cannot take this ID in a URL, "+
			"so stop the agent, delete the instance's file from services/ in its data folder, and start it again", err)
	}
	// A sidecar may have gone with its service.
	if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
		return false, r.client.Explain("", fmt.Sprintf("service:write on %q", t.Name), err)
	}
	if t.Node == "" {
		return true, nil
	}
	services, err := r.client.In(t.place.Namespace).ServicesOn(ctx, t.Node)
	return !slices.ContainsFunc(services, func(service *api.AgentService) bool { return service.ID == t.ID }), err
}

// remaining also notes whether the agent now holds each instance, for the next round.
func (r instanceRemover) remaining(ctx context.Context, things []*thing) (map[*thing]bool, error) {
	// If our token has lost a permission, a filtered list would look like a
	// confirmed removal.
	if err := r.client.CheckFullView(ctx); err != nil {
		return nil, err
	}
	listed, held := map[key]bool{}, map[string]bool{}
	for _, namespace := range namespacesOf(things) {
		instances, err := r.client.In(namespace).Instances(ctx)
		if err != nil {
			return nil, err
		}
		for _, instance := range instances {
			listed[key{instance.ID, instance.Node}], held[instance.ID] = true, instance.OnAgent
		}
	}
	remaining := map[*thing]bool{}
	for _, t := range things {
		t.onAgent = held[t.ID]
		remaining[t] = t.onAgent || listed[t.key()]
	}
	return remaining, nil
}
