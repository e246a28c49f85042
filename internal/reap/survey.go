package reap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/clients"
)

const (
	pageSize = 1000
	onePage  = 0
)

var errPagesRepeat = errors.New("the pages of the list repeat")

// allocation is the part of an allocation that a look needs.
type allocation struct {
	ID           string
	ClientStatus string
	JobVersion   uint64

	region string
}

// survey is one look at Nomad. It asks only what the inventory makes necessary.
type survey struct {
	nomad       nomad
	log         hclog.Logger
	soleCluster bool
	// asks holds an earlier look's answers at the start, and this one's at the end.
	asks map[allocation][]ask

	mu sync.Mutex
	cluster
	live []allocation
}

func (s *survey) run(ctx context.Context, inventory Inventory) (err error) {
	s.cluster = cluster{
		status: map[string]string{}, notFound: map[string]bool{},
		keyIDs: map[string]bool{}, nodeIDs: map[string]bool{}, consulNodes: map[consulNode]bool{},
	}
	if s.regions, err = s.nomad.visibleRegions(ctx); err != nil {
		return err
	}
	for _, region := range s.regions {
		allocs, err := listAll[allocation](ctx, s.nomad.in(region), "/v1/allocations?task_states=false")
		if err != nil {
			return s.nomad.in(region).failure("listing the allocations", needsReadJob, err)
		}
		for _, alloc := range allocs {
			s.record(alloc, region)
		}
	}
	if err := s.askAboutUnlisted(ctx, inventory); err != nil {
		return err
	}
	if slices.ContainsFunc(inventory.Tokens, Token.stock) {
		return s.readNames(ctx)
	}
	return nil
}

func (s *survey) record(alloc allocation, region string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	alloc.region = region
	if !terminal(alloc.ClientStatus) {
		s.live = append(s.live, alloc)
	}
	if earlier, seen := s.status[alloc.ID]; !seen || terminal(earlier) {
		s.status[alloc.ID] = alloc.ClientStatus
	}
}

// listAll reads every page, from a server that has a leader.
func listAll[T any](ctx context.Context, n nomad, path string) ([]T, error) {
	all, err := listPages[T](ctx, n, path, pageSize)
	// Nomad 1.9 compares its page marks as text, so index 100 leads back to 99.
	if errors.Is(err, errPagesRepeat) {
		return listPages[T](ctx, n, path, onePage)
	}
	return all, err
}

func listPages[T any](ctx context.Context, n nomad, path string, perPage int32) (all []T, err error) {
	for options, seen := (api.QueryOptions{PerPage: perPage}), map[string]bool{}; ; {
		page, meta, err := get[[]T](ctx, n, path, options)
		switch {
		case err != nil:
			return nil, err
		case !meta.KnownLeader || meta.LastContact > 0:
			return nil, errors.New("the list is not from the leader, and may be stale")
		case seen[meta.NextToken]:
			return nil, errPagesRepeat
		}
		if all = append(all, page...); meta.NextToken == "" {
			return all, nil
		}
		options.NextToken, seen[meta.NextToken] = meta.NextToken, true
	}
}

// askAboutUnlisted asks for each allocation by its ID, since a list that lacks one proves nothing.
func (s *survey) askAboutUnlisted(ctx context.Context, inventory Inventory) error {
	unlisted := func(id string) bool {
		_, known := s.status[id]
		return id != "" && !known
	}
	forTokens := slices.ContainsFunc(inventory.Tokens, func(t Token) bool { return unlisted(t.allocID()) })
	forInstances := slices.ContainsFunc(inventory.Instances, func(i Instance) bool { return unlisted(i.AllocID) })
	if !forTokens && !forInstances {
		return nil
	}
	for _, region := range s.regions {
		if err := s.readProofs(ctx, s.nomad.in(region), forInstances && !s.soleCluster); err != nil {
			return err
		}
	}
	ours := map[string]bool{}
	for _, token := range inventory.Tokens {
		if unlisted(token.allocID()) && s.ownerOfToken(token, s.soleCluster).ours {
			ours[token.allocID()] = true
		}
	}
	for _, instance := range inventory.Instances {
		if unlisted(instance.AllocID) && s.ownerOfInstance(instance, s.soleCluster).ours {
			ours[instance.AllocID] = true
		}
	}
	progress := newProgress(s.log, "asking Nomad for allocations that it did not list", len(ours))
	return forEach(ctx, nomadInFlight, slices.Collect(maps.Keys(ours)), func(ctx context.Context, id string) error {
		defer progress.step()
		return s.askAbout(ctx, id)
	})
}

