// Package jobplan says which logins the hook would make for a job or an
// allocation, and what in the job is likely to go wrong.
package jobplan

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad/submit"
	"github.com/consulhook/consulhook/taskenv"
)

// Result is the plan of each group on one node.
type Result struct {
	Node   *api.Node
	Groups []Group
	// Budget holds the steps that are left, after planning, for more work on
	// the job.
	Budget taskenv.Budget

	// written holds the identities that the job file itself declares. It is nil
	// for an allocation.
	written map[*api.WorkloadIdentity]bool
	sampler sampler
}

// Group is one allocation and what it wants.
type Group struct {
	Alloc  *api.Allocation
	Logins []hooks.Login
	// Warnings are about its names. They name the group if the job has several.
	Warnings []string

	skipsTemplates bool
}

// Spec returns the group as the job has it.
func (g Group) Spec() *api.TaskGroup {
	group, _ := taskenv.Group(g.Alloc) // Planning has found it.
	return group
}

// Warnings returns those of all groups, about their names, their templates and the use of their tokens.
func (r Result) Warnings() []string {
	warnings, version := []string{}, r.Node.Attributes["nomad.version"]
	for _, g := range r.Groups {
		warnings = append(warnings, g.Warnings...)
		for _, warning := range slices.Concat(g.templateWarnings(version), r.tokenWarnings(g, version)) {
			warnings = append(warnings, r.prefix(g.Alloc.TaskGroup)+warning)
		}
	}
	return warnings
}

// Region returns the region that a job file names, or "" if it names none.
func (r Result) Region() string {
	if !r.sampler.ownRegion {
		return ""
	}
	return *r.sampler.job.Region
}

// nodeIsSample reports whether [ForJob] made the node up.
func (r Result) nodeIsSample() bool { return r.sampler.job != nil && r.sampler.node == nil }

func (r Result) prefix(group string) string {
	if job := r.sampler.job; job == nil || len(job.TaskGroups) == 1 {
		return ""
	}
	return fmt.Sprintf("group %.300q: ", group)
}

// ForAllocation plans a real allocation on its node.
func ForAllocation(alloc *api.Allocation, node *api.Node) (Result, error) {
	var budget taskenv.Budget
	wanted, err := hooks.NewJobPlanner(&budget).Wanted(alloc, node)
	if err != nil {
		return Result{}, err
	}
	if alloc.NodeID != "" && alloc.NodeID != node.ID {
		wanted.Warnings = append(wanted.Warnings, fmt.Sprintf("the allocation is placed on node %s, not on %s", alloc.NodeID, node.ID))
	}
	result := Result{Node: node, Budget: budget, Groups: []Group{{Alloc: alloc, Logins: wanted.Logins, Warnings: wanted.Warnings}}}
	result.limitTemplates()
	return result, nil
}

// maxRefusals limits the groups, and the services of one group, that an error lists.
const maxRefusals = 20

// ForJob plans every group of a job that is not yet submitted, and changes the
// job as a server would. It uses samples for the values that only placement
// determines, and a sample node if node is nil.
func ForJob(job *api.Job, node *api.Node) (Result, error) {
	result := Result{sampler: newSampler(job, node), written: writtenIdentities(job)}
	budget := &result.Budget
	if err := submit.RegisterWithin(job, budget); err != nil {
		return Result{}, err
	}
	if err := result.sampler.findNodeVariables(budget); err != nil {
		return Result{}, err
	}
	shown, other := result.sampler.placement(0, budget), result.sampler.placement(1, budget)
	result.Node = shown.node
	var refusals []error
	for _, group := range job.TaskGroups {
		planned, err := result.place(group, shown, other)
		if result.Groups = append(result.Groups, planned); err != nil {
			refusals = append(refusals, err)
		}
		if shown.planner.Err() != nil || other.planner.Err() != nil {
			break
		}
		if len(refusals) == maxRefusals {
			refusals = append(refusals, fmt.Errorf("planning stopped after %d refused groups", maxRefusals))
			break
		}
	}
	if err := errors.Join(refusals...); err != nil {
		return Result{}, err
	}
	result.limitTemplates()
	return result, nil
}

// on plans a group of a result of [ForJob] again, on a real node.
func (r Result) on(g Group, node *api.Node, budget *taskenv.Budget) (Group, error) {
	r.sampler.node = node
	placed, err := r.place(g.Spec(), r.sampler.placement(0, budget), r.sampler.placement(1, budget))
	placed.skipsTemplates = g.skipsTemplates
	return placed, err
}

// place plans a group twice. A name depends on a sample exactly if another sample changes it.
func (r Result) place(group *api.TaskGroup, shown, other placement) (Group, error) {
	planned, prefix := Group{Alloc: shown.alloc(group)}, r.prefix(*group.Name)
	wanted, err := shown.planner.Wanted(planned.Alloc, shown.node)
	if err == nil {
		err = checkWrittenNames(group)
	}
	if err != nil {
		return Group{}, fmt.Errorf("%s%w", prefix, err)
	}
	planned.Logins = wanted.Logins
	otherWanted := wanted
	if slices.ContainsFunc(wanted.Logins, func(login hooks.Login) bool { return len(login.Variables) > 0 }) {
		otherWanted, err = other.planner.Wanted(other.alloc(group), other.node)
	}
	if limit := other.planner.Err(); limit != nil {
		return Group{}, fmt.Errorf("%s%w", prefix, limit)
	}
	if err != nil {
		wanted.Warnings = append(wanted.Warnings, "another placement may be refused: "+err.Error())
	}
	for _, warning := range slices.Concat(wanted.Warnings, r.sampler.warnings(wanted.Logins, otherWanted.Logins)) {
		planned.Warnings = append(planned.Warnings, prefix+warning)
	}
	return planned, nil
}

var dnsLabel = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?$`)

// checkWrittenNames refuses what Nomad's server refuses at submission, whatever
// the service's provider. The server counts each variable as seven letters.
func checkWrittenNames(group *api.TaskGroup) error {
	var refusals []error
	for _, task := range append([]*api.Task{{Services: group.Services}}, group.Tasks...) {
		for _, service := range task.Services {
			name := service.Name
			// A name with more variables than this is too long whatever follows.
			const mostVariables = 63 / len("ENV-VAR")
			if strings.Count(name, "${") <= mostVariables {
				for _, variable := range taskenv.References(name) {
					name = strings.Replace(name, "${"+variable+"}", "ENV-VAR", 1)
				}
			}
			if len(refusals) < maxRefusals && !dnsLabel.MatchString(name) {
				refusals = append(refusals, &hooks.NameError{Service: service.Name, Task: task.Name,
					Reason: `has a name that Nomad's server refuses: use a DNS label (RFC 1123) of up to 63 letters, digits and "-", with a letter or digit at each end`})
			}
		}
	}
	return errors.Join(refusals...)
}
