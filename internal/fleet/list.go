package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
)

// List returns the ready Nomad clients of all regions, sorted by name. It fails
// rather than return a list that Consul or Nomad may have filtered. The Nomad
// token needs node:read; the Consul token needs acl:read, node:read on every
// node, and service:read on [Service].
//
// It makes a few requests for each region and datacenter, and one for each
// distinct node token and each distinct policy of those.
func List(ctx context.Context, c *consul.Client, n *nomad.Client) ([]Node, error) {
	clients, err := readyClients(ctx, n)
	if err != nil {
		return nil, err
	}
	found := make(byService, len(clients))
	for _, client := range clients {
		found[serviceID(client.ID)] = Node{ID: client.ID, Name: client.Name, State: Absent, Problems: []string{}}
	}
	if err := found.search(ctx, c); err != nil {
		return nil, err
	}
	if err := found.searchOtherDatacenters(ctx, c); err != nil {
		return nil, err
	}
	nodes := slices.AppendSeq([]Node{}, maps.Values(found))
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return nodes, nil
}

// readyClients needs no check of the token: Nomad lists all nodes, or refuses.
func readyClients(ctx context.Context, n *nomad.Client) (ready []nomadapi.NodeListStub, err error) {
	regions, err := n.AllRegions(ctx)
	if err != nil {
		return nil, err
	}
	for _, region := range regions {
		nodes, err := nomad.List[nomadapi.NodeListStub](ctx, n.In(region), "/v1/nodes")
		if err != nil {
			return nil, n.In(region).Explain("listing Nomad's nodes", nomad.NeedsNodeRead, err)
		}
		ready = append(ready, slices.DeleteFunc(nodes, func(node nomadapi.NodeListStub) bool { return node.Status != nomadapi.NodeStatusReady })...)
	}
	return ready, nil
}

// checkView is [consul.Client.CheckFullView] for one service.
func checkView(ctx context.Context, c *consul.Client) error {
	ours := consul.Permission{Resource: "service", Segment: Service, Access: "read"}
	err := c.CheckFullView(ctx, ours)
	lacks, ok := errors.AsType[consul.LacksError](err)
	if !ok {
		return err
	}
	lacks.Missing = slices.DeleteFunc(lacks.Missing, func(p consul.Permission) bool { return p.Resource == ours.Resource && p != ours })
	if len(lacks.Missing) == 0 {
		return nil
	}
	return lacks
}

// byService holds nodes by the ID that their entry would have.
type byService map[string]Node

func (nodes byService) absent() (ids []string) {
	for id, node := range nodes {
		if node.State == Absent {
			ids = append(ids, id)
		}
	}
	return ids
}

// searchOtherDatacenters looks for the absent nodes. A datacenter that cannot be
// read may have nothing to do with this Nomad, so it is those nodes' problem only.
func (nodes byService) searchOtherDatacenters(ctx context.Context, c *consul.Client) error {
	if len(nodes.absent()) == 0 {
		return nil
	}
	datacenters, err := consul.Get[[]string](ctx, c, "/v1/catalog/datacenters")
	if err != nil || len(datacenters) < 2 {
		return c.Explain("listing Consul's datacenters", "", err)
	}
	// The nearest comes first, and that is the agent's own.
	for _, datacenter := range datacenters[1:] {
		if len(nodes.absent()) == 0 {
			break
		}
		if err := nodes.search(ctx, c.InDatacenter(datacenter)); err != nil {
			for _, id := range nodes.absent() {
				node := nodes[id]
				node.Problems = append(node.Problems, fmt.Sprintf("its proxy may be in Consul datacenter %s, which could not be read: %v", datacenter, err))
				nodes[id] = node
			}
		}
	}
	return context.Cause(ctx)
}

// search fills the nodes in from the entries of one datacenter.
func (nodes byService) search(ctx context.Context, c *consul.Client) error {
	if err := checkView(ctx, c); err != nil {
		return err
	}
	entries, err := consul.Read(ctx, c, func(client *api.Client, options *api.QueryOptions) ([]*api.ServiceEntry, *api.QueryMeta, error) {
		return client.Health().Service(Service, "", false, options)
	})
	if err != nil {
		return c.Explain("listing the proxies", "node:read on every node, and service:read on "+Service, err)
	}
	entries = slices.DeleteFunc(entries, func(entry *api.ServiceEntry) bool { return nodes[entry.Service.ID].ID == "" })
	works, err := workingTokens(ctx, c, entries)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		// A node that has moved to another Consul agent has left an entry behind, which cannot be healthy.
		if node := nodes[entry.Service.ID]; node.State != Healthy {
			nodes[entry.Service.ID] = node.with(entry, works[entry.Service.Meta[metaAccessor]])
		}
	}
	return nil
}
