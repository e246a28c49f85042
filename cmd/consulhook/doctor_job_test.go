package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// doctorJob is a job of one task, with more HCL in its group and task.
type doctorJob struct {
	id, namespace, group, taskName, task, script string
	// service is false for a batch job.
	service bool
}

func (j doctorJob) hcl() string {
	return fmt.Sprintf(`job %q {
  namespace = %q
  type      = %q
  meta { tier = "blue" }
  group "g" {
    reschedule {
      attempts  = 0
      unlimited = false
    }
    restart { attempts = 0 }
    %s
    task %q {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", %q]
      }
      resources { memory = 256 }
      %s
    }
  }
}`, cmp.Or(j.id, "shop"), cmp.Or(j.namespace, "default"), map[bool]string{true: "service", false: "batch"}[j.service],
		j.group, cmp.Or(j.taskName, "t"), cmp.Or(j.script, "exec sleep 600"), j.task)
}

func (r *doctorRun) job(job doctorJob) { r.add(r.file("job.nomad.hcl", job.hcl())) }

func (r *doctorRun) jobAsJSON(job *nomadapi.Job) {
	encoded, _ := json.Marshal(job) // doctor would refuse an empty file.
	r.add(r.file("job.json", string(encoded)))
}

func doctorJobCases() []doctorCase {
	const job, fault, warning, info = doctor.Job, doctor.Error, doctor.Warning, doctor.Info
	const web = `service { name = "web" }`
	given := func(j doctorJob, more ...func(*doctorRun)) func(*doctorRun) {
		return func(r *doctorRun) {
			r.job(j)
			for _, cause := range more {
				cause(r)
			}
		}
	}
	const ownIdentity = "service {\n name = \"web\"\n identity { aud = [\"consul.io\"] }\n}"
	return []doctorCase{
		{system: job, level: info, code: doctor.LoginAllowed, says: []string{`service "web" in group "g"`, `service identity "web"`}, cause: given(doctorJob{group: web})},
		{name: "too many logins", system: job, level: warning, code: doctor.NotChecked, says: []string{`limit of 5000 logins: group "c"`}, cause: func(r *doctorRun) {
			groups := []*nomadapi.TaskGroup{
				{Name: new("a"), Services: testutil.NumberedServices(2500)},
				{Name: new("b"), Services: testutil.NumberedServices(2500)},
				{Name: new("c"), Services: testutil.Services("web")},
			}
			r.jobAsJSON(&nomadapi.Job{ID: new("shop"), TaskGroups: groups})
		}},
		{name: "too much work on real nodes", system: job, level: warning, code: doctor.NotChecked, says: []string{"limit on the steps"}, cause: func(r *doctorRun) {
			r.jobAsJSON(&nomadapi.Job{
				ID: new("shop"), Constraints: []*nomadapi.Constraint{{LTarget: "a", Operand: "regexp", RTarget: strings.Repeat("a", 9<<20)}},
				TaskGroups: []*nomadapi.TaskGroup{{Name: new("g"), Services: testutil.Services("web-${node.datacenter}")}},
			})
		}},
		{name: "its own identity needs no default", system: job, level: info, code: doctor.LoginAllowed, cause: given(doctorJob{group: ownIdentity}, (*doctorRun).useStrictNomad)},
		{name: "with Nomad down", system: job, level: info, code: doctor.LoginAllowed, cause: given(doctorJob{task: "consul {}"}),
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				r.set("NOMAD_ADDR=http://" + r.refusingAddress())
				r.findings().find(r.t, doctor.LoginAllowed, `role "nomad-default-tasks"`)
			}},
		{system: job, level: fault, code: doctor.JobInvalid, says: []string{"absent.hcl"}, cause: func(r *doctorRun) { r.add(filepath.Join(r.t.TempDir(), "absent.hcl")) }},
		{name: "nothing can parse it", system: job, level: warning, code: doctor.NotChecked, says: []string{"NOMAD_BIN"},
			cause: given(doctorJob{group: web}, func(r *doctorRun) { r.set("NOMAD_BIN=" + filepath.Join(r.t.TempDir(), "absent")) }),
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				r.set("NOMAD_BIN=", "PATH="+r.t.TempDir())
				r.findings().find(r.t, doctor.LoginAllowed)
				r.set("NOMAD_ADDR=http://" + r.refusingAddress())
				all := r.findings()
				must.SliceEmpty(r.t, all.of(job).at(fault))
				all.of(job).find(r.t, doctor.NotChecked, "connection refused")
			}},
		{name: "its parser hangs", system: job, level: info, code: doctor.LoginAllowed, cause: given(doctorJob{group: web}),
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				parser := r.file("nomad", "#!/bin/sh\nexec sleep 600\n")
				must.NoError(r.t, os.Chmod(parser, 0o700))
				r.set("NOMAD_BIN=" + parser)
				r.add("--timeout", "2s")
				r.findings().of(job).at(warning).find(r.t, doctor.NotChecked, "raise --timeout")
			}},
		{system: job, level: fault, code: doctor.NameRefused, says: []string{"NOMAD_META_tire", "NOMAD_META_tier"},
			cause: given(doctorJob{group: `service { name = "web-${NOMAD_META_tire}" }`})},
		{system: job, level: warning, code: doctor.PlanWarning, says: []string{"DNS cannot look up"}, cause: given(doctorJob{group: "meta { db = \"a_b\" }\n" + `service { name = "${NOMAD_META_db}" }`})},
		{system: job, level: warning, code: doctor.InterpolatedName, says: []string{"unmodified Nomad", "agent's token", `service "web-blue" { policy = "write" }`},
			cause: given(doctorJob{group: `service { name = "web-${NOMAD_META_tier}" }`})},
		{name: "nothing wants one", system: job, level: info, code: doctor.LoginNotMade, cause: given(doctorJob{})},
		{name: "no default identity", system: job, level: warning, code: doctor.LoginNotMade, says: []string{`task "t"`, "task_identity"},
			cause: given(doctorJob{task: "consul {}"}, (*doctorRun).useStrictNomad)},
		{system: job, level: warning, code: doctor.Code(consultoken.CauseJWTExpired), cause: given(doctorJob{group: ownIdentity})},
		{system: job, level: fault, code: doctor.LoginWrongName, says: []string{`service identity "x-web", which cannot register "web"`}, then: doctorFixWorks(),
			cause: given(doctorJob{group: web}, doctorTrusting(func(m *doctorMethod) { m.rules[0].BindName = "x-${value.nomad_service}" }))},
		{system: job, level: fault, code: doctor.NoRuleMatches, says: []string{"`value.nomad_service == \"db\"`", `value.nomad_service = "web"`}, then: doctorFixWorks(),
			cause: given(doctorJob{group: web}, doctorTrusting(func(m *doctorMethod) { m.rules[0].Selector = `value.nomad_service == "db"` }))},
		{name: "outside the names that bootstrap confines it to", system: job, level: fault, code: doctor.NoRuleMatches,
			says: []string{`value.nomad_namespace == "default" and value.nomad_service == "web"'`},
			cause: func(r *doctorRun) {
				dir := r.t.TempDir()
				r.set("CONSUL_HTTP_ADDR="+testutil.StartConsul(r.t, testutil.ConsulOptions{NotBootstrapped: true}).Address, "CONSUL_HTTP_TOKEN=")
				finish(r.t, 0, r.env, "bootstrap", "--secret-file", filepath.Join(dir, "secret"), "--out-dir", dir, "--jwks-url", r.nomad.JWKSURL(),
					"--service-prefix", "default=shop-", "--exec-token-ttl", "1h")
				finish(r.t, 0, append(r.env, "CONSUL_HTTP_TOKEN_FILE="+filepath.Join(dir, "nomad-client.token")), append(r.args, "--for", "nomad-client")...)
				r.set("CONSUL_HTTP_TOKEN_FILE=" + filepath.Join(dir, "secret"))
				r.add("--task-auth-method", "nomad-workloads-exec")
				r.job(doctorJob{group: web + "\n" + `service { name = "shop-web" }`})
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.Eq(r.t, all.of(doctor.Consul), all.of(doctor.Consul).at(info))
				all.find(r.t, doctor.LoginAllowed, `service identity "shop-web"`)
			}},
		{system: job, level: fault, code: doctor.RoleMissing, says: []string{`role "nomad-prod-tasks"`}, then: doctorFixWorks("POLICY", "nomad-default-tasks"),
			cause: given(doctorJob{namespace: "prod", task: "consul {}"})},
		{system: job, level: fault, code: doctor.Code(consultoken.CauseBindName), says: []string{`it gives "my.shop"`},
			cause: given(doctorJob{id: "my.shop", group: web}, doctorTrusting(func(m *doctorMethod) { m.rules[0].BindName = "${value.nomad_job_id}" }))},
		{system: job, level: fault, code: doctor.Code(consultoken.CauseAuthMethodMissing), cause: given(doctorJob{group: web}, func(r *doctorRun) { r.add("--service-auth-method", "absent") })},
		{system: job, level: info, code: doctor.NotChecked, says: []string{"lacks acl:read"},
			cause: given(doctorJob{group: web}, func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=" + r.consul.NodeToken(r.t)) })},
	}
}

