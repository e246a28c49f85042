package taskenv_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/testutil"
)

type values = map[string]string

func envOf(t *testing.T, alloc *api.Allocation, task *api.Task) taskenv.Env {
	t.Helper()
	env, err := taskenv.New(alloc, testutil.Node())
	must.NoError(t, err)
	env, err = env.WithTask(task)
	must.NoError(t, err)
	return env
}

func expand(t *testing.T, env taskenv.Env, s string) string {
	t.Helper()
	expanded, err := env.Expand(s)
	must.NoError(t, err)
	return expanded
}

func TestTheResultNeverDependsOnMapOrder(t *testing.T) {
	t.Parallel()
	task := &api.Task{
		Name: "app",
		Meta: values{"tier": "task", "Zone": "capital", "zone": "small", "RANK": "written", "rank": "derived", "a_b": "task"},
		Env:  values{"A": "${M}", "M": "${Z}", "Z": "end", "X": "x${Y}", "Y": "y${X}", "NOMAD_DC": "my-${NOMAD_DC}"},
	}
	alloc := testutil.Alloc(t, testutil.Group(nil, task))
	alloc.Job.Meta = values{"TIER": "job", "a-b": "job"}
	for range 50 {
		must.Eq(t, "end xy${X} my-dc1 task small written task",
			expand(t, envOf(t, alloc, task), "${A} ${X} ${NOMAD_DC} ${NOMAD_META_TIER} ${NOMAD_META_ZONE} ${NOMAD_META_RANK} ${NOMAD_META_a_b}"))
	}
	must.Eq(t, taskenv.Trace{Variables: []string{"A", "M", "Z"}, Unordered: []string{"A", "M"}}, envOf(t, alloc, task).Trace("${A}${NOPE}"))
}

func TestAnEnvIsImmutableAndNoTaskSeesASibling(t *testing.T) {
	t.Parallel()
	first := &api.Task{Name: "first", Env: values{"OWN": "1"}, Meta: values{"own": "1"}, Resources: &api.Resources{MemoryMaxMB: new(512)}}
	second := &api.Task{Name: "second"}
	alloc, node := testutil.Alloc(t, testutil.Group(nil, first, second)), testutil.Node()
	alloc.Job.Meta = values{"team": "cart"}
	base, err := taskenv.New(alloc, node)
	must.NoError(t, err)
	firstEnv, err := base.WithTask(first)
	must.NoError(t, err)

	alloc.Job.Meta["team"], node.Meta["rack"], first.Env["OWN"], firstEnv.Variables()["OWN"] = "changed", "changed", "changed", "changed"
	secondEnv, err := firstEnv.WithTask(second)
	must.NoError(t, err)
	const private = "${OWN} ${NOMAD_META_own} ${NOMAD_MEMORY_MAX_LIMIT}"
	must.Eq(t, "1 1 512", expand(t, firstEnv, private))
	must.Eq(t, private+" cart r1", expand(t, secondEnv, private+" ${NOMAD_META_team} ${meta.rack}"))
	must.Eq(t, private, expand(t, base, private))
	must.MapNotContainsKey(t, base.Variables(), "meta.rack")
}

func TestExpansionStopsAtTheLimit(t *testing.T) {
	t.Parallel()
	doubling := values{"m0": "xx"}
	for i := range 200 {
		doubling[fmt.Sprint("m", i+1)] = fmt.Sprintf("${NOMAD_META_m%d}${NOMAD_META_m%[1]d}", i)
	}
	alloc := testutil.Alloc(t, testutil.Group(nil))
	alloc.Job.Meta = doubling
	_, err := taskenv.New(alloc, nil)
	must.ErrorIs(t, err, taskenv.ErrTooLarge)

	alloc.Job.Meta = nil
	env := envOf(t, alloc, &api.Task{Name: "app", Env: values{"BIG": strings.Repeat("x", 1<<20)}})
	must.Eq(t, taskenv.MaxBytes, len(expand(t, env, strings.Repeat("${BIG}", 16))))
	_, err = env.Expand(strings.Repeat("${BIG}", 10_000))
	must.ErrorIs(t, err, taskenv.ErrTooLarge)
}

