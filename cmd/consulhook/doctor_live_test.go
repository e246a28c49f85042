package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/testutil"
)

// checkedService is a service with a check that passes for as long as the returned server runs.
func checkedService(t *testing.T, name string) (hcl string, server *httptest.Server) {
	server = httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(server.Close)
	return fmt.Sprintf(`service {
  name    = %q
  address = "127.0.0.1"
  port    = %d
  check {
    name     = "alive"
    type     = "tcp"
    interval = "1s"
    timeout  = "1s"
  }
}`, name, server.Listener.Addr().(*net.TCPAddr).Port), server
}

func template(text string) string {
	return fmt.Sprintf("template {\n destination = \"local/out\"\n change_mode = \"noop\"\n data = %q\n}\n", text)
}

// runJob runs a job whose ID, and whose task's name, no other has.
func (r *doctorRun) runJob(job doctorJob) *nomadapi.Allocation {
	job.id, job.taskName, job.service = cmp.Or(job.id, doctorName()), cmp.Or(job.taskName, doctorName()), true
	r.hcl = job.hcl()
	r.alloc = r.nomad.Run(r.t, r.hcl)
	return r.alloc
}

func (r *doctorRun) awaitPassing(service string, instances int) {
	r.t.Helper()
	testutil.Eventually(r.t, func() error {
		entries, _, err := r.consul.Client.Health().Service(service, "", false, nil)
		if len(entries) != instances || entries[0].Checks.AggregatedStatus() != api.HealthPassing {
			return fmt.Errorf("%s does not have %d instances that pass: %w", service, instances, err)
		}
		return nil
	})
}

