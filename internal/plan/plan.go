// Package plan makes the report of `consulhook plan`.
package plan

import (
	"fmt"
	"strconv"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// Report is the logins that a job or an allocation wants.
type Report struct {
	Logins   []Login  `json:"logins"`
	Warnings []string `json:"warnings"`
	// Env holds each task's variables by the task's name, or by <group>/<task>
	// where several groups have a task of that name.
	Env map[string]map[string]string `json:"env,omitzero"`
}

// Login is one login of a [Report].
type Login struct {
	// Group is set only for a job that has several.
	Group    string      `json:"group,omitempty"`
	Kind     widmgr.Kind `json:"kind"`
	Task     string      `json:"task"`
	Identity string      `json:"identity"`
	Workload string      `json:"workload"`
	Name     string      `json:"name"`
}

// NewReport fills in Env only if withEnv is set.
func NewReport(result jobplan.Result, withEnv bool) (report Report, err error) {
	report = Report{Logins: []Login{}, Warnings: result.Warnings()}
	for _, group := range result.Groups {
		for _, login := range group.Logins {
			planned := Login{Kind: login.Kind, Task: login.Task, Identity: login.Identity, Workload: login.Workload, Name: login.Name}
			if len(result.Groups) > 1 {
				planned.Group = group.Alloc.TaskGroup
			}
			report.Logins = append(report.Logins, planned)
		}
	}
	if withEnv {
		report.Env, err = environments(result)
	}
	return report, err
}

func environments(r jobplan.Result) (map[string]map[string]string, error) {
	type task struct {
		group, name string
		variables   map[string]string
	}
	var tasks []task
	budget := r.Budget
	count, size := map[string]int{}, 0
	for _, g := range r.Groups {
		env, err := budget.New(g.Alloc, r.Node)
		if err != nil {
			return nil, fmt.Errorf("group %.300q: %w", g.Alloc.TaskGroup, err)
		}
		for _, t := range g.Spec().Tasks {
			if t == nil {
				continue
			}
			own, err := env.WithTask(t)
			if err != nil {
				return nil, fmt.Errorf("task %.300q: %w", t.Name, err)
			}
			variables := own.Variables()
			if err := budget.Spend(len(variables), 0); err != nil {
				return nil, err
			}
			for name, value := range variables {
				size += len(strconv.Quote(name)) + len(strconv.Quote(value))
			}
			// The group's name may be shown with each of its tasks.
			size += len(strconv.Quote(g.Alloc.TaskGroup + t.Name))
			if size > taskenv.MaxBytes {
				return nil, fmt.Errorf("over all tasks, %w", taskenv.ErrTooLarge)
			}
			count[t.Name]++
			tasks = append(tasks, task{g.Alloc.TaskGroup, t.Name, variables})
		}
	}
	byTask := make(map[string]map[string]string, len(tasks))
	for _, t := range tasks {
		if count[t.name] > 1 {
			t.name = t.group + "/" + t.name
		}
		byTask[t.name] = t.variables
	}
	return byTask, nil
}
