package jobplan

import (
	"errors"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func jobOf(service string, task *api.Task) *api.Job {
	return &api.Job{ID: new("shop"), Meta: map[string]string{"tier": "a"}, TaskGroups: []*api.TaskGroup{
		{Name: new("g"), Services: []*api.Service{{Name: service}}, Tasks: []*api.Task{task}},
	}}
}

func TestNamesAreRefusedAsNomadsServerRefusesThem(t *testing.T) {
	t.Parallel()
	server := testutil.StartNomad(t, testutil.NomadOptions{})
	for _, provider := range []string{"consul", "nomad"} {
		for name, valid := range map[string]bool{
			"web": true, "Web": true, "${NOMAD_META_tier}": true, strings.Repeat("a", 63): true, strings.Repeat("a", 56) + "${NOMAD_META_tier}": true,
			"order_db": false, "a.b": false, "a-": false, "a_${NOMAD_META_tier}": false, strings.Repeat("a", 64): false, strings.Repeat("a", 57) + "${NOMAD_META_tier}": false,
		} {
			job := jobOf(name, &api.Task{Name: "t", Driver: "raw_exec"})
			job.TaskGroups[0].Services[0].Provider = provider
			verdict, _, err := server.Client.Jobs().Validate(job, nil)
			must.NoError(t, err)
			must.Eq(t, valid, verdict.Error == "", must.Sprint(name, verdict.Error))
			_, err = ForJob(job, nil)
			_, refused := errors.AsType[*hooks.NameError](err)
			test.Eq(t, valid, !refused, test.Sprint(name, err))
		}
	}
}

func TestATemplateWithoutAnIdentityIsWarnedOf(t *testing.T) {
	t.Parallel()
	warnings := func(version, text string, block *api.Consul) string {
		task := &api.Task{Name: "t", Consul: block, Templates: []*api.Template{{EmbeddedTmpl: &text}, {SourcePath: new("local/in")}}}
		result, err := ForJob(jobOf("web", task), &api.Node{ID: "n", Attributes: map[string]string{"nomad.version": version}})
		must.NoError(t, err)
		return strings.Join(result.Warnings(), "\n")
	}
	for version, want := range map[string]string{
		"":           "Nomad 1.10 to 2.0.3 sends the CONSUL_HTTP_TOKEN",
		"1.9.7":      "Nomad 1.9.7 still adds the default task identity",
		"1.10.0-rc1": "Nomad 1.10.0-rc1 sends the CONSUL_HTTP_TOKEN",
		"2.0.4+ent":  "Nomad 2.0.4+ent sends the agent's token only if",
	} {
		test.StrContains(t, warnings(version, `{{ key "a" }}`, nil), want)
	}
	test.StrHasPrefix(t, `template-no-token: task "t": its templates read Consul (`+"`key \"a\"`", warnings("", `{{ key "a" }}`, nil))
	test.StrContains(t, warnings("", `{{ key "a" }}`, nil), "does not start")
	test.StrContains(t, warnings("", `{{ ls (env "A") }}`, nil), "the result is empty")
	test.StrContains(t, warnings("", `{{ key "a"`, &api.Consul{}), "unclosed action")
	test.Eq(t, "", warnings("", `{{ key "a" }}`, &api.Consul{}))
	test.Eq(t, "", warnings("", `{{ nomadVar "a" }}`, nil))
}

func TestPlace(t *testing.T) {
	t.Parallel()
	node := &api.Node{ID: "n", Datacenter: "ams1", NodeClass: "big", Meta: map[string]string{"cores": "12", "roles": "web, db"},
		Drivers: map[string]*api.DriverInfo{"docker": {Detected: true}}}
	plan := func(edit func(*api.Job)) (Result, Group) {
		job := jobOf("agent-${node.class}", &api.Task{Name: "t", Driver: "docker"})
		edit(job)
		result, err := ForJob(job, nil)
		must.NoError(t, err)
		return result, result.Groups[0]
	}
	fits := func(edit func(*api.Job)) bool {
		result, group := plan(edit)
		return len(result.Place(group, []*api.Node{node}).Nodes) == 1
	}
	for constraint, want := range map[string]bool{
		"${node.class} = big": true, "${node.class} = small": false, "${node.class} != big": false, "${meta.absent} != a": true,
		"${meta.cores} > 9": true, "${meta.cores} <= 12": true, "${meta.cores} < 12": false, "${meta.absent} < 1": false,
		"${meta.cores} is_set ": true, "${meta.absent} is_set ": false, "${meta.absent} is_not_set ": true,
		"${node.class} regexp ^b": true, "${node.class} regexp ^i": false,
		"${meta.roles} set_contains db,web": true, "${meta.roles} set_contains db,x": false,
		"${meta.roles} set_contains_any x,db": true, "${meta.roles} set_contains_any x": false,
		" distinct_hosts true": true,
	} {
		parts := strings.Split(constraint, " ")
		test.Eq(t, want, fits(func(job *api.Job) { job.Constrain(api.NewConstraint(parts[0], parts[1], parts[2])) }), test.Sprint(constraint))
	}
	test.True(t, fits(func(job *api.Job) { job.Datacenters, job.NodePool = []string{"ams*"}, new("all") }))
	test.False(t, fits(func(job *api.Job) { job.Datacenters = []string{"fra*"} }))
	test.False(t, fits(func(job *api.Job) { job.NodePool = new("gpu") }))
	test.False(t, fits(func(job *api.Job) { job.TaskGroups[0].Tasks[0].Driver = "java" }))

	result, group := plan(func(*api.Job) {})
	must.True(t, result.VariesByNode(group))
	twin, classless := *node, *node
	classless.Name, classless.NodeClass = "classless", ""
	placement := result.Place(group, []*api.Node{node, &twin, &classless})
	must.Len(t, 1, placement.Groups)
	must.Eq(t, "agent-big", placement.Groups[0].Logins[0].Name)
	must.SliceEmpty(t, placement.Groups[0].Warnings)
	must.MapLen(t, 1, placement.Refusals)
	for reason, nodes := range placement.Refusals {
		must.StrContains(t, reason, `resolves to "agent-"`)
		must.Eq(t, []string{"classless"}, nodes)
	}
}
