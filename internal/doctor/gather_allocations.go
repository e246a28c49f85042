package doctor

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

var noAllocations = gap{system: Nomad, what: "the allocations", needs: "read-job", ifDenied: Error}

// readSelected reads the allocations that the user asked about, and what Consul has of them.
func (g *gatherer) readSelected(ctx context.Context) {
	if g.options.Live == (Selection{}) || !g.nomad.accepted() || !g.list(ctx) {
		return
	}
	stubs := where(g.stubs, g.selects)
	switch {
	case g.options.Live.Alloc == "":
		stubs = g.withoutStoppedJobs(ctx, worthALook(stubs))
	case len(stubs) > 1:
		stubs = nil
	}
	if g.options.Live.All {
		var err error
		g.nomad.regions, err = g.askNomad.CheckFullView(ctx)
		g.failed(err, gap{system: Nomad, what: "any allocation that Nomad does not show", needs: nomad.NeedsReadJob + " and " + nomad.NeedsNodeRead, remote: true})
	}
	nodes, err := g.readyNodes(ctx, "")
	g.failed(err, gap{system: Nomad, what: "the allocations' services in the catalog, and shared Consul agents", needs: "node:read"})
	g.sharers = clientsByAgent(nodes)
	g.readServerVersion(ctx)
	g.readACLs(ctx)
	g.selected, err = g.observe(ctx, mapped(stubs, stubID))
	g.failed(err, noAllocations)
}

// readAgain replaces the facts of some allocations.
func (g *gatherer) readAgain(ctx context.Context, ids []string) {
	if !g.list(ctx) {
		return
	}
	if fresh, err := g.observe(ctx, ids); !g.failed(err, noAllocations) {
		for _, id := range ids {
			delete(g.selected, id)
		}
		maps.Copy(g.selected, fresh)
	}
}

func (g *gatherer) list(ctx context.Context) (ok bool) {
	stubs, err := nomad.List[*api.AllocationListStub](ctx, g.askNomad.Client, "/v1/allocations")
	if g.failed(err, noAllocations) {
		return false
	}
	for _, stub := range stubs {
		stub.ClientStatus = settledStatus(stub.ClientStatus, stub.TaskStates)
	}
	g.stubs = stubs
	return true
}

func stubID(stub *api.AllocationListStub) string { return stub.ID }

// withoutStoppedJobs drops the failed allocations of jobs that have since been stopped.
func (g *gatherer) withoutStoppedJobs(ctx context.Context, stubs []*api.AllocationListStub) []*api.AllocationListStub {
	failed := func(stub *api.AllocationListStub) bool { return stub.ClientStatus == api.AllocClientStatusFailed }
	if !slices.ContainsFunc(stubs, failed) {
		return stubs
	}
	jobs, _ := nomad.List[api.JobListStub](ctx, g.askNomad.Client, "/v1/jobs") // Without them, no job counts as stopped.
	byID := keyBy(jobs, func(job api.JobListStub) [2]string { return [2]string{job.Namespace, job.ID} })
	return slices.DeleteFunc(stubs, func(stub *api.AllocationListStub) bool {
		return failed(stub) && byID[[2]string{stub.Namespace, stub.JobID}].Stop
	})
}

// observe reads Nomad, and then Consul. It fails only if Nomad does.
func (g *gatherer) observe(ctx context.Context, ids []string) (map[string]*allocation, error) {
	allocations, err := g.readAllocations(ctx, ids, g.options.Progress)
	if err != nil {
		return nil, err
	}
	for _, a := range allocations {
		_ = g.predictLogins(a) // Without claims, its logins are left unpredicted.
	}
	live := where(allocations, func(a *allocation) bool { return a.live() && len(a.workloads) > 0 && g.consul.accepted() })
	for datacenter, in := range groupBy(live, func(a *allocation) string { return a.datacenter }) {
		if err := g.findTokens(ctx, datacenter, in); err != nil {
			return nil, err
		}
	}
	g.readInstances(ctx, where(live, (*allocation).hasServices))
	g.readPermissions(ctx, allocations)
	g.now = time.Now()
	return keyBy(allocations, allocationID), nil
}

// readAllocations returns those that still exist.
func (g *gatherer) readAllocations(ctx context.Context, ids []string, progress func(done, total int)) ([]*allocation, error) {
	allocs, err := readEach[api.Allocation](ctx, g.askNomad.Client, "alloc", "/v1/allocation/", ids, progress)
	if err != nil || len(allocs) == 0 {
		return nil, err
	}
	nodes, _ := g.readyNodes(ctx, "") // readSelected reports the error.
	byID := keyBy(nodes, func(node *api.Node) string { return node.ID })
	allocations := mapped(allocs, func(alloc *api.Allocation) *allocation {
		a := newAllocation(alloc, cmp.Or(byID[alloc.NodeID], &api.Node{ID: alloc.NodeID, Name: alloc.NodeName}))
		a.trust, a.datacenter, a.hooked = g.trust, cmp.Or(a.agent.datacenter, g.consul.datacenter()), g.probe.isProxy() && a.NodeID == g.nomad.nodeID
		return a
	})
	updated := where(allocations, func(a *allocation) bool {
		return len(a.workloads) > 0 && a.live() && a.Job.JobModifyIndex != nil && *a.Job.JobModifyIndex > a.CreateIndex
	})
	byJob := groupBy(updated, func(a *allocation) [2]string { return [2]string{a.Namespace, a.JobID} })
	return allocations, request.ForEach(ctx, slices.Collect(maps.Values(byJob)), g.readHistory)
}