// Stock Nomad makes the logins here, so nothing of ours stands on both sides.
func TestDoctorAgreesWithRealLogins(t *testing.T) {
	t.Parallel()
	cluster := startDoctorCluster(t)
	for _, namespace := range []string{"roleless", "closed"} {
		_, err := cluster.nomad.Client.Namespaces().Register(&nomadapi.Namespace{Name: namespace}, nil)
		must.NoError(t, err)
	}
	cluster.newRun(t).trust(func(m *doctorMethod) {
		m.name = "nomad-workloads"
		m.config.ListClaimMappings = map[string]string{"aud": "audiences"}
		m.config.ClaimMappings["/sub"] = "subject"
		rules, _, err := cluster.consul.Client.ACL().BindingRuleList(m.name, nil)
		must.NoError(t, err)
		for _, rule := range rules {
			_, err := cluster.consul.Client.ACL().BindingRuleDelete(rule.ID, nil)
			must.NoError(t, err)
		}
		m.rules[0].Selector += ` and value.nomad_namespace != "closed"`
		m.rules = append(m.rules,
			&api.ACLBindingRule{Selector: `value.nomad_job_id matches "^by[.-]"`, BindType: "service", BindName: "${value.nomad_job_id}"},
			&api.ACLBindingRule{Selector: `value.nomad_job_id == "spare"`, BindType: "role", BindName: "absent"},
			&api.ACLBindingRule{Selector: `"extra" in list.audiences`, BindType: "role", BindName: "NOMAD-default-tasks"},
			&api.ACLBindingRule{Selector: `"global:default:subject:g:" in value.subject`, BindType: "node", BindName: "n${value.nomad_task}"},
			&api.ACLBindingRule{Selector: `value.nomad_job_id == "lacking" and value.nomad_task != "t"`, BindType: "service", BindName: "lacking"},
			&api.ACLBindingRule{Selector: `value.nomad_job_id == "empty"`, BindType: "service", BindName: "${value.nomad_task}"},
		)
	})
	service := func(name, audiences string) string {
		if audiences == "" {
			return fmt.Sprintf("service { name = %q }", name)
		}
		return fmt.Sprintf("service {\n name = %q\n identity {\n aud = [%s]\n ttl = \"1h\"\n }\n}", name, audiences)
	}
	for _, c := range []struct {
		job doctorJob
		// refusal is empty for a job that runs.
		refusal doctor.Code
	}{
		{job: doctorJob{id: "task", task: "consul {}"}},
		{job: doctorJob{id: "plain", group: service("plain", "")}},
		{job: doctorJob{id: "meta", group: service("web-${NOMAD_META_tier}", "")}},
		{job: doctorJob{id: "capitals", group: service("Loud", "")}},
		{job: doctorJob{id: "by-Job", group: service("two", "")}},
		{job: doctorJob{id: "spare", group: service("spare", "")}},
		{job: doctorJob{id: "list", group: service("list", `"consul.io", "extra"`)}},
		{job: doctorJob{id: "subject", group: service("subject", "")}},
		{job: doctorJob{id: "lacking", group: service("lack", "")}},
		{doctorJob{id: "empty", group: service("empty", "")}, doctor.Code(consultoken.CauseBindName)},
		{doctorJob{id: "by.dot", group: service("dot", "")}, doctor.Code(consultoken.CauseBindName)},
		{doctorJob{id: "audience", group: service("audience", `"vault.io"`)}, doctor.Code(consultoken.CauseJWTAudience)},
		{doctorJob{id: "roleless", namespace: "roleless", task: "consul {}"}, doctor.RoleMissing},
		{doctorJob{id: "closed", namespace: "closed", group: service("closed", "")}, doctor.NoRuleMatches},
	} {
		t.Run(c.job.id, func(t *testing.T) {
			t.Parallel()
			r := cluster.newRun(t)
			r.job(c.job)
			predicted := r.findings().of(doctor.Job)
			job := cluster.nomad.Submit(t, c.job.hcl())
			if c.refusal != "" {
				predicted.at(doctor.Error).find(t, c.refusal)
				var events string
				for _, event := range cluster.nomad.AwaitAlloc(t, job, nomadapi.AllocClientStatusFailed).TaskStates["t"].Events {
					events += event.DisplayMessage
				}
				want := consultoken.Cause(c.refusal)
				if c.refusal == doctor.RoleMissing || c.refusal == doctor.NoRuleMatches {
					want = consultoken.CausePermissionDenied
				}
				must.Eq(t, want, consultoken.Classify(api.StatusError{Body: events}), must.Sprint(events))
				return
			}
			must.Eq(t, c.job.id == "capitals", len(predicted.at(doctor.Error)) > 0, must.Sprint(predicted))
			cluster.nomad.AwaitAlloc(t, job, nomadapi.AllocClientStatusRunning)
			doctorMustMatchToken(t, cluster.consul, predicted)
		})
	}
}

