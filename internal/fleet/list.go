package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// List returns the ready Nomad clients of all regions, sorted by name. It fails
// rather than return a list that Consul or Nomad may have filtered. The Nomad
// token needs node:read; the Consul token needs acl:read, node:read on every
// node, and service:read on [Service].
//
// It makes a few requests for each region and datacenter, and one for each
// distinct node token.
func List(ctx context.Context, c *consul.Client, n *nomad.Client) ([]Node, error) {
	clients, err := readyClients(ctx, n)
	if err != nil {
		return nil, err
	}
	if err := checkView(ctx, c); err != nil {
		return nil, err
	}
	s := search{consul: c, nodes: make(map[string]*Node, len(clients))}
	for _, client := range clients {
		s.nodes[serviceID(client.ID)] = &Node{ID: client.ID, Name: client.Name, State: Absent, Problems: []string{}}
	}
	if err := s.everywhere(ctx); err != nil {
		return nil, err
	}
	nodes := make([]Node, 0, len(s.nodes))
	for _, node := range s.nodes {
		nodes = append(nodes, *node)
	}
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

// search fills in nodes, which are keyed by their service ID, from Consul's entries.
type search struct {
	consul *consul.Client
	nodes  map[string]*Node
}

func (s search) absent() (nodes []*Node) {
	for _, node := range s.nodes {
		if node.State == Absent {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// everywhere asks other datacenters only about nodes that the agent's own does not have.
func (s search) everywhere(ctx context.Context) error {
	if err := s.in(ctx, ""); err != nil || len(s.absent()) == 0 {
		return err
	}
	datacenters, err := consul.Get[[]string](ctx, s.consul, "/v1/catalog/datacenters")
	if err != nil || len(datacenters) < 2 {
		return s.consul.Explain("listing Consul's datacenters", "", err)
	}
	var failures []string
	// The nearest comes first, and that is the agent's own.
	for _, datacenter := range datacenters[1:] {
		if err := s.in(ctx, datacenter); err != nil {
			failures = append(failures, fmt.Sprintf("its proxy may be in Consul datacenter %s, which could not be read: %v", datacenter, err))
		}
	}
	for _, node := range s.absent() {
		node.Problems = append(node.Problems, failures...)
	}
	return context.Cause(ctx)
}

func (s search) in(ctx context.Context, datacenter string) error {
	entries, err := consul.Read(ctx, s.consul, func(client *api.Client, options *api.QueryOptions) ([]*api.ServiceEntry, *api.QueryMeta, error) {
		options.Datacenter = datacenter
		return client.Health().Service(Service, "", false, options)
	})
	if err != nil {
		return s.consul.Explain("listing the proxies", "node:read on every node, and service:read on "+Service, err)
	}
	entries = slices.DeleteFunc(entries, func(entry *api.ServiceEntry) bool { return s.nodes[entry.Service.ID] == nil })
	works, err := s.workingTokens(ctx, datacenter, entries)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		// A node that has moved to another Consul agent has left an entry behind, which cannot be healthy.
		if node := s.nodes[entry.Service.ID]; node.State != Healthy {
			found := nodeOf(node.ID, entry, works[entry.Service.Meta[metaAccessor]])
			found.Name = node.Name
			*node = found
		}
	}
	return nil
}

var uuid = regexp.MustCompile(`^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$`)

// workingTokens reads each token that the entries name, once.
func (s search) workingTokens(ctx context.Context, datacenter string, entries []*api.ServiceEntry) (map[string]bool, error) {
	var accessors []string
	for _, entry := range entries {
		if accessor := entry.Service.Meta[metaAccessor]; uuid.MatchString(accessor) {
			accessors = append(accessors, accessor)
		}
	}
	slices.Sort(accessors)
	var mu sync.Mutex
	works := map[string]bool{}
	err := request.ForEach(ctx, slices.Compact(accessors), func(ctx context.Context, accessor string) error {
		token, err := consul.Read(ctx, s.consul, func(client *api.Client, options *api.QueryOptions) (*api.ACLToken, *api.QueryMeta, error) {
			options.Datacenter = datacenter
			return client.ACL().TokenRead(accessor, options)
		})
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			return nil
		} else if err != nil {
			return s.consul.Explain("reading the node token "+accessor, "acl:read", err)
		}
		mu.Lock()
		defer mu.Unlock()
		works[accessor] = len(token.Policies)+len(token.Roles)+len(token.TemplatedPolicies)+len(token.ServiceIdentities) > 0
		return nil
	})
	return works, err
}
