package doctor

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/widmgr"
)

// readHistory marks the services that the allocation did not start with.
func (l *look) readHistory(ctx context.Context, a *allocation) error {
	if len(a.workloads) == 0 || !a.live() || a.Job.JobModifyIndex == nil || *a.Job.JobModifyIndex <= a.CreateIndex {
		return nil
	}
	versions, err := l.versions.get([2]string{a.Namespace, a.JobID}, func() ([]*api.Job, error) {
		history, err := nomad.Get[api.JobVersionsResponse](ctx, l.nomad.client, "/v1/job/"+url.PathEscape(a.JobID)+"/versions", api.QueryOptions{Namespace: a.Namespace})
		return history.Versions, err
	})
	if err != nil && nomad.Status(err) != http.StatusNotFound {
		return err
	}
	a.markAdded(versions)
	return nil
}

// markAdded compares with the version that the allocation started with, or else
// with the oldest that Nomad still has of those that came later.
func (a *allocation) markAdded(versions []*api.Job) {
	byNumber := map[uint64]*api.Job{}
	for _, job := range versions {
		byNumber[*job.Version] = job
	}
	first := a.Job
	for *first.JobModifyIndex > a.CreateIndex && *first.Version > 0 && byNumber[*first.Version-1] != nil {
		first = byNumber[*first.Version-1]
	}
	a.historyLost = *first.JobModifyIndex > a.CreateIndex && *first.Version > 0
	group := first.LookupTaskGroup(a.TaskGroup)
	for _, w := range a.workloads {
		w.added = w.Kind == widmgr.KindService && w.hasIdentity && group != nil && serviceOf(group, w.Login).Identity == nil
	}
}

// restartRisks finds the services for which stock Nomad has signed no identity.
// It signs only when an allocation starts, and demands every identity when it restores one.
func (a *allocation) restartRisks() (findings []Finding) {
	for _, w := range a.workloads {
		what := "was added or renamed in place"
		if !w.added {
			if !a.historyLost || w.loss == nil || w.Kind != widmgr.KindService {
				continue
			}
			what = "has no token, and may have been added in place, in a version of the job that Nomad no longer keeps"
		}
		findings = append(findings, Job.found(Warning, RestartUnsafe,
			fmt.Sprintf("%s %s, so unmodified Nomad may kill the allocation when its client next restarts; the proxy cannot prevent that, though a linked hook does", w.Key(), what),
			"replace the allocation at a time of your choice: run "+a.replace()))
	}
	return findings
}
