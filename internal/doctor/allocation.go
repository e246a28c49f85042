package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// allocation is an allocation, and what it should have in Consul.
type allocation struct {
	*api.Allocation
	// node has only its ID and name if it could not be read.
	node  *api.Node
	group *api.TaskGroup
	// workloads is empty if unplanned is set.
	workloads []*workload
	unplanned error
	// refusals are about the services that are left out because their names cannot work.
	refusals []Finding
	// historyLost is set if Nomad has dropped the version of the job that the allocation started with.
	historyLost bool
	// hooked is set if the proxy or the hook makes the logins on its node.
	hooked bool
}

// workload is a service or a task of an allocation.
type workload struct {
	hooks.Login
	alloc *allocation
	// hasIdentity is false for a service that Nomad makes no login for.
	hasIdentity bool
	hasSidecar  bool
	// clash is a service of another name whose name and port join into the same instance ID.
	clash *workload
	// added is set for a service that an update in place added or renamed.
	added bool

	// token is nil if it is gone, or if the tokens could not be read.
	token *loginToken
	// grantsSure is false if the token may be that of another workload, which has other grants.
	grantsSure bool
	loss       *loss
	inCatalog  bool
}

// read returns the allocations that still exist. progress may be nil.
func (l *look) read(ctx context.Context, ids []string, progress func(done, total int)) ([]*allocation, error) {
	var done atomic.Int64
	allocs, err := readEach[api.Allocation](ctx, l.nomad.client, "alloc", "/v1/allocation/", ids, func() {
		if progress != nil {
			progress(int(done.Add(1)), len(ids))
		}
	})
	if err != nil {
		return nil, err
	}
	nodes, _ := l.nomad.readyNodes(ctx, "") // observe reports the error.
	byID := map[string]*api.Node{}
	for _, node := range nodes {
		byID[node.ID] = node
	}
	allocations := mapped(allocs, func(alloc *api.Allocation) *allocation {
		return newAllocation(alloc, cmp.Or(byID[alloc.NodeID], &api.Node{ID: alloc.NodeID, Name: alloc.NodeName}))
	})
	return allocations, request.ForEach(ctx, allocations, l.readHistory)
}

// standIn names the identity of a service that has none. The planner would skip it, but Nomad registers it.
const standIn = "none"

func newAllocation(alloc *api.Allocation, node *api.Node) *allocation {
	alloc.ClientStatus = settledStatus(alloc.ClientStatus, alloc.TaskStates)
	a := &allocation{Allocation: alloc, node: node}
	if a.group, a.unplanned = taskenv.Group(alloc); a.unplanned != nil {
		a.group = &api.TaskGroup{}
		return a
	}
	for _, task := range append([]*api.Task{{Services: a.group.Services}}, a.group.Tasks...) {
		for _, service := range task.Services {
			service.Identity = cmp.Or(service.Identity, &api.WorkloadIdentity{Name: standIn})
		}
	}
	wanted, err := hooks.Wanted(alloc, node)
	for a.leaveOut(err) {
		wanted, err = hooks.Wanted(alloc, node)
	}
	a.unplanned = err
	for _, login := range wanted.Logins {
		if login.Cluster == consultoken.DefaultCluster {
			connect := serviceOf(a.group, login).Connect
			a.workloads = append(a.workloads, &workload{Login: login, alloc: a, hasIdentity: login.Identity != standIn, hasSidecar: connect != nil && connect.SidecarService != nil})
		}
	}
	byInstance := map[string]*workload{}
	for _, w := range a.workloads {
		if other := byInstance[w.Instance]; other != nil && w.Instance != "" && other.Name != w.Name {
			w.clash, other.clash = other, w
		}
		byInstance[w.Instance] = w
	}
	return a
}

