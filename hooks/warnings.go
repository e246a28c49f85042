package hooks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

func nameWarnings(login Login, trace taskenv.Trace, templates envTemplates) []string {
	var warnings []string
	warn := func(text string) { warnings = append(warnings, describe(login.Workload, login.Task)+" "+text) }
	if lower := strings.ToLower(login.Name); lower != login.Name {
		warn(fmt.Sprintf("resolves to %q, but Consul gives its token to %q, so the token cannot register it; use lower case", login.Name, lower))
	}
	if !dnsLabel.MatchString(login.Name) {
		warn(fmt.Sprintf(`resolves to %q, which DNS cannot look up; use up to 63 letters, digits and "-"`, login.Name))
	}
	if len(trace.Unordered) > 0 {
		warn(fmt.Sprintf("depends on ${%.300s}, which refers to another value of its own level; Nomad expands those in random order, so it may register another name than %q",
			trace.Unordered[0], login.Name))
	}
	if len(trace.Ambiguous) > 0 {
		warn(fmt.Sprintf("depends on ${%.300s}, which two meta keys give different values; Nomad picks one at random, so it may register another name than %q; spell both keys alike",
			trace.Ambiguous[0], login.Name))
	}
	for _, variable := range taskenv.References(login.Workload) {
		if templates.maySet(variable) {
			warn(fmt.Sprintf("uses ${%.300s}, which a template may override once the task starts; the token is for %q only", variable, login.Name))
			break
		}
	}
	return warnings
}

// envTemplates are the templates of a task that set its variables.
type envTemplates struct {
	all    []*api.Template
	budget *taskenv.Budget
	// answers keeps the templates from being read again for each service.
	answers map[string]bool
}

func envTemplatesOf(task *api.Task, budget *taskenv.Budget) envTemplates {
	if task == nil || len(task.Templates) == 0 {
		return envTemplates{}
	}
	return envTemplates{budget: budget, answers: map[string]bool{}, all: slices.DeleteFunc(slices.Clone(task.Templates), func(t *api.Template) bool {
		return !setsEnv(t)
	})}
}

func setsEnv(t *api.Template) bool { return t != nil && t.Envvars != nil && *t.Envvars }

func (e envTemplates) maySet(variable string) bool {
	answer, known := e.answers[variable]
	if !known && len(e.all) > 0 {
		answer = slices.ContainsFunc(e.all, func(t *api.Template) bool {
			return e.budget.Spend(1, len(valueOf(t.EmbeddedTmpl))+len(variable)) != nil || maySet(t, variable)
		})
		e.answers[variable] = answer
	}
	return answer
}

// maySet reports whether a template names the variable, or could compute its
// name. A template is unlikely to compute the name of one of Nomad's own
// variables, so that case gets no warning.
func maySet(template *api.Template, variable string) bool {
	text, action := valueOf(template.EmbeddedTmpl), cmp.Or(valueOf(template.LeftDelim), "{{")
	if strings.Contains(text, variable+"=") || strings.Contains(text, variable+" =") {
		return true
	}
	own := slices.ContainsFunc([]string{"NOMAD_", "node.", "attr.", "meta."}, func(prefix string) bool { return strings.HasPrefix(variable, prefix) })
	return !own && (text == "" || strings.Contains(text, action))
}

// collisions finds the services that Nomad cannot tell apart.
func collisions(logins []Login) []string {
	var warnings []string
	type clusterKey struct{ cluster, key string }
	byKey, byInstance := make(map[clusterKey]int, len(logins)), make(map[clusterKey]int, len(logins))
	for i, login := range logins {
		if login.Kind != widmgr.KindService {
			continue
		}
		pair := func(other int) string {
			return describe(logins[other].Workload, logins[other].Task) + " and " + describe(login.Workload, login.Task)
		}
		identity, instance := clusterKey{login.Cluster, login.Identity}, clusterKey{login.Cluster, login.Instance}
		if other, taken := byKey[identity]; taken {
			warnings = append(warnings, fmt.Sprintf("%s share the identity name %.300q, so Nomad finds only the later one's token; rename a service or a port",
				pair(other), login.Identity))
		} else if other, taken := byInstance[instance]; taken {
			warnings = append(warnings, fmt.Sprintf("%s resolve to the same name and port, so Nomad registers only the later one", pair(other)))
		}
		byKey[identity], byInstance[instance] = i, i
	}
	return warnings
}