// doctorMustMatchToken compares the one predicted login with the token that Consul made.
func doctorMustMatchToken(t *testing.T, consul *testutil.Consul, predicted doctorFindings) {
	t.Helper()
	prediction := regexp.MustCompile(`(?m)Message:(\w+) "([^"]+)" in group "g": its token would get ((?:(?:, )?[a-z ]+ "[^"]+")+?)(?:;|, which| Fix:)`).FindStringSubmatch(predicted.String())
	must.Len(t, 4, prediction, must.Sprint(predicted))
	tokens := slices.DeleteFunc(consul.LoginTokens(t), func(token *api.ACLTokenListEntry) bool {
		stamp, _ := consultoken.ParseStamp(token.Description)
		return stamp.RequestedBy != "nomad_"+prediction[1]+"_"+prediction[2]
	})
	must.Len(t, 1, tokens)
	var got []string
	for _, identity := range tokens[0].ServiceIdentities {
		got = append(got, fmt.Sprintf("service identity %q", identity.ServiceName))
	}
	for _, identity := range tokens[0].NodeIdentities {
		got = append(got, fmt.Sprintf("node identity %q", identity.NodeName))
	}
	for _, role := range tokens[0].Roles {
		got = append(got, fmt.Sprintf("role %q", role.Name))
	}
	must.SliceContainsAll(t, got, strings.Split(strings.Replace(prediction[3], "NOMAD-", "nomad-", 1), ", "))
}

