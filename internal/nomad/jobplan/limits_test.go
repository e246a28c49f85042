package jobplan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/taskenv"
)

// jobOfGroups returns a job whose groups each have one task, with a service of that name.
func jobOfGroups(groups int, service string, templates ...string) *api.Job {
	job := &api.Job{ID: new("shop")}
	for i := range groups {
		task := &api.Task{Name: "app", Services: []*api.Service{{Name: service}}}
		for _, text := range templates {
			task.Templates = append(task.Templates, &api.Template{EmbeddedTmpl: &text})
		}
		job.TaskGroups = append(job.TaskGroups, &api.TaskGroup{Name: new(fmt.Sprint("g", i)), Tasks: []*api.Task{task}})
	}
	return job
}

func TestAJobThatCostsTooMuchInSumIsRefused(t *testing.T) {
	t.Parallel()
	repeated, muchMeta, manyAttributes := jobOfGroups(1, strings.Repeat("${JOB}", 50_000)), jobOfGroups(1000, "web"), jobOfGroups(1, "web")
	repeated.Name = new(strings.Repeat("x", 1000))
	muchMeta.Meta = map[string]string{"text": strings.Repeat("x", 1<<20)}
	var references strings.Builder
	for i := range 100_001 {
		fmt.Fprintf(&references, "${attr.%d}", i)
	}
	manyAttributes.Meta = map[string]string{"all": references.String()}
	for limit, job := range map[string]*api.Job{
		"add up to more than the limit of 16 MiB":        repeated,
		"more steps than the limit":                      muchMeta,
		"more node variables than the limit":             manyAttributes,
		"more groups, tasks and services than the limit": jobOfGroups(27_000, "web"),
		"planning stopped after 20 refused groups":       jobOfGroups(21, "${nope}"),
	} {
		_, err := jobplan.ForJob(job, nil)
		must.ErrorContains(t, err, limit)
	}
}

func TestWorkOnRealNodesSpendsTheBudget(t *testing.T) {
	t.Parallel()
	result, err := jobplan.ForJob(jobOfGroups(1, "web-${node.class}", `{{ key "a" }}`), nil)
	must.NoError(t, err)
	group, node := result.Groups[0], &api.Node{NodeClass: "big"}
	for name, work := range map[string]func(*taskenv.Budget){
		"Candidates":    func(b *taskenv.Budget) { group.Candidates([]*api.Node{node}, b) },
		"On":            func(b *taskenv.Budget) { _, _ = result.On(group, node, b) },
		"SpendOnChecks": func(b *taskenv.Budget) { _ = group.SpendOnChecks(b) },
	} {
		var budget taskenv.Budget
		must.NoError(t, budget.Spend(2_000_000, 0))
		work(&budget)
		must.ErrorIs(t, budget.Spend(0, 0), taskenv.ErrTooMuchWork, must.Sprint(name))
	}
}

func TestTemplatesPastTheirLimitsGetAWarning(t *testing.T) {
	t.Parallel()
	warningsOf := func(job *api.Job) []string {
		result, err := jobplan.ForJob(job, nil)
		must.NoError(t, err)
		return result.Warnings()
	}
	padded := func(kiB int) string { return `{{ key "a" }}` + strings.Repeat(" ", kiB<<10) }
	must.StrContains(t, warningsOf(jobOfGroups(1, "web", padded(512)))[0], "over the limit of 512 KiB")
	must.SliceEmpty(t, warningsOf(jobOfGroups(1, "web", strings.Repeat("plain text", 1<<20))))

	warnings := warningsOf(jobOfGroups(8, "web", padded(500)))
	must.Len(t, 4, warnings)
	must.StrContains(t, warnings[2], jobplan.TemplateNoToken)
	must.StrContains(t, warnings[3], `group "g3": templates are not checked from this group on`)
}
