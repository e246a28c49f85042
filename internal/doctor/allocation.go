package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// allocation is a real allocation, or the plan of a job file's group, and what it should have in Consul.
type allocation struct {
	*api.Allocation
	// nodeIDs are the nodes that run it, or could.
	nodeIDs []string
	group   *api.TaskGroup
	trust   trust
	// datacenter is Consul's, and nomadVersion the client's.
	datacenter, nomadVersion string
	workloads                []*workload
	tasks                    []*task

	// planned is set for a job file's group, and warnings are those of its plan.
	planned  bool
	warnings []string

	// nodeRead is false if only the ID and name of a real one's node are known.
	nodeRead bool
	// unplanned is why a real one's workloads are not known.
	unplanned error
	// refused are the services that are left out of the group because their names cannot work.
	refused []refusedName
	// historyLost is set if Nomad has dropped the version of the job that the allocation started with.
	historyLost bool
	// logins is when it made its logins.
	logins nomad.Window
	// hooked is set if the proxy or the hook makes the logins on its node.
	hooked bool
	// agent is its Consul agent. catalog is nil if it was not read, and view if that is not the agent which doctor asks.
	agent   consulNode
	catalog *consulapi.CatalogNodeServiceList
	view    *agentView
}

type refusedName struct {
	*hooks.NameError
	hasIdentity bool
}

// workload is a service or a task that has a login, or a service that is registered without one.
type workload struct {
	hooks.Login
	alloc *allocation
	// service is empty for a task.
	service *api.Service
	// hasIdentity is false if Nomad makes no login. implicit is set if a job file leaves the identity to the servers.
	hasIdentity, implicit bool
	claims                widmgr.Claims
	// login is what would happen if it logged in now.
	login prediction
	// clash is a service of another name whose name and port join into the same instance ID.
	clash *workload
	// added is set for a service that an update in place added or renamed.
	added bool

	// token is its newest one, and oldest the oldest that is still live. Both are nil if there is none, or if they could not be read.
	token, oldest *consulToken
	// grantsSure is false if the token may be that of another workload, which has other grants.
	grantsSure bool
	loss       *loss
}

// task is any task. If it has no login, its workload is a blank one that is not among the allocation's.
type task struct {
	*workload
	spec *api.Task
	// templates are what the job says, unless event says what they wait for or failed on.
	templates jobplan.Templates
	event     string
}

// standIn names the identity of a service that has none. The planner would skip it, but Nomad registers it.
const standIn = "none"

func newAllocation(alloc *api.Allocation, node *api.Node) *allocation {
	alloc.ClientStatus = settledStatus(alloc.ClientStatus, alloc.TaskStates)
	a := &allocation{Allocation: alloc, nodeIDs: []string{node.ID}, agent: consulNodeOf(node), nomadVersion: node.Attributes["nomad.version"]}
	a.nodeRead, a.logins = node.Datacenter != "", nomad.LoginWindow(alloc.CreateTime, alloc.TaskStates)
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
	byInstance := map[string]*workload{}
	for _, login := range where(wanted.Logins, func(login hooks.Login) bool { return login.Cluster == consultoken.DefaultCluster }) {
		w := a.addWorkload(login)
		if other := byInstance[w.Instance]; other != nil && w.Instance != "" && other.Name != w.Name {
			w.clash, other.clash = other, w
		}
		byInstance[w.Instance] = w
	}
	a.addTasks(jobplan.TemplatesOf(a.group))
	return a
}

func (a *allocation) addWorkload(login hooks.Login) *workload {
	w := &workload{Login: login, alloc: a, service: serviceOf(a.group, login), hasIdentity: login.Identity != standIn}
	a.workloads = append(a.workloads, w)
	return w
}

// serviceOf returns the block that a service's login is for.
func serviceOf(group *api.TaskGroup, login hooks.Login) *api.Service {
	services := group.Services
	if login.Task != "" {
		services = cmp.Or(find(group.Tasks, func(task *api.Task) bool { return task.Name == login.Task }), &api.Task{}).Services
	}
	return cmp.Or(find(services, func(service *api.Service) bool {
		return service.Name == login.Workload && service.Identity != nil && service.Identity.Name == login.Identity
	}), &api.Service{})
}

func (a *allocation) addTasks(templates []jobplan.Templates) {
	templatesOf := keyBy(templates, func(t jobplan.Templates) string { return t.Task })
	own := groupBy(where(a.workloads, func(w *workload) bool { return w.Kind == widmgr.KindTask }), func(w *workload) string { return w.Task })
	for _, spec := range a.group.Tasks {
		t := &task{workload: cmp.Or(cmp.Or(own[spec.Name]...), &workload{alloc: a}), spec: spec, event: templateEvent(a.stateOf(spec.Name))}
		t.hasIdentity = slices.ContainsFunc(spec.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && strings.HasPrefix(id.Name, "consul_") })
		if t.event != "" {
			t.templates.Reads = jobtemplate.Awaited(t.event)
		} else if a.planned || t.started() {
			t.templates = templatesOf[spec.Name]
		}
		a.tasks = append(a.tasks, t)
	}
}

