package reap

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul"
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

	mu sync.Mutex
	evidence
	nodes []node
}

type node struct {
	ID         string
	Attributes map[string]string

	region string
}

func (s *survey) run(ctx context.Context, found listing) (err error) {
	s.allocs, s.notFound = map[string]allocation{}, map[string]bool{}
	s.keys, s.nodeIDs, s.consulNodes = map[string]jwks.Keys{}, map[string]bool{}, map[consulNode]bool{}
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
	if !s.flagCoversInstances() && slices.ContainsFunc(found.Instances, func(i consul.Instance) bool { return s.unlisted(i.AllocID) }) {
		if err := s.readInstanceProofs(ctx); err != nil {
			return err
		}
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
	client := s.nomad.In(region)
	allocs, err := nomad.List[allocation](ctx, client, "/v1/allocations?task_states=false")
	if err != nil {
		return client.Explain("listing the allocations", nomad.NeedsReadJob, err)
	}
	for _, alloc := range allocs {
		s.record(alloc, region)
	}
	if s.keys[region], err = client.Keys(ctx); err != nil {
		return client.Explain("reading the public keys", nomad.NeedsReadJob, err)
	}
	nodes, err := nomad.List[node](ctx, client, "/v1/nodes")
	for _, listed := range nodes {
		s.nodeIDs[listed.ID], s.nodes = true, append(s.nodes, node{ID: listed.ID, region: region})
	}
	return client.Explain("listing the nodes", nomad.NeedsNodeRead, err)
}

func (s *survey) record(alloc allocation, region string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if earlier, seen := s.allocs[alloc.ID]; alloc.ID != "" && (!seen || earlier.terminal()) {
		alloc.region = region
		s.allocs[alloc.ID] = alloc
	}
}

func (s *survey) unlisted(allocID string) bool {
	_, known := s.allocs[allocID]
	return allocID != "" && !known
}

// readInstanceProofs reads what is needed to tell which cluster an instance
// belongs to, once Nomad has forgotten its allocation.
func (s *survey) readInstanceProofs(ctx context.Context) error {
	tokens, err := s.consul.LoginTokens(ctx, s.notOnlyOurs())
	if err != nil {
		return err
	}
	s.noteRivals(tokens)
	// A region that is not proven may use another Consul, whose nodes have the same names.
	nodes := slices.DeleteFunc(s.nodes, func(n node) bool { return !s.proven[n.region] })
	progress := newProgress(s.log, "reading Nomad's nodes", len(nodes))
	return request.ForEach(ctx, nodes, func(ctx context.Context, listed node) error {
		defer progress.step()
		client := s.nomad.In(listed.region)
		full, err := nomad.Get[node](ctx, client, "/v1/node/"+url.PathEscape(listed.ID), api.QueryOptions{})
		if nomad.NotFound(err, "node") {
			return nil
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.consulNodes[newConsulNode(full.Attributes["consul.datacenter"], full.Attributes["unique.consul.name"])] = true
		return client.Explain("reading node "+listed.ID, nomad.NeedsNodeRead, err)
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
	live := slices.DeleteFunc(slices.Collect(maps.Values(s.allocs)), func(a allocation) bool { return a.terminal() })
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
