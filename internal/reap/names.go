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

const anything = ".*"

// ask is a set of requested_by values that an allocation could have sent.
//
// hooks.Wanted gives the one name that is right today. Stock Nomad may have sent
// another: it has a poorer environment, it runs names that Wanted refuses, and
// the node and the job may have changed since. So an ask errs on the wide side.
type ask struct {
	allocID string
	// pattern is a regular expression for the whole value.
	pattern string
	// doubt says why the pattern is wider than the job.
	doubt string
}

// asksOf returns all that an allocation could have asked for, given the earlier
// versions of its job that Nomad still has.
func asksOf(alloc *api.Allocation, versions []*api.Job) []ask {
	if _, err := taskenv.Group(alloc); err != nil {
		return []ask{{alloc.ID, anything, "its job cannot be read"}}
	}
	var asks []ask
	for _, job := range append([]*api.Job{alloc.Job}, versions...) {
		then := *alloc
		then.Job = job
		for _, pattern := range patternsOf(&then) {
			asks = append(asks, ask{allocID: alloc.ID, pattern: pattern})
		}
	}
	// An update in place can drop or rename a service, but not a task.
	if !reachesCreation(alloc, versions) {
		asks = append(asks, ask{alloc.ID, regexp.QuoteMeta(servicePrefix) + anything, "Nomad has dropped the version of its job that it started with"})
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

func patternsOf(alloc *api.Allocation) (patterns []string) {
	group, err := taskenv.Group(alloc)
	if err != nil {
		// This version of the job is from before the group.
		return nil
	}
	addServices := func(services []*api.Service, task *api.Task) {
		for _, service := range services {
			if service != nil && cmp.Or(service.Provider, api.ServiceProviderConsul) == api.ServiceProviderConsul {
				patterns = append(patterns, regexp.QuoteMeta(servicePrefix)+namePattern(service.Name, alloc, group, task))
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
			patterns = append(patterns, regexp.QuoteMeta(taskPrefix+task.Name))
		}
	}
	return patterns
}

// namePattern lets each reference stay as written, or take any value that it could have had.
func namePattern(written string, alloc *api.Allocation, group *api.TaskGroup, task *api.Task) string {
	var pattern strings.Builder
	for _, variable := range taskenv.References(written) {
		reference := "${" + variable + "}"
		var literal string
		literal, written, _ = strings.Cut(written, reference)
		choices := anything
		if values, sure := valuesOf(variable, alloc, group, task); sure {
			choices = regexp.QuoteMeta(reference)
			for _, value := range values {
				choices += "|" + regexp.QuoteMeta(value)
			}
		}
		pattern.WriteString(regexp.QuoteMeta(literal) + "(?:" + choices + ")")
	}
	return pattern.String() + regexp.QuoteMeta(written)
}

// valuesOf returns the variable's value at every level that sets it. It is not
// sure of one that the job does not set, such as the node's, which can change,
// nor of one that refers to another, which stock Nomad expands in random order.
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

// nameIndex finds a live allocation that could have asked for a name. It
// ignores case, as Consul does in a binding.
type nameIndex struct {
	exact    map[string]ask
	patterns []compiledAsk
}

type compiledAsk struct {
	ask
	*regexp.Regexp
}

func newNameIndex(asks []ask) *nameIndex {
	index := &nameIndex{exact: map[string]ask{}}
	// A sure ask makes a better reason than a doubt.
	slices.SortFunc(asks, func(a, b ask) int {
		return cmp.Or(cmp.Compare(a.doubt, b.doubt), cmp.Compare(a.pattern, b.pattern), cmp.Compare(a.allocID, b.allocID))
	})
	for _, a := range slices.CompactFunc(asks, func(a, b ask) bool { return a.pattern == b.pattern }) {
		if a.pattern == regexp.QuoteMeta(a.pattern) {
			index.exact[strings.ToLower(a.pattern)] = a
			continue
		}
		compiled, err := regexp.Compile("(?is)^" + a.pattern + "$")
		if err != nil {
			compiled, a.doubt = regexp.MustCompile(""), "one of its names is too complex to match"
		}
		index.patterns = append(index.patterns, compiledAsk{a, compiled})
	}
	return index
}

func (n *nameIndex) asker(requestedBy string) (ask, bool) {
	if a, found := n.exact[strings.ToLower(requestedBy)]; found {
		return a, true
	}
	for _, a := range n.patterns {
		if a.MatchString(requestedBy) {
			return a.ask, true
		}
	}
	return ask{}, false
}