func TestDoctorInATask(t *testing.T) {
	t.Parallel()
	cluster := startDoctorCluster(t)
	program, err := exec.LookPath("consulhook")
	must.NoError(t, err)
	for name, address := range map[string]string{"port": cluster.nomad.Address, "socket": "unix://${NOMAD_SECRETS_DIR}/api.sock"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inTask := func(more string) doctorFindings {
				job := cluster.nomad.Submit(t, doctorJob{id: name, script: program + " doctor --json --timeout 80s > local/report; true", task: fmt.Sprintf(
					"consul {}\n env {\n CONSUL_HTTP_ADDR = %q\n NOMAD_ADDR = %q\n }\n %s", cluster.consul.Address, address, more)}.hcl())
				alloc := cluster.nomad.AwaitAlloc(t, job, nomadapi.AllocClientStatusComplete)
				report, err := os.ReadFile(filepath.Join(cluster.nomad.DataDir, "alloc", alloc.ID, "t", "local", "report"))
				must.NoError(t, err)
				must.StrNotContains(t, string(report), "eyJ")
				return parseDoctorFindings(t, string(report))
			}
			before := inTask("")
			must.Eq(t, before.of(doctor.Consul), before.of(doctor.Consul).at(doctor.Info))
			before.of(doctor.Consul).find(t, doctor.TokenValid, `roles "nomad-default-tasks"`)
			must.Len(t, 1, before.at(doctor.Error), must.Sprint(before))
			fix := before.of(doctor.Nomad).at(doctor.Error).find(t, doctor.TokenMissing, "NOMAD_TOKEN").Fix

			cluster.newRun(t).follow(fix)
			after := inTask(strings.Split(fix, "`")[1])
			must.Eq(t, after, after.at(doctor.Info))
			after.of(doctor.Nomad).find(t, doctor.TokenValid, fmt.Sprintf(`workload identity of "t" in job %q`, name))
			after.of(doctor.Nomad).find(t, doctor.TokenReads, "allowed list-jobs")
		})
	}
}