func (s *survey) askAbout(ctx context.Context, id string) error {
	for _, region := range s.regions {
		alloc, _, err := get[allocation](ctx, s.nomad.in(region), "/v1/allocation/"+id, api.QueryOptions{})
		if clients.NomadNotFound(err, "alloc") {
			continue
		}
		if err == nil && alloc.ID != id {
			err = errors.New("the reply is not that allocation")
		}
		if err != nil {
			return s.nomad.in(region).failure("reading allocation "+id, needsReadJob, err)
		}
		s.record(alloc, region)
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.notFound[id] = true
	return nil
}

// readProofs reads what marks a thing as this region's.
func (s *survey) readProofs(ctx context.Context, n nomad, consulNodes bool) error {
	jwks, _, err := get[struct{ Keys []struct{ Kid string } }](ctx, n, "/.well-known/jwks.json", api.QueryOptions{})
	if err != nil {
		return n.failure("reading the public keys", needsReadJob, err)
	}
	for _, key := range jwks.Keys {
		s.keyIDs[key.Kid] = true
	}
	type node struct {
		ID         string
		Attributes map[string]string
	}
	nodes, err := listAll[node](ctx, n, "/v1/nodes")
	if err != nil {
		return n.failure("listing the nodes", needsNodeRead, err)
	}
	for _, node := range nodes {
		s.nodeIDs[node.ID] = true
	}
	if !consulNodes {
		return nil
	}
	progress := newProgress(s.log, "reading Nomad's nodes", len(nodes))
	return forEach(ctx, nomadInFlight, nodes, func(ctx context.Context, listed node) error {
		defer progress.step()
		full, _, err := get[node](ctx, n, "/v1/node/"+url.PathEscape(listed.ID), api.QueryOptions{})
		if clients.NomadNotFound(err, "node") {
			return nil
		}
		if err != nil {
			return n.failure("reading node "+listed.ID, needsNodeRead, err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.consulNodes[newConsulNode(full.Attributes["consul.datacenter"], full.Attributes["unique.consul.name"])] = true
		return nil
	})
}

// readNames finds out which names the live allocations could have asked stock Nomad for.
func (s *survey) readNames(ctx context.Context) error {
	current := make(map[allocation][]ask, len(s.live))
	progress := newProgress(s.log, "reading the jobs of live allocations", len(s.live))
	err := forEach(ctx, nomadInFlight, s.live, func(ctx context.Context, alloc allocation) (err error) {
		defer progress.step()
		asks, known := s.asks[alloc]
		if !known {
			asks, err = s.nomad.in(alloc.region).readAsks(ctx, alloc.ID)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		current[alloc] = asks
		return err
	})
	if err != nil {
		return err
	}
	s.asks, s.names = current, newNameIndex(slices.Concat(slices.Collect(maps.Values(current))...))
	return nil
}

func (n nomad) readAsks(ctx context.Context, id string) ([]ask, error) {
	alloc, _, err := get[api.Allocation](ctx, n, "/v1/allocation/"+url.PathEscape(id), api.QueryOptions{})
	if clients.NomadNotFound(err, "alloc") {
		return []ask{{id, anything, "it was purged during the look"}}, nil
	}
	if err != nil {
		return nil, n.failure("reading allocation "+id, needsReadJob, err)
	}
	var history api.JobVersionsResponse
	if updatedInPlace(&alloc) {
		path := "/v1/job/" + url.PathEscape(alloc.JobID) + "/versions"
		history, _, err = get[api.JobVersionsResponse](ctx, n, path, api.QueryOptions{Namespace: alloc.Namespace})
		if err != nil && !clients.NomadNotFound(err, "versions") {
			return nil, n.failure(fmt.Sprintf("reading the versions of job %q", alloc.JobID), needsReadJob, err)
		}
	}
	return asksOf(&alloc, history.Versions), nil
}
