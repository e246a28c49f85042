package hooks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
)

// scope is a group, or one of its tasks: something that can have services.
type scope struct {
	group *api.TaskGroup
	task  *api.Task
}

func scopesOf(group *api.TaskGroup) []scope {
	scopes := []scope{{group: group}}
	for _, task := range group.Tasks {
		if task != nil {
			scopes = append(scopes, scope{group, task})
		}
	}
	return scopes
}

func (s scope) String() string {
	if s.task != nil {
		return fmt.Sprintf("task %.300q", s.task.Name)
	}
	return fmt.Sprintf("group %.300q", *s.group.Name)
}

// consulServices returns the services that Nomad registers in Consul.
func (s scope) consulServices() []*api.Service {
	services := s.group.Services
	if s.task != nil {
		services = s.task.Services
	}
	return slices.DeleteFunc(slices.Clone(services), func(service *api.Service) bool {
		return service == nil || cmp.Or(service.Provider, api.ServiceProviderConsul) != api.ServiceProviderConsul
	})
}

// services returns those that want a token.
func (s scope) services() []*api.Service {
	return slices.DeleteFunc(s.consulServices(), func(service *api.Service) bool { return service.Identity == nil })
}

// taskIdentity returns the name of the task's Consul identity, if it has one.
func (s scope) taskIdentity() string {
	if s.task == nil {
		return ""
	}
	for _, id := range s.task.Identities {
		if id != nil && strings.HasPrefix(id.Name, "consul_") && id.Name[len("consul_"):] == s.cluster() {
			return id.Name
		}
	}
	return ""
}

func (s scope) consulBlocks() (task, group api.Consul) {
	if s.task != nil && s.task.Consul != nil {
		task = *s.task.Consul
	}
	if s.group.Consul != nil {
		group = *s.group.Consul
	}
	return task, group
}

func (s scope) cluster() string {
	task, group := s.consulBlocks()
	return cmp.Or(task.Cluster, group.Cluster, consultoken.DefaultCluster)
}

// namespace does not fall back from a task's consul block to its group's, as the cluster does.
func (s scope) namespace() string {
	task, group := s.consulBlocks()
	if s.task != nil && s.task.Consul != nil {
		return task.Namespace
	}
	return group.Namespace
}