// deleteToken deletes the oldest token that was requested for a service or task of that name.
func (r *doctorRun) deleteToken(name string) {
	r.t.Helper()
	tokens := slices.DeleteFunc(r.consul.LoginTokens(r.t), func(token *api.ACLTokenListEntry) bool { return !strings.Contains(token.Description, "_"+name+`"`) })
	must.SliceNotEmpty(r.t, tokens)
	oldest := slices.MinFunc(tokens, func(a, b *api.ACLTokenListEntry) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	_, err := r.consul.Client.ACL().TokenDelete(oldest.AccessorID, nil)
	must.NoError(r.t, err)
}

// awaitClean waits for a report with nothing above info. Consul before 1.15 may keep a replaced allocation's instance.
func (r *doctorRun) awaitClean() {
	r.t.Helper()
	testutil.Eventually(r.t, func() error {
		all := r.findings().where(func(f doctor.Finding) bool { return f.Code != doctor.InstanceStale || r.consul.AtLeast("1.15") })
		if len(all.at(doctor.Info)) < len(all) {
			return errors.New(all.String())
		}
		return nil
	})
}

// replacingFixes follows a fix that replaces the allocation.
func replacingFixes(r *doctorRun, found doctor.Finding, _ doctorFindings) {
	must.Eq(r.t, r.alloc.ID, found.Allocation)
	must.StrContains(r.t, found.Message, r.alloc.ID)
	r.follow(found.Fix)
	testutil.Eventually(r.t, func() error {
		allocs, _, err := r.nomad.Client.Jobs().Allocations(r.alloc.JobID, false, nil)
		if !slices.ContainsFunc(allocs, func(a *nomadapi.AllocationListStub) bool { return a.ID != r.alloc.ID && a.ClientStatus == "running" }) {
			return fmt.Errorf("the allocation is not replaced: %w", err)
		}
		return nil
	})
	r.args = r.newRun(r.t).args
	r.add("--job", r.alloc.JobID)
	r.awaitClean()
}

func (r *doctorRun) awaitEvent(job *nomadapi.Job, text string) {
	r.t.Helper()
	testutil.Eventually(r.t, func() error {
		allocs, _, err := r.nomad.Client.Jobs().Allocations(*job.ID, false, &nomadapi.QueryOptions{Namespace: *job.Namespace})
		if events, _ := json.Marshal(allocs); !strings.Contains(string(events), text) {
			return fmt.Errorf("no event has %q: %s: %w", text, events, err)
		}
		return nil
	})
}

func doctorLiveCases() []doctorCase {
	const job, fault, warning, info = doctor.Job, doctor.Error, doctor.Warning, doctor.Info
	service := func(name string) string { return fmt.Sprintf("service { name = %q }\n", name) }
	failing := func(j doctorJob, event string) func(*doctorRun) {
		return func(r *doctorRun) {
			j.id = doctorName()
			r.awaitEvent(r.nomad.Submit(r.t, j.hcl()), event)
			r.add("--job", j.id)
		}
	}
	return []doctorCase{
		{name: "a healthy one", system: job, level: info, code: doctor.Allocations, says: []string{"1 live allocation", "5 tokens and 3 services"},
			cause: func(r *doctorRun) {
				checked, _ := checkedService(r.t, "healthy")
				r.runJob(doctorJob{
					group: checked + "\n" + service("healthy-${node.datacenter}") +
						"task \"init\" {\n driver = \"raw_exec\"\n lifecycle { hook = \"prestart\" }\n config { command = \"/bin/true\" }\n service { name = \"init\" }\n}",
					task: "consul {}\n" + service("healthy-task") + template(`{{ service "healthy" | len }}{{ if false }}{{ key "denied" }}{{ end }}`),
				})
				r.awaitPassing("healthy", 1)
				r.add("--alloc", r.alloc.ID[:7])
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.Eq(r.t, all, all.at(info))
				must.SliceEmpty(r.t, all.where(func(f doctor.Finding) bool { return f.Code == doctor.NotChecked }))
				r.mustOnlyRead()

				r.set("CONSUL_HTTP_TOKEN=" + r.consul.NewToken(r.t, `node_prefix "" { policy = "read" } service "healthy" { policy = "read" }`))
				hidden := r.findings()
				must.Eq(r.t, hidden, hidden.at(info))
				hidden.find(r.t, doctor.NotChecked, "lacks acl:read", "the allocations' tokens")
				hidden.find(r.t, doctor.NotChecked, `lacks service:read on "healthy-task"`)

				r.set("CONSUL_HTTP_TOKEN="+r.consul.ManagementToken, "NOMAD_TOKEN="+r.nomad.NewToken(r.t, `namespace "default" { policy = "read" }`))
				owners := r.findings()
				must.Eq(r.t, owners, owners.at(info))
				owners.find(r.t, doctor.Allocations, "4 tokens and 2 services")
				owners.find(r.t, doctor.NotChecked, "names depend on the node")

				r.set("NOMAD_TOKEN=" + r.nomad.NewToken(r.t, `node { policy = "read" }`))
				r.findings().at(fault).find(r.t, doctor.NotChecked, "lacks read-job")
			}},
		{system: job, level: fault, code: doctor.NoAllocation, says: []string{`"zz"`}, cause: func(r *doctorRun) { r.add("--alloc", "zz") }},
		{name: "of a job", system: job, level: fault, code: doctor.NoAllocation, says: []string{`job "absent"`}, cause: func(r *doctorRun) { r.add("--job", "absent") }},

		{name: "a task's", system: job, level: fault, code: doctor.TokenGone, says: []string{`task "lost-task"`}, then: replacingFixes, cause: func(r *doctorRun) {
			r.add("--alloc", r.runJob(doctorJob{taskName: "lost-task", task: "consul {}"}).ID)
			r.deleteToken("lost-task")
		}},
		{name: "beside a healthy allocation with the same names", system: job, level: fault, code: doctor.TokenGone, says: []string{"may be stale"},
			cause: func(r *doctorRun) {
				r.add("--alloc", r.runJob(doctorJob{group: service("twin")}).ID)
				// The twin starts too late to be taken for a rival, so its token looks like a spare one.
				time.Sleep(5 * time.Second)
				r.runJob(doctorJob{group: service("twin")})
				r.awaitPassing("twin", 2)
				r.deleteToken("twin")
			},
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				r.add("--alloc", r.alloc.ID)
				healthy := r.findings()
				must.Eq(r.t, healthy, healthy.at(info))
			}},
		{system: job, level: fault, code: doctor.HealthFrozen, says: []string{`check "alive" is critical on the agent, but passing in the catalog`, "is gone"},
			cause: func(r *doctorRun) {
				checked, server := checkedService(r.t, "frozen")
				r.add("--job", r.runJob(doctorJob{group: checked}).JobID)
				r.awaitPassing("frozen", 1)
				r.deleteToken("frozen")
				server.Close()
				testutil.Eventually(r.t, func() error {
					if status, _, err := r.consul.Client.Agent().AgentHealthServiceByName("frozen"); status != api.HealthCritical {
						return fmt.Errorf("the agent says %s: %w", status, err)
					}
					return nil
				})
			},
			then: func(r *doctorRun, found doctor.Finding, all doctorFindings) {
				all.find(r.t, doctor.TokenGone, `service "frozen"`)
				replacingFixes(r, found, all)
			}},
		{name: "its token is for another name", system: job, level: fault, code: doctor.InstanceMissing, says: []string{`service identities "loud"`, "lower case"},
			cause: func(r *doctorRun) { r.add("--alloc", r.runJob(doctorJob{group: service("Loud")}).ID) }},
		{name: "the agent's token is denied it", system: job, level: fault, code: doctor.InstanceMissing, says: []string{"its name is interpolated", `service "closed-blue" { policy = "write" }`},
			cause: func(r *doctorRun) {
				r.add("--alloc", r.runJob(doctorJob{task: service("closed-${NOMAD_META_tier}")}).ID)
			}},
		{name: "two services have one ID", system: job, level: fault, code: doctor.InstanceMissing, says: []string{"the same instance ID", "rename one"},
			cause: func(r *doctorRun) {
				r.add("--alloc", r.runJob(doctorJob{group: "network {\n port \"b-c\" {}\n port \"c\" {}\n}\n" +
					"service {\n name = \"a\"\n port = \"b-c\"\n}\nservice {\n name = \"a-b\"\n port = \"c\"\n}"}).ID)
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.StrNotContains(r.t, all.String(), "nomad alloc stop")
			}},
		{name: "the catalog lost it after its token", system: job, level: fault, code: doctor.InstanceMissing, says: []string{"its token is gone"}, then: replacingFixes,
			cause: func(r *doctorRun) {
				r.add("--alloc", r.runJob(doctorJob{group: service("dropped")}).ID)
				r.awaitPassing("dropped", 1)
				r.deleteToken("dropped")
				_, err := r.consul.Client.Catalog().Deregister(&api.CatalogDeregistration{Node: r.consul.NodeName, ServiceID: r.consul.InstancesOf(r.t, r.alloc.ID)[0]}, nil)
				must.NoError(r.t, err)
			}},
		{system: job, level: warning, code: doctor.RestartUnsafe, says: []string{`service "renamed"`},
			cause: func(r *doctorRun) {
				first := r.runJob(doctorJob{group: service("kept") + service("named")})
				must.Eq(r.t, first.ID, r.nomad.Run(r.t, strings.Replace(r.hcl, `"named"`, `"renamed"`, 1)).ID)
				r.awaitPassing("renamed", 1)
				r.add("--job", first.JobID)
			},
			then: func(r *doctorRun, found doctor.Finding, all doctorFindings) {
				must.Len(r.t, 1, all.at(warning), must.Sprint(all))
				finish(r.t, 1, r.env, append(r.args, "--strict")...)
				replacingFixes(r, found, all)
			}},
		{name: "added in place, beside a lost token", system: job, level: fault, code: doctor.TokenGone, says: []string{`service "sound"`},
			cause: func(r *doctorRun) {
				first := r.runJob(doctorJob{group: service("sound")})
				must.Eq(r.t, first.ID, r.nomad.Run(r.t, strings.Replace(r.hcl, service("sound"), service("sound")+service("x-${NOMAD_META_teir}"), 1)).ID)
				r.deleteToken("sound")
				r.add("--alloc", first.ID)
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.at(warning).find(r.t, doctor.NameRefused, r.alloc.ID, "${NOMAD_META_tier}")
			}},
		{name: "an update that only adds a tag", system: job, level: info, code: doctor.Allocations,
			cause: func(r *doctorRun) {
				first := r.runJob(doctorJob{group: service("tagged")})
				must.Eq(r.t, first.ID, r.nomad.Run(r.t, strings.Replace(r.hcl, `{ name = "tagged" }`, "{\n name = \"tagged\"\n tags = [\"a\"]\n}", 1)).ID)
				r.add("--job", first.JobID)
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) { must.Eq(r.t, all, all.at(info)) }},

		{system: job, level: fault, code: doctor.LoginFailed, says: []string{`service "audience"`, "jwt-audience", "BoundAudiences"},
			cause: failing(doctorJob{group: "service {\n name = \"audience\"\n identity { aud = [\"vault.io\"] }\n}"}, "Setup Failure")},
		{name: "of a login that failed", system: job, level: fault, code: doctor.NameRefused, says: []string{"nearest known one is ${NOMAD_GROUP_NAME}"},
			cause: failing(doctorJob{group: service("x-${NOMAD_GRUOP_NAME}")}, "Setup Failure")},
		{name: "while Nomad still says pending", system: job, level: fault, code: doctor.NameRefused,
			cause: func(r *doctorRun) {
				failing(doctorJob{group: service("y-${NOMAD_GRUOP_NAME}")}, "Setup Failure")(r)
				r.proxy(doctor.Nomad).Inject(testutil.Match{Path: "/v1/allocation"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
					reply.Body = strings.ReplaceAll(reply.Body, `"ClientStatus":"failed"`, `"ClientStatus":"pending"`)
				}))
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.find(r.t, doctor.Allocations, "0 live allocations")
			}},
		{name: "and would again", system: job, level: fault, code: doctor.RoleMissing, says: []string{"if it logged in now", `role "nomad-roleless-tasks"`},
			cause: func(r *doctorRun) {
				_, err := r.nomad.Client.Namespaces().Register(&nomadapi.Namespace{Name: "roleless"}, nil)
				must.NoError(r.t, err)
				failing(doctorJob{namespace: "roleless", task: "consul {}"}, "Setup Failure")(r)
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.find(r.t, doctor.LoginFailed, "no binding rule matches")
				_, _, err := r.nomad.Client.Jobs().Deregister(r.args[len(r.args)-1], false, &nomadapi.WriteOptions{Namespace: "roleless"})
				must.NoError(r.t, err)
				r.findings().at(info).find(r.t, doctor.NoAllocation, "has ended or was stopped")
			}},
		{system: job, level: fault, code: doctor.TemplateStuck, says: []string{"kv.block(default/absent)", `"default/absent" does not exist in Consul`},
			cause: failing(doctorJob{task: "consul {}\n" + template(`{{ key "default/absent" }}`)}, "Missing: "),
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				blind := *r
				blind.env = append(slices.Clone(r.env), "CONSUL_HTTP_TOKEN="+r.consul.NewToken(r.t, `acl = "read"`))
				blind.findings().find(r.t, doctor.TemplateStuck, "most likely does not exist")
				_, err := r.consul.Client.KV().Put(&api.KVPair{Key: "default/absent", Value: []byte("here")}, nil)
				must.NoError(r.t, err)
				r.awaitClean()
			}},
		{name: "a key that is computed", system: job, level: fault, code: doctor.TemplateDenied, says: []string{"stuck on a template", "kv.get(computed/blue)"},
			cause: failing(doctorJob{task: "consul {}\n" + template(`{{ keyOrDefault (printf "computed/%s" (env "NOMAD_META_tier")) "" }}`)}, "Missing: "),
			then: func(r *doctorRun, found doctor.Finding, _ doctorFindings) {
				r.follow(found.Fix)
				r.awaitClean()
			}},
	}
}

