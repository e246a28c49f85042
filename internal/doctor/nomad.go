package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

const oldestNomad = "1.7"

type nomadSide struct {
	side
	client *nomad.Client
	// agent is zero if the token may not read it.
	agent agentConfig
	// nodeID is empty unless the agent is a client.
	nodeID string
	// behindProxy is set if the agent reaches Consul through `consulhook proxy`.
	behindProxy bool
	signs       signing
	nodesIn     memo[string, []*api.Node]
}

// signing is what is known of the JWTs that Nomad signs.
type signing struct {
	// client asks the region that signs.
	client *nomad.Client
	// region is empty if it is not known.
	region string
	// guardedAt is the agent's address, if its HTTP API demands a client certificate.
	guardedAt string
	// keys is empty if Nomad gave none.
	keys jwks.Keys
	// issuer is nil if it is not known, and empty if Nomad sets none.
	issuer *string
	// defaults is nil if they are not known. A kind that has none is nil in it.
	defaults map[widmgr.Kind]*defaultIdentity
}

type defaultIdentity struct {
	Audience []string
	TTL      time.Duration
}

type agentConfig struct {
	Region  string
	Version struct{ Version string }
	Server  struct{ Enabled bool }
	Client  struct {
		Enabled bool
		Options map[string]string
	}
	TLSConfig struct{ EnableHTTP, VerifyHTTPSClient bool }
	Consuls   []consulBlock
}

// consul returns the block for the default cluster, or nil.
func (a agentConfig) consul() *consulBlock {
	if index := slices.IndexFunc(a.Consuls, func(block consulBlock) bool { return block.Name == consultoken.DefaultCluster }); index >= 0 {
		return &a.Consuls[index]
	}
	return nil
}

// looksForConsul is false for a client that is set to run without Consul.
func (a agentConfig) looksForConsul() bool {
	return !slices.Contains(strings.Split(strings.ReplaceAll(a.Client.Options["fingerprint.denylist"], " ", ""), ","), "consul")
}

type consulBlock struct {
	Addr      string
	EnableSSL bool
	Timeout   time.Duration
	// Token is empty, or a word that Nomad puts in its place.
	Token                                             string
	Name                                              string
	ServiceIdentity, TaskIdentity                     *defaultIdentity
	ServiceIdentityAuthMethod, TaskIdentityAuthMethod string
}

func newNomadSide(hidden *secrets, lookupFile string) *nomadSide {
	n := &nomadSide{side: side{system: Nomad, hidden: hidden, credential: fromVariable(Nomad, nomadTokenVariable, hidden)}}
	n.server = n
	n.credential.addLookupFile(Nomad, lookupFile, hidden)
	n.endpoint = endpoint{api.DefaultConfig().Address, nomadAddressVariable}
	if !slices.ContainsFunc([]string{"http://", "https://", "unix://"}, func(scheme string) bool { return strings.HasPrefix(strings.ToLower(n.endpoint.url), scheme) }) {
		n.setup = errors.New("the address must begin with http://, https:// or unix://")
		return n
	}
	config := api.DefaultConfig()
	config.SecretID = sendable(n.credential.secret)
	n.client, n.setup = nomad.New(config, request.Retry{})
	return n
}

func (n *nomadSide) close() {
	if n.client != nil {
		n.client.Close()
	}
}

func (n *nomadSide) examine(ctx context.Context) []Finding {
	findings := n.connect(ctx)
	if !n.answers {
		return findings
	}
	return append(findings, together(ctx, n.readAgent, n.readKeys, n.readIssuer)...)
}

// leader reads stale, since Nomad otherwise holds the request while it has none.
func (n *nomadSide) leader(ctx context.Context) (string, error) {
	return nomad.Get[string](ctx, n.client, "/v1/status/leader", api.QueryOptions{AllowStale: true})
}

func (n *nomadSide) isOther(ctx context.Context) bool {
	datacenters, err := nomad.Get[[]string](ctx, n.client, "/v1/catalog/datacenters", api.QueryOptions{})
	return err == nil && len(datacenters) > 0
}

