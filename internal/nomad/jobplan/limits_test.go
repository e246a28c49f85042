package jobplan_test

import (
	"fmt"
	"slices"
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
	group, nodes := result.Groups[0], []*api.Node{{NodeClass: "big"}, {NodeClass: "small"}}
	must.Len(t, 2, result.Place(group, nodes).Groups)

	// Finding the nodes fits in the budget, and planning on each does not.
	placement := result.Place(group, slices.Repeat(nodes, 100_000))
	must.ErrorIs(t, result.Budget.Spend(0, 0), taskenv.ErrTooMuchWork)
	must.Len(t, 200_000, placement.Nodes)
	must.Len(t, 1, placement.Groups)
	must.Eq(t, group.Logins, placement.Groups[0].Logins)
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