// leaveOut takes a service whose name is refused out of the group, so that it hides no fault of the others.
func (a *allocation) leaveOut(err error) (removed bool) {
	const most = 20
	refusal, refused := errors.AsType[*hooks.NameError](err)
	if !refused || len(a.refusals) >= most {
		return false
	}
	services := &a.group.Services
	if i := slices.IndexFunc(a.group.Tasks, func(task *api.Task) bool { return task.Name == refusal.Task }); i >= 0 {
		services = &a.group.Tasks[i].Services
	}
	i := slices.IndexFunc(*services, func(service *api.Service) bool { return service.Name == refusal.Service })
	if i < 0 {
		return false
	}
	finding := nameRefused(refusal.Error())
	switch {
	case (*services)[i].Identity.Name == standIn:
		finding = Job.notChecked(refusal.Error(), "that service in the catalog", "write its name without variables")
	// It was added in place, and Nomad may have registered it with the agent's token.
	case a.live():
		finding.Level = Warning
	}
	a.refusals, *services = append(a.refusals, finding), slices.Delete(*services, i, i+1)
	return true
}

// name marks a finding as being about this allocation.
func (a *allocation) name(finding Finding) Finding {
	finding.Allocation = a.ID
	return finding.about(fmt.Sprintf("allocation %s (%s)", a.ID, a.Name))
}

// replace is the command that makes Nomad start the allocation anew, with new logins.
func (a *allocation) replace() string {
	return fmt.Sprintf("`nomad alloc stop -detach -namespace %s %s`", word(a.Namespace), a.ID)
}

// settledStatus counts an allocation as failed once its set-up has. Nomad says "pending" for a moment longer.
func settledStatus(clientStatus string, tasks map[string]*api.TaskState) string {
	failed := func(event *api.TaskEvent) bool { return event.Type == api.TaskSetupFailure }
	for _, task := range tasks {
		if clientStatus == api.AllocClientStatusPending && task != nil && slices.ContainsFunc(task.Events, failed) {
			return api.AllocClientStatusFailed
		}
	}
	return clientStatus
}

// holdsTokens reports whether an allocation has made its logins, and has not ended.
func holdsTokens(clientStatus string, tasks map[string]*api.TaskState) bool {
	return clientStatus == api.AllocClientStatusRunning || clientStatus == api.AllocClientStatusPending && isSetUp(tasks)
}

// isSetUp reports whether a task has an event after "Received", which happens
// only after the logins.
func isSetUp(tasks map[string]*api.TaskState) bool { return !loginWindow(0, tasks).end.IsZero() }

func (a *allocation) live() bool {
	return a.DesiredStatus == api.AllocDesiredStatusRun && holdsTokens(a.ClientStatus, a.TaskStates)
}

const (
	taskPending = "pending"
	taskRunning = "running"
	taskDead    = "dead"
)

func (a *allocation) task(name string) api.TaskState {
	return *cmp.Or(a.TaskStates[name], &api.TaskState{})
}

// needsToken is false once the workload's task has ended.
func (w *workload) needsToken() bool { return w.hasIdentity && w.alloc.task(w.Task).State != taskDead }

// isRegistered reports whether Nomad should have the workload in Consul now.
func (w *workload) isRegistered() bool {
	if w.Kind != widmgr.KindService || w.Task != "" {
		return w.Kind == widmgr.KindService && w.alloc.task(w.Task).State == taskRunning
	}
	return slices.ContainsFunc(w.alloc.group.Tasks, func(task *api.Task) bool {
		return (task.Lifecycle == nil || task.Lifecycle.Hook != api.TaskLifecycleHookPoststop) && w.alloc.task(task.Name).State != taskDead
	})
}

// usesAgentsToken says why Nomad registers the service with its agent's token, or is empty.
func (w *workload) usesAgentsToken() string {
	switch {
	case !w.hasIdentity:
		return "it has no identity"
	case w.alloc.hooked || w.Kind != widmgr.KindService:
		return ""
	case w.added:
		return "it was added in place"
	case w.Name != w.Workload:
		return "its name is interpolated"
	}
	return ""
}

// consulNode is a node of Consul's catalog. Its name is empty if it is not known.
type consulNode struct{ datacenter, name string }

func consulNodeOf(node *api.Node) consulNode {
	return consulNode{node.Attributes["consul.datacenter"], node.Attributes["unique.consul.name"]}
}