// templateEvent returns the event that says what a task's templates wait for or failed on, or "".
func templateEvent(task api.TaskState) string {
	for i, event := range slices.Backward(task.Events) {
		waits := i == len(task.Events)-1 && task.State == nomad.TaskPending && strings.HasPrefix(event.DisplayMessage, "Missing: ")
		if waits || task.Failed && strings.HasPrefix(event.DisplayMessage, "Template failed") && len(jobtemplate.Awaited(event.DisplayMessage)) > 0 {
			return event.DisplayMessage
		}
	}
	return ""
}

// leaveOut takes a service whose name is refused out of the group, so that it hides no fault of the others.
func (a *allocation) leaveOut(err error) (removed bool) {
	const most = 20
	refusal, refused := errors.AsType[*hooks.NameError](err)
	if !refused || len(a.refused) >= most {
		return false
	}
	services := &a.group.Services
	if task := find(a.group.Tasks, func(task *api.Task) bool { return task.Name == refusal.Task }); task != nil {
		services = &task.Services
	}
	i := slices.IndexFunc(*services, func(service *api.Service) bool { return service.Name == refusal.Service })
	if i >= 0 {
		a.refused = append(a.refused, refusedName{refusal, (*services)[i].Identity.Name != standIn})
		*services = slices.Delete(*services, i, i+1)
	}
	return i >= 0
}

// markAdded compares with the version that the allocation started with, or else
// with the oldest that Nomad still has of those that came later.
func (a *allocation) markAdded(versions []*api.Job) {
	first, byNumber := a.Job, groupBy(versions, func(job *api.Job) uint64 { return *job.Version })
	for *first.JobModifyIndex > a.CreateIndex && *first.Version > 0 && byNumber[*first.Version-1] != nil {
		first = byNumber[*first.Version-1][0]
	}
	a.historyLost = *first.JobModifyIndex > a.CreateIndex && *first.Version > 0
	group := first.LookupTaskGroup(a.TaskGroup)
	for _, w := range a.workloads {
		w.added = w.Kind == widmgr.KindService && w.hasIdentity && group != nil && serviceOf(group, w.Login).Identity == nil
	}
}

// replace is the advice to make Nomad start the allocation anew, with new logins.
func (a *allocation) replace() string {
	return fmt.Sprintf("run `nomad alloc stop -detach -namespace %s %s`", word(a.Namespace), a.ID)
}

// settledStatus counts an allocation as failed once its set-up has. Nomad says "pending" for a moment longer.
func settledStatus(clientStatus string, tasks map[string]*api.TaskState) string {
	if clientStatus == api.AllocClientStatusPending && nomad.SetupFailure(tasks) != nil {
		return api.AllocClientStatusFailed
	}
	return clientStatus
}

func allocationID(a *allocation) string { return a.ID }

func (a *allocation) live() bool {
	return !a.planned && a.DesiredStatus == api.AllocDesiredStatusRun && nomad.HoldsTokens(a.ClientStatus, a.TaskStates)
}

func (a *allocation) hasServices() bool {
	return slices.ContainsFunc(a.workloads, (*workload).isRegistered)
}

func (a *allocation) hasAgent() bool { return a.agent.name != "" && consul.FitsInURL(a.agent.name) }

func (a *allocation) stateOf(task string) api.TaskState {
	return *cmp.Or(a.TaskStates[task], &api.TaskState{})
}

// started reports whether the task runs, and so has rendered its templates.
func (t *task) started() bool { return t.alloc.stateOf(t.spec.Name).State == nomad.TaskRunning }

// held returns the workload's token if that is known, and else the one that a login would get now, which may be nil.
func (w *workload) held() *workloadToken {
	if w.token == nil || !w.grantsSure {
		return w.login.token
	}
	selector := cmp.Or(w.login.selector, fmt.Sprintf("value.nomad_%s == %q", w.Kind, w.Name))
	return &workloadToken{grants: w.token.grants, datacenter: w.alloc.datacenter, method: w.token.AuthMethod, selector: selector}
}

// needsToken is false once the workload's task has ended.
func (w *workload) needsToken() bool {
	return w.hasIdentity && w.alloc.stateOf(w.Task).State != nomad.TaskDead
}

// isRegistered reports whether Nomad should have the workload in Consul now.
func (w *workload) isRegistered() bool {
	if w.Kind != widmgr.KindService || w.Task != "" {
		return w.Kind == widmgr.KindService && w.alloc.stateOf(w.Task).State == nomad.TaskRunning
	}
	return slices.ContainsFunc(w.alloc.group.Tasks, func(task *api.Task) bool {
		return (task.Lifecycle == nil || task.Lifecycle.Hook != api.TaskLifecycleHookPoststop) && w.alloc.stateOf(task.Name).State != nomad.TaskDead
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

// clientsByAgent names the Nomad clients that use each Consul agent.
func clientsByAgent(nodes []*api.Node) map[consulNode][]string {
	byAgent := map[consulNode][]string{}
	for agent, clients := range groupBy(nodes, consulNodeOf) {
		if agent.name != "" {
			byAgent[agent] = distinct(mapped(clients, func(node *api.Node) string { return fmt.Sprintf("%q (%.8s)", node.Name, node.ID) }))
		}
	}
	return byAgent
}
