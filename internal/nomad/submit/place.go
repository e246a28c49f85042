package submit

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
)

const firstDynamicPort = 20000

// Place returns an allocation of a registered job's group. It names no node, and
// its dynamic ports and reserved cores are samples that differ for each index.
func Place(job *api.Job, group *api.TaskGroup, allocID string, index int) *api.Allocation {
	resources := &api.AllocatedResources{Tasks: map[string]*api.AllocatedTaskResources{}}
	next := firstDynamicPort + index
	assign := func(networks []*api.NetworkResource) (assigned []api.Port) {
		for _, network := range networks {
			if network == nil {
				continue
			}
			for _, port := range slices.Concat(network.ReservedPorts, network.DynamicPorts) {
				if port.Value == 0 {
					port.Value = next
					next++
				}
				assigned = append(assigned, port)
			}
		}
		return assigned
	}
	const ip = "127.0.0.1"
	for _, port := range assign(group.Networks) {
		resources.Shared.Ports = append(resources.Shared.Ports, api.PortMapping{Label: port.Label, Value: port.Value, To: port.To, HostIP: ip})
	}
	for _, task := range group.Tasks {
		asked, defaults := cmp.Or(task.Resources, &api.Resources{}), api.DefaultResources()
		resources.Tasks[task.Name] = &api.AllocatedTaskResources{
			Cpu:      api.AllocatedCpuResources{CpuShares: amount(asked.CPU, *defaults.CPU)},
			Memory:   api.AllocatedMemoryResources{MemoryMB: amount(asked.MemoryMB, *defaults.MemoryMB), MemoryMaxMB: amount(asked.MemoryMaxMB, 0)},
			Networks: []*api.NetworkResource{{IP: ip, DynamicPorts: assign(asked.Networks)}},
		}
		if cores := amount(asked.Cores, 0); cores > 0 {
			taskenv.ReserveCores(resources.Tasks[task.Name], sampleCores(index, cores)...)
		}
	}
	return &api.Allocation{
		ID:                 allocID,
		Name:               fmt.Sprintf("%s.%s[%d]", *job.ID, *group.Name, index),
		Namespace:          *job.Namespace,
		JobID:              *job.ID,
		Job:                job,
		TaskGroup:          *group.Name,
		AllocatedResources: resources,
		DesiredStatus:      api.AllocDesiredStatusRun,
		ClientStatus:       api.AllocClientStatusPending,
	}
}

func sampleCores(first int, count int64) []uint16 {
	// A longer run would look no different in a name.
	const most = 64
	cores := make([]uint16, min(count, most))
	for i := range cores {
		cores[i] = uint16(first + i)
	}
	return cores
}

func amount(asked *int, otherwise int) int64 {
	if asked == nil || *asked == 0 {
		return int64(otherwise)
	}
	return int64(*asked)
}
