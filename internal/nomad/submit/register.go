// Package submit does to a job what a Nomad server does between submission and
// placement, as far as Consul identities depend on it.
package submit

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/taskenv"
)

// Register changes the job as a server with default identities does: it sets
// defaults, settles service names, and adds Connect's tasks and the implicit
// identities. A job that a server has stored comes out unchanged.
func Register(job *api.Job) error { return RegisterWithin(job, new(taskenv.Budget)) }

// RegisterWithin is like [Register], and spends the given budget.
func RegisterWithin(job *api.Job, budget *taskenv.Budget) error {
	if err := validate(job); err != nil {
		return err
	}
	setDefault(&job.Name, *job.ID)
	setDefault(&job.Namespace, api.DefaultNamespace)
	setDefault(&job.Region, api.GlobalRegion)
	r := registration{job: job, budget: budget}
	for _, group := range job.TaskGroups {
		if err := r.settleNames(group); err != nil {
			return fmt.Errorf("group %.300q: %w", *group.Name, err)
		}
		if err := checkProviders(group); err != nil {
			return err
		}
		if err := cmp.Or(r.addConnect(group), r.addIdentities(group)); err != nil {
			return fmt.Errorf("group %.300q: %w", *group.Name, err)
		}
	}
	return nil
}

const (
	maxParts    = 80_000
	maxNamesMiB = 16
)

var (
	errTooManyParts = fmt.Errorf("the job has more groups, tasks and services than the limit of %d", maxParts)
	errNamesTooLong = fmt.Errorf("the names of the job's allocations, services and identities add up to more than the limit of %d MiB", maxNamesMiB)
)

// registration is a job on its way through [Register], and what it has cost so far.
type registration struct {
	job       *api.Job
	budget    *taskenv.Budget
	nameBytes int
}

// join builds a name, unless the job's names would pass their limit with it.
func (r *registration) join(parts ...string) (string, error) {
	for _, part := range parts {
		if r.nameBytes += len(part); r.nameBytes > maxNamesMiB<<20 {
			return "", errNamesTooLong
		}
	}
	return strings.Join(parts, ""), nil
}

func validate(job *api.Job) error {
	if job.ID == nil || *job.ID == "" {
		job.ID = job.Name
	}
	switch {
	case job.ID == nil || *job.ID == "":
		return errors.New("the job has no ID")
	case len(job.TaskGroups) == 0:
		return errors.New("the job has no group")
	}
	seen, parts := map[string]bool{}, 0
	for _, group := range job.TaskGroups {
		switch {
		case group == nil || group.Name == nil || *group.Name == "":
			return errors.New("a group has no name")
		case seen[*group.Name]:
			return fmt.Errorf("two groups are named %.300q", *group.Name)
		case slices.ContainsFunc(group.Tasks, func(t *api.Task) bool { return t == nil || t.Name == "" || slices.Contains(t.Services, nil) }):
			return fmt.Errorf("group %.300q has a task without a name, or with a null service", *group.Name)
		case slices.Contains(group.Services, nil) || slices.Contains(group.Networks, nil):
			return fmt.Errorf("group %.300q has a null service or network", *group.Name)
		}
		seen[*group.Name] = true
		parts += 1 + len(group.Services)
		for _, task := range group.Tasks {
			parts += 1 + len(task.Services)
		}
		if parts > maxParts {
			return errTooManyParts
		}
	}
	return nil
}

func setDefault(field **string, value string) {
	if *field == nil || **field == "" {
		*field = &value
	}
}

func (r *registration) settleNames(group *api.TaskGroup) error {
	// Place repeats these in the allocation's name.
	if _, err := r.join(*r.job.ID, *group.Name); err != nil {
		return err
	}
	for _, service := range group.Services {
		if err := r.settleName(service, "${JOB}-${TASKGROUP}", *group.Name, "group"); err != nil {
			return err
		}
	}
	for _, task := range group.Tasks {
		for _, service := range task.Services {
			if err := r.settleName(service, "${BASE}", *group.Name, task.Name); err != nil {
				return err
			}
			service.TaskName = cmp.Or(service.TaskName, task.Name)
		}
	}
	return nil
}

