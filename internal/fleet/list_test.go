package fleet

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

func partialViewIsRefused(t *testing.T, shared *cluster) {
	k := newCluster(t, shared.nomad, shared.consul)
	const nodes, service = `node_prefix "" { policy = "read" }` + "\n", `service_prefix "" { policy = "read" }` + "\n"
	for rules, want := range map[string]string{
		nodes + service:                                                   "acl:read",
		`acl = "read"` + "\n" + service:                                   "node:read on every node",
		`acl = "read"` + "\n" + nodes:                                     `service:read on "consulhook-proxy"`,
		readerRules + `node_prefix "db-" { policy = "deny" }`:             `node:read on "db-"`,
		`acl = "read"` + "\n" + nodes + service + deny("consulhook-"):     `service:read on "consulhook-proxy"`,
		`acl = "read"` + "\n" + nodes + service + deny("something-else-"): "",
	} {
		if _, err := k.listAs(t, k.consul.NewToken(t, rules), k.nomadToken); want == "" {
			test.NoError(t, err)
		} else {
			test.ErrorContains(t, err, "lacks "+want)
		}
	}
	_, err := k.listAs(t, consul.AnonymousSecret, k.nomadToken)
	test.ErrorContains(t, err, "there is no Consul token")
	_, err = k.listAs(t, k.consulToken, k.nomad.NewToken(t, `namespace "*" { policy = "read" }`))
	test.ErrorContains(t, err, "lacks node:read")

	k.toConsul.Inject(testutil.Match{Path: "/v1/health/"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Header.Set("X-Consul-Results-Filtered-By-ACLs", "true")
	}))
	_, err = k.listAs(t, k.consulToken, k.nomadToken)
	test.ErrorIs(t, err, consul.ErrFiltered)
}

func deny(prefix string) string { return fmt.Sprintf(`service_prefix %q { policy = "deny" }`, prefix) }

func thousandNodesTakeFewRequests(t *testing.T, shared *cluster) {
	k := newCluster(t, shared.nomad, testutil.StartConsul(t, testutil.ConsulOptions{}))
	// Consul's leader removes a node that has an agent's check and no agent.
	const standIn = "agentStandIn"
	k.toConsul.Inject(testutil.Match{Path: "/v1/health/"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = strings.ReplaceAll(reply.Body, standIn, agentCheck)
	}))
	add := func(count int, status string, accessors ...string) {
		entries := make([]entry, count)
		for i := range entries {
			entries[i] = entry{nodeID: k.addClient(status), accessor: accessors[i%len(accessors)]}
		}
		// This is what their agents would write.
		must.NoError(t, request.ForEach(t.Context(), entries, func(_ context.Context, e entry) error {
			service := e.registration(Proxy{Version: "v1"})
			_, err := k.consul.Client.Raw().Write("/v1/catalog/register", map[string]any{
				"Node": "host-" + e.nodeID, "Address": "127.0.0.1",
				"Service": map[string]any{"ID": service.ID, "Service": service.Name, "Meta": service.Meta},
				"Checks": []map[string]string{
					{"CheckID": standIn, "Status": api.HealthPassing},
					{"CheckID": service.Check.CheckID, "ServiceID": service.ID, "Status": api.HealthPassing},
				},
			}, nil, nil)
			return err
		}))
	}
	list := func() (states map[State]int, requests int) {
		sent := func() int {
			return len(k.toConsul.Requests(testutil.Match{})) + len(k.toNomad.Requests(testutil.Match{}))
		}
		before := sent()
		nodes, err := k.listAs(t, k.consulToken, k.nomadToken)
		must.NoError(t, err)
		states = map[State]int{}
		for _, node := range nodes {
			states[node.State]++
		}
		return states, sent() - before
	}
	policy, _, err := k.consul.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: "nodes", Rules: workloadauth.ClientRules}, nil)
	must.NoError(t, err)
	newToken := func() string {
		token, _, err := k.consul.Client.ACL().TokenCreate(&api.ACLToken{Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
		must.NoError(t, err)
		return token.AccessorID
	}
	first := newToken()
	add(1, nomadapi.NodeStatusReady, first)
	k.addClient(nomadapi.NodeStatusReady)
	states, few := list()
	must.Eq(t, map[State]int{Healthy: 1, Absent: 1}, states)

	const gone = "11111111-2222-4333-8444-555555555555"
	add(996, nomadapi.NodeStatusReady, first, newToken(), newToken(), gone)
	// These must not be read as paths, which would give the reader's own token.
	add(2, nomadapi.NodeStatusReady, "self", "x/../self")
	add(5, nomadapi.NodeStatusDown, newToken())
	states, many := list()
	must.Eq(t, map[State]int{Healthy: 748, Unhealthy: 251, Absent: 1}, states)
	must.Eq(t, few+3, many)
	t.Logf("%d requests for 2 nodes with one token, and %d for 1,000 with four", few, many)
}

func otherDatacentersAreSearched(t *testing.T, shared *cluster) {
	primary := testutil.StartConsul(t, testutil.ConsulOptions{WAN: true})
	secondary := testutil.StartConsul(t, testutil.ConsulOptions{Primary: primary, ReplicateTokens: true, NodeName: "consul2"})
	k := newCluster(t, shared.nomad, primary)
	near, far := k.startProxy(t, primary, primary.NodeToken(t)), k.startProxy(t, secondary, primary.NodeToken(t))
	k.await(t, near.id, Healthy, "")
	k.await(t, far.id, Healthy, "")

	// To a token of this datacenter alone, the other one looks empty.
	reader, _, err := primary.ClientWith(t, k.consulToken).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	local, _, err := primary.Client.ACL().TokenCreate(&api.ACLToken{Local: true, Policies: reader.Policies}, nil)
	must.NoError(t, err)
	nodes, err := k.listAs(t, local.SecretID, k.nomadToken)
	must.NoError(t, err)
	must.Eq(t, Healthy, nodes[0].State)
	must.Eq(t, Absent, nodes[1].State)
	must.Len(t, 1, nodes[1].Problems)
	must.StrContains(t, nodes[1].Problems[0], "may be in Consul datacenter dc2")
}