func (n *nomadSide) identify(ctx context.Context, secret redact.Secret) (holder, error) {
	if unsendable(secret) {
		return holder{standing: unknown}, nil
	}
	token, err := nomad.Get[api.ACLToken](ctx, n.client, "/v1/acl/token/self", api.QueryOptions{AuthToken: secret.Reveal()})
	switch {
	case nomad.ACLsOff(token, err):
		return holder{standing: aclsOff}, nil
	case token.AccessorID == "anonymous":
		return holder{standing: anonymous}, nil
	case err == nil:
		return holder{standing: valid, accessor: token.AccessorID, description: describe(token.AccessorID, token.ExpirationTime, "type "+token.Type,
			grant("policies", token.Policies, strings.Clone),
			grant("roles", token.Roles, func(role *api.ACLTokenRoleLink) string { return role.Name }),
		)}, nil
	case secret.Reveal() == "" && nomad.Status(err) == http.StatusUnauthorized:
		return holder{standing: shutOut}, nil
	case secret.Reveal() == "" && nomad.Refused(err):
		return holder{standing: anonymous}, nil
	case nomad.Classify(err) == consultoken.CauseJWTExpired:
		return holder{standing: expired}, nil
	case nomad.Refused(err):
		return n.identifyWorkload(ctx, secret)
	}
	return holder{}, err
}

// identifyWorkload asks again, since a workload identity is valid but is not an
// ACL token.
func (n *nomadSide) identifyWorkload(ctx context.Context, secret redact.Secret) (holder, error) {
	claims, ok := widmgr.NewJWT(secret.Reveal()).UnverifiedClaims()
	if !ok {
		return holder{standing: unknown}, nil
	}
	policies, err := nomad.Get[[]api.ACLPolicyListStub](ctx, n.client, "/v1/acl/policies", api.QueryOptions{AuthToken: secret.Reveal()})
	switch denied := nomad.Refused(err); {
	case denied && claims.Expiry != nil && claims.Expiry.Time().Before(time.Now()):
		return holder{standing: expired}, nil
	case denied:
		return holder{standing: unknown}, nil
	case err != nil:
		return holder{}, err
	}
	return holder{standing: valid, description: fmt.Sprintf("the workload identity of %q in job %q of namespace %q; policies %s",
		claims.Task+claims.Service, claims.JobID, claims.Namespace,
		quoted(mapped(policies, func(policy api.ACLPolicyListStub) string { return policy.Name })))}, nil
}

func (n *nomadSide) accessors(ctx context.Context, secret redact.Secret) ([]string, error) {
	tokens, err := nomad.Get[[]api.ACLTokenListStub](ctx, n.client, "/v1/acl/tokens", api.QueryOptions{AuthToken: secret.Reveal()})
	return mapped(tokens, func(token api.ACLTokenListStub) string { return token.AccessorID }), err
}

