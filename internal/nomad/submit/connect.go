package submit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// addConnect gives each sidecar and gateway its task and ports. Those are named
// after the service, so the server interpolates its name with the little it knows.
func (r *registration) addConnect(group *api.TaskGroup) error {
	if !slices.ContainsFunc(group.Services, func(s *api.Service) bool { return s.Connect != nil }) {
		return nil
	}
	env, err := r.submissionEnv(group)
	if err != nil {
		return err
	}
	kinds := map[string]bool{}
	for _, task := range group.Tasks {
		kinds[task.Kind] = true
	}
	for _, service := range group.Services {
		if service.Connect != nil && service.Connect.Native && service.TaskName == "" && len(group.Tasks) == 1 {
			service.TaskName = group.Tasks[0].Name
		}
		role := proxyRole(service.Connect)
		if role == "" {
			continue
		}
		if service.Name, err = env.Expand(service.Name); err != nil {
			return err
		}
		if service.Connect.SidecarService != nil && service.Name != strings.ToLower(service.Name) {
			return fmt.Errorf("Nomad refuses the Connect service %.300q, whose name has capitals when it is submitted; only job and group variables are known by then", service.Name)
		}
		kind, err := r.join(role, ":", service.Name)
		if err != nil {
			return err
		}
		if !kinds[kind] {
			kinds[kind] = true
			addProxy(group, service, role, kind)
		}
	}
	return nil
}

func proxyRole(connect *api.ConsulConnect) string {
	switch {
	case connect == nil:
		return ""
	case connect.SidecarService != nil:
		return "connect-proxy"
	case connect.Gateway == nil:
		return ""
	case connect.Gateway.Ingress != nil:
		return "connect-ingress"
	case connect.Gateway.Terminating != nil:
		return "connect-terminating"
	}
	return "connect-mesh"
}

func addProxy(group *api.TaskGroup, service *api.Service, role, kind string) {
	name := role + "-" + service.Name
	task := &api.Task{Name: name, Kind: kind, Resources: &api.Resources{CPU: new(250), MemoryMB: new(128)}}
	if custom := service.Connect.SidecarTask; custom != nil {
		task.Name, task.Resources = cmp.Or(custom.Name, name), cmp.Or(custom.Resources, task.Resources)
		task.Env, task.Meta, task.Identities = custom.Env, custom.Meta, custom.Identities
	}
	group.Tasks = append(group.Tasks, task)

	switch {
	case role == "connect-proxy":
		addPort(group, name)
	case role == "connect-mesh":
		addPort(group, name+"-lan")
	case role == "connect-terminating" && service.PortLabel == "":
		service.PortLabel = name
		addPort(group, name)
	}
}

func addPort(group *api.TaskGroup, label string) {
	if len(group.Networks) > 0 {
		group.Networks[0].DynamicPorts = append(group.Networks[0].DynamicPorts, api.Port{Label: label})
	}
}
