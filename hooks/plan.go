package hooks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/services"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// Login is one exchange of a workload identity for a Consul token.
type Login struct {
	widmgr.Handle
	// Task is empty for a group service.
	Task    string
	Cluster string
	// Namespace is the Consul namespace that the job asks for, if any.
	Namespace string
	// Instance is the ID under which Nomad registers the service, and Port the
	// label of its port. Both are empty for a task.
	Instance string
	Port     string
	// ForTask is the task that a group service names, if any.
	ForTask string
	// Variables are those that the name depends on, directly or through others.
	Variables []string
}

// Key returns the key of the login's token.
func (l Login) Key() consultoken.Key {
	return consultoken.Key{
		Cluster:  l.Cluster,
		Service:  l.Kind == widmgr.KindService,
		Task:     l.Task,
		Identity: l.Identity,
		Workload: l.Workload,
		Name:     l.Name,
	}
}

// DependsOnNode reports whether the name uses a value that differs from node to node.
func (l Login) DependsOnNode() bool {
	return slices.ContainsFunc(l.Variables, func(name string) bool {
		family, _, _ := strings.Cut(name, ".")
		return name == "NOMAD_DC" || name != "node.region" && slices.Contains([]string{"node", "attr", "meta"}, family)
	})
}

// Plan is what an allocation wants from Consul.
type Plan struct {
	// Logins are in the job's order.
	Logins []Login
	// Warnings describe names that Nomad accepts, but that may not work.
	Warnings []string
}

// Wanted returns the logins that an allocation wants on a node. It does no I/O.
// If any name cannot work, it refuses the whole plan with a [NameError]. It also
// refuses an allocation that would take too much time or memory to plan.
func Wanted(alloc *api.Allocation, node *api.Node) (Plan, error) {
	return NewJobPlanner(new(taskenv.Budget)).Wanted(alloc, node)
}

// Wanted is like the function [Wanted], but the work of earlier calls counts
// towards the limits.
func (j *JobPlanner) Wanted(alloc *api.Allocation, node *api.Node) (Plan, error) {
	plan, err := j.partialPlan(alloc, node)
	if err != nil {
		return Plan{}, err
	}
	return plan, nil
}

// partialPlan returns the logins whose names can work, along with the refusal of the others.
func partialPlan(alloc *api.Allocation, node *api.Node) (Plan, error) {
	return NewJobPlanner(new(taskenv.Budget)).partialPlan(alloc, node)
}

func (j *JobPlanner) partialPlan(alloc *api.Allocation, node *api.Node) (Plan, error) {
	group, err := taskenv.Group(alloc)
	if err != nil {
		return Plan{}, err
	}
	if err := j.budget.Spend(len(group.Tasks), 0); err != nil {
		return Plan{}, err
	}
	scopes := scopesOf(group)
	count, err := j.admit(alloc, scopes)
	if count == 0 || err != nil {
		return Plan{}, err
	}
	env, err := j.budget.New(alloc, node)
	if err != nil {
		return Plan{}, err
	}
	p := planner{job: j, allocID: alloc.ID, env: env}
	p.Logins = make([]Login, 0, count)
	for _, s := range scopes {
		if err := p.add(s); err != nil {
			return Plan{}, fmt.Errorf("%s: %w", s, err)
		}
	}
	p.warn(collisions(p.Logins))
	if err := j.Err(); err != nil {
		return Plan{}, err
	}
	return p.Plan, p.refusal()
}

type planner struct {
	Plan
	refusals
	job     *JobPlanner
	allocID string
	env     taskenv.Env
}

func (p *planner) add(s scope) error {
	env, declared := p.env, s.services()
	if s.task != nil && len(declared) > 0 {
		var err error
		if env, err = p.env.WithTask(s.task); err != nil {
			return err
		}
	}
	templates := envTemplatesOf(s.task, p.job.budget)
	for _, service := range declared {
		if err := cmp.Or(p.addService(s, service, env, templates), p.job.Err()); err != nil {
			return err
		}
	}
	if identity := s.taskIdentity(); identity != "" {
		p.addLogin(Login{
			Handle:    widmgr.TaskHandle(s.task, identity),
			Task:      s.task.Name,
			Cluster:   s.cluster(),
			Namespace: s.namespace(),
		})
	}
	return p.job.Err()
}

func (p *planner) addService(s scope, service *api.Service, env taskenv.Env, templates envTemplates) error {
	handle, err := widmgr.ServiceHandle(service, env)
	if err != nil {
		return err
	}
	port, err := env.Expand(service.PortLabel)
	if err != nil {
		return err
	}
	login := Login{Handle: handle, Port: port, Cluster: cmp.Or(service.Cluster, s.cluster()), Namespace: s.namespace()}
	owner := "group-" + *s.group.Name
	if s.task != nil {
		login.Task, owner = s.task.Name, s.task.Name
	} else {
		login.ForTask = service.TaskName
	}
	if !p.accepts(login, s, env) {
		return nil
	}
	trace := env.Trace(service.Name)
	login.Variables = trace.Variables
	login.Instance = services.Prefix(p.allocID) + strings.Join([]string{owner, handle.Name, port}, "-")
	p.addLogin(login)
	p.warn(nameWarnings(login, trace, templates))
	return nil
}

func (p *planner) addLogin(login Login) {
	p.job.countText(login.Identity, login.Workload, login.Name, login.Cluster, login.Instance)
	p.Logins = append(p.Logins, login)
}

func (p *planner) warn(warnings []string) {
	p.job.countText(warnings...)
	p.Warnings = append(p.Warnings, warnings...)
}
