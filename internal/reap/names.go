package reap

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/taskenv"
)

var (
	servicePrefix = consultoken.Key{Service: true}.RequestedBy()
	taskPrefix    = consultoken.Key{}.RequestedBy()
)

const (
	// anything stands for any text in a pattern. A name that holds this character
	// itself only matches more, which is the safe direction.
	anything = "*"
	// maxSpellings bounds the patterns for one name, since its references multiply them.
	maxSpellings = 64
)

// ask is a set of requested_by values that an allocation could have sent.
//
// hooks.Wanted gives the one name that is right today. Unmodified Nomad may
// have sent another: it knows fewer variables, it runs names that Wanted
// refuses, and the node and the job may have changed since. So an ask matches
// too many names rather than too few.
type ask struct {
	// pattern is in lower case, since Consul ignores case in a binding.
	pattern string
	// tokens is how many tokens the allocation can hold under one such name.
	tokens int
	// doubt says why the pattern matches more names than the job has.
	doubt string
}

// asksOf returns all that an allocation could have asked for, given the earlier
// versions of its job that Nomad still has.
func asksOf(alloc *api.Allocation, versions []*api.Job) (asks []ask) {
	if _, err := taskenv.Group(alloc); err != nil {
		return []ask{{anything, 1, "its job cannot be read"}}
	}
	most := map[string]int{}
	for _, job := range append([]*api.Job{alloc.Job}, versions...) {
		then := *alloc
		then.Job = job
		for pattern, logins := range loginsOf(&then) {
			most[pattern] = max(most[pattern], logins)
		}
	}
	for pattern, logins := range most {
		asks = append(asks, ask{pattern: pattern, tokens: logins})
	}
	// An update in place can drop or rename a service, but not a task.
	if !reachesCreation(alloc, versions) {
		asks = append(asks, ask{servicePrefix + anything, 1, "Nomad has dropped the version of its job that it started with"})
	}
	return asks
}

func updatedInPlace(alloc *api.Allocation) bool {
	return alloc.Job != nil && alloc.Job.JobModifyIndex != nil && *alloc.Job.JobModifyIndex > alloc.CreateIndex
}

// reachesCreation reports whether no version that the allocation has run is missing.
func reachesCreation(alloc *api.Allocation, versions []*api.Job) bool {
	for then := *alloc; updatedInPlace(&then); {
		if then.Job.Version == nil {
			return false
		}
		if *then.Job.Version == 0 {
			break
		}
		previous := slices.IndexFunc(versions, func(job *api.Job) bool {
			return job != nil && job.Version != nil && *job.Version == *then.Job.Version-1
		})
		if previous < 0 {
			return false
		}
		then.Job = versions[previous]
	}
	return true
}

// loginsOf counts the allocation's logins by the patterns that their names may have.
func loginsOf(alloc *api.Allocation) map[string]int {
	group, err := taskenv.Group(alloc)
	if err != nil {
		// This version of the job does not have the group yet.
		return nil
	}
	logins := map[string]int{}
	addServices := func(services []*api.Service, task *api.Task) {
		for _, service := range services {
			if service != nil && cmp.Or(service.Provider, api.ServiceProviderConsul) == api.ServiceProviderConsul {
				for _, name := range spellings(service.Name, alloc, group, task) {
					logins[strings.ToLower(servicePrefix+name)]++
				}
			}
		}
	}
	addServices(group.Services, nil)
	for _, task := range group.Tasks {
		if task == nil {
			continue
		}
		addServices(task.Services, task)
		if slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && strings.HasPrefix(id.Name, "consul") }) {
			logins[strings.ToLower(taskPrefix+task.Name)]++
		}
	}
	return logins
}

// spellings lets each reference in a name stay as written, or take any value that it could have had.
func spellings(written string, alloc *api.Allocation, group *api.TaskGroup, task *api.Task) []string {
	starts := []string{""}
	for _, variable := range taskenv.References(written) {
		reference := "${" + variable + "}"
		var literal string
		literal, written, _ = strings.Cut(written, reference)
		values, sure := valuesOf(variable, alloc, group, task)
		if values = append(values, reference); !sure || len(starts)*len(values) > maxSpellings {
			values = []string{anything}
		}
		var longer []string
		for _, start := range starts {
			for _, value := range values {
				longer = append(longer, start+literal+value)
			}
		}
		starts = longer
	}
	for i := range starts {
		starts[i] += written
	}
	return starts
}

// valuesOf returns the variable's value at every level that sets it. The result
// is uncertain for a variable that the job does not set, such as one of the
// node's, which can change. It is also uncertain for one that refers to
// another, since unmodified Nomad expands those in random order.
func valuesOf(variable string, alloc *api.Allocation, group *api.TaskGroup, task *api.Task) (values []string, sure bool) {
	own := cmp.Or(task, &api.Task{})
	for prefix, levels := range map[string][]map[string]string{"NOMAD_META_": {alloc.Job.Meta, group.Meta, own.Meta}, "": {own.Env}} {
		for _, level := range levels {
			for key, value := range level {
				if strings.Contains(key, "${") {
					return nil, false
				}
				if looseName(prefix+key) == looseName(variable) {
					values = append(values, value)
				}
			}
		}
	}
	env, err := taskenv.New(alloc, nil)
	if err != nil {
		return nil, false
	}
	scopes := []taskenv.Env{env}
	if task != nil {
		if env, err = env.WithTask(task); err != nil {
			return nil, false
		}
		scopes = append(scopes, env)
	}
	for _, scope := range scopes {
		value, set := scope.Variables()[variable]
		if sure = set; set {
			values = append(values, value)
		}
	}
	slices.Sort(values)
	return slices.Compact(values), sure && !slices.ContainsFunc(values, func(value string) bool { return strings.Contains(value, "${") })
}

var notAlphanumeric = regexp.MustCompile(`[^A-Z0-9]`)

// looseName is equal for all the spellings that Nomad may make of one key.
func looseName(name string) string {
	return notAlphanumeric.ReplaceAllString(strings.ToUpper(name), "_")
}
