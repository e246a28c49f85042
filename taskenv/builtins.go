package taskenv

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"
)

const shortIDLength = 8

var allocIndexPattern = regexp.MustCompile(`\[(\d+)\]$`)

func allocationBuiltins(alloc *api.Allocation, group *api.TaskGroup, node *api.Node) []definition {
	index := "0"
	if match := allocIndexPattern.FindStringSubmatch(alloc.Name); match != nil {
		index = match[1]
	}
	builtins := []definition{
		{"NOMAD_ALLOC_ID", alloc.ID},
		{"NOMAD_SHORT_ALLOC_ID", alloc.ID[:min(len(alloc.ID), shortIDLength)]},
		{"NOMAD_ALLOC_NAME", alloc.Name},
		{"NOMAD_ALLOC_INDEX", index},
		{"NOMAD_GROUP_NAME", alloc.TaskGroup},
		{"NOMAD_NAMESPACE", alloc.Namespace},
		{"NOMAD_REGION", valueOf(alloc.Job.Region)},
		{"NOMAD_JOB_ID", valueOf(alloc.Job.ID)},
		{"NOMAD_JOB_NAME", valueOf(alloc.Job.Name)},
		{"NOMAD_JOB_PARENT_ID", valueOf(alloc.Job.ParentID)},
	}
	if node != nil {
		builtins = append(builtins,
			definition{"NOMAD_DC", node.Datacenter},
			definition{"NOMAD_PARENT_CGROUP", node.CgroupParent},
		)
	}
	builtins = slices.DeleteFunc(builtins, func(d definition) bool { return d.text == "" })
	return slices.Concat(builtins, groupPorts(alloc), upstreams(group))
}

// nodeValues holds a node's values by the first part of their names.
type nodeValues map[string]map[string]string

func nodeValuesOf(job *api.Job, node *api.Node) nodeValues {
	if node == nil {
		return nil
	}
	return nodeValues{"attr": node.Attributes, "meta": node.Meta, "node": {
		"unique.id":   node.ID,
		"unique.name": node.Name,
		"datacenter":  node.Datacenter,
		"region":      valueOf(job.Region),
		"class":       node.NodeClass,
		"pool":        node.NodePool,
	}}
}

func (n nodeValues) find(name string) *variable {
	family, key, dotted := strings.Cut(name, ".")
	value, set := n[family][key]
	if !dotted || !set {
		return nil
	}
	return &variable{name: name, value: value}
}

func (n nodeValues) names() (names []string) {
	for family, values := range n {
		for key := range values {
			names = append(names, family+"."+key)
		}
	}
	return names
}

// taskResources returns each task's limits, and the ports of its own network.
func taskResources(alloc *api.Allocation, group *api.TaskGroup) map[string][]definition {
	if alloc.AllocatedResources == nil {
		return nil
	}
	asksForCores := map[string]bool{}
	for _, task := range group.Tasks {
		if task != nil && task.Resources != nil && task.Resources.Cores != nil && *task.Resources.Cores > 0 {
			asksForCores[task.Name] = true
		}
	}
	byTask := make(map[string][]definition, len(alloc.AllocatedResources.Tasks))
	for task, resources := range alloc.AllocatedResources.Tasks {
		if resources == nil {
			continue
		}
		limits := []definition{
			{"NOMAD_CPU_LIMIT", strconv.FormatInt(resources.Cpu.CpuShares, 10)},
			{"NOMAD_MEMORY_LIMIT", strconv.FormatInt(resources.Memory.MemoryMB, 10)},
			{"NOMAD_MEMORY_MAX_LIMIT", strconv.FormatInt(resources.Memory.MemoryMaxMB, 10)},
		}
		limits = slices.DeleteFunc(limits, func(d definition) bool { return d.text == "0" })
		// For no cores Nomad writes a space. A task that asked for some has some, even if they are not recorded.
		if cores := reservedCores(resources); cores != "" || !asksForCores[task] {
			limits = append(limits, definition{"NOMAD_CPU_CORES", cmp.Or(cores, " ")})
		}
		byTask[task] = slices.Concat(limits, taskPorts(resources.Networks))
	}
	return byTask
}
