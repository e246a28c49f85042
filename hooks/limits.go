package hooks

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
)

// MaxIdentities limits the Consul identities of one allocation.
const MaxIdentities = 4096

const (
	maxJobIdentities = 25_000
	maxNameBytes     = 1024
	maxPlanTextMiB   = 16
)

// ErrTooManyIdentities reports an allocation past [MaxIdentities].
var ErrTooManyIdentities = fmt.Errorf("the allocation has more Consul identities than the limit of %d", MaxIdentities)

var (
	errTooManyInJob = fmt.Errorf("the job has more Consul identities than the limit of %d", maxJobIdentities)
	errTooMuchText  = fmt.Errorf("the plan's names, port labels and warnings add up to more than the limit of %d MiB", maxPlanTextMiB)
)

// JobPlanner plans several allocations of a job under one set of limits, so that
// the job's cost is bounded however many groups it has. It is not safe for
// concurrent use.
type JobPlanner struct {
	budget     *taskenv.Budget
	identities int
	textBytes  int
}

// NewJobPlanner returns a planner that counts its steps against the budget,
// which may be shared.
func NewJobPlanner(budget *taskenv.Budget) *JobPlanner { return &JobPlanner{budget: budget} }

// Err returns the limit that the allocations so far have passed together, if any.
func (j *JobPlanner) Err() error {
	switch {
	case j.identities > maxJobIdentities:
		return errTooManyInJob
	case j.textBytes > maxPlanTextMiB<<20:
		return errTooMuchText
	}
	return j.budget.Spend(0, 0)
}

// countText counts text that the plan holds, at the length that it prints with.
func (j *JobPlanner) countText(texts ...string) {
	for _, text := range texts {
		needsEscapes := func(c rune) bool { return c < ' ' || c > '~' || c == '"' || c == '\\' }
		if j.textBytes += len(text); j.Err() == nil && strings.ContainsFunc(text, needsEscapes) {
			j.textBytes += len(strconv.Quote(text)) - len(`""`) - len(text)
		}
	}
}

// admit checks what can be counted before anything is expanded, and returns the
// number of Consul identities.
func (j *JobPlanner) admit(alloc *api.Allocation, scopes []scope) (identities int, err error) {
	for _, s := range scopes {
		if identities += len(s.services()); s.taskIdentity() != "" {
			identities++
		}
	}
	if identities > MaxIdentities {
		return 0, fmt.Errorf("%w: it has %d", ErrTooManyIdentities, identities)
	}
	if identities == 0 {
		return 0, nil
	}
	j.identities += identities
	job := alloc.Job
	for _, s := range scopes {
		names, declared := []string{alloc.JobID, alloc.Namespace, valueOf(job.ParentID), valueOf(job.Region), alloc.TaskGroup, s.namespace()}, len(s.group.Services)
		if s.task != nil {
			names, declared = append(names, s.task.Name), len(s.task.Services)+len(s.task.Identities)
		}
		for _, name := range names {
			if len(name) > maxNameBytes {
				return 0, fmt.Errorf("the name that starts with %.40q is longer than the limit of %d bytes", name, maxNameBytes)
			}
		}
		// The claims of every identity repeat these names.
		for i := 0; i < declared && j.Err() == nil; i++ {
			j.countText(names...)
		}
	}
	return identities, j.Err()
}

func valueOf(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
