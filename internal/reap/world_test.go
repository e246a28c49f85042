package reap

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

// world is a Consul and a stock Nomad, both with ACLs. Reapers reach them through
// proxies, with the example policies.
type world struct {
	consul                  *testutil.Consul
	nomad                   *testutil.Nomad
	logins                  *testutil.Logins
	toConsul, toNomad       *testutil.Proxy
	consulToken, nomadToken string
	retry                   request.Retry
}

// mockMethod gives tokens with any stamp. It holds a copy of Nomad's key beside the mock signer's.
const mockMethod = "nomad-workloads-exec"

func newWorld(t *testing.T) *world {
	t.Helper()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	return newWorldOn(t, consul, testutil.NomadOptions{ConsulAddress: consul.Address, ACLs: true})
}

func newWorldOn(t *testing.T, consul *testutil.Consul, options testutil.NomadOptions) *world {
	t.Helper()
	options.ConsulAddress, options.ConsulToken = sparingMadeUp(t, options.ConsulAddress), consul.NodeToken(t)
	w := &world{consul: consul, nomad: testutil.StartNomad(t, options), logins: consul.NewLogins(t, mockMethod)}
	consul.Trust(t, testutil.Trust{JWKSURL: w.nomad.JWKSURL()})
	consul.AlsoTrust(t, mockMethod, w.nomad.PublicKey(t))
	w.toConsul, w.toNomad = testutil.StartProxy(t, consul.Address), testutil.StartProxy(t, w.nomad.Address)
	w.consulToken = consul.NewToken(t, examplePolicy(t, "consul"))
	if options.ACLs {
		w.nomadToken = w.nomad.NewToken(t, examplePolicy(t, "nomad"))
	}
	return w
}

// madeUp is in the ID of all that a test registers as if Nomad had.
const madeUp = "made-up"

// sparingMadeUp returns Nomad's way to an agent. A minute after its start, Nomad
// would otherwise deregister what the tests have made up, before reap does.
func sparingMadeUp(t *testing.T, agent string) (address string) {
	t.Helper()
	proxy := testutil.StartProxy(t, agent)
	proxy.Inject(testutil.Match{Method: http.MethodPut, Path: "/v1/agent/", Contains: madeUp}, testutil.Answer(http.StatusOK, ""))
	return proxy.Address
}

// run gives a subtest proxies of its own. Subtests share the servers, so they take turns.
func (w *world) run(t *testing.T, name string, test func(*testing.T, *world)) {
	t.Run(name, func(t *testing.T) {
		own := *w
		own.toConsul, own.toNomad = testutil.StartProxy(t, w.consul.Address), testutil.StartProxy(t, w.nomad.Address)
		test(t, &own)
	})
}

func examplePolicy(t testing.TB, system string) string {
	t.Helper()
	rules, err := os.ReadFile("../../examples/reap/" + system + "-policy.hcl")
	must.NoError(t, err)
	return string(rules)
}

// reaper applies, and inherits a namespace as a task would.
func (w *world) reaper(t *testing.T, config Config) *Reaper {
	t.Helper()
	var err error
	config.Nomad, err = nomad.New(&api.Config{Address: "http://" + w.toNomad.Address, SecretID: w.nomadToken, Namespace: "inherited"}, w.retry)
	must.NoError(t, err)
	t.Cleanup(config.Nomad.Close)
	config.Consul, err = consul.New(w.toConsul.Config(w.consulToken), w.retry)
	must.NoError(t, err)
	t.Cleanup(config.Consul.Close)
	config.Apply, config.Grace, config.ClockMargin = true, cmp.Or(config.Grace, time.Millisecond), cmp.Or(config.ClockMargin, 10*time.Minute)
	config.LostAfter = cmp.Or(config.LostAfter, 24*time.Hour)
	return New(config)
}

// report makes a pass that removes nothing.
func (w *world) report(t *testing.T, config Config) Report {
	t.Helper()
	reaper := w.reaper(t, config)
	reaper.config.Apply = false
	report, err := reaper.Pass(t.Context())
	must.NoError(t, err)
	return report
}

func (w *world) pass(t *testing.T, config Config) Report {
	t.Helper()
	report, err := w.reaper(t, config).Pass(t.Context())
	must.NoError(t, err)
	return report
}

// orphan returns a token of an allocation that Nomad has forgotten.
func (w *world) orphan(t *testing.T) string {
	t.Helper()
	return w.logins.Stamped(t, uuid.NewString(), w.nomad.NodeID).AccessorID
}

func (w *world) login(t *testing.T, meta map[string]string) string {
	t.Helper()
	token, err := w.logins.Login(meta)
	must.NoError(t, err)
	return token.AccessorID
}

func instanceID(allocID string) string {
	return "_nomad-task-" + allocID + "-group-" + madeUp + "-web-"
}

// ghost puts an instance and its check in the catalog, on the node "far", which has no agent.
func (w *world) ghost(t *testing.T, allocID string) string {
	t.Helper()
	id := instanceID(allocID)
	// The client's own type for a check has fields that Consul 1.8 refuses.
	_, err := w.consul.Client.Raw().Write("/v1/catalog/register", json.RawMessage(fmt.Sprintf(`{
		"Node": %q, "Address": "127.0.0.1", "Service": {"ID": %q, "Service": "web"},
		"Check": {"CheckID": %q, "Name": "up", "ServiceID": %[2]q, "Status": "passing"}
	}`, "far", id, "_nomad-check-"+allocID)), nil, nil)
	must.NoError(t, err)
	return id
}