// startLiveCluster gives Nomad the least token that doctor accepts, less the services named closed-*.
func startLiveCluster(t testing.TB) *doctorCluster {
	t.Helper()
	// Without the cache, a deleted token stops working at once.
	consul := testutil.StartConsul(t, testutil.ConsulOptions{Config: `acl { token_ttl = "1ms" policy_ttl = "1ms" } connect { enabled = true }`})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, ConsulAddress: consul.Address, ConsulToken: consul.NewToken(t, leastClientRules+` service_prefix "closed-" { policy = "read" }`),
	})
	consul.Trust(t, testutil.Trust{JWKSURL: nomad.JWKSURL()})
	return &doctorCluster{consul: consul, nomad: nomad}
}

func TestDoctorOnWhatRuns(t *testing.T) {
	t.Parallel()
	cluster := startLiveCluster(t)
	cluster.runCases(t, doctorLiveCases())
	t.Run("templates", cluster.testTemplates)
}

// testTemplates compares what doctor predicts from a job file with what Nomad renders, and with what doctor then sees.
func (c *doctorCluster) testTemplates(t *testing.T) {
	t.Parallel()
	for _, key := range []string{"default/colour", "default/list/one", "app/colour"} {
		_, err := c.consul.Client.KV().Put(&api.KVPair{Key: key, Value: []byte("red")}, nil)
		must.NoError(t, err)
	}
	const identity, hangs = "consul {}\n", "Missing: "
	type trial struct {
		task, text string
		// code is empty if nothing is wrong. renders is the text, or hangs.
		code    doctor.Code
		renders string
	}
	trials := map[string]trial{
		"allowed":        {identity, `{{ key "default/colour" }} {{ len (ls "default/list") }} {{ len (service "consul") }} {{ len nodes }}`, "", "red 1 1 1"},
		"needs-none":     {"", `{{ datacenters }} {{ env "NOMAD_META_tier" }}`, "", "[dc1] blue"},
		"denied-key":     {identity, `{{ "app/colour" | key }}`, doctor.TemplateDenied, hangs},
		"denied-default": {identity, `{{ keyOrDefault "app/colour" "x" }}`, doctor.TemplateDenied, hangs},
		"denied-list":    {identity, `{{ tree "app" }}`, doctor.TemplateDenied, "[]"},
		"denied-safe":    {identity, `{{ safeLs "app" }}`, doctor.TemplateDenied, hangs},
		"denied-leaf":    {identity, `{{ with caLeaf "web" }}{{ .Service }}{{ end }}`, doctor.TemplateDenied, hangs},
		"needs-no-token": {"", `{{ len caRoots }}`, "", "1"},
		"none-connect":   {"", `{{ connect "web" }}`, doctor.TemplateNoToken, "[]"},
		"delimiters":     {identity, `{{ key "app/colour" }} [[ key "default/colour" ]]`, "", `{{ key "app/colour" }} red`},
		"denied-agent":   {identity, `{{ with node }}{{ .Node.Node }}{{ end }}`, doctor.TemplateDenied, hangs},
		"none-key":       {"", `{{ keyExists "default/colour" }}`, doctor.TemplateNoToken, hangs},
		"none-lists":     {`service { name = "no-help" }` + "\n", `{{ ls "default" }}{{ service "consul" }}{{ services }}{{ nodes }}`, doctor.TemplateNoToken, "[][][][]"},
	}
	for id, trial := range trials {
		if trial.code == doctor.TemplateNoToken && c.templatesNeedAToken(t) {
			trial.renders = hangs
			trials[id] = trial
		}
	}
	// All wait for their templates at once.
	jobs := map[string]*nomadapi.Job{}
	jobOf := func(id string) doctorJob {
		block := template(trials[id].text)
		if id == "delimiters" {
			block = strings.Replace(block, "\n", "\n left_delimiter = \"[[\"\n right_delimiter = \"]]\"\n", 1)
		}
		return doctorJob{id: id, taskName: id, task: trials[id].task + block}
	}
	for id := range trials {
		jobs[id] = c.nomad.Submit(t, jobOf(id).hcl())
	}
	for id, trial := range trials {
		t.Run(id, func(t *testing.T) {
			t.Parallel()
			fromFile, live := c.newRun(t), c.newRun(t)
			fromFile.job(jobOf(id))
			live.add("--job", id)
			if trial.renders == hangs {
				live.awaitEvent(jobs[id], hangs)
			} else {
				alloc := c.nomad.AwaitAlloc(t, jobs[id], nomadapi.AllocClientStatusRunning)
				rendered, err := os.ReadFile(filepath.Join(c.nomad.DataDir, "alloc", alloc.ID, id, "local", "out"))
				must.NoError(t, err)
				must.Eq(t, trial.renders, string(rendered))
			}
			for _, r := range []*doctorRun{fromFile, live} {
				faults := r.findings().where(func(f doctor.Finding) bool { return f.Level != doctor.Info })
				if trial.code == "" {
					must.SliceEmpty(t, faults)
					continue
				}
				must.Len(t, 1, faults, must.Sprint(faults))
				faults.find(t, trial.code, map[bool]string{true: "does not start", false: "the result is empty"}[trial.renders == hangs])
			}
		})
	}
}

