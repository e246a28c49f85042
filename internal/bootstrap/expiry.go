package bootstrap

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/bypass"
)

// cutOffByExpiry lists what a new or shorter TTL would break. Nomad never renews a
// token, so only what goes through a working proxy outlives its first one.
func (r *run) cutOffByExpiry(ctx context.Context) (losses []string) {
	have, want := r.have.methods[string(r.cluster())].ttl, r.want.methods[string(r.cluster())].ttl
	if want == 0 || have != 0 && want >= have {
		return nil
	}
	var unlisted error
	var clients []fleet.Node
	if r.nomad != nil {
		clients, unlisted = fleet.List(ctx, cmp.Or(r.admin, r.anonymous), r.nomad)
	}
	for _, client := range clients {
		if client.State != fleet.Healthy {
			losses = append(losses, fmt.Sprintf("Nomad client %q has no healthy proxy, so its workloads lose access when their tokens expire: %s",
				client.Name, cmp.Or(strings.Join(client.Problems, "; "), "no proxy reports for it")))
		} else if client.Unused {
			losses = append(losses, fmt.Sprintf("the workloads of Nomad client %q may lose access when their tokens expire: %s", client.Name, fleet.NotCalled))
		}
	}
	var workloads []string
	unread := r.inRegions(ctx, func(region *nomad.Client) error { return findBypasses(ctx, region, r.routes(ctx, clients), &workloads) })
	losses = append(losses, distinct(workloads)...)
	if err := cmp.Or(unlisted, unread); err != nil {
		losses = append(losses, fmt.Sprintf("this run lets tokens expire, and could not check which workloads that cuts off: %v", err))
	}
	return losses
}

// routes maps each client's ID to the addresses of its proxy. Only a Nomad agent itself
// knows its grpc_address, and the Nomad token goes to no agent but that at NOMAD_ADDR.
func (r *run) routes(ctx context.Context, clients []fleet.Node) map[string]bypass.Node {
	self, _ := nomad.Get[struct {
		Config struct{ Consuls []struct{ GRPCAddr string } }
		Stats  map[string]map[string]string
	}](ctx, r.nomad, "/v1/agent/self", api.QueryOptions{})
	routes := map[string]bypass.Node{}
	for _, client := range clients {
		route := bypass.Node{Proxy: client.Address, ProxyGRPC: client.GRPCAddress}
		if client.ID == self.Stats["client"]["node_id"] && len(self.Config.Consuls) == 1 {
			route.NomadGRPC = &self.Config.Consuls[0].GRPCAddr
		}
		routes[client.ID] = route
	}
	return routes
}

// findBypasses checks each job on the clients where it runs. A job that runs nowhere
// now, such as a periodic one, is checked on all of them.
func findBypasses(ctx context.Context, region *nomad.Client, routes map[string]bypass.Node, found *[]string) error {
	allocs, noAllocs := runningAllocations(ctx, region)
	jobs, noJobs := nomad.List[api.JobListStub](ctx, region, "/v1/jobs")
	type jobKey struct{ namespace, id string }
	// Most clients have the same route, so these are sets.
	placed, anywhere := map[jobKey]map[bypass.Node]bool{}, map[bypass.Node]bool{}
	for _, route := range routes {
		anywhere[route] = true
	}
	for _, alloc := range allocs {
		key := jobKey{alloc.Namespace, alloc.JobID}
		if placed[key] == nil {
			placed[key] = map[bypass.Node]bool{}
		}
		placed[key][routes[alloc.NodeID]] = true
	}
	jobs = slices.DeleteFunc(jobs, func(job api.JobListStub) bool { return job.Status == "dead" })
	unread := gather(ctx, found, jobs, func(stub api.JobListStub) (cutOff []string, err error) {
		job, err := nomad.Get[api.Job](ctx, region, "/v1/job/"+url.PathEscape(stub.ID), api.QueryOptions{Namespace: stub.Namespace})
		on, runs := placed[jobKey{stub.Namespace, stub.ID}]
		if nomad.NotFound(err, "job") {
			return nil, nil
		} else if !runs {
			on = anywhere
		}
		for route := range on {
			for _, w := range bypass.Find(&job, route) {
				cutOff = append(cutOff, fmt.Sprintf("%s of job %q in namespace %q %s access when its token expires, since %s; %s",
					w, cmp.Or(stub.ParentID, stub.ID), stub.Namespace, map[bool]string{false: "loses", true: "may lose"}[w.Unsure], w.Reason, w.Fix))
			}
		}
		return cutOff, err
	})
	return cmp.Or(noAllocs, region.Explain("reading Nomad's jobs", nomad.NeedsReadJob, cmp.Or(noJobs, unread)))
}
