package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/widmgr"
)

// maxJobLogins bounds the time to check a job, since predicting a login costs more than planning it.
const maxJobLogins = 5000

func (g *gatherer) readJobs(ctx context.Context) {
	if len(g.options.Files) == 0 {
		return
	}
	g.readServerVersion(ctx)
	g.readACLs(ctx)
	regions := map[string]job{"": {trust: g.trust}}
	for _, file := range g.options.Files {
		result, err := file.Plan(ctx)
		if _, read := regions[result.Region()]; !read {
			regions[result.Region()] = g.readRegion(ctx, result.Region())
		}
		j := new(regions[result.Region()])
		j.file, j.err, g.jobs = file.Name, err, append(g.jobs, j)
		logins := 0
		for _, sample := range result.Groups {
			if logins >= maxJobLogins {
				j.uncheckedFrom = sample.Alloc.TaskGroup
				break
			}
			logins += len(sample.Logins)
			placement := g.place(ctx, j, &result, sample)
			j.placements = append(j.placements, placement)
			for _, group := range placement.Groups {
				a, err := g.plannedGroup(j.trust, result, group)
				a.nodeIDs = mapped(placement.Nodes, func(node *api.Node) string { return node.ID })
				j.err, j.groups = cmp.Or(j.err, err), append(j.groups, a)
			}
		}
		j.tooCostly = result.Budget.Spend(0, 0) != nil
		g.readPermissions(ctx, j.groups)
	}
}

// readRegion returns what is known of each job of a region. Each region signs with its own keys.
func (g *gatherer) readRegion(ctx context.Context, region string) job {
	if !g.nomad.answers() {
		return job{trust: g.trust}
	}
	if regions, err := g.askNomad.Regions(ctx); err == nil && !slices.Contains(regions, region) {
		// A server takes the default name for its own region.
		if region == api.GlobalRegion {
			return job{trust: g.trust}
		}
		return job{region: region, knownRegions: regions}
	}
	in := trust{signs: signing{region: region}}
	if g.failed(in.signs.read(ctx, g.askNomad.In(region)), gap{system: Nomad, what: fmt.Sprintf("the logins in region %q", region), remote: true}) {
		return job{region: region}
	}
	if in.signs.keys.Overlap(g.trust.signs.keys) {
		return job{trust: g.trust}
	}
	in.methods = maps.Clone(g.trust.methods)
	for kind, m := range in.methods {
		in.methods[kind] = new(*m)
		in.methods[kind].signs = in.signs
	}
	return job{region: region, trust: in}
}

// place reads the nodes only if it matters which of them could run the group.
func (g *gatherer) place(ctx context.Context, j *job, result *jobplan.Result, sample jobplan.Group) jobplan.Placement {
	matters := result.VariesByNode(sample) || slices.ContainsFunc(j.trust.distinctMethods(), g.expires)
	if matters && g.nomad.accepted() && j.knownRegions == nil {
		nodes, err := g.readyNodes(ctx, j.trust.signs.region)
		if !g.failed(err, gap{system: Nomad, what: "the nodes that could run the job, and the names that they give", needs: "node:read"}) {
			return result.Place(sample, nodes)
		}
	}
	return jobplan.Placement{Groups: []jobplan.Group{sample}}
}

// plannedGroup makes the allocation that the servers would make of a group.
func (f *facts) plannedGroup(t trust, result jobplan.Result, group jobplan.Group) (*allocation, error) {
	// The region is part of the claim "sub".
	alloc, spec := *group.Alloc, *group.Alloc.Job
	alloc.Job, spec.Region = &spec, new(cmp.Or(t.signs.region, *spec.Region))
	a := &allocation{
		Allocation: &alloc, planned: true, group: group.Spec(), trust: t, warnings: group.Warnings,
		datacenter: f.consul.datacenter(), nomadVersion: cmp.Or(result.Node.Attributes["nomad.version"], f.nomad.version),
	}
	for i, implicit := range result.Implicit(group) {
		w := a.addWorkload(group.Logins[i])
		w.implicit, w.hasIdentity = implicit, !implicit || !t.signs.lacksDefault(w.Kind)
	}
	a.addTasks(group.Templates())
	for _, task := range a.tasks {
		byDefault := jobplan.GetsDefaultIdentity(a.group, task.spec, f.serverVersionFor(a)) && !t.signs.lacksDefault(widmgr.KindTask)
		task.hasIdentity = byDefault || task.Identity != "" && !task.implicit
	}
	return a, f.predictLogins(a)
}