// held registers an instance with the agent, as Nomad would.
func (w *world) held(t *testing.T, allocID string) string {
	t.Helper()
	must.NoError(t, w.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: instanceID(allocID), Name: "web"}))
	return instanceID(allocID)
}

// everything asks Consul for the IDs of all its tokens, nodes, instances and checks.
func (w *world) everything(t *testing.T) (ids []string) {
	t.Helper()
	client, query := w.consul.Client, &consulapi.QueryOptions{RequireConsistent: true}
	tokens, _, err := client.ACL().TokenList(query)
	must.NoError(t, err)
	for _, token := range tokens {
		ids = append(ids, token.AccessorID)
	}
	nodes, _, err := client.Catalog().Nodes(query)
	must.NoError(t, err)
	for _, node := range nodes {
		list, _, err := client.Catalog().NodeServiceList(node.Node, query)
		must.NoError(t, err)
		ids = append(ids, node.Node)
		for _, service := range list.Services {
			ids = append(ids, service.ID)
		}
	}
	checks, _, err := client.Health().State(consulapi.HealthAny, query)
	must.NoError(t, err)
	for _, check := range checks {
		ids = append(ids, check.CheckID)
	}
	return ids
}

// expect checks the report, and that Consul agrees with it.
func (w *world) expect(t *testing.T, report Report, outcome Outcome, reason string, ids ...string) {
	t.Helper()
	must.SliceNotEmpty(t, ids)
	present := w.everything(t)
	for _, id := range ids {
		item := itemOf(t, report, id)
		must.Eq(t, outcome, item.Outcome, must.Sprint(item))
		must.StrContains(t, item.Reason, reason)
		must.Eq(t, outcome != Removed && outcome != Gone, slices.Contains(present, id), must.Sprint(item))
	}
}

func itemOf(t *testing.T, report Report, id string) Item {
	t.Helper()
	i := slices.IndexFunc(report.Items, func(item Item) bool { return item.ID == id })
	must.NonNegative(t, i, must.Sprintf("%s is not in %+v", id, report))
	return report.Items[i]
}

func (w *world) writes() []testutil.Request {
	return slices.DeleteFunc(w.toConsul.Requests(testutil.Match{}), func(r testutil.Request) bool {
		return r.Method == http.MethodGet || r.Path == "/v1/internal/acl/authorize"
	})
}

// before runs do on the test's goroutine while a pass waits for the selected request.
func (w *world) before(t *testing.T, proxy *testutil.Proxy, match testutil.Match, config Config, do func()) (report Report, err error) {
	t.Helper()
	// The request may time out while it is held.
	patient := *w
	patient.retry.For = time.Hour
	release, done, reaper := make(chan struct{}), make(chan struct{}), patient.reaper(t, config)
	rule := proxy.Inject(match, testutil.Hold(release))
	go func() {
		defer close(done)
		report, err = reaper.Pass(t.Context())
	}()
	testutil.Eventually(t, func() error {
		if rule.Hits() == 0 {
			return fmt.Errorf("no request like %+v", match)
		}
		return nil
	})
	do()
	close(release)
	<-done
	return report, err
}

// job is a job file. Its task runs until it is stopped, unless script says otherwise.
type job struct {
	id, kind, namespace, script string
	inGroup, inTask             string
}

func (j job) String() string {
	return fmt.Sprintf(`
job %q {
  type      = %q
  namespace = %q
  group "web" {
    %s
    task "app" {
      driver       = "raw_exec"
      kill_timeout = "30s"
      config {
        command = "/bin/sh"
        args    = ["-c", %q]
      }
      %s
    }
  }
}`, j.id, cmp.Or(j.kind, "service"), cmp.Or(j.namespace, "default"), j.inGroup, cmp.Or(j.script, "exec sleep 900"), j.inTask)
}

func (w *world) finished(t *testing.T, id string) *api.Allocation {
	t.Helper()
	return w.nomad.AwaitAlloc(t, w.nomad.Submit(t, job{id: id, kind: "batch", script: "true"}.String()), api.AllocClientStatusComplete)
}

func awaitInstances(t *testing.T, agent *testutil.Consul, allocID string, count int) (ids []string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if ids = agent.InstancesOf(t, allocID); len(ids) != count {
			return fmt.Errorf("the catalog has %q", ids)
		}
		return nil
	})
	return ids
}

// stockNamesItsNode reports whether stock Nomad's tokens show by themselves which cluster they belong to.
func (w *world) stockNamesItsNode(t *testing.T) bool {
	t.Helper()
	return slices.ContainsFunc(w.consul.LoginTokens(t), func(token *consulapi.ACLTokenListEntry) bool {
		stamp, _ := consultoken.ParseStamp(token.Description)
		return stamp.AllocID == "" && stamp.NodeID != ""
	})
}

// expectUnowned checks dead tokens of stock Nomad in a report that was made without --sole-cluster.
func (w *world) expectUnowned(t *testing.T, report Report, ids ...string) {
	t.Helper()
	if w.stockNamesItsNode(t) {
		w.expect(t, report, Dead, "live allocation", ids...)
	} else {
		w.expect(t, report, Suspected, "--sole-cluster", ids...)
	}
}

// stockTokens returns the accessors of the tokens that stock Nomad asked for under a name.
func (w *world) stockTokens(t *testing.T, requestedBy string) (ids []string) {
	t.Helper()
	for _, token := range w.consul.LoginTokens(t) {
		// From 2.0.5, the stamp also names the node.
		if stamp, _ := consultoken.ParseStamp(token.Description); stamp.RequestedBy == requestedBy && stamp.AllocID == "" {
			ids = append(ids, token.AccessorID)
		}
	}
	return ids
}