// readHistory marks the services that the allocations of one job did not start with.
func (g *gatherer) readHistory(ctx context.Context, allocations []*allocation) error {
	job := allocations[0]
	history, err := nomad.Get[api.JobVersionsResponse](ctx, g.askNomad.Client, "/v1/job/"+url.PathEscape(job.JobID)+"/versions", api.QueryOptions{Namespace: job.Namespace})
	if err != nil && nomad.Status(err) != http.StatusNotFound {
		return err
	}
	for _, a := range allocations {
		a.markAdded(history.Versions)
	}
	return nil
}

// findTokens gives the workloads of one datacenter their tokens. It also reads the allocations that may own the same tokens.
func (g *gatherer) findTokens(ctx context.Context, datacenter string, allocations []*allocation) error {
	if !g.consul.hasACLs() {
		return nil
	}
	client := g.askConsul.InDatacenter(datacenter)
	tokens, err := consul.Get[[]*consulToken](ctx, client, "/v1/acl/tokens")
	if g.failed(err, g.gapIn(datacenter, "the allocations' tokens", "acl:read")) {
		return nil
	}
	for _, token := range tokens {
		token.stamp, _ = consultoken.ParseStamp(token.Description)
	}
	tokens = where(tokens, func(token *consulToken) bool { return token.stamp.RequestedBy != "" && token.AuthMethod != "" })
	byMethod := groupBy(tokens, func(token *consulToken) string { return token.AuthMethod })
	maps.DeleteFunc(byMethod, func(name string, _ []*consulToken) bool { return !g.nomadMayUse(ctx, client, name) })
	tokens = slices.Concat(slices.Collect(maps.Values(byMethod))...)

	here := func(a *allocation) bool { return a.datacenter == datacenter }
	rivals, err := g.readAllocations(ctx, rivalsOf(allocations, g.stubs), unreported)
	if err != nil {
		return err
	}
	matched := append(where(rivals, func(a *allocation) bool { return here(a) && nomad.HoldsTokens(a.ClientStatus, a.TaskStates) }), allocations...)
	matchTokens(matched, tokens)

	// A spare token casts no doubt on a loss if it is that of an allocation which was not looked at.
	spares := slices.Concat(slices.Collect(maps.Values(spareTokens(matched, tokens)))...)
	owners, err := g.readAllocations(ctx, ownersOf(spares, matched, g.stubs), unreported)
	matchTokens(where(owners, here), where(tokens, (*consulToken).isSpare))
	for lost := range spareTokens(matched, tokens) {
		lost.doubtful = true
	}
	return err
}

// nomadMayUse takes any auth method, since each client names its own, but that of `consulhook exec`,
// whose tokens are extra ones, and one that is known to trust only another Nomad's keys.
func (g *gatherer) nomadMayUse(ctx context.Context, client *consul.Client, name string) bool {
	if named := slices.Contains(slices.Collect(maps.Values(g.methodNames())), name); named || strings.HasSuffix(name, workloadauth.ExecSuffix) {
		return named
	}
	m, err := g.readMethod(ctx, client, name)
	return err != nil || len(m.trusted) == 0 || m.trusted.Overlap(m.signs.keys)
}

// unfiltered accepts an answer that shows only what the token may read. Whether it may read what is missing is asked later.
func unfiltered(err error) error {
	if errors.Is(err, consul.ErrFiltered) {
		return nil
	}
	return err
}

// readInstances reads the catalog of each allocation's Consul node.
func (g *gatherer) readInstances(ctx context.Context, allocations []*allocation) {
	if len(allocations) == 0 {
		return
	}
	view, err := g.readAgentView(ctx)
	g.failed(err, gap{system: Consul, what: healthAgrees, needs: "node:read and service:read"})
	for _, a := range allocations {
		holds := slices.ContainsFunc(a.workloads, func(w *workload) bool { return view.holds(w.Instance) })
		if err == nil && view.node.name != "" && (view.node == a.agent || holds) {
			a.view, a.agent = view, cmp.Or(a.agent, view.node)
		}
	}
	byNode := groupBy(where(allocations, (*allocation).hasAgent), func(a *allocation) consulNode { return a.agent })
	err = request.ForEach(ctx, slices.Collect(maps.Keys(byNode)), func(ctx context.Context, node consulNode) error {
		list, err := consul.Get[consulapi.CatalogNodeServiceList](ctx, g.askConsul.InDatacenter(node.datacenter), "/v1/catalog/node-services/"+node.name)
		if !g.failed(unfiltered(err), g.gapIn(node.datacenter, "the allocations' services", "node:read and service:read")) {
			for _, a := range byNode[node] {
				a.catalog = &list
			}
		}
		return nil
	})
	g.failed(err, gap{system: Consul, what: "the allocations' services"})
}

func (g *gatherer) readAgentView(ctx context.Context) (*agentView, error) {
	view := &agentView{node: consulNode{g.consul.datacenter(), g.consul.node}}
	ofInstance := func(check *consulapi.HealthCheck) string { return check.ServiceID }
	own, err := consul.Get[map[string]*consulapi.HealthCheck](ctx, g.askConsul.Client, "/v1/agent/checks")
	checks := mapped(slices.Sorted(maps.Keys(own)), func(id string) *consulapi.HealthCheck { return own[id] })
	if view.own = groupBy(checks, ofInstance); len(checks) > 0 {
		view.node.name = checks[0].Node
	}
	if unfiltered(err) == nil {
		view.services, err = consul.Get[map[string]*consulapi.AgentService](ctx, g.askConsul.Client, "/v1/agent/services")
	}
	if unfiltered(err) == nil && view.node.name != "" {
		checks, err = consul.Get[[]*consulapi.HealthCheck](ctx, g.askConsul.Client, "/v1/health/node/"+view.node.name)
		view.listed = groupBy(checks, ofInstance)
	}
	return view, unfiltered(err)
}
