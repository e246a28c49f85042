package hooks_test

import (
	"fmt"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func withEnv(task *api.Task, env map[string]string) *api.Task {
	task.Env = env
	return task
}

func withTemplate(task *api.Task, text string) *api.Task {
	task.Templates = []*api.Template{{EmbeddedTmpl: &text, Envvars: new(true)}}
	return task
}

func groupService(name string) *api.TaskGroup { return testutil.Group(testutil.Services(name)) }

func TestWantedRefusesNamesThatCannotWork(t *testing.T) {
	t.Parallel()
	sibling := withEnv(testutil.Task("log"), map[string]string{"ROLE": "log"})
	for message, group := range map[string]*api.TaskGroup{
		"nearest known one is ${NOMAD_DC}":                  groupService("${nomad_dc}"),
		"nearest known one is ${meta.rack}":                 groupService("${meta.rakc}"),
		"a group's service cannot use a task's variables":   groupService("${NOMAD_TASK_NAME}"),
		"(a group's service cannot use a task's variables)": testutil.Group(testutil.Services("${ROLE}"), sibling),
		"uses the unknown variable ${ROLE}":                 testutil.Group(nil, sibling, testutil.Task("app", "${ROLE}")),
		"uses the unknown variable ${INNER}":                testutil.Group(nil, withEnv(testutil.Task("app", "${OUTER}"), map[string]string{"OUTER": "${INNER}"})),
		"in a cycle":                                        testutil.Group(nil, withEnv(testutil.Task("app", "${A}"), map[string]string{"A": "${B}", "B": "${A}"})),
		"only after the login":                              testutil.Group(nil, withTemplate(testutil.Task("app", "${COLOR}"), "COLOR=blue")),
		"resolves to an empty name":                         groupService("${node.class}"),
		`"web.eu", which Consul cannot bind`:                groupService("web.eu"),
		`"web-", which Consul cannot bind`:                  groupService("web-${node.class}"),
		`"${ X }", which Consul cannot bind`:                groupService("${ X }"),
		"use up to 256":                                     groupService(strings.Repeat("a", 257)),
		"RFC 1123":                                          testutil.Group(nil, testutil.Task("my_app", "${NOMAD_TASK_NAME}")),
		"and 2 more services are refused":                   testutil.Group(testutil.Services(strings.Fields(strings.Repeat("a.b ", 12))...)),
	} {
		plan, err := hooks.Wanted(testutil.Alloc(t, group), testutil.Node())
		must.ErrorContains(t, err, message)
		must.SliceEmpty(t, plan.Logins)
	}
}

// What Wanted refuses as unbindable is what a real Consul refuses, no more and no less.
func TestWantedAndConsulAgreeOnBindableNames(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, name := range []string{"a", "A_b-9", "a--b", "-a", "a-", "_a", "a_", "a.b", "a/b", "a b", "é", strings.Repeat("a", 256), strings.Repeat("a", 257)} {
		alloc := testutil.Alloc(t, groupService(name))
		must.NoError(t, r.signer.Admit(alloc))
		handle := widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_" + name + "-", Workload: name, Name: name}
		signed, err := r.signer.Sign(t.Context(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{handle}})
		must.NoError(t, err)
		_, _, byConsul := r.consul.Client.ACL().Login(&consulapi.ACLLoginParams{AuthMethod: hooks.DefaultAuthMethod, BearerToken: signed[0].JWT.Reveal()}, nil)
		_, byPlan := hooks.Wanted(alloc, r.host)
		must.Eq(t, byConsul == nil, byPlan == nil, must.Sprintf("%q: Consul says %v, the plan %v", name, byConsul, byPlan))
	}
}

func TestWantedWarnsOnlyOfWhatIsUnsound(t *testing.T) {
	t.Parallel()
	color := map[string]string{"COLOR": "red"}
	for _, c := range []struct {
		warning string
		group   *api.TaskGroup
	}{
		{"cannot register it", groupService("Web")},
		{"DNS cannot look up", groupService("web_front")},
		{"in random order", testutil.Group(nil, withEnv(testutil.Task("app", "${A}"), map[string]string{"A": "${B}", "B": "b"}))},
		{"two meta keys", testutil.Group(nil, &api.Task{Name: "app", Meta: map[string]string{"A": "x", "a": "y"}, Services: testutil.Services("${NOMAD_META_A}")})},
		{"a template may override", testutil.Group(nil, withTemplate(withEnv(testutil.Task("app", "${COLOR}"), color), "{{ key \"env\" }}"))},
		{"share the identity name", testutil.Group(testutil.Services("web", "web"))},
		{"the same name and port", testutil.Group(testutil.Services("web", "${NOMAD_GROUP_NAME}"))},
		{"", testutil.Group(nil, withTemplate(withEnv(testutil.Task("app", "${COLOR}"), color), "SIZE=1"))},
		{"", testutil.Group(nil, withTemplate(testutil.Task("app", "${NOMAD_TASK_NAME}"), "URL={{ key \"url\" }}"))},
	} {
		plan, err := hooks.Wanted(testutil.Alloc(t, c.group), testutil.Node())
		must.NoError(t, err)
		must.Len(t, min(len(c.warning), 1), plan.Warnings)
		must.StrContains(t, strings.Join(plan.Warnings, ""), c.warning)
	}
}

func TestWantedTakesTheNearestCluster(t *testing.T) {
	t.Parallel()
	group := testutil.Group(testutil.Services("inherits", "chooses"), testutil.Task("app", "app"), &api.Task{Name: "log"})
	group.Consul, group.Tasks[0].Consul.Cluster, group.Services[1].Cluster = &api.Consul{Cluster: "groups"}, "tasks", "own"
	alloc := testutil.Alloc(t, group)
	placed := alloc.Job.TaskGroups[0]
	placed.Services[0].Cluster, placed.Tasks[0].Services[0].Cluster = "", ""
	plan, err := hooks.Wanted(alloc, testutil.Node())
	must.NoError(t, err)
	var got []string
	for _, login := range plan.Logins {
		got = append(got, fmt.Sprint(labelOf(login.Key()), " in ", login.Cluster))
	}
	must.Eq(t, []string{"service inherits in groups", "service chooses in own", "service app in tasks", "task app in tasks", "task log in groups"}, got)
}

func TestATasksConsulBlockReplacesItsGroupsNamespace(t *testing.T) {
	t.Parallel()
	group := testutil.Group(testutil.Services("web"), &api.Task{Name: "no-block"},
		&api.Task{Name: "empty-block", Consul: &api.Consul{}}, &api.Task{Name: "own", Consul: &api.Consul{Namespace: "tasks"}})
	group.Consul = &api.Consul{Namespace: "groups"}
	plan, err := hooks.Wanted(testutil.Alloc(t, group), testutil.Node())
	must.NoError(t, err)
	got := map[string]string{}
	for _, login := range plan.Logins {
		got[login.Name] = login.Namespace
	}
	must.Eq(t, map[string]string{"web": "groups", "no-block": "groups", "empty-block": "", "own": "tasks"}, got)
}
