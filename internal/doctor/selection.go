package doctor

import (
	"cmp"
	"fmt"
	"regexp"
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

// selects reports whether the user asked about an allocation. With no selection, that is every one.
func (f *facts) selects(stub *api.AllocationListStub) bool {
	s, namespace := f.options.Live, cmp.Or(f.env["NOMAD_NAMESPACE"], api.AllNamespacesNamespace)
	if s.Job == "" {
		return strings.HasPrefix(stub.ID, strings.ToLower(s.Alloc))
	}
	return (parentOf(stub.JobID) == s.Job || stub.JobID == s.Job) && (namespace == api.AllNamespacesNamespace || stub.Namespace == namespace)
}

var childSuffix = regexp.MustCompile(`/(periodic|dispatch)-.*`)

// parentOf returns the ID of the job that a periodic or dispatched one comes from, or else the job's own.
func parentOf(job string) string { return childSuffix.ReplaceAllString(job, "") }

// checkSelection says what was looked at, or why nothing was.
func checkSelection(f *facts) []Finding {
	const whereToLook = "; check NOMAD_REGION and NOMAD_NAMESPACE too, and that the token has read-job in that namespace"
	s, ids := f.options.Live, mapped(where(f.stubs, f.selects), stubID)
	switch {
	case s != (Selection{}) && !f.nomad.accepted():
		return []Finding{Job.notChecked("Nomad could not be asked", "the allocations", "follow the fixes for Nomad").at(Error)}
	case f.selected == nil:
		return nil
	case s.Job != "" && len(ids) == 0:
		return Job.one(Error, NoAllocation, fmt.Sprintf("Nomad shows no allocation of job %q", s.Job), "check the job's ID and state with `nomad job status`"+whereToLook)
	case s.Job != "" && len(f.selected) == 0:
		return Job.one(Info, NoAllocation, fmt.Sprintf("every allocation of job %q has ended or was stopped, so there is nothing to compare", s.Job),
			"to read the events of one that failed, give its ID to --alloc")
	case s.Alloc != "" && len(ids) == 0:
		return Job.one(Error, NoAllocation, fmt.Sprintf("Nomad shows no allocation whose ID begins with %q", s.Alloc), "take the ID from `nomad job status JOB`"+whereToLook)
	case s.Alloc != "" && len(ids) > 1:
		return Job.one(Error, NoAllocation, fmt.Sprintf("%d allocations have an ID that begins with %q: %s", len(ids), s.Alloc, firstFew(ids)), "give more of the ID")
	}
	return append(checkReach(f), summary(f.allocations()))
}

// checkReach says what a look at allocations leaves out.
func checkReach(f *facts) (findings []Finding) {
	if len(f.nomad.regions) > 1 {
		findings = append(findings, Job.notChecked("a run looks at one region", "the allocations of the others among "+quoted(f.nomad.regions), "run doctor against an agent of each"))
	}
	live := where(f.allocations(), (*allocation).live)
	elsewhere := where(live, func(a *allocation) bool { return a.view == nil && a.hasServices() })
	switch {
	case len(live) > 0 && !f.consul.accepted():
		return append(findings, Job.notChecked("Consul could not be asked", "the allocations' tokens and services", "follow the fixes for Consul").at(Error))
	case len(elsewhere) > 0:
		clients := distinct(mapped(elsewhere, func(a *allocation) string { return a.NodeName }))
		return append(findings, Consul.notChecked("doctor asks only the agent at "+consulAddressVariable, healthAgrees+" on the Nomad clients "+firstFew(clients),
			"run doctor against their Consul agents, with a token that has agent:read"))
	}
	return findings
}

func summary(allocations []*allocation) Finding {
	live := where(allocations, (*allocation).live)
	failed := len(where(allocations, func(a *allocation) bool { return a.ClientStatus == api.AllocClientStatusFailed }))
	var tokens, services int
	for _, a := range live {
		tokens += len(where(a.workloads, func(w *workload) bool { return w.token != nil }))
		services += len(where(a.workloads, func(w *workload) bool { return len(w.instances()) > 0 && w.listed(w.instances()[0]) }))
	}
	message := fmt.Sprintf("looked at %s, and found %s and %s of theirs in Consul", count(len(live), "live allocation"), count(tokens, "token"), count(services, "service"))
	if rest := len(allocations) - len(live); rest > 0 {
		message += fmt.Sprintf("; of %d that failed and %d that are starting, stopping, complete or out of reach, only the events were read", failed, rest-failed)
	}
	return Job.found(Info, Allocations, message, NoFix)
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
		if stub.ClientStatus != api.AllocClientStatusPending || nomad.IsSetUp(stub.TaskStates) {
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
