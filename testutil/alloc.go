package testutil

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/submit"
)

// Node returns a node in datacenter "dc1".
func Node() *api.Node {
	return &api.Node{
		ID: uuid.NewString(), Name: "node1", Datacenter: "dc1", NodePool: "default",
		Attributes: map[string]string{"kernel.name": "linux"},
		Meta:       map[string]string{"rack": "r1"},
	}
}

// Services returns a service for each name.
func Services(names ...string) []*api.Service {
	services := make([]*api.Service, len(names))
	for i, name := range names {
		services[i] = &api.Service{Name: name}
	}
	return services
}

// NumberedServices returns the services svc-0 to svc-(n-1).
func NumberedServices(n int) []*api.Service {
	services := make([]*api.Service, n)
	for i := range services {
		services[i] = &api.Service{Name: fmt.Sprintf("svc-%d", i)}
	}
	return services
}

// Task returns a task with a consul block, so it wants a token of its own.
func Task(name string, services ...string) *api.Task {
	return &api.Task{Name: name, Consul: &api.Consul{}, Services: Services(services...)}
}

// Group returns the group "web".
func Group(services []*api.Service, tasks ...*api.Task) *api.TaskGroup {
	return &api.TaskGroup{Name: new("web"), Services: services, Tasks: tasks}
}

// Alloc returns a new allocation of the job "shop", as Nomad would make it of
// the group: with defaults, implicit identities and ports. The group is not changed.
func Alloc(t testing.TB, group *api.TaskGroup) *api.Allocation {
	t.Helper()
	var job api.Job
	encoded, err := json.Marshal(api.Job{ID: new("shop"), TaskGroups: []*api.TaskGroup{group}})
	must.NoError(t, err)
	must.NoError(t, json.Unmarshal(encoded, &job))
	must.NoError(t, submit.Register(&job))
	return submit.Place(&job, job.TaskGroups[0], uuid.NewString(), 0)
}

// Updated returns the allocation as an in-place update to the group would leave it.
func Updated(t testing.TB, alloc *api.Allocation, group *api.TaskGroup) *api.Allocation {
	t.Helper()
	updated := Alloc(t, group)
	updated.ID, updated.NodeID, updated.AllocModifyIndex = alloc.ID, alloc.NodeID, alloc.AllocModifyIndex+1
	return updated
}
