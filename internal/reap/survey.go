package reap

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

// survey gathers the evidence for one scan. It asks only what Consul's listing
// makes necessary.
type survey struct {
	consul *consul.Client
	nomad  *nomad.Client
	log    hclog.Logger
	// asks holds an earlier scan's answers at the start, and this one's at the end.
	asks map[allocation][]ask
	// earlier is what the scan before this one knew.
	earlier machines

	mu sync.Mutex
	evidence
}

func (s *survey) run(ctx context.Context, found listing) (err error) {
	s.allocs, s.notFound = map[string]allocation{}, map[string]bool{}
	s.keys, s.clients, s.now = map[string]jwks.Keys{}, map[string]client{}, time.Now()
	if s.regions, err = s.nomad.CheckFullView(ctx); err != nil {
		return err
	}
	for _, region := range s.regions {
		if err := s.readRegion(ctx, region); err != nil {
			return err
		}
	}
	if err := s.pair(found); err != nil {
		return fmt.Errorf("%w\ncheck NOMAD_ADDR (%s) and CONSUL_HTTP_ADDR", err, s.nomad.Address())
	}
	if err := s.readMachines(ctx, found.Inventory); err != nil {
		return err
	}
	if err := s.askAboutUnlisted(ctx, found.Inventory); err != nil {
		return err
	}
	if slices.ContainsFunc(found.Tokens, isStock) {
		return s.readNames(ctx)
	}
	return nil
}

func (s *survey) readRegion(ctx context.Context, region string) error {
	servers := s.nomad.In(region)
	allocs, err := nomad.List[allocation](ctx, servers, "/v1/allocations")
	if err != nil {
		return servers.Explain("listing the allocations", nomad.NeedsReadJob, err)
	}
	for _, alloc := range allocs {
		s.record(alloc, region)
	}
	if s.keys[region], err = servers.Keys(ctx); err != nil {
		return servers.Explain("reading the public keys", nomad.NeedsReadJob, err)
	}
	clients, err := nomad.List[client](ctx, servers, "/v1/nodes")
	for _, c := range clients {
		c.region = region
		s.clients[c.ID] = c
	}
	return servers.Explain("listing the nodes", nomad.NeedsNodeRead, err)
}

func (s *survey) record(alloc allocation, region string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if earlier, seen := s.allocs[alloc.ID]; alloc.ID != "" && (!seen || earlier.ended) {
		alloc.region = region
		s.allocs[alloc.ID] = alloc
	}
}

func (s *survey) unlisted(allocID string) bool {
	_, known := s.allocs[allocID]
	return allocID != "" && !known
}

// readMachines reads what is needed to judge an allocation that Nomad has given up
// or forgotten: which cluster its instances belong to, and whether its machine lives on.
func (s *survey) readMachines(ctx context.Context, found consul.Inventory) error {
	forgotten := slices.ContainsFunc(found.Instances, func(i consul.Instance) bool { return s.unlisted(i.AllocID) })
	if forgotten && !s.flagCoversInstances() {
		tokens, err := s.consul.LoginTokens(ctx, s.notOnlyOurs())
		if err != nil {
			return err
		}
		s.noteRivals(tokens)
	}
	// Even a healthy client's agent is read, since Nomad may forget the client before the next scan.
	if err := s.readClients(ctx); err != nil {
		return err
	}
	if err := s.readEntries(ctx); err != nil {
		return err
	}
	datacenter, names, err := s.consul.LiveAgents(ctx)
	s.datacenter, s.alive = strings.ToLower(datacenter), map[consulNode]bool{}
	for _, name := range names {
		s.alive[newConsulNode(datacenter, name)] = true
	}
	s.locate(found, s.earlier)
	return err
}

// nomadClientService is the name under which a Nomad client registers itself by default.
const nomadClientService = "nomad-client"

func (s *survey) readEntries(ctx context.Context) error {
	for _, name := range []string{fleet.Service, nomadClientService} {
		services, err := consul.Get[[]consulapi.CatalogService](ctx, s.consul, "/v1/catalog/service/"+name)
		if err != nil {
			return s.consul.Explain(fmt.Sprintf("listing the instances of %q", name), "service:read on every service", err)
		}
		for _, service := range services {
			entry := clientEntry{agent: newConsulNode(service.Datacenter, service.Node)}
			if nodeID, isProxy := strings.CutPrefix(service.ServiceID, fleet.Service+"-"); isProxy {
				entry.nodeID = nodeID
			}
			s.entries = append(s.entries, entry)
		}
	}
	return nil
}

