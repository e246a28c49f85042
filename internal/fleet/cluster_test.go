package fleet

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/uuid"
	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

// readerRules are the least that List needs of Consul.
const readerRules = `acl = "read"
node_prefix "" { policy = "read" }
service "consulhook-proxy" { policy = "read" }
`

// cluster is a real Consul, and a real Nomad whose list of nodes a test can add to.
type cluster struct {
	consul            *testutil.Consul
	nomad             *testutil.Nomad
	toConsul, toNomad *testutil.Proxy
	// These have the least that List needs.
	consulToken, nomadToken string

	mu      sync.Mutex
	clients []nomadapi.NodeListStub
}

// newCluster may share its Nomad with others, which do not see its further clients.
func newCluster(t *testing.T, n *testutil.Nomad, c *testutil.Consul) *cluster {
	t.Helper()
	k := &cluster{
		consul: c, nomad: n, toConsul: testutil.StartProxy(t, c.Address), toNomad: testutil.StartProxy(t, n.Address),
		consulToken: c.NewToken(t, readerRules), nomadToken: n.NewToken(t, `node { policy = "read" }`),
	}
	k.toNomad.Inject(testutil.Match{Path: "/v1/nodes"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		k.mu.Lock()
		defer k.mu.Unlock()
		if reply.Status == http.StatusOK {
			body, _ := json.Marshal(k.clients)
			reply.Body = string(body)
		}
	}))
	return k
}

// addClient returns the ID of a new Nomad client.
func (k *cluster) addClient(status string) string {
	k.mu.Lock()
	defer k.mu.Unlock()
	// The count keeps the clients in order, and the rest apart from those of other clusters.
	id := fmt.Sprintf("%08d%s", len(k.clients), uuid.NewString()[8:])
	k.clients = append(k.clients, nomadapi.NodeListStub{ID: id, Name: "client-" + id[:8], Status: status})
	return id
}

func (k *cluster) listAs(t *testing.T, consulToken, nomadToken string) ([]Node, error) {
	t.Helper()
	c, err := consul.New(k.toConsul.Config(consulToken), request.Retry{})
	must.NoError(t, err)
	defer c.Close()
	n, err := nomad.New(&nomadapi.Config{Address: "http://" + k.toNomad.Address, SecretID: nomadToken}, request.Retry{})
	must.NoError(t, err)
	defer n.Close()
	return List(t.Context(), c, n)
}

func (k *cluster) node(t *testing.T, id string) Node {
	t.Helper()
	nodes, err := k.listAs(t, k.consulToken, k.nomadToken)
	must.NoError(t, err)
	return nodes[slices.IndexFunc(nodes, func(node Node) bool { return node.ID == id })]
}

// await waits until a node has the state, and its problems hold the text.
func (k *cluster) await(t *testing.T, id string, state State, problem string) (node Node) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if node = k.node(t, id); node.State != state || !strings.Contains(strings.Join(node.Problems, "\n"), problem) {
			return fmt.Errorf("the node is %+v, not %s with %q", node, state, problem)
		}
		return nil
	})
	return node
}

func accessorOf(t *testing.T, c *testutil.Consul, secret string) string {
	t.Helper()
	token, _, err := c.ClientWith(t, secret).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	return token.AccessorID
}

func deleteToken(t *testing.T, c *testutil.Consul, secret string) {
	t.Helper()
	_, err := c.Client.ACL().TokenDelete(accessorOf(t, c, secret), nil)
	must.NoError(t, err)
}

// testProxy reports to an agent as a proxy does. Its token and its problems can change while it runs.
type testProxy struct {
	id       string
	toAgent  *testutil.Proxy
	token    atomic.Pointer[string]
	problems atomic.Pointer[[]string]
	log      testutil.Buffer
	// signal is the proxy's SIGTERM, and exit the end of its process.
	signal, exit func()
}

func (k *cluster) startProxy(t *testing.T, agent *testutil.Consul, token string) *testProxy {
	t.Helper()
	p := &testProxy{id: k.addClient(nomadapi.NodeStatusReady), toAgent: testutil.StartProxy(t, agent.Address)}
	p.token.Store(&token)
	p.start(t, "v1")
	return p
}

func (p *testProxy) start(t *testing.T, version string) {
	t.Helper()
	p.setProblems()
	config := p.toAgent.Config("")
	config.HttpClient = &http.Client{Transport: p}
	running, signal := context.WithCancel(t.Context())
	exit, err := Register(running, Proxy{
		Consul: config, NodeID: func() (string, error) { return p.id, nil }, Problems: func() []string { return *p.problems.Load() },
		Token:   func() redact.Secret { return redact.NewSecret(*p.token.Load()) },
		Used:    func() bool { return true },
		Version: version, Address: "127.0.0.1:8510", GRPCAddress: "127.0.0.1:8512", Logger: hclog.New(&hclog.LoggerOptions{Output: &p.log}),
	})
	p.signal, p.exit = signal, exit
	must.NoError(t, err)
	t.Cleanup(exit)
}

func (p *testProxy) setProblems(problems ...string) { p.problems.Store(&problems) }

func (p *testProxy) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("X-Consul-Token", *p.token.Load())
	return http.DefaultTransport.RoundTrip(r)
}

// awaitRenewal waits until the proxy has renewed its check once more, and what follows that.
func (p *testProxy) awaitRenewal(t *testing.T) {
	t.Helper()
	reads := testutil.Match{Path: "/v1/acl/token/self"}
	before := len(p.toAgent.Requests(reads))
	testutil.Eventually(t, func() error {
		if sent := p.toAgent.Requests(reads); len(sent) == before || sent[before].Ended.IsZero() {
			return fmt.Errorf("no renewal after the first %d", before)
		}
		return nil
	})
}
