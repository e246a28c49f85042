package fleet

import (
	"errors"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/testutil"
)

// The cases mostly wait for a check's TTL, so they run side by side.
func TestFleet(t *testing.T) {
	t.Parallel()
	n := testutil.StartNomad(t, testutil.NomadOptions{ACLs: true})
	shared := newCluster(t, n, testutil.StartConsul(t, testutil.ConsulOptions{}))
	for name, run := range map[string]func(*testing.T, *cluster){
		"problems come and go":                problemsComeAndGo,
		"a dead proxy shows":                  deadProxyShows,
		"a frozen entry is not healthy":       frozenEntryIsNotHealthy,
		"a token loses its rights":            tokenThatLostItsRightsIsNotHealthy,
		"a rotated token takes over":          rotatedTokenTakesOver,
		"an agent dies and loses its data":    agentDiesAndLosesItsData,
		"idling and restarting write nothing": idlingAndRestartingWriteNothing,
		"a partial view is refused":           partialViewIsRefused,
		"a thousand nodes take few requests":  thousandNodesTakeFewRequests,
		"other datacenters are searched":      otherDatacentersAreSearched,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, shared)
		})
	}
}

func problemsComeAndGo(t *testing.T, k *cluster) {
	p := k.startProxy(t, k.consul, k.consul.NodeToken(t))
	want := Node{ID: p.id, Name: "client-" + p.id[:8], State: Healthy, Version: "v1", Problems: []string{}, Address: "127.0.0.1:8510", GRPCAddress: "127.0.0.1:8512"}
	must.Eq(t, want, k.await(t, p.id, Healthy, ""))
	p.setProblems("the ledger cannot be written")
	k.await(t, p.id, Unhealthy, "ledger")
	// Consul would hold a new output back for minutes, as the status stays the same.
	p.setProblems("a certificate has expired", "signing fails")
	must.Eq(t, []string{"a certificate has expired", "signing fails"}, k.await(t, p.id, Unhealthy, "signing").Problems)
	p.setProblems()
	must.Eq(t, want, k.await(t, p.id, Healthy, ""))
}

func deadProxyShows(t *testing.T, k *cluster) {
	p := k.startProxy(t, k.consul, k.consul.NodeToken(t))
	k.await(t, p.id, Healthy, "")
	p.exit()
	must.Less(t, 45*time.Second, checkTTL)
	node := k.await(t, p.id, Unhealthy, "stopped reporting")
	must.Eq(t, "v1", node.Version)
	must.StrContains(t, p.toAgent.Requests(testutil.Match{Path: "/v1/agent/service/register"})[0].Body, `"DeregisterCriticalServiceAfter":"72h0m0s"`)

	p.start(t, "v2")
	testutil.Eventually(t, func() error {
		if node := k.node(t, p.id); node.State != Healthy || node.Version != "v2" {
			return errors.New("the new version is not healthy")
		}
		return nil
	})
	p.exit()
	_, advised, _ := strings.Cut(node.Problems[0], "-id=")
	advised, _, _ = strings.Cut(advised, "`")
	must.NoError(t, k.consul.Client.Agent().ServiceDeregister(advised))
	k.await(t, p.id, Absent, "")
}

func frozenEntryIsNotHealthy(t *testing.T, k *cluster) {
	token := k.consul.NodeToken(t)
	p := k.startProxy(t, k.consul, token)
	k.await(t, p.id, Healthy, "")
	accessor := accessorOf(t, k.consul, token)
	deleteToken(t, k.consul, token)
	p.setProblems("Consul refuses the node's token")
	p.awaitRenewal(t)
	checks, _, err := k.consul.Client.Health().Checks(Service, &api.QueryOptions{Filter: `CheckID == "` + checkID(p.id) + `"`})
	must.NoError(t, err)
	must.Eq(t, api.HealthPassing, checks[0].Status, must.Sprint("the entry did not freeze"))
	must.StrContains(t, k.node(t, p.id).Problems[0], accessor+") is gone")

	fresh := k.consul.NodeToken(t)
	p.token.Store(&fresh)
	p.setProblems()
	k.await(t, p.id, Healthy, "")
	must.StrContains(t, p.log.String(), "cannot report to Consul")
	must.StrNotContains(t, p.log.String(), token)
}

