package bootstrap

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func (s *site) putKeys(t *testing.T, keys ...string) {
	t.Helper()
	for _, key := range keys {
		_, err := s.consul.Client.KV().Put(&api.KVPair{Key: key}, nil)
		must.NoError(t, err)
	}
}

// visibleTo lists the keys that a token can read.
func (s *site) visibleTo(t *testing.T, secret string) string {
	t.Helper()
	return strings.Join(ok(s.consul.ClientWith(t, secret).KV().Keys("", "", nil))(t), " ")
}

// readerJob takes a job's ID and more of its settings.
const readerJob = `
job %q {
  %s
  group "g" {
    task "app" {
      driver = "raw_exec"
      consul {}
      config {
        command = "sleep"
        args    = ["600"]
      }
      resources {
        cpu    = 10
        memory = 10
      }
    }
  }
}`

func TestRealJobsReadOnlyTheirOwnKeys(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(t)})
	s := adoptedSite(t, consul)
	s.ask(nomad)
	s.JWKSURL, s.JobKeys = nomad.JWKSURL(), []string{"default/shop", "default/report", "default/nightly"}
	must.SliceEmpty(t, s.mustRun(t).Warnings)
	s.putKeys(t, "default/k", "jobs/default/shop/k", "jobs/default/shop2/k", "jobs/default/report/k", "jobs/default/nightly/k")

	// The last of these only looks like a child.
	for _, id := range []string{"shop", "shop2", "shop/periodic-1"} {
		nomad.Submit(t, fmt.Sprintf(readerJob, id, ""))
	}
	nomad.Submit(t, fmt.Sprintf(readerJob, "report", "type = \"batch\"\nparameterized {}"))
	nomad.Submit(t, fmt.Sprintf(readerJob, "nightly", "type = \"batch\"\nperiodic { crons = [\"0 0 29 2 *\"] }"))
	jobs := nomad.Client.Jobs()
	dispatched := ok(jobs.Dispatch("report", nil, nil, "", nil))(t).DispatchedJobID
	periodic := ok(nomad.Client.Evaluations().Info(ok(jobs.PeriodicForce("nightly", nil))(t), nil))(t).JobID
	allocs, secrets := map[string]*nomadapi.Allocation{}, map[string]string{}
	for id, want := range map[string]string{
		"shop": "default/k jobs/default/shop/k", "shop2": "default/k", "shop/periodic-1": "default/k",
		dispatched: "default/k jobs/default/report/k", periodic: "default/k jobs/default/nightly/k",
	} {
		allocs[id] = nomad.AwaitAlloc(t, ok(jobs.Info(id, nil))(t), nomadapi.AllocClientStatusRunning)
		secret, err := os.ReadFile(filepath.Join(nomad.DataDir, "alloc", allocs[id].ID, "app", "secrets", "consul_token"))
		must.NoError(t, err)
		secrets[id] = string(secret)
		test.Eq(t, want, s.visibleTo(t, secrets[id]), test.Sprint(id))
	}

	// Only the child of the job that is dropped loses something, and nothing does once that has ended.
	s.JWKSURL, s.JobKeys, s.DropJobKeys = "", nil, []string{"default/report"}
	must.Eq(t, fmt.Sprintf(`task "app" of job "report" in namespace "default" loses read on key_prefix "jobs/default/report/" at once (allocations: %.8s)`, allocs[dispatched].ID), s.mustStop(t))
	nomad.Stop(t, allocs[dispatched])
	must.Len(t, 3, s.mustRun(t).Changes)

	s.DropJobKeys, s.DropKVPrefixes = nil, map[string][]string{"default": {"default/"}}
	must.Eq(t, 4, strings.Count(s.mustStop(t), `loses read on key_prefix "default/" at once`))
	s.mustDoubtAnotherNomad(t, nomad, allocs["shop"])
	s.mustRunAtALoss(t)
	must.Eq(t, "jobs/default/shop/k", s.visibleTo(t, secrets["shop"]))
	must.Eq(t, "", s.visibleTo(t, secrets["shop2"]))
}