// readClients adds what Nomad's list of nodes leaves out.
func (s *survey) readClients(ctx context.Context) error {
	progress := newProgress(s.log, "reading Nomad's nodes", len(s.clients))
	return request.ForEach(ctx, slices.Collect(maps.Values(s.clients)), func(ctx context.Context, c client) error {
		defer progress.step()
		servers := s.nomad.In(c.region)
		node, err := nomad.Get[api.Node](ctx, servers, "/v1/node/"+url.PathEscape(c.ID), api.QueryOptions{})
		s.mu.Lock()
		defer s.mu.Unlock()
		if nomad.NotFound(err, "node") {
			delete(s.clients, c.ID)
			return nil
		}
		// A region that is not proved to use this Consul may use another, whose nodes have the same names.
		if s.proven[c.region] {
			c.agent = newConsulNode(node.Attributes["consul.datacenter"], node.Attributes["unique.consul.name"])
		}
		// The status stays that of the list, which is as old as the list of allocations.
		c.StatusUpdatedAt = node.StatusUpdatedAt
		s.clients[c.ID] = c
		return servers.Explain("reading node "+c.ID, nomad.NeedsNodeRead, err)
	})
}

// askAboutUnlisted asks for each allocation by its ID, since a list that lacks one proves nothing.
func (s *survey) askAboutUnlisted(ctx context.Context, inventory consul.Inventory) error {
	ours := map[string]bool{}
	for _, token := range inventory.Tokens {
		if id := allocIDOf(token); s.unlisted(id) && s.ownerOfToken(token).ours {
			ours[id] = true
		}
	}
	for _, instance := range inventory.Instances {
		if s.unlisted(instance.AllocID) && s.ownerOfInstance(instance).ours {
			ours[instance.AllocID] = true
		}
	}
	progress := newProgress(s.log, "asking Nomad for allocations that it did not list", len(ours))
	return request.ForEach(ctx, slices.Collect(maps.Keys(ours)), func(ctx context.Context, id string) error {
		defer progress.step()
		return s.askAbout(ctx, id)
	})
}

// anyNamespace keeps a read from inheriting NOMAD_NAMESPACE.
var anyNamespace = api.QueryOptions{Namespace: api.AllNamespacesNamespace}

func (s *survey) askAbout(ctx context.Context, id string) error {
	for _, region := range s.regions {
		client := s.nomad.In(region)
		alloc, err := nomad.Get[allocation](ctx, client, "/v1/allocation/"+id, anyNamespace)
		if nomad.NotFound(err, "alloc") {
			continue
		}
		if err == nil && alloc.ID != id {
			err = fmt.Errorf("%w: it is not that allocation", nomad.ErrUnexpected)
		}
		if err == nil {
			s.record(alloc, region)
		}
		return client.Explain("reading allocation "+id, nomad.NeedsReadJob, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.notFound[id] = true
	return nil
}

// readNames finds out which names the live allocations could have logged in
// with under unmodified Nomad.
func (s *survey) readNames(ctx context.Context) error {
	live := slices.DeleteFunc(slices.Collect(maps.Values(s.allocs)), func(a allocation) bool { return s.judgeListed(a).outcome == Dead })
	current := make(map[allocation][]ask, len(live))
	progress := newProgress(s.log, "reading the jobs of live allocations", len(live))
	err := request.ForEach(ctx, live, func(ctx context.Context, alloc allocation) (err error) {
		defer progress.step()
		asks, known := s.asks[alloc]
		if !known {
			asks, err = readAsks(ctx, s.nomad.In(alloc.region), alloc.ID)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		current[alloc] = asks
		return err
	})
	if err == nil {
		s.asks, s.names = current, newNameIndex(current)
	}
	return err
}

func readAsks(ctx context.Context, client *nomad.Client, id string) ([]ask, error) {
	alloc, err := nomad.Get[api.Allocation](ctx, client, "/v1/allocation/"+url.PathEscape(id), anyNamespace)
	if nomad.NotFound(err, "alloc") {
		return []ask{{anything, 1, "it was purged during the scan"}}, nil
	}
	if err != nil {
		return nil, client.Explain("reading allocation "+id, nomad.NeedsReadJob, err)
	}
	var history api.JobVersionsResponse
	if updatedInPlace(&alloc) {
		path := "/v1/job/" + url.PathEscape(alloc.JobID) + "/versions"
		history, err = nomad.Get[api.JobVersionsResponse](ctx, client, path, api.QueryOptions{Namespace: alloc.Namespace})
		if err != nil && !nomad.NotFound(err, "versions") {
			return nil, client.Explain(fmt.Sprintf("reading the versions of job %q", alloc.JobID), nomad.NeedsReadJob, err)
		}
	}
	return asksOf(&alloc, history.Versions), nil
}
