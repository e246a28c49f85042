package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
)

// Selection says which allocations to compare with Consul. At most one field is set.
type Selection struct {
	// Alloc is an allocation's ID, or the start of it.
	Alloc string
	// Job selects a job's allocations, with those of its periodic and dispatched children.
	Job string
	All bool
}

// choose returns the IDs that are selected. An error among the findings means that there are none.
func (l *look) choose(ctx context.Context, s Selection) (ids []string, findings []Finding) {
	stubs := l.stubs
	switch {
	case s.Alloc != "":
		stubs, findings = withPrefix(l.stubs, s.Alloc)
	case s.Job != "":
		stubs, findings = ofJob(l.stubs, cmp.Or(os.Getenv("NOMAD_NAMESPACE"), api.AllNamespacesNamespace), s.Job)
	default:
		findings = l.unseenParts(ctx)
	}
	if s.Alloc == "" {
		stubs = l.withoutStoppedJobs(ctx, worthALook(stubs))
	}
	if s.Job != "" && len(stubs)+len(findings) == 0 {
		findings = []Finding{Job.found(Info, NoAllocation, fmt.Sprintf("every allocation of job %q has ended or was stopped, so there is nothing to compare", s.Job),
			"to read the events of one that failed, give its ID to --alloc")}
	}
	l.selected = map[string]bool{}
	for _, stub := range stubs {
		l.selected[stub.ID], ids = true, append(ids, stub.ID)
	}
	return ids, findings
}

const whereToLook = "check NOMAD_REGION and NOMAD_NAMESPACE too, and that the token has read-job in that namespace"

func ofJob(all []*api.AllocationListStub, namespace, job string) ([]*api.AllocationListStub, []Finding) {
	stubs := slices.DeleteFunc(slices.Clone(all), func(stub *api.AllocationListStub) bool {
		related := stub.JobID == job || strings.HasPrefix(stub.JobID, job+"/periodic-") || strings.HasPrefix(stub.JobID, job+"/dispatch-")
		return !related || namespace != api.AllNamespacesNamespace && stub.Namespace != namespace
	})
	if len(stubs) == 0 {
		return nil, []Finding{Job.found(Error, NoAllocation, fmt.Sprintf("Nomad shows no allocation of job %q", job),
			"check the job's ID and state with `nomad job status`; "+whereToLook)}
	}
	return stubs, nil
}

func withPrefix(all []*api.AllocationListStub, prefix string) ([]*api.AllocationListStub, []Finding) {
	stubs := slices.DeleteFunc(slices.Clone(all), func(stub *api.AllocationListStub) bool { return !strings.HasPrefix(stub.ID, strings.ToLower(prefix)) })
	switch len(stubs) {
	case 0:
		return nil, []Finding{Job.found(Error, NoAllocation, fmt.Sprintf("Nomad shows no allocation whose ID begins with %q", prefix),
			"take the ID from `nomad job status JOB`; "+whereToLook)}
	case 1:
		return stubs, nil
	}
	return nil, []Finding{Job.found(Error, NoAllocation,
		fmt.Sprintf("%d allocations have an ID that begins with %q: %s", len(stubs), prefix, firstFew(mapped(stubs, func(stub *api.AllocationListStub) string { return stub.ID }))),
		"give more of the ID")}
}

// worthALook returns the allocations that should be running, and the failed
// ones that no later allocation has superseded. While Nomad keeps rescheduling
// a job that cannot start, that is its latest failure.
func worthALook(all []*api.AllocationListStub) []*api.AllocationListStub {
	type place struct{ namespace, name, node string }
	placeOf := func(stub *api.AllocationListStub) place {
		// These have one allocation of each name on every node.
		if stub.JobType == api.JobTypeSystem || stub.JobType == api.JobTypeSysbatch {
			return place{stub.Namespace, stub.Name, stub.NodeID}
		}
		return place{stub.Namespace, stub.Name, ""}
	}
	latest := map[place]uint64{}
	for _, stub := range all {
		if stub.ClientStatus != api.AllocClientStatusPending || isSetUp(stub.TaskStates) {
			latest[placeOf(stub)] = max(latest[placeOf(stub)], stub.CreateIndex)
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(stub *api.AllocationListStub) bool {
		switch stub.ClientStatus {
		case api.AllocClientStatusFailed:
			return stub.CreateIndex < latest[placeOf(stub)]
		case api.AllocClientStatusComplete, api.AllocClientStatusLost:
			return true
		}
		return stub.DesiredStatus != api.AllocDesiredStatusRun
	})
}

// withoutStoppedJobs drops the failed allocations of jobs that have since been stopped.
func (l *look) withoutStoppedJobs(ctx context.Context, stubs []*api.AllocationListStub) []*api.AllocationListStub {
	failed := func(stub *api.AllocationListStub) bool { return stub.ClientStatus == api.AllocClientStatusFailed }
	if !slices.ContainsFunc(stubs, failed) {
		return stubs
	}
	jobs, _ := nomad.List[api.JobListStub](ctx, l.nomad.client, "/v1/jobs") // Without them, no job counts as stopped.
	stopped := map[[2]string]bool{}
	for _, job := range jobs {
		stopped[[2]string{job.Namespace, job.ID}] = job.Stop
	}
	return slices.DeleteFunc(stubs, func(stub *api.AllocationListStub) bool {
		return failed(stub) && stopped[[2]string{stub.Namespace, stub.JobID}]
	})
}

// unseenParts says what a list of all allocations leaves out.
func (l *look) unseenParts(ctx context.Context) []Finding {
	regions, err := l.nomad.client.CheckFullView(ctx)
	switch {
	case err != nil:
		return []Finding{Job.notChecked(l.nomad.hidden.hide(err.Error()), "any allocation that Nomad does not show",
			"run doctor with a token that has "+nomad.NeedsReadJob+" and "+nomad.NeedsNodeRead)}
	case len(regions) > 1:
		return []Finding{Job.notChecked("a run looks at one region", "the allocations of the others among "+quoted(regions), "run doctor against an agent of each")}
	}
	return nil
}
