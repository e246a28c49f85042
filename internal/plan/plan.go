// Package plan says which logins the hook would make for a job or an allocation.
package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/submit"
	"github.com/consulhook/consulhook/taskenv"
)

// Result is the plan of each group on one node.
type Result struct {
	Node   *api.Node
	Groups []Group
	// Warnings are those of all groups. They name their group if there are several.
	Warnings []string

	// written holds the identities of a job file's own. It is nil for an allocation.
	written map[*api.WorkloadIdentity]bool
}

// Group is one allocation and what it wants.
type Group struct {
	Alloc  *api.Allocation
	Logins []hooks.Login
}

// ForAllocation plans a real allocation on its node.
func ForAllocation(alloc *api.Allocation, node *api.Node) (Result, error) {
	wanted, err := hooks.Wanted(alloc, node)
	if err != nil {
		return Result{}, err
	}
	if alloc.NodeID != "" && alloc.NodeID != node.ID {
		wanted.Warnings = append(wanted.Warnings, fmt.Sprintf("the allocation is placed on node %s, not on %s", alloc.NodeID, node.ID))
	}
	return Result{Node: node, Groups: []Group{{alloc, wanted.Logins}}, Warnings: wanted.Warnings}, nil
}

// ForJob plans every group of a job that is not yet submitted, and changes the
// job as a server would. What only placement gives is a sample, and so is the
// node if it is nil.
func ForJob(job *api.Job, node *api.Node) (Result, error) {
	sampler, written := newSampler(job, node), writtenIdentities(job)
	if err := submit.Register(job); err != nil {
		return Result{}, err
	}
	// A name depends on a sample exactly if another sample changes it.
	shown, other := sampler.placement(0), sampler.placement(1)
	result := Result{Node: shown.node, written: written}
	var refusals []error
	for _, group := range job.TaskGroups {
		prefix := ""
		if len(job.TaskGroups) > 1 {
			prefix = fmt.Sprintf("group %q: ", *group.Name)
		}
		alloc := shown.alloc(group)
		wanted, err := hooks.Wanted(alloc, shown.node)
		if err != nil {
			refusals = append(refusals, fmt.Errorf("%s%w", prefix, err))
			continue
		}
		result.Groups = append(result.Groups, Group{alloc, wanted.Logins})
		otherWanted, err := hooks.Wanted(other.alloc(group), other.node)
		if err != nil {
			wanted.Warnings = append(wanted.Warnings, "another placement may be refused: "+err.Error())
		}
		for _, warning := range slices.Concat(wanted.Warnings, sampler.warnings(wanted.Logins, otherWanted.Logins)) {
			result.Warnings = append(result.Warnings, prefix+warning)
		}
	}
	if len(refusals) > 0 {
		return Result{}, errors.Join(refusals...)
	}
	return result, nil
}

// Environments returns each task's variables by the task's name, or by
// <group>/<task> where several groups have a task of that name.
func (r Result) Environments() (map[string]map[string]string, error) {
	type task struct {
		group, name string
		variables   map[string]string
	}
	var tasks []task
	count, size := map[string]int{}, 0
	for _, g := range r.Groups {
		group, err := taskenv.Group(g.Alloc)
		if err != nil {
			return nil, err
		}
		env, err := taskenv.New(g.Alloc, r.Node)
		if err != nil {
			return nil, fmt.Errorf("group %q: %w", g.Alloc.TaskGroup, err)
		}
		for _, t := range group.Tasks {
			if t == nil {
				continue
			}
			own, err := env.WithTask(t)
			if err != nil {
				return nil, fmt.Errorf("task %q: %w", t.Name, err)
			}
			variables := own.Variables()
			for name, value := range variables {
				size += len(name) + len(value)
			}
			if size > taskenv.MaxBytes {
				return nil, fmt.Errorf("over all tasks, %w", taskenv.ErrTooLarge)
			}
			count[t.Name]++
			tasks = append(tasks, task{g.Alloc.TaskGroup, t.Name, variables})
		}
	}
	environments := make(map[string]map[string]string, len(tasks))
	for _, t := range tasks {
		if count[t.name] > 1 {
			t.name = t.group + "/" + t.name
		}
		environments[t.name] = t.variables
	}
	return environments, nil
}
