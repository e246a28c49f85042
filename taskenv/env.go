// Package taskenv builds the variables that Nomad interpolates into service
// names, and expands ${...} references as Nomad does when it registers a
// service.
//
// An [Env] holds what is known before any task starts. It leaves out template
// output, task directories and the Nomad agent's own environment.
package taskenv

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/nomad/api"
)

// MaxBytes limits the size of one expanded environment, and of one expanded
// string. Values that refer to one another can grow exponentially.
const MaxBytes = 16 << 20

// ErrTooLarge reports an expansion past [MaxBytes].
var ErrTooLarge = errors.New("the expanded environment is over the limit of 16 MiB")

// Env is the environment of an allocation or of one of its tasks. It is
// immutable, shares no memory with its inputs, and is safe for concurrent use.
type Env struct {
	shared *allocation
	// task is empty for the group.
	task string
	// layers go from the lowest precedence to the highest.
	layers []layer
}

// allocation holds what the environments of one allocation have in common.
type allocation struct {
	budget *Budget
	node   nodeValues
	// builtins are the lowest layers.
	builtins []layer
	meta     []definition
	// metaKeys holds job and group meta as written.
	metaKeys map[string]string
	// plainMeta is the meta of every task that has none of its own. It is nil if
	// job or group meta has a reference, which each task may expand differently.
	plainMeta *layer
	resources map[string][]definition
}

// New returns the environment that the allocation's group services see. A nil
// node leaves the node's variables undefined.
func New(alloc *api.Allocation, node *api.Node) (Env, error) {
	if node != nil {
		node = new(*node)
		node.Attributes, node.Meta = maps.Clone(node.Attributes), maps.Clone(node.Meta)
	}
	var unlimited *Budget
	return unlimited.New(alloc, node)
}

// New is like the function [New], but the environment and those of its tasks
// count all their work against b. They read the node's maps without copying them,
// and are not safe for concurrent use.
func (b *Budget) New(alloc *api.Allocation, node *api.Node) (Env, error) {
	group, err := Group(alloc)
	if err != nil {
		return Env{}, err
	}
	if err := b.admit(sizeOfAllocation(alloc, group)); err != nil {
		return Env{}, err
	}
	base := Env{shared: &allocation{
		budget:    b,
		node:      nodeValuesOf(alloc.Job, node),
		builtins:  []layer{b.siblingPorts(alloc), b.literalLayer(allocationBuiltins(alloc, group, node))},
		metaKeys:  merged(alloc.Job.Meta, group.Meta),
		meta:      groupMeta(alloc.Job, group),
		resources: taskResources(alloc, group),
	}}
	for _, definitions := range base.shared.resources {
		if err := b.Spend(len(definitions), 0); err != nil {
			return Env{}, err
		}
	}
	base.layers = base.shared.builtins
	env, err := base.withMeta(nil)
	if err == nil && !slices.ContainsFunc(base.shared.meta, definition.hasReference) {
		base.shared.plainMeta = &env.layers[len(env.layers)-1]
	}
	return env, err
}

// Group returns the task group that the allocation runs.
func Group(alloc *api.Allocation) (*api.TaskGroup, error) {
	if alloc == nil || alloc.Job == nil {
		return nil, errors.New("the allocation holds no job")
	}
	for _, group := range alloc.Job.TaskGroups {
		if group != nil && valueOf(group.Name) == alloc.TaskGroup {
			return group, nil
		}
	}
	return nil, fmt.Errorf("the allocation's job has no group %q", alloc.TaskGroup)
}

// WithTask returns the environment that the task's services see. It always
// starts from the allocation, so nothing of another task carries over.
func (e Env) WithTask(task *api.Task) (Env, error) {
	if e.shared == nil {
		return Env{}, errors.New("the environment has no allocation")
	}
	builtins := append([]definition{{"NOMAD_TASK_NAME", task.Name}}, e.shared.resources[task.Name]...)
	var own size
	own.addDefinitions(builtins)
	own.addMap(metaForms, task.Meta)
	own.addMap(1, task.Env)
	if err := e.shared.budget.admit(own); err != nil {
		return Env{}, err
	}
	e.task, e.layers = task.Name, append(slices.Clip(e.shared.builtins), e.budget().literalLayer(builtins))
	e, err := e.withMeta(task.Meta)
	if err != nil {
		return Env{}, err
	}
	return e.withLayer(sortedDefinitions(task.Env))
}

// withMeta adds job, group and task meta as one layer, because Nomad merges
// them before it expands their keys and values.
func (e Env) withMeta(taskMeta map[string]string) (Env, error) {
	if len(taskMeta) == 0 && e.shared.plainMeta != nil {
		e.layers = append(slices.Clip(e.layers), *e.shared.plainMeta)
		return e, nil
	}
	meta := slices.Concat(e.shared.meta, metaDefinitions(taskMeta))
	room := MaxBytes
	for i := range meta {
		if !meta[i].hasReference() {
			continue
		}
		name, err := e.budget().substitute(meta[i].name, room, e.findAsDefined)
		if err != nil {
			_ = e.budget().Spend(len(meta), 0) // The caller may go on to another group.
			return Env{}, err
		}
		meta[i].name, room = name, room-len(name)
	}
	e, err := e.withLayer(meta)
	if err == nil {
		e.layers[len(e.layers)-1].ambiguous = ambiguousMeta(e.shared.metaKeys, maps.Clone(taskMeta))
	}
	return e, err
}

// Expand replaces each ${name} in s, in one pass. Unknown names and anything
// that only resembles a reference stay as written.
func (e Env) Expand(s string) (string, error) {
	return e.budget().substitute(s, MaxBytes, e.find)
}

func (e Env) budget() *Budget {
	if e.shared == nil {
		return nil
	}
	return e.shared.budget
}

// Variables returns a copy of the environment variables. The node's properties
// expand, but are not among them.
func (e Env) Variables() map[string]string {
	values := map[string]string{}
	for _, l := range e.layers {
		for name, v := range l.exported {
			if e.sees(v) {
				values[name] = v.value
			}
		}
	}
	return values
}

// Names returns every name that [Env.Expand] knows, sorted.
func (e Env) Names() []string {
	names := slices.Collect(maps.Keys(e.Variables()))
	if e.shared != nil {
		names = append(names, e.shared.node.names()...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (e Env) sees(v *variable) bool { return v != nil && (e.task == "" || v.hiddenFrom != e.task) }

// find looks a name up as a service sees it.
func (e Env) find(name string) *variable {
	for _, l := range slices.Backward(e.layers) {
		if v := l.exported[name]; e.sees(v) {
			return v
		}
	}
	if e.shared == nil {
		return nil
	}
	return e.shared.node.find(name)
}

// findAsDefined looks a name up as a meta or env value sees it. Nomad expands
// those before it turns the dashes in variable names into underscores.
func (e Env) findAsDefined(name string) *variable {
	if v := e.shared.node.find(name); v != nil {
		return v
	}
	for _, l := range slices.Backward(e.layers) {
		if v := l.defined[name]; e.sees(v) {
			return v
		}
	}
	return nil
}

func valueOf(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