// doctorSecondClientCase has a cluster of its own, since clients that share an agent ruin it for all.
func doctorSecondClientCase() doctorCase {
	const onSecond = "constraint {\n attribute = \"${node.unique.name}\"\n value = \"nomad2\"\n}\n"
	return doctorCase{system: doctor.Nomad, level: doctor.Warning, code: doctor.AgentShared, says: []string{`"nomad1"`, `"nomad2"`, `"consul1"`},
		cause: func(r *doctorRun) {
			t := r.t
			*r = *startLiveCluster(t).newRun(t)
			agent := testutil.StartConsul(t, testutil.ConsulOptions{Join: r.consul, NodeName: "consul2"})
			r.second = testutil.StartNomad(t, testutil.NomadOptions{Join: r.nomad, ConsulAddress: agent.Address, ConsulToken: r.consul.NodeToken(t)})
			r.add("--all")

			first := r.runJob(doctorJob{group: onSecond + `service { name = "far" }`})
			r.awaitPassing("far", 1)
			all := r.findings()
			must.Eq(t, all, all.at(doctor.Info))
			all.find(t, doctor.NotChecked, "only the agent at CONSUL_HTTP_ADDR", "nomad2")

			r.deleteToken("far")
			r.nomad.Run(t, strings.Replace(r.hcl, `service { name = "far" }`, "service { name = \"far\" }\nservice { name = \"added\" }", 1))
			r.awaitPassing("added", 1)
			all = r.findings()
			all.at(doctor.Error).find(t, doctor.TokenGone, first.ID, `service "far"`, "may be stale")
			all.at(doctor.Warning).find(t, doctor.RestartUnsafe, first.ID, `service "added"`)

			// The restart that doctor warned of. Now and then Nomad signs just in time, and
			// logs in; then it takes another service that is added in place.
			for services := `service { name = "far" }` + "\n" + `service { name = "added" }`; survivesRestart(r, first); {
				name := doctorName()
				services += fmt.Sprintf("\nservice { name = %q }", name)
				r.nomad.Run(t, strings.Replace(r.hcl, `service { name = "far" }`, services, 1))
				r.awaitPassing(name, 1)
			}
			killed := r.newRun(t)
			killed.add("--alloc", first.ID)
			killed.findings().at(doctor.Error).find(t, doctor.RestartUnsafe, "Nomad killed it")
			r.nomad.Stop(t, first)

			r.second.Kill()
			r.second.Reconfigure(t, func(options *testutil.NomadOptions) { options.ConsulAddress = r.consul.Address })
			r.second.Resume(t)
			testutil.Eventually(t, func() error {
				node, _, err := r.nomad.Client.Nodes().Info(r.second.NodeID, nil)
				if err == nil && node.Attributes["unique.consul.name"] != r.consul.NodeName {
					return errors.New("the node still names its old agent")
				}
				return err
			})
		},
		then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
			alloc := r.runJob(doctorJob{group: `service { name = "contested" }`})
			r.findings().at(doctor.Error).find(r.t, doctor.AgentShared, alloc.ID)
		}}
}

// survivesRestart restarts the second client, which then either logs in for the allocation or fails it.
func survivesRestart(r *doctorRun, alloc *nomadapi.Allocation) (survives bool) {
	tokens := len(r.consul.LoginTokens(r.t))
	r.second.Kill()
	r.second.Resume(r.t)
	testutil.Eventually(r.t, func() error {
		now, _, err := r.nomad.Client.Allocations().Info(alloc.ID, nil)
		if err != nil || nomad.SetupFailure(now.TaskStates) != nil {
			return err
		}
		if survives = len(r.consul.LoginTokens(r.t)) > tokens; !survives {
			return errors.New("Nomad has neither logged in nor failed the allocation")
		}
		return nil
	})
	return survives
}

func TestDoctorWithASecondClient(t *testing.T) {
	t.Parallel()
	doctorSecondClientCase().run(&doctorRun{t: t})
}