func (n *nomadSide) readAgent(ctx context.Context) []Finding {
	if !n.accepted() {
		return nil
	}
	self, err := nomad.Get[struct {
		Config agentConfig
		Stats  map[string]map[string]string
	}](ctx, n.client, "/v1/agent/self", api.QueryOptions{})
	if err != nil {
		return []Finding{n.unchecked("Nomad's version, default identities, auth method names and Consul address", "agent:read", err)}
	}
	n.agent, n.signs.region = self.Config, cmp.Or(os.Getenv("NOMAD_REGION"), self.Config.Region)
	n.nodeID = self.Stats["client"]["node_id"]
	if n.agent.TLSConfig.EnableHTTP && n.agent.TLSConfig.VerifyHTTPSClient {
		n.signs.guardedAt = strings.TrimSuffix(n.endpoint.url, "/")
	}
	findings := append([]Finding{n.checkVersion(n.agent.Version.Version, oldestNomad, "workload identities for Consul")}, n.checkProxy(ctx)...)
	block := n.agent.consul()
	switch {
	case block == nil:
		return findings
	case !n.agent.Server.Enabled:
		return append(findings, Nomad.notChecked("the agent is not a server", "the default identities", "set NOMAD_ADDR to a server's address"))
	case n.signs.region != n.agent.Region:
		return append(findings, Nomad.notChecked("the agent is not in NOMAD_REGION", "the default identities", "set NOMAD_ADDR to a server of that region"))
	case !n.agent.Client.Enabled:
		findings = append(findings, Nomad.notChecked("the agent is not a client", "the clients' Consul address, timeout and auth method names", "run doctor on a client, against its agent"))
	}
	n.signs.defaults = map[widmgr.Kind]*defaultIdentity{widmgr.KindService: block.ServiceIdentity, widmgr.KindTask: block.TaskIdentity}
	for _, kind := range kinds {
		if n.signs.defaults[kind] == nil {
			findings = append(findings, Nomad.found(Warning, NoDefaultIdentity,
				fmt.Sprintf("the server has no %s_identity, so a %[1]s gets a Consul token of its own only if its job gives it an identity", kind), addDefaultIdentity(kind)))
		}
	}
	return findings
}

func addDefaultIdentity(kind widmgr.Kind) string {
	return fmt.Sprintf(`add a %s_identity block with aud = ["consul.io"] and ttl = "1h" to the consul block of every Nomad server, and restart them`, kind)
}

func (n *nomadSide) readKeys(ctx context.Context) []Finding {
	keys, err := n.client.Keys(ctx)
	// The keys are public. Where a socket refuses them, the token's fault is already reported.
	if err != nil && n.accepted() {
		return []Finding{n.failure("reading the signing keys", err)}
	}
	n.signs.client, n.signs.keys = n.client, keys
	return nil
}

func (n *nomadSide) readIssuer(ctx context.Context) []Finding {
	n.signs.issuer = issuerOf(ctx, n.client)
	return nil
}

// issuerOf returns nil if Nomad does not say.
func issuerOf(ctx context.Context, client *nomad.Client) *string {
	discovery, err := nomad.Get[jwks.Discovery](ctx, client, jwks.DiscoveryPath, api.QueryOptions{})
	// Nomad serves the document only if it has an oidc_issuer.
	if err == nil || nomad.Status(err) == http.StatusNotFound {
		return &discovery.Issuer
	}
	return nil
}

func (n *nomadSide) knownElsewhere(context.Context) []Finding { return nil }

// readyNodes returns the clients of a region that are up. An empty region is the one that is asked by default.
func (n *nomadSide) readyNodes(ctx context.Context, region string) ([]*api.Node, error) {
	return n.nodesIn.get(region, func() ([]*api.Node, error) {
		client := n.client.In(region)
		stubs, err := nomad.List[api.NodeListStub](ctx, client, "/v1/nodes")
		if err != nil {
			return nil, err
		}
		var ids []string
		for _, stub := range stubs {
			if stub.Status == api.NodeStatusReady {
				ids = append(ids, stub.ID)
			}
		}
		return readEach[api.Node](ctx, client, "node", "/v1/node/", ids, func() {})
	})
}

// readEach reads objects by their IDs, in order, and leaves out those that are
// gone.
func readEach[T any](ctx context.Context, client *nomad.Client, thing, path string, ids []string, step func()) ([]*T, error) {
	var mu sync.Mutex
	byID := make(map[string]*T, len(ids))
	err := request.ForEach(ctx, ids, func(ctx context.Context, id string) error {
		defer step()
		read, err := nomad.Get[*T](ctx, client, path+url.PathEscape(id), api.QueryOptions{Namespace: api.AllNamespacesNamespace})
		if nomad.NotFound(err, thing) {
			return nil
		}
		mu.Lock()
		defer mu.Unlock()
		byID[id] = read
		return err
	})
	return slices.DeleteFunc(mapped(ids, func(id string) *T { return byID[id] }), func(read *T) bool { return read == nil }), err
}
