package consultoken

import (
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/consul/api"
)

// DeregisterFromAgent removes one service instance and its checks from the
// agent, which needs service:write. If the agent does not hold it, the error's
// cause is [CauseUnknownService].
func (c *Client) DeregisterFromAgent(ctx context.Context, place Place, serviceID string) error {
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) error {
		options := &api.QueryOptions{Namespace: place.Namespace, Partition: place.Partition}
		return client.Agent().ServiceDeregisterOpts(serviceID, options.WithContext(ctx))
	})
	if err != nil {
		return fmt.Errorf("removing %q from the agent: %w", serviceID, err)
	}
	c.removed(serviceID)
	return nil
}

// DeregisterFromCatalog removes one service instance and its checks from a node
// in the catalog, which needs service:write or node:write. It refuses an empty
// service ID, with which Consul would delete the whole node.
func (c *Client) DeregisterFromCatalog(ctx context.Context, place Place, serviceID string) error {
	if serviceID == "" || place.Node == "" {
		return errors.New("a catalog deregistration needs both a node and a service ID")
	}
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) error {
		request := &api.CatalogDeregistration{Node: place.Node, ServiceID: serviceID, Namespace: place.Namespace, Partition: place.Partition}
		_, err := client.Catalog().Deregister(request, new(api.WriteOptions).WithContext(ctx))
		return err
	})
	if err != nil {
		return fmt.Errorf("removing %q from the catalog: %w", serviceID, err)
	}
	c.removed(serviceID)
	return nil
}
