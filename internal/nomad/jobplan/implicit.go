package jobplan

import (
	"iter"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/widmgr"
)

// Implicit reports for each of the group's logins whether its identity is
// missing from the job file, so that it depends on the servers' default.
func (r Result) Implicit(g Group) []bool {
	type key struct {
		kind           widmgr.Kind
		task, identity string
	}
	added := map[key]bool{}
	for _, group := range g.Alloc.Job.TaskGroups {
		if r.written == nil || *group.Name != g.Alloc.TaskGroup {
			continue
		}
		for of, identity := range identities(group) {
			added[key{of.kind, of.task, identity.Name}] = !r.written[identity]
		}
	}
	implicit := make([]bool, len(g.Logins))
	for i, login := range g.Logins {
		implicit[i] = added[key{login.Kind, login.Task, login.Identity}]
	}
	return implicit
}

// writtenIdentities must see the job before a server would, and so before it is validated.
func writtenIdentities(job *api.Job) map[*api.WorkloadIdentity]bool {
	written := map[*api.WorkloadIdentity]bool{}
	for _, group := range present(job.TaskGroups) {
		for _, identity := range identities(group) {
			written[identity] = true
		}
		for _, service := range present(group.Services) {
			if service.Connect != nil && service.Connect.SidecarTask != nil {
				for _, identity := range service.Connect.SidecarTask.Identities {
					written[identity] = true
				}
			}
		}
	}
	return written
}

type owner struct {
	kind widmgr.Kind
	task string
}

func identities(group *api.TaskGroup) iter.Seq2[owner, *api.WorkloadIdentity] {
	return func(yield func(owner, *api.WorkloadIdentity) bool) {
		for _, task := range append(present(group.Tasks), &api.Task{Services: group.Services}) {
			for _, service := range present(task.Services) {
				if service.Identity != nil && !yield(owner{widmgr.KindService, task.Name}, service.Identity) {
					return
				}
			}
			for _, identity := range present(task.Identities) {
				if !yield(owner{widmgr.KindTask, task.Name}, identity) {
					return
				}
			}
		}
	}
}

func present[T any](items []*T) []*T {
	return slices.DeleteFunc(slices.Clone(items), func(item *T) bool { return item == nil })
}