// mustDoubtAnotherNomad takes a site whose options would take access from an allocation.
func (s *site) mustDoubtAnotherNomad(t *testing.T, right *testutil.Nomad, alloc *nomadapi.Allocation) {
	t.Helper()
	const untrusted, unproven = "trusts none of the keys of the Nomad at NOMAD_ADDR", "its keys cannot be compared from here"
	options, wrong := s.Options, testutil.StartNomad(t, testutil.NomadOptions{})
	defer func() { s.Options = options }()
	s.ask(wrong)
	must.StrContains(t, s.mustStop(t), untrusted)
	s.DropKVPrefixes, s.TokenTTL = nil, new(time.Hour)
	must.StrContains(t, s.mustStop(t), "could not check which workloads that cuts off")

	// Neither Nomad answers for both sides of a change of keys.
	s.Options = options
	s.JWKSURL, s.ReplaceTrust = wrong.JWKSURL(), true
	for _, asked := range []*testutil.Nomad{wrong, right} {
		s.ask(asked)
		must.StrContains(t, s.mustStop(t), untrusted)
	}

	// The method trusts both.
	s.Options = options
	both, err := keysOf(t, right, wrong).PEM()
	must.NoError(t, err)
	trust := func(url string, keys []string) {
		s.editMethod(t, func(method *api.ACLAuthMethod) {
			method.Config["JWKSURL"], method.Config["JWTValidationPubKeys"] = url, keys
		})
	}
	trust("", both)
	s.ask(wrong)
	must.StrContains(t, s.mustStop(t), "also trusts keys")

	// On a machine outside the cluster, a loopback URL may lead to any Nomad.
	gate := testutil.StartProxy(t, right.Address)
	trust("http://"+gate.Address+jwks.Path, nil)
	outside := s.proxy.Inject(testutil.Match{Path: "/v1/agent/members"}, testutil.Answer(http.StatusOK, `[]`))
	gate.Inject(testutil.Match{}, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Redirect(w, r, wrong.JWKSURL(), http.StatusFound)
	})
	must.StrContains(t, s.mustStop(t), "may lead elsewhere")
	outside.Remove()

	// If only Consul's servers reach the URL, a token that names its node tells the Nomads apart.
	gate.Down()
	token := s.consul.LoginTokens(t)[0]
	stamped := ok(s.admin(t).TokenRead(token.AccessorID, nil))(t)
	stamped.Description = fmt.Sprintf(`token created via login: {"node_id":%q,"requested_by":"nomad_task_app"}`, alloc.NodeID)
	ok(s.admin(t).TokenUpdate(stamped, nil))(t)
	must.StrContains(t, s.mustStop(t), unproven)
	s.ask(right)
	losses := s.mustStop(t)
	must.StrContains(t, losses, alloc.ID[:8])
	must.StrNotContains(t, losses, "could not check")
}

