package taskenv

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"
)

func groupPorts(alloc *api.Allocation) []definition {
	if alloc.AllocatedResources == nil {
		return nil
	}
	// Nomad's HTTP API lists the tasks' own ports among the group's too.
	ofATask := map[definition]bool{}
	for _, task := range alloc.AllocatedResources.Tasks {
		if task != nil {
			for _, d := range taskPorts(task.Networks) {
				ofATask[d] = true
			}
		}
	}
	var definitions []definition
	for _, port := range alloc.AllocatedResources.Shared.Ports {
		host := strconv.Itoa(port.Value)
		if ofATask[definition{"NOMAD_HOST_PORT_" + port.Label, host}] {
			continue
		}
		inside := host
		if port.To > 0 {
			inside = strconv.Itoa(port.To)
		}
		definitions = append(definitions, portDefinitions(port.Label, port.HostIP, host, inside)...)
		definitions = append(definitions,
			definition{"NOMAD_HOST_IP_" + port.Label, port.HostIP},
			definition{"NOMAD_HOST_ADDR_" + port.Label, net.JoinHostPort(port.HostIP, host)},
			definition{"NOMAD_ALLOC_PORT_" + port.Label, inside},
		)
	}
	return definitions
}

// taskPorts covers the deprecated network block in a task's resources.
func taskPorts(networks []*api.NetworkResource) []definition {
	var definitions []definition
	for _, network := range networks {
		for _, port := range portsOf(network) {
			host := strconv.Itoa(port.Value)
			family := "NOMAD_IPv4_"
			if strings.Contains(network.IP, ":") {
				family = "NOMAD_IPv6_"
			}
			definitions = append(definitions, portDefinitions(port.Label, network.IP, host, host)...)
			definitions = append(definitions, definition{family + port.Label, network.IP})
		}
	}
	return definitions
}

// siblingPorts names the ports of each task's own network after that task. All
// environments share the layer, and a task does not see its own part.
func (b *Budget) siblingPorts(alloc *api.Allocation) layer {
	if alloc.AllocatedResources == nil {
		return layer{}
	}
	var definitions []definition
	var owners []string
	for _, task := range slices.Sorted(maps.Keys(alloc.AllocatedResources.Tasks)) {
		for _, network := range cmp.Or(alloc.AllocatedResources.Tasks[task], &api.AllocatedTaskResources{}).Networks {
			for _, port := range portsOf(network) {
				label, host := task+"_"+port.Label, strconv.Itoa(port.Value)
				definitions = append(definitions,
					definition{"NOMAD_IP_" + label, network.IP},
					definition{"NOMAD_ADDR_" + label, net.JoinHostPort(network.IP, host)},
					definition{"NOMAD_PORT_" + label, host},
				)
				owners = append(owners, task)
			}
		}
	}
	l := b.literalLayer(definitions)
	for i, d := range definitions {
		l.defined[d.name].hiddenFrom = owners[i/siblingPortForms]
	}
	return l
}

func portsOf(network *api.NetworkResource) []api.Port {
	if network == nil {
		return nil
	}
	return slices.Concat(network.ReservedPorts, network.DynamicPorts)
}

func portDefinitions(label, ip, host, inside string) []definition {
	return []definition{
		{"NOMAD_IP_" + label, ip},
		{"NOMAD_ADDR_" + label, net.JoinHostPort(ip, host)},
		{"NOMAD_HOST_PORT_" + label, host},
		{"NOMAD_PORT_" + label, inside},
	}
}

func upstreams(group *api.TaskGroup) []definition {
	const sidecarIP = "127.0.0.1"
	var definitions []definition
	for _, upstream := range upstreamsOf(group) {
		port := strconv.Itoa(upstream.LocalBindPort)
		for _, name := range []string{upstream.DestinationName, shellSafe(upstream.DestinationName)} {
			definitions = append(definitions,
				definition{"NOMAD_UPSTREAM_IP_" + name, sidecarIP},
				definition{"NOMAD_UPSTREAM_PORT_" + name, port},
				definition{"NOMAD_UPSTREAM_ADDR_" + name, net.JoinHostPort(sidecarIP, port)},
			)
		}
	}
	return definitions
}

func upstreamsOf(group *api.TaskGroup) (all []*api.ConsulUpstream) {
	for _, service := range group.Services {
		if service != nil && service.Connect != nil && service.Connect.SidecarService != nil && service.Connect.SidecarService.Proxy != nil {
			all = append(all, service.Connect.SidecarService.Proxy.Upstreams...)
		}
	}
	return slices.DeleteFunc(all, func(upstream *api.ConsulUpstream) bool { return upstream == nil })
}