func (r *registration) settleName(service *api.Service, unnamed, group, task string) error {
	service.Provider = cmp.Or(service.Provider, api.ServiceProviderConsul)
	service.Cluster = cmp.Or(service.Cluster, consultoken.DefaultCluster)
	name, job := cmp.Or(service.Name, unnamed), *r.job.Name
	var replacements []string
	for reference, parts := range map[string][]string{
		"${JOB}":       {job},
		"${TASKGROUP}": {group},
		"${TASK}":      {task},
		"${BASE}":      {job, "-", group, "-", task},
	} {
		// Each use is counted before the name is built.
		for use := range strings.Count(name, reference) {
			value, err := r.join(parts...)
			if err != nil {
				return err
			}
			if use == 0 {
				replacements = append(replacements, reference, value)
			}
		}
	}
	if service.Name = name; len(replacements) > 0 {
		service.Name = strings.NewReplacer(replacements...).Replace(name)
	}
	return nil
}

// checkProviders keeps a misspelt provider from being taken for a service that
// needs no token.
func checkProviders(group *api.TaskGroup) error {
	services := slices.Clone(group.Services)
	for _, task := range group.Tasks {
		services = append(services, task.Services...)
	}
	for _, service := range services {
		if service.Provider != api.ServiceProviderConsul && service.Provider != "nomad" {
			return fmt.Errorf(`service %.300q has the provider %.300q; Nomad takes "consul" or "nomad"`, service.Name, service.Provider)
		}
	}
	return nil
}

func defaultIdentity() *api.WorkloadIdentity {
	return &api.WorkloadIdentity{Audience: []string{workloadauth.Audience}, TTL: time.Hour}
}

func (r *registration) addIdentities(group *api.TaskGroup) error {
	if err := r.addServiceIdentities(group.Services); err != nil {
		return err
	}
	for _, task := range group.Tasks {
		if err := cmp.Or(r.addServiceIdentities(task.Services), r.addTaskIdentity(group, task)); err != nil {
			return err
		}
	}
	return nil
}

func (r *registration) addTaskIdentity(group *api.TaskGroup, task *api.Task) error {
	if task.Consul == nil && group.Consul == nil {
		return nil
	}
	name, err := r.join("consul_", cmp.Or(clusterOf(task.Consul), clusterOf(group.Consul), consultoken.DefaultCluster))
	if err == nil && !slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && id.Name == name }) {
		identity := defaultIdentity()
		identity.Name = name
		task.Identities = append(task.Identities, identity)
	}
	return err
}

func clusterOf(block *api.Consul) string {
	if block == nil {
		return ""
	}
	return block.Cluster
}

func (r *registration) addServiceIdentities(services []*api.Service) (err error) {
	for _, service := range services {
		if service.Provider != api.ServiceProviderConsul {
			continue
		}
		if service.Identity == nil {
			service.Identity = defaultIdentity()
		}
		owner := ""
		if service.TaskName != "" {
			owner = service.TaskName + "-"
		}
		service.Identity.ServiceName = service.Name
		if service.Identity.Name, err = r.join("consul-service_", owner, service.Name, "-", service.PortLabel); err != nil {
			return err
		}
	}
	return nil
}

// submissionEnv holds what a server knows before placement: the job, the group
// and their meta. The allocation index counts as 0.
func (r *registration) submissionEnv(group *api.TaskGroup) (taskenv.Env, error) {
	return r.budget.New(&api.Allocation{Job: WithOnly(r.job, group), TaskGroup: *group.Name}, nil)
}

// WithOnly returns a shallow copy of the job with just this group. Finding an
// allocation's group in it takes no longer for a job of many groups.
func WithOnly(job *api.Job, group *api.TaskGroup) *api.Job {
	job = new(*job)
	job.TaskGroups = []*api.TaskGroup{group}
	return job
}
