package hooks_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/testutil"
)

// chain returns variables V0 to Vn, of which each refers to the next.
func chain(n int) map[string]string {
	env := map[string]string{fmt.Sprint("V", n): "end"}
	for i := range n {
		env[fmt.Sprint("V", i)] = fmt.Sprintf("${V%d}", i+1)
	}
	return env
}

func numberedNames(n int, format string) (names []string) {
	for i := range n {
		names = append(names, fmt.Sprintf(format, i))
	}
	return names
}

func TestWantedRefusesWhatCostsTooMuchInSum(t *testing.T) {
	t.Parallel()
	big := map[string]string{"K": strings.Repeat("x", 2048), "M": strings.Repeat("${K}", 1024)}
	ports := withEnv(testutil.Task("app", numberedNames(100, "s%d")...), big)
	for _, service := range ports.Services {
		service.PortLabel = "${M}"
	}
	manyPorts := groupService("web")
	manyPorts.Networks = []*api.NetworkResource{{DynamicPorts: make([]api.Port, 22_000)}}
	for name, c := range map[string]struct {
		group *api.TaskGroup
		limit string
	}{
		"large port labels":         {testutil.Group(nil, ports), "add up to more than the limit of 16 MiB"},
		"large names":               {testutil.Group(nil, withEnv(testutil.Task("app", numberedNames(100, "${M}%d")...), big)), "more steps than the limit"},
		"services over a chain":     {testutil.Group(nil, withEnv(testutil.Task("app", numberedNames(1000, "s%d-${V0}")...), chain(1000))), "more steps than the limit"},
		"ports":                     {manyPorts, "more variables than the limit"},
		"a name that logins repeat": {testutil.Group(nil, testutil.Task(strings.Repeat("x", 1025))), "longer than the limit of 1024 bytes"},
	} {
		_, err := hooks.Wanted(testutil.Alloc(t, c.group), testutil.Node())
		must.ErrorContains(t, err, c.limit, must.Sprint(name))
	}
}

func TestWantedPlansTheMostIdentitiesUnderMuchMeta(t *testing.T) {
	t.Parallel()
	group := testutil.Group(nil)
	group.Meta = map[string]string{}
	for _, key := range numberedNames(1000, "key%d") {
		group.Meta[key] = "web"
	}
	for _, name := range numberedNames(hooks.MaxIdentities/2, "task%d") {
		group.Tasks = append(group.Tasks, testutil.Task(name, "${NOMAD_META_key7}-${NOMAD_TASK_NAME}"))
	}
	plan, err := hooks.Wanted(testutil.Alloc(t, group), testutil.Node())
	must.NoError(t, err)
	must.Len(t, hooks.MaxIdentities, plan.Logins)
	must.Eq(t, "web-task0", plan.Logins[0].Name)
}

func TestAJobsAllocationsShareItsLimits(t *testing.T) {
	t.Parallel()
	planner := hooks.NewJobPlanner(new(taskenv.Budget))
	alloc := testutil.Alloc(t, testutil.Group(testutil.NumberedServices(4000)))
	for range 6 {
		_, err := planner.Wanted(alloc, nil)
		must.NoError(t, err)
	}
	_, err := planner.Wanted(alloc, nil)
	must.ErrorContains(t, err, "the job has more Consul identities than the limit of 25000")
	must.ErrorIs(t, planner.Err(), err)
}