func tokenThatLostItsRightsIsNotHealthy(t *testing.T, shared *cluster) {
	k := newCluster(t, shared.nomad, shared.consul)
	acl := k.consul.Client.ACL()
	policy, _, err := acl.PolicyCreate(&api.ACLPolicy{Name: "edited", Rules: workloadauth.ClientRules}, nil)
	must.NoError(t, err)
	role, _, err := acl.RoleCreate(&api.ACLRole{Name: "edited", Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
	must.NoError(t, err)
	other, _, err := acl.PolicyCreate(&api.ACLPolicy{Name: "other", Rules: `node_prefix "" { policy = "read" }`}, nil)
	must.NoError(t, err)
	token, _, err := acl.TokenCreate(&api.ACLToken{Roles: []*api.ACLLink{{ID: role.ID}}, Policies: []*api.ACLLink{{ID: other.ID}}}, nil)
	must.NoError(t, err)
	p := k.startProxy(t, k.consul, token.SecretID)
	k.await(t, p.id, Healthy, "")
	stateWith := func(rules string) State {
		policy.Rules = rules
		_, _, err := acl.PolicyUpdate(policy, nil)
		must.NoError(t, err)
		return k.node(t, p.id).State
	}
	must.Eq(t, Unhealthy, stateWith(`service_prefix "" { policy = "read" }`))
	must.Eq(t, Healthy, stateWith(workloadauth.ServerRules))

	// The first list still has the policy, which is gone when it is read.
	deletePolicy := sync.OnceValue(func() error {
		_, err := acl.PolicyDelete(policy.ID, nil)
		return err
	})
	k.toConsul.Inject(testutil.Match{Path: "/v1/acl/policies"}, testutil.Rewrite(func(*http.Request, *testutil.Reply) { _ = deletePolicy() }))
	for range 2 {
		must.StrContains(t, strings.Join(k.node(t, p.id).Problems, "\n"), "has lost service:write")
	}
	must.NoError(t, deletePolicy())
}

func rotatedTokenTakesOver(t *testing.T, k *cluster) {
	old, fresh := k.consul.NodeToken(t), k.consul.NodeToken(t)
	p := k.startProxy(t, k.consul, old)
	p.setProblems("the ledger cannot be written")
	k.await(t, p.id, Unhealthy, "ledger")
	// The agent accepts the next status, and fails to pass it on with the old token.
	p.token.Store(&fresh)
	deleteToken(t, k.consul, old)
	p.setProblems()
	k.await(t, p.id, Healthy, "")
	p.setProblems("signing fails")
	k.await(t, p.id, Unhealthy, "signing")
}

func agentDiesAndLosesItsData(t *testing.T, shared *cluster) {
	k := newCluster(t, shared.nomad, testutil.StartConsul(t, testutil.ConsulOptions{}))
	agent := testutil.StartConsul(t, testutil.ConsulOptions{Join: k.consul, NodeName: "client", Config: `node_id = "0e5b0a52-5a9c-4f6e-9d57-3c1f7e2b8a11"`})
	p := k.startProxy(t, agent, k.consul.NodeToken(t))
	k.await(t, p.id, Healthy, "")
	agent.Wipe(t)
	k.await(t, p.id, Unhealthy, "the Consul agent client is down")
	agent.Resume(t)
	testutil.Eventually(t, func() error {
		_, _, err := agent.Client.Agent().Service(serviceID(p.id), nil)
		return err
	})
	k.await(t, p.id, Healthy, "")
}

func idlingAndRestartingWriteNothing(t *testing.T, shared *cluster) {
	k := newCluster(t, shared.nomad, testutil.StartConsul(t, testutil.ConsulOptions{Config: "disable_coordinates = true"}))
	lastWrite := func() any {
		self, err := k.consul.Client.Agent().Self()
		must.NoError(t, err)
		return self["Stats"]["raft"].(map[string]any)["last_log_index"]
	}
	changes := func() uint64 {
		_, meta, err := k.consul.Client.Health().Service(Service, "", false, nil)
		must.NoError(t, err)
		return meta.LastIndex
	}
	p := k.startProxy(t, k.consul, k.consul.NodeToken(t))
	k.await(t, p.id, Healthy, "")
	// A new server has writes of its own to make.
	p.awaitRenewal(t)
	written, changed := lastWrite(), changes()
	must.NotNil(t, written)

	p.signal()
	p.setProblems("the proxy is stopping")
	p.awaitRenewal(t)
	p.exit()
	must.Eq(t, written, lastWrite())
	p.start(t, "v1")
	p.awaitRenewal(t)
	p.awaitRenewal(t)
	must.Len(t, 2, p.toAgent.Requests(testutil.Match{Path: "/v1/agent/service/register"}))
	must.Eq(t, changed, changes())
	must.Eq(t, "", p.log.String())
}