func TestAnAllocationWithoutItsGroupIsAnError(t *testing.T) {
	t.Parallel()
	_, err := taskenv.New(&api.Allocation{}, nil)
	must.ErrorContains(t, err, "holds no job")
	_, err = taskenv.New(&api.Allocation{TaskGroup: "web", Job: &api.Job{TaskGroups: []*api.TaskGroup{nil}}}, nil)
	must.ErrorContains(t, err, `no group "web"`)
}

func TestUpstreamsHaveBothSpellings(t *testing.T) {
	t.Parallel()
	proxy := &api.ConsulProxy{Upstreams: []*api.ConsulUpstream{{DestinationName: "count-api", LocalBindPort: 8080}}}
	alloc := testutil.Alloc(t, testutil.Group([]*api.Service{{Name: "web", Connect: &api.ConsulConnect{SidecarService: &api.ConsulSidecarService{Proxy: proxy}}}}))
	must.Eq(t, "127.0.0.1:8080 8080", expand(t, envOf(t, alloc, &api.Task{Name: "app"}), "${NOMAD_UPSTREAM_ADDR_count_api} ${NOMAD_UPSTREAM_PORT_count-api}"))
}

func TestMetaKeysThatGiveOneVariable(t *testing.T) {
	t.Parallel()
	task := &api.Task{
		Name: "app",
		Meta: values{"a": "task", "same": "task", "equal": "x", "c_d": "task", "set": "task"},
		Env:  values{"VIA": "${NOMAD_META_A}", "NOMAD_META_SET": "env"},
	}
	group := testutil.Group(nil, task)
	group.Meta = values{"A": "group", "same": "group", "EQUAL": "x", "c-d": "group", "SET": "group"}
	env := envOf(t, testutil.Alloc(t, group), task)
	for name, want := range map[string][]string{
		"NOMAD_META_A": {"NOMAD_META_A"}, "VIA": {"NOMAD_META_A"}, "NOMAD_META_c_d": {"NOMAD_META_c_d"},
		"NOMAD_META_a": nil, "NOMAD_META_SAME": nil, "NOMAD_META_EQUAL": nil, "NOMAD_META_SET": nil,
	} {
		must.Eq(t, want, env.Trace("${"+name+"}").Ambiguous, must.Sprint(name))
	}
}

func TestReservedCoresAndIPv6(t *testing.T) {
	t.Parallel()
	const sent = `{
		"TaskGroup": "web", "Job": {"TaskGroups": [{"Name": "web", "Tasks": [{"Name": "app", "Resources": {"Cores": 5}}]}]},
		"AllocatedResources": {"Tasks": {"app": {
			"Cpu": {"ReservedCores": [7, 0, 1, 2, 5]}, "Networks": [{"IP": "::1", "DynamicPorts": [{"Label": "a-b", "Value": 80}]}]
		}}}
	}`
	var whole taskenv.Allocation
	must.NoError(t, json.Unmarshal([]byte(sent), &whole))
	task := whole.Job.TaskGroups[0].Tasks[0]
	must.Eq(t, "0-2,5,7 ::1 ${NOMAD_IPv4_a-b}", expand(t, envOf(t, &whole.Allocation, task), "${NOMAD_CPU_CORES} ${NOMAD_IPv6_a-b} ${NOMAD_IPv4_a-b}"))

	// Cores that were lost on the way are unknown, not absent.
	var partial api.Allocation
	must.NoError(t, json.Unmarshal([]byte(sent), &partial))
	must.MapNotContainsKey(t, envOf(t, &partial, task).Variables(), "NOMAD_CPU_CORES")
}
