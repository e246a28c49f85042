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
	"github.com/consulhook/consulhook/internal/workloadauth"
	"github.com/consulhook/consulhook/taskenv"
)

// Register changes the job as a server with default identities does: it sets
// defaults, settles service names, and adds Connect's tasks and the implicit
// identities. A job that a server has stored comes out unchanged.
func Register(job *api.Job) error {
	if err := validate(job); err != nil {
		return err
	}
	for _, group := range job.TaskGroups {
		setDefaults(job, group)
		if err := checkProviders(group); err != nil {
			return err
		}
		if err := addConnect(job, group); err != nil {
			return fmt.Errorf("group %q: %w", *group.Name, err)
		}
		addIdentities(group)
	}
	return nil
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
	seen := map[string]bool{}
	for _, group := range job.TaskGroups {
		switch {
		case group == nil || group.Name == nil || *group.Name == "":
			return errors.New("a group has no name")
		case seen[*group.Name]:
			return fmt.Errorf("two groups are named %q", *group.Name)
		case slices.ContainsFunc(group.Tasks, func(t *api.Task) bool { return t == nil || t.Name == "" || slices.Contains(t.Services, nil) }):
			return fmt.Errorf("group %q has a task without a name, or with a null service", *group.Name)
		case slices.Contains(group.Services, nil) || slices.Contains(group.Networks, nil):
			return fmt.Errorf("group %q has a null service or network", *group.Name)
		}
		seen[*group.Name] = true
	}
	return nil
}

func setDefault(field **string, value string) {
	if *field == nil || **field == "" {
		*field = &value
	}
}

func setDefaults(job *api.Job, group *api.TaskGroup) {
	setDefault(&job.Name, *job.ID)
	setDefault(&job.Namespace, api.DefaultNamespace)
	setDefault(&job.Region, api.GlobalRegion)
	for _, service := range group.Services {
		settleName(service, *job.Name+"-"+*group.Name, *job.Name, *group.Name, "group")
	}
	for _, task := range group.Tasks {
		for _, service := range task.Services {
			settleName(service, "${BASE}", *job.Name, *group.Name, task.Name)
			service.TaskName = cmp.Or(service.TaskName, task.Name)
		}
	}
}

func settleName(service *api.Service, unnamed, job, group, task string) {
	service.Name = strings.NewReplacer(
		"${JOB}", job,
		"${TASKGROUP}", group,
		"${TASK}", task,
		"${BASE}", job+"-"+group+"-"+task,
	).Replace(cmp.Or(service.Name, unnamed))
	service.Provider = cmp.Or(service.Provider, api.ServiceProviderConsul)
	service.Cluster = cmp.Or(service.Cluster, consultoken.DefaultCluster)
}

// checkProviders keeps a misspelt provider from passing for "wants no token".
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

func addIdentities(group *api.TaskGroup) {
	addServiceIdentities(group.Services)
	for _, task := range group.Tasks {
		addServiceIdentities(task.Services)
		if task.Consul == nil && group.Consul == nil {
			continue
		}
		identity := defaultIdentity()
		identity.Name = "consul_" + cmp.Or(clusterOf(task.Consul), clusterOf(group.Consul), consultoken.DefaultCluster)
		if !slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && id.Name == identity.Name }) {
			task.Identities = append(task.Identities, identity)
		}
	}
}

func clusterOf(block *api.Consul) string {
	if block == nil {
		return ""
	}
	return block.Cluster
}

func addServiceIdentities(services []*api.Service) {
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
		service.Identity.Name = "consul-service_" + owner + service.Name + "-" + service.PortLabel
		service.Identity.ServiceName = service.Name
	}
}

// submissionEnv holds what a server knows before placement: the job, the group
// and their meta. The allocation index counts as 0.
func submissionEnv(job *api.Job, group *api.TaskGroup) (taskenv.Env, error) {
	return taskenv.New(&api.Allocation{Job: job, TaskGroup: *group.Name}, nil)
}
