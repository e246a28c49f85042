package hooks

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/agext/levenshtein"

	"github.com/consulhook/consulhook/taskenv"
)

const (
	maxBindableName = 256
	// maxRefusals keeps the error short, and the search for near names cheap.
	maxRefusals = 10
	// maxSearchedName is how far a refused name is searched for an unknown variable.
	maxSearchedName = 4096
	// maxComparedLetters bounds one search for a near name: the unknown name's
	// length times that of all the known ones.
	maxComparedLetters = 4 << 20
)

var (
	bindableName = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9_-]*[A-Za-z0-9])?$`)
	dnsLabel     = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?$`)
)

// NameError says why a service cannot get a token for its name.
type NameError struct {
	// Service is the name as written. Task is empty for a group service.
	Service, Task string
	Reason        string
}

func (e *NameError) Error() string { return describe(e.Service, e.Task) + " " + e.Reason }

// describe names a service as its author wrote it.
func describe(written, task string) string {
	if task == "" {
		return fmt.Sprintf("service %.300q", written)
	}
	return fmt.Sprintf("service %.300q of task %.300q", written, task)
}

type refusals struct {
	errs  []error
	count int
}

func (p *planner) accepts(login Login, s scope, env taskenv.Env) bool {
	name := login.Name
	bindable := len(name) <= maxBindableName && bindableName.MatchString(name)
	if bindable && (s.task == nil || dnsLabel.MatchString(name)) {
		return true
	}
	if p.count++; p.count > maxRefusals {
		return false
	}
	var reason string
	switch unresolved := taskenv.References(name[:min(len(name), maxSearchedName)]); {
	case len(unresolved) > 0:
		reason = p.unresolvedReason(unresolved[0], s, env)
	case name == "":
		reason = "resolves to an empty name"
	case !bindable:
		reason = fmt.Sprintf(`resolves to %.300q, which Consul cannot bind to a token: use up to %d letters, digits, "-" and "_", with a letter or digit at each end`,
			name, maxBindableName)
	default:
		reason = fmt.Sprintf(`resolves to %q, which Nomad refuses for a task's service: use an RFC 1123 label of up to 63 letters, digits and "-"`, name)
	}
	refusal := &NameError{Service: login.Workload, Task: login.Task, Reason: reason}
	p.job.countText(refusal.Error())
	p.errs = append(p.errs, refusal)
	return false
}

func (r *refusals) refusal() error {
	if more := r.count - len(r.errs); more > 0 {
		return errors.Join(append(r.errs, fmt.Errorf("and %d more services are refused", more))...)
	}
	return errors.Join(r.errs...)
}

var taskOnlyVariables = []string{"NOMAD_TASK_NAME", "NOMAD_CPU_LIMIT", "NOMAD_MEMORY_LIMIT", "NOMAD_MEMORY_MAX_LIMIT"}

func (p *planner) unresolvedReason(variable string, s scope, env taskenv.Env) string {
	known, knownBytes := env.Names(), 0
	for _, name := range known {
		knownBytes += len(name)
	}
	// The caller checks the budget.
	_ = p.job.budget.Spend(len(known), knownBytes)
	if slices.Contains(known, variable) {
		return fmt.Sprintf("still holds ${%.300s} after interpolation: a value refers to it in a cycle, before it is set, or by a spelling that only service names can use", variable)
	}
	reason := fmt.Sprintf("uses the unknown variable ${%.300s}", variable)
	if knownBytes <= maxComparedLetters/len(variable) && p.job.budget.Spend(len(known), 2*len(variable)*knownBytes) == nil {
		reason += fmt.Sprintf("; the nearest known one is ${%.300s}", nearest(variable, known))
	}
	switch {
	case s.task == nil && (slices.Contains(taskOnlyVariables, variable) || setByATask(variable, s)):
		reason += " (a group's service cannot use a task's variables)"
	case s.task != nil && slices.ContainsFunc(s.task.Templates, setsEnv):
		reason += " (a template sets its variables only after the login)"
	}
	return reason
}

func setByATask(variable string, s scope) bool {
	return slices.ContainsFunc(scopesOf(s.group)[1:], func(t scope) bool {
		_, set := t.task.Env[variable]
		return set
	})
}

// nearest counts a wrong case as a smaller slip than a wrong letter.
func nearest(variable string, known []string) string {
	best, bestScore := "", -1.0
	for _, name := range known {
		// Only a name that can be written as a reference is any help.
		if !slices.Equal(taskenv.References("${"+name+"}"), []string{name}) {
			continue
		}
		score := levenshtein.Similarity(strings.ToUpper(variable), strings.ToUpper(name), nil) +
			levenshtein.Similarity(variable, name, nil)/100
		if score > bestScore {
			best, bestScore = name, score
		}
	}
	return best
}
