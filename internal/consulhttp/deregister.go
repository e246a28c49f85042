package consulhttp

import (
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/consul/api"
)

// Tenancy is where service instances are registered. The ledger stores it.
type Tenancy struct {
	Cluster   string `json:"cluster"`
	Partition string `json:"partition,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	// Node is the name of the Consul agent's node, where known.
	Node string `json:"node,omitempty"`
}

// DeregisterFromAgent removes one service instance and its checks from the
// agent, which needs service:write. It fails if the agent does not hold the instance.
func (c *Client) DeregisterFromAgent(ctx context.Context, tenancy Tenancy, serviceID string) error {
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) error {
		options := &api.QueryOptions{Namespace: tenancy.Namespace, Partition: tenancy.Partition}
		return client.Agent().ServiceDeregisterOpts(serviceID, options.WithContext(ctx))
	})
	if err != nil {
		return fmt.Errorf("removing %q from the agent: %w", serviceID, err)
	}
	return nil
}

// DeregisterFromCatalog removes one service instance and its checks from a node
// in the catalog, which needs service:write or node:write. It refuses an empty
// service ID, with which Consul would delete the whole node.
func (c *Client) DeregisterFromCatalog(ctx context.Context, tenancy Tenancy, serviceID string) error {
	if serviceID == "" || tenancy.Node == "" {
		return errors.New("a catalog deregistration needs both a node and a service ID")
	}
	err := c.Do(ctx, func(ctx context.Context, client *api.Client) error {
		request := &api.CatalogDeregistration{Node: tenancy.Node, ServiceID: serviceID, Namespace: tenancy.Namespace, Partition: tenancy.Partition}
		_, err := client.Catalog().Deregister(request, new(api.WriteOptions).WithContext(ctx))
		return err
	})
	if err != nil {
		return fmt.Errorf("removing %q from the catalog: %w", serviceID, err)
	}
	return nil
}