func TestJobKeys(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.JobKeys = []string{"a/b"}
	s.mustFail(t, `no auth method "nomad-workloads" yet`)
	s.trust(t, "a", "a-b", "Team")
	s.JobKeys, s.ExecTokenTTL = nil, time.Hour
	s.mustRun(t)
	bare := s.described(t)
	jobs := []string{"a-b/c", "a/b-c", "a/b.c", "a/B-c", "a/b", "a/c", "Team/büro,1", `a/x"or"1"=="1`, "a/${value.nomad_task}`\\", "a/" + strings.Repeat("n", 500)}
	visible := func(method, name, service string) string {
		t.Helper()
		j := jobOf(workloadauth.DefaultNomad, name)
		token, err := s.loginAs(t, method, widmgr.Claims{Namespace: j.namespace, JobID: j.id, Service: service})
		must.NoError(t, err)
		return s.visibleTo(t, token.SecretID)
	}

	t.Log("Each job reads its own keys, whatever its name, and a later run adds to them.")
	for _, s.JobKeys = range [][]string{jobs[:2], jobs[2:], nil} {
		must.SliceEmpty(t, s.mustRun(t).Warnings)
	}
	s.putKeys(t, mapped(jobs, func(name string) string { return "jobs/" + name + "/k" })...)
	for _, name := range jobs {
		test.Eq(t, "jobs/"+name+"/k", visible(workloads, name, ""))
		test.Eq(t, "jobs/"+name+"/k", visible(workloadauth.ExecMethod, name, ""))
	}
	must.Eq(t, "", visible(workloads, "a/other", "")+visible(workloads, "a-b/b", "")+visible(workloads, "a/b", "web"))

	t.Log("These names are stored, and what is deleted comes back.")
	const stored = "consulhook-job-a-b_c14cddc033f64b9d"
	policy := ok(s.admin(t).PolicyReadByName(stored, nil))(t)
	must.Eq(t, `Managed by consulhook bootstrap: keys of Nomad job "a/b"`, policy.Description)
	_, err := s.admin(t).PolicyDelete(policy.ID, nil)
	must.NoError(t, err)
	must.Eq(t, []string{"create policy " + stored, "update role " + stored + " policies"}, changes(s.mustRun(t)))

	t.Log("Another Nomad's job of the same name has other keys.")
	east := adoptedSite(t, s.consul)
	east.trust(t, "a")
	east.AuthMethod, east.JobKeys = "east", []string{"a/b"}
	east.mustRun(t)
	s.putKeys(t, "east_jobs/a/b/k")
	must.Eq(t, "east_jobs/a/b/k", visible("east", "a/b", ""))
	must.Eq(t, "", visible("east", "a/c", ""))
	s.mustRest(t)

	t.Log("No namespace's own prefix covers them, and any other prefix that does gets a warning.")
	s.Namespaces = []string{"jobs"}
	s.mustFail(t, "add --drop-kv-prefix jobs=jobs/")
	s.DropKVPrefixes = map[string][]string{"jobs": {"jobs/"}}
	s.mustRun(t)
	s.DropKVPrefixes = nil
	s.mustRest(t)
	must.Eq(t, "", visible(workloads, "jobs/x", ""))
	s.Namespaces, s.KVPrefixes = []string{"a"}, map[string][]string{"jobs": {"jobs/"}}
	s.mustFail(t, "add --drop-kv-prefix jobs=jobs/")
	s.KVPrefixes = map[string][]string{"jobs": {"jobs/a-b/"}}
	must.StrContains(t, warnings(s.mustRun(t)), `lets every task of namespace "jobs" read the keys of job "a-b/c"`)

	t.Log("All of it can be undone.")
	s.KVPrefixes, s.DropKVPrefixes, s.DropJobKeys = map[string][]string{"jobs": {"jobs/"}}, map[string][]string{"jobs": {"jobs/a-b/"}}, jobs
	must.StrContains(t, s.mustStop(t), "could not check")
	s.mustRunAtALoss(t)
	must.StrContains(t, warnings(s.mustRest(t)), `job "a/b" has no keys of its own to drop`)
	must.Eq(t, "", visible(workloads, "a/b", ""))
	must.StrContains(t, visible(workloads, "jobs/x", ""), "jobs/a/b/k")
	must.SliceContainsSubset(t, s.described(t), bare)
	must.Eq(t, 3, strings.Count(lines(s.described(t)), "keys of Nomad job"))

	t.Log("A job's rule to read would win over a namespace's rule to write.")
	role := ok(s.admin(t).RoleReadByName("nomad-team-tasks", nil))(t)
	writer := ok(s.admin(t).PolicyCreate(&api.ACLPolicy{Name: "writer", Rules: `key_prefix "jobs/Team/" { policy = "write" }`}, nil))(t)
	role.Description, role.Policies = "", []*api.ACLLink{{ID: writer.ID}}
	ok(s.admin(t).RoleUpdate(role, nil))(t)
	s.KVPrefixes, s.DropKVPrefixes, s.DropJobKeys, s.JobKeys = nil, map[string][]string{"jobs": {"jobs/"}}, nil, []string{"Team/x"}
	must.StrContains(t, s.mustStop(t), `role "nomad-team-tasks"`)
}
